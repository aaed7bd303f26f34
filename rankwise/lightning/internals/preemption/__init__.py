"""Stopping all ranks at one step, on request or on a signal, and going on after a restart."""
