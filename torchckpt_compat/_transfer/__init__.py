"""Moves tensor data between files and memory: on threads, checked, and in bounded memory."""
