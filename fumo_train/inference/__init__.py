"""Removing reflections with a trained run."""
