"""Ties plans, commits and transfers to torch's planners, readers and writers, and to the ranks."""
