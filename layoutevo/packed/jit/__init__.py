"""Packed arrays inside numba kernels."""
