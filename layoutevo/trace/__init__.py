"""Traces: the indices that a kernel touches, with no layout in them yet."""
