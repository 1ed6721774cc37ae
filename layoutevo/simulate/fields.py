"""A trace has each field of a buffer of records as an array of its own. This leads back to the buffers."""

from collections.abc import Collection, Sequence

import numpy as np

from layoutevo.trace.words import ARRAY_SHIFT, ARRAYS, FIELD_MARK


def buffer_and_field(name: str, buffers: Collection[str]) -> tuple[str, str]:
    """Of an array of a trace. The field is empty for an array of scalars."""
    buffer, _, field = name.partition(FIELD_MARK)
    return (name, "") if name in buffers else (buffer, field)


class Owners:
    """`names` are the buffers that a trace's arrays belong to, each once."""

    def __init__(self, arrays: Sequence[str], buffers: Collection[str]) -> None:
        owners = [buffer_and_field(name, buffers)[0] for name in arrays]
        self.names = [*dict.fromkeys(owners)]
        self._numbers = np.array([*map(self.names.index, owners)], np.int64)

    def totals(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """From a row for each array to their sum for each buffer."""
        totals = np.zeros((len(self.names), *rows.shape[1:]), rows.dtype)
        for number, row in zip(self._numbers.tolist(), rows):
            totals[number] += row
        return dict(zip(self.names, totals))

    def renumbered(self, words: np.ndarray) -> np.ndarray:
        """The accesses with the number of their buffer in place of their array's."""
        arrays = words >> ARRAY_SHIFT & ARRAYS - 1
        return words + (self._numbers[arrays] - arrays << ARRAY_SHIFT)
