"""CuPy's whole-array operations, elementwise kernels and `cupyx.jit` kernels in a script."""
