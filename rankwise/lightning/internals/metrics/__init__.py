"""``self.log`` across ranks."""
