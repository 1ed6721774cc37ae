"""Watching the numba calls of a running program."""
