"""Packed arrays on a GPU, through CuPy. Importing these modules needs neither CuPy nor a GPU."""
