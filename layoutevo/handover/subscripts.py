"""The code that stands for an edited array, or for a part of it, within one function."""

from layoutevo.handover.functions import Function, free_name
from layoutevo.handover.storage import as_tuple, transposition
from layoutevo.handover.support import INTEGER, SLICE, WHOLE, Support
from layoutevo.handover.values import Array, Stored, Subscript, identifier


class Subscripts:
    def __init__(self, function: Function, support: Support) -> None:
        self._function, self._support = function, support
        self._names: dict[tuple[str, str], str] = {}

    def variable(self, base: str, ending: str = "") -> str:
        """A name that the function does not use yet, such as `A_shape`."""
        if (base, ending) not in self._names:
            taken = {*self._function.words, *self._names.values()}
            self._names[base, ending] = free_name(identifier(f"{base} {ending}"), taken)
        return self._names[base, ending]

    def storage(self, value: Stored) -> str:
        name = value.field or value.array.fields[0]
        return self.variable(value.base, f".{name}") if name else value.base

    def shape_variable(self, value: Stored) -> str:
        return self.variable(value.base, "shape")

    def variables(self, array: Array, base: str) -> list[str]:
        """What travels in place of an edited array: its storage or that of each field, and its shape."""
        whole = Stored.whole(array, base)
        storages = [self.storage(Stored(array, base, whole.index, name)) for name in array.fields]
        return storages + [self.shape_variable(whole)] * array.needs_shape

    def extent(self, value: Stored, axis: int) -> str:
        if value.array.needs_shape:
            return f"{self.shape_variable(value)}[{axis}]"
        return f"{self.storage(value)}.shape[{value.array.storage.order.index(axis)}]"

    def shape(self, value: Stored) -> str:
        if value.array.needs_shape and not value.fixed:
            return self.shape_variable(value)
        return as_tuple([self.extent(value, axis) for axis in value.free_axes])

    def element(self, value: Stored) -> str:
        if value.array.storage.is_strided:
            subscripts = [self._integer(value, axis) for axis in value.array.storage.order]
            return f"{self.storage(value)}[{', '.join(subscripts)}]"
        self._note_signs(value)
        at = self._support.at(value.array, [one.code for one in value.index], self.shape_variable(value))
        return f"{self.storage(value)}[{at}]"

    def view(self, value: Stored) -> str:
        """A part of strided storage, as a view with the axes that it had."""
        storage = value.array.storage

        def subscript(axis: int) -> str:
            if (one := value.index[axis]).is_integer:
                return self._integer(value, axis) if storage.spare[axis] else as_scalar(one)
            return f":{self.extent(value, axis)}" if storage.spare[axis] else _slice(one)

        left = [axis for axis in storage.order if axis in value.free_axes]
        cuts = [_slice(value.index[axis]) if storage.spare[axis] else ":" for axis in value.free_axes]
        back = transposition([left.index(axis) for axis in value.free_axes])
        return self.storage(value) + _brackets([*map(subscript, storage.order)]) + back + _brackets(cuts)

    def part(self, value: Stored, stored: str = "", operator: str = "") -> str:
        """A copy of a part of storage that is not strided, or else the call that puts `stored` there.

        With an `operator`, the call updates the part as `+=` or its like would.
        """
        self._note_signs(value)
        pattern = "".join(
            INTEGER if one.is_integer else WHOLE if one.is_whole else SLICE for one in value.index
        )
        index = [
            one.code
            or f"slice({', '.join(bound or 'None' for bound in one.bounds[: 2 + bool(one.bounds[2])])})"
            for one in value.index
            if not one.is_whole
        ]
        arguments = [self.storage(value), self.shape_variable(value), *index, *[stored] * bool(stored)]
        name = self._support.part(value.array, pattern, f"{operator}=" * bool(stored))
        return f"{name}({', '.join(arguments)})"

    def _integer(self, value: Stored, axis: int) -> str:
        """numba's own rule for a negative index is right on an axis that has no padding."""
        one = value.index[axis]
        if one.is_nonnegative or not value.array.storage.spare[axis]:
            return one.code
        return f"{self._support.from_start()}({one.code}, {self.extent(value, axis)})"

    def _note_signs(self, value: Stored) -> None:
        value.array.wrapping |= {
            n for n, one in enumerate(value.index) if one.code and not one.is_nonnegative
        }


def as_scalar(subscript: Subscript) -> str:
    """A slice or an array in this place would pick other elements after the edit. `int` refuses them."""
    is_plain = subscript.is_surely_integer and "\n" not in subscript.code
    return subscript.code if is_plain else f"int({subscript.code})"


def _slice(subscript: Subscript) -> str:
    return ":".join(subscript.bounds).removesuffix(":") if any(subscript.bounds) else ":"


def _brackets(subscripts: list[str]) -> str:
    while subscripts[-1:] == [":"]:
        subscripts = subscripts[:-1]
    return f"[{', '.join(subscripts)}]" if subscripts else ""
