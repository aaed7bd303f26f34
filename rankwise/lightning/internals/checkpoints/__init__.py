"""Saving a fit at any moment, and putting it back there."""
