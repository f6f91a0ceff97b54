"""Writes and reads pickle protocol 5, and looks into pickles without running them."""
