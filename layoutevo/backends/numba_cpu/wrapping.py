"""Applying layouts to the arguments of a kernel: `packed_arguments` once, or `Wrapped` around each call."""

import inspect
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import cached_property, update_wrapper
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numba.core.errors import NumbaError
from numba.core.registry import CPUDispatcher
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from layoutevo.backends.numba_cpu.locks import call_in_place, claims_on, in_turn
from layoutevo.layout.scheme import Scheme
from layoutevo.layout.strides import overlaps_itself
from layoutevo.packed.allocation import Site
from layoutevo.packed.clones import Clones, full_arguments
from layoutevo.packed.containers import (
    EACH,
    arrays_in,
    container_like,
    contents,
    identity,
    is_array,
    is_container,
    is_empty_of_packed,
    memory_in,
    parts,
    refill,
    with_arrays,
)
from layoutevo.packed.frozen import FrozenGlobals
from layoutevo.packed.packing import is_packable, packed_copy, packed_together
from layoutevo.packed.storage import PAGE_BYTES, aligned_zeros, copy_whole_elements
from layoutevo.packed.tiled import Packed
from layoutevo.packed.view import View

Schemes = Mapping[str, Scheme | None]
"""By place. None marks an array that was tuned, and is best as it is. An allocation site has a colon."""

_PLAIN_COPIES: "WeakValueDictionary[int, Any]" = WeakValueDictionary()


def is_packed(array: Any) -> bool:
    """Whether an array came from packing, or is a view of one that did."""
    if hasattr(array, "plain_order"):
        return True
    while getattr(array, "base", None) is not None:
        array = array.base
    return id(array) in _PLAIN_COPIES


def copy_with_strides(array: np.ndarray) -> np.ndarray:
    """A plain copy that a kernel cannot tell from the original. It counts as packed from then on."""
    low, high = byte_bounds(array)
    memory = aligned_zeros(high - low + PAGE_BYTES, np.uint8)
    start = low % PAGE_BYTES + array.ctypes.data - low
    clone = np.ndarray(array.shape, array.dtype, memory, start, array.strides)
    copy_whole_elements(clone, array)
    clone.flags.writeable = array.flags.writeable
    _PLAIN_COPIES[id(memory.base)] = memory.base
    return clone


def shared_places(values: Mapping[str, Any]) -> set[str]:
    """The places of arrays that may share memory with another, or whose own elements overlap."""
    found = [pair for name, value in values.items() for pair in memory_in(value, name)]
    plain = [(place, array) for place, array in found if isinstance(array, np.ndarray) and array.size]
    shared = {
        place
        for place, array in plain
        if array.flags.writeable and overlaps_itself(array.shape, array.strides, array.itemsize)
    }
    reach, owner = 0, ""
    for (low, high), place in sorted((byte_bounds(np.asarray(array)), place) for place, array in plain):
        if low < reach:
            shared |= {place, owner}
        if high > reach:
            reach, owner = high, place
    return shared


def packed_arguments(schemes: Schemes, values: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments by parameter, with a copy of each tuned array, whether its layout changes or not.

    Arrays that are packed already pass through. So do those that share memory: separate copies of them would
    change the answer.
    """
    shared = shared_places(values)
    wanted = {place: scheme for place, scheme in schemes.items() if place not in shared}
    for place, array in (pair for name, value in values.items() for pair in arrays_in(value, name)):
        if (scheme := wanted.get(place)) and not is_packed(array) and scheme.rank != array.ndim:
            raise ValueError(f"{place} has {array.ndim} axes, and its layout is for {scheme.rank}.")
    return Packer(wanted, values, passes=is_packed).arguments


class Packer:
    """Makes the `arguments`: the values with a copy of each array that has a place in `schemes`.

    `pairs` has each array with its copy, and `rebuilt` each container with its new clone.
    """

    def __init__(
        self, schemes: Schemes, values: Mapping[str, Any], passes: Any = lambda array: False
    ) -> None:
        self._schemes, self._passes = schemes, passes
        self.pairs: list[tuple[np.ndarray, Any]] = []
        self.rebuilt: list[tuple[Any, Any]] = []
        self._merged: dict[str, Any] = {}
        together: dict[Scheme, dict[str, Any]] = defaultdict(dict)
        for place, array in (pair for name, value in values.items() for pair in arrays_in(value, name)):
            scheme = schemes.get(place)
            if scheme and scheme.groups and not array.dtype.names and EACH not in place and not passes(array):
                together[scheme][place] = array
        for scheme, arrays in together.items():
            self._merged |= zip(arrays, packed_together(scheme, [*arrays.values()]))
        self.arguments = {name: with_arrays(v, name, self._copy, self.rebuilt) for name, v in values.items()}

    def _copy(self, place: str, array: Any) -> Any:
        if place not in self._schemes or self._passes(array):
            return array
        scheme = self._schemes[place]
        if place in self._merged:
            self.pairs.append((array, self._merged[place]))
        else:
            self.pairs.append((array, packed_copy(scheme, array) if scheme else copy_with_strides(array)))
        return self.pairs[-1][1]


class Round:
    """One call on plain arrays: packs the `arguments`, and gives the caller what the kernel did to them."""

    def __init__(self, schemes: Schemes, values: Mapping[str, Any]) -> None:
        by_place = defaultdict(list)
        for name, value in values.items():
            for place, array in arrays_in(value, name):
                by_place[place].append(array)
        wanted = {
            place: scheme
            for place, arrays in by_place.items()
            if (scheme := schemes.get(place)) and all(_can_take(array, scheme) for array in arrays)
        }
        for place in shared_places(values) if wanted else ():
            wanted.pop(place, None)
        packer = Packer(wanted, values)
        self.arguments, self._pairs, self._rebuilt = packer.arguments, packer.pairs, packer.rebuilt
        self._plain: dict[Hashable, Any] = {id(new): old for old, new in self._pairs}
        self._plain |= {identity(new): old for old, new in self._rebuilt}

    def write_back(self) -> None:
        for plain, packed in self._pairs:
            if plain.flags.writeable:
                packed.unpack_into(plain)
        for old, new in self._rebuilt:
            if not isinstance(old, tuple):
                refill(old, new, [*map(self.plain, contents(new))])

    def plain(self, value: Any) -> Any:
        """A value from the kernel, in terms of the caller's own arrays and of new plain ones."""
        if is_array(value):
            return self._plain_array(value)
        if not is_container(value):
            return value
        if identity(value) in self._plain:
            return self._plain[identity(value)]
        items = [self.plain(part) for _, part in parts(value)]
        if all(new is old for new, (_, old) in zip(items, parts(value))) and not is_empty_of_packed(value):
            return value
        return container_like(value, items)

    def _plain_array(self, array: Any) -> Any:
        whole, view, field = getattr(array, "_kernel_source", (array, None, None))
        key = (
            ("allocated", whole._kernel_memory)
            if "_kernel_memory" in getattr(whole, "__dict__", ())
            else id(whole)
        )
        if key not in self._plain and isinstance(key, tuple):
            self._plain[key] = np.empty(whole.shape, whole.dtype, "F" if whole.plain_order == "F" else "C")
            whole.unpack_into(self._plain[key])
        if key not in self._plain:
            return array
        plain = self._plain[key][field] if field else self._plain[key]
        return _plain_view(plain, view) if view else plain


def _can_take(array: Any, scheme: Scheme) -> bool:
    """Whether an array can be packed, and does not lie in that axis order already."""
    if type(array) not in (np.ndarray, np.memmap, np.recarray) or array.ndim != scheme.rank:
        return False
    # A single row is in every order. It is packed all the same, so that it needs no other compiled code.
    if scheme.is_axis_order and min(array.shape) > 1 and array.transpose(scheme.order).flags.c_contiguous:
        return False
    return is_packable(array.dtype)


def _plain_view(whole: np.ndarray, view: View) -> np.ndarray:
    strides = [whole.strides[axis] * step for axis, step in zip(view.along, view.step)]
    return as_strided(whole[tuple(slice(start, None) for start in view.start)], view.shape, strides)


def clones_with_sites(kernel: Any, schemes: Schemes, **options: Any) -> Clones:
    sites = {place: Site(scheme) for place, scheme in schemes.items() if scheme and ":" in place}
    return Clones(kernel, (lambda place, line: sites.get(place)) if sites else None, **options)


class Wrapped:
    """A kernel with its layouts. It is called like the kernel, on plain arrays or on packed ones."""

    def __init__(self, kernel: Any, schemes: Schemes) -> None:
        self._kernel, self._schemes = kernel, schemes
        self._signature = inspect.signature(kernel.py_func)
        self._is_generator = inspect.isgeneratorfunction(kernel.py_func)
        self._laid_out = [  # the position and name of each parameter with a layout in it
            (n, name)
            for n, name in enumerate(self._signature.parameters)
            if any(scheme and re.split(r"[.\[]", place)[0] == name for place, scheme in schemes.items())
        ]
        self._globals = FrozenGlobals(kernel)
        update_wrapper(self, kernel.py_func)

    @cached_property
    def _clones(self) -> Clones:
        return clones_with_sites(self._kernel, self._schemes)

    @cached_property
    def _is_unchanged(self) -> bool:
        """Whether the user's own dispatcher will do, and with it their disk cache."""
        return not self._clones.have_signatures and not any(":" in p and s for p, s in self._schemes.items())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_generator:  # it would run after the copies are written back
            return self._kernel(*args, **kwargs)
        if self._packs(args, kwargs) or CPUDispatcher in map(type, (*args, *kwargs.values())):
            return self._packing_call(args, kwargs)
        if self._is_unchanged or self._globals.forbid_layouts((*args, *kwargs.values())):
            return call_in_place(self._kernel, args, kwargs)
        try:
            returned = call_in_place(self._clones.root, args, kwargs)
        except NumbaError as error:
            _forget_frames(error)
            if self._compiles(full_arguments(self._kernel, self._signature.bind(*args, **kwargs).arguments)):
                raise
            return self._kernel(*args, **kwargs)
        return returned if returned is None or np.isscalar(returned) else Round({}, {}).plain(returned)

    def _packs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether any argument may have to be copied."""
        for n, name in self._laid_out:
            value = args[n] if n < len(args) else kwargs.get(name)
            if isinstance(value, Packed):
                continue
            for place, array in [(name, value)] if type(value) is np.ndarray else arrays_in(value, name):
                if (scheme := self._schemes.get(place)) and _can_take(array, scheme):
                    return True
        return False

    def _packing_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._globals.forbid_layouts((*args, *kwargs.values())):
            return call_in_place(self._kernel, args, kwargs)
        given = self._signature.bind(*args, **kwargs).arguments
        with in_turn(claim for name in given for claim in claims_on(given[name], name, self._schemes.get)):
            call = Round(self._schemes, given)
            values = full_arguments(self._kernel, call.arguments)
            # A function that is passed in may have explicit signatures of its own.
            needs_clones = not self._is_unchanged or any(isinstance(one, CPUDispatcher) for one in values)
            try:
                returned = (self._clones if needs_clones else self._kernel)(*values)
            except NumbaError as error:
                if self._compiles(values):
                    raise
                # Other types of argument can reach code that a packed array does not allow. Nothing has run.
                _forget_frames(error)
                call = Round({}, {})
                returned = self._kernel(*args, **kwargs)
            finally:
                call.write_back()
            return call.plain(returned)

    def _compiles(self, values: list[Any]) -> bool:
        try:
            self._clones.compile(values)
        except NumbaError as error:
            _forget_frames(error)
            return False
        return True


def _forget_frames(error: BaseException | None) -> None:
    """numba keeps the error of a failed compilation, whose traceback would keep each call's copies alive."""
    while error is not None:
        error = error.with_traceback(None).__context__


twins_with_sites = clones_with_sites
