"""Reaching a GPU: CuPy, its compilers, and the grid of a launch. Importing these modules needs no GPU."""
