"""The code around a call of a second entry: packing before it, its arguments, and unpacking after it."""

from collections.abc import Mapping
from dataclasses import dataclass

from layoutevo.handover.storage import grouped
from layoutevo.handover.support import Support
from layoutevo.handover.values import Array


@dataclass(frozen=True)
class Conversion:
    """`plain` has the code for each array as it is, and `packed` the variable for its packed form.

    Each property asks the `support` for the functions that it names, so read it before the edit is written.
    """

    support: Support
    plain: Mapping[Array, str]
    packed: Mapping[Array, str]

    @property
    def packing(self) -> list[str]:
        by_name = {array.name: array for array in self.plain}
        merged = {group: 0 for array in self.plain if not array.buffer.fields for group in array.groups}
        groups = [found for group in merged if len(found := [by_name[n] for n in group if n in by_name]) > 1]
        lines = [
            f"{self.packed[array]} = {self.support.pack(array)}({code})"
            for array, code in self.plain.items()
            if not any(array in group for group in groups)
        ]
        for group in groups:
            codes = [self._before_merging(array) for array in group]
            variables = ", ".join(self.packed[array] for array in group)
            lines.append(f"{variables} = {self.support.side_by_side()}({', '.join(codes)})")
        return lines

    def _before_merging(self, array: Array) -> str:
        code = self.plain[array]
        return code if array.storage.is_c_order else f"{self.support.pack(array)}({code})"

    def argument(self, array: Array) -> str:
        """What the second entry takes in place of the array."""
        shape = f", {grouped(self.plain[array])}.shape" * array.needs_shape
        return "*" * bool(array.buffer.fields) + self.packed[array] + shape

    @property
    def unpacking(self) -> list[str]:
        """For the arrays that some kernel writes."""
        written = [array for array in self.plain if array.written]
        return [
            f"{self.support.unpack(array)}({self.packed[array]}, {self.plain[array]})" for array in written
        ]
