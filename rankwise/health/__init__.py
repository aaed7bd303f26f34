"""Keeping a job from hanging in silence, and ending it cleanly."""
