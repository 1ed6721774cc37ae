"""Changes of a numba kernel's code that are searched together with its layouts."""
