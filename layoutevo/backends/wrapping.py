"""Packing the arguments of a call, and writing back what the kernel changed, on any device."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from layoutevo.errors import InputError
from layoutevo.layout.scheme import Scheme
from layoutevo.layout.strides import overlaps_itself
from layoutevo.packed.containers import leaves_of, with_leaves
from layoutevo.program import Place, PlaceKind
from layoutevo.program.spans import Span, overlapping

Schemes = Mapping[str, Scheme | None]
"""By place. None marks an array that was tuned, and is best as it is."""
Values = Mapping[str, Any]
"""The arguments of a call, by parameter."""


@dataclass
class Copies:
    """`arrays` has each place with its array and its copy, and `containers` each container with its copy."""

    arguments: dict[str, Any] = field(default_factory=dict)
    arrays: list[tuple[str, Any, Any]] = field(default_factory=list)
    containers: list[tuple[Any, Any]] = field(default_factory=list)


class Packer(ABC):
    """Decides which arrays of a call are copied. A subclass says how its device copies one."""

    @abstractmethod
    def is_plain(self, value: Any) -> bool:
        """Whether a value is an array that did not come from packing."""

    @abstractmethod
    def spans(self, value: Any) -> Sequence[Span]:
        """The memory of a value that is no container. A number has none."""

    @abstractmethod
    def needs_packing(self, array: Any, scheme: Scheme) -> bool:
        """Whether a plain array can take a scheme, and does not lie so already."""

    @abstractmethod
    def packed(self, scheme: Scheme | None, array: Any) -> Any:
        """A copy. Without a scheme, it lies as the array does."""

    @abstractmethod
    def merged(self, scheme: Scheme, arrays: Sequence[Any]) -> Sequence[Any]:
        """Copies that share one storage, in this order."""

    def is_writable(self, array: Any) -> bool:
        return bool(getattr(array.flags, "writeable", True))

    def pack(self, schemes: Schemes, values: Values) -> dict[str, Any]:
        """The arguments with a copy of each tuned array, whether its layout changes or not.

        Arrays that are packed already pass through. So do those that share memory: separate copies of them
        would change the answer.
        """
        wanted = self._unshared(schemes, values)
        for place, array in leaves_of(values):
            if (scheme := wanted.get(place)) and self.is_plain(array) and scheme.rank != array.ndim:
                raise InputError(f"{place} has {array.ndim} axes, and its layout is for {scheme.rank}.")
        return self.copies(wanted, values).arguments

    @contextmanager
    def for_one_call(
        self,
        schemes: Schemes,
        values: Values,
        written: Collection[str] | None = None,
        used: Iterable[Any] = (),
    ) -> Iterator[Copies]:
        """Packs what can be packed, and stores the elements that have changed at the end, however it comes.

        Others may be writing to the rest. `written` has the places that the kernel may write, if known.
        `used` has the arrays that it reaches in other ways than as arguments.
        """
        arrays = [
            (place, leaf, scheme) for place, leaf in leaves_of(values) if (scheme := schemes.get(place))
        ]
        unfit = {
            at for at, one, scheme in arrays if not (self.is_plain(one) and self.needs_packing(one, scheme))
        }
        wanted = {place: scheme for place, _, scheme in arrays if place not in unfit}
        copies = self.copies(wanted and self._unshared(wanted, values, used), values)
        changing = [
            (plain, packed, packed.snapshot())
            for place, plain, packed in copies.arrays
            if self.is_writable(plain) and (written is None or place in written)
        ]
        try:
            yield copies
        finally:
            for plain, packed, before in changing:
                packed.unpack_changes(plain, before)

    def copies(self, schemes: Schemes, values: Values) -> Copies:
        """Of each plain array that has a place in `schemes`, with no question of what shares memory."""
        copies, merged = Copies(), self._merged_by_place(schemes, values)

        def copy(place: str, value: Any) -> Any:
            if place not in schemes or not self.is_plain(value):
                return value
            new = merged[place] if place in merged else self.packed(schemes[place], value)
            copies.arrays.append((place, value, new))
            return new

        copies.arguments = with_leaves(values, copy, copies.containers)
        return copies

    def _merged_by_place(self, schemes: Schemes, values: Values) -> dict[str, Any]:
        groups: dict[Scheme, dict[str, Any]] = defaultdict(dict)
        for place, array in leaves_of(values):
            scheme = schemes.get(place)
            may_merge = scheme and scheme.groups and Place.of(place).kind is not PlaceKind.ITEMS
            if scheme and may_merge and self.is_plain(array) and not array.dtype.names:
                groups[scheme][place] = array
        return {
            place: packed
            for scheme, arrays in groups.items()
            for place, packed in zip(arrays, self.merged(scheme, [*arrays.values()]))
        }

    def _unshared(self, schemes: Schemes, values: Values, used: Iterable[Any] = ()) -> Schemes:
        """Without the places whose arrays may share memory with another, or among their own elements."""
        leaves = [*leaves_of(values), *(("", array) for array in used)]
        pairs = overlapping((span, place) for place, leaf in leaves for span in self.spans(leaf))
        shared = {place for pair in pairs for place in pair} | {
            place
            for place, one in leaves
            if self.is_plain(one) and self.is_writable(one)
            if overlaps_itself(one.shape, one.strides, one.dtype.itemsize)
        }
        return {place: scheme for place, scheme in schemes.items() if place not in shared}
