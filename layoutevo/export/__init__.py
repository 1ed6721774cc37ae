"""Exports: a result as one source file. Only that for Python imports this package."""
