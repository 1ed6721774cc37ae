"""A contiguous signature beside one that takes any strides, which hides from numba that an array has none."""
