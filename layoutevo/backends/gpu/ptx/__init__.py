"""PTX, the assembly text of CUDA kernels: reading it, and changing where it finds an array's elements.

Every compiler for NVIDIA GPUs ends in PTX, so one analysis serves CUDA C and numba.cuda. Nothing here needs
a GPU.
"""
