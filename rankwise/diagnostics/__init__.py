"""What a rank is doing, and why it ended: plain data that any layer may write."""
