"""CUDA kernels through CuPy. Importing these modules needs neither CuPy nor a GPU."""
