"""Packed arrays: the array in Python, its copies, its numba type and its GPU form."""
