"""Exports: a result as one source file that needs nothing of this package."""
