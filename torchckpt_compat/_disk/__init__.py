"""Saving and loading with one call, and commits that survive a crash."""
