"""Kernels that are written with numba.cuda."""
