"""The memory that an array lies in."""

import numpy as np
from numba import njit

from layoutevo.program.spans import Span, spans_of


def test_an_array_that_numba_allocated_has_a_span():
    array = njit(lambda: np.ones(5))()
    assert spans_of(array) == [Span(array.ctypes.data, array.ctypes.data + 40)]
