"""Layouts: where each element of an array lies in memory."""

from layoutevo.layout.carrying import DEFAULT_OVERHEAD
from layoutevo.layout.mapping import Layout, Plan
from layoutevo.layout.shapes import Shape, format_shape, index_bits, parse_shape

__all__ = ["DEFAULT_OVERHEAD", "Layout", "Plan", "Shape", "format_shape", "index_bits", "parse_shape"]
