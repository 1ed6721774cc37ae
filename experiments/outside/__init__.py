"""Tune numba kernels that other people wrote. Run `python -m experiments.outside --help`."""
