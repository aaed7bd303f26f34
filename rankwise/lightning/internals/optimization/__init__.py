"""Optimizers, and the hooks between backward and the step."""
