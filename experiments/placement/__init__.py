"""Kernels whose time goes to page faults."""
