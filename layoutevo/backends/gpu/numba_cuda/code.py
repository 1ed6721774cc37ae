"""A numba.cuda kernel for arguments of some types, on arrays of any layout.

It is compiled once, as if its arrays could have any strides. A strided layout then only passes its own. Any
other passes made-up strides, which keep each index in bits of its own, and the PTX is mapped to it.
Where all arrays lie in C or F order, it is numba's own code for such arrays, as a fix by hand would have it.
"""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from layoutevo.backends.gpu.accessors import as_dense, move_of, shared_move
from layoutevo.backends.gpu.code import Code, Launcher, Rewrite
from layoutevo.backends.gpu.numba_cuda.argument_types import (
    Passer,
    array_passer,
    as_numba,
    by_place,
    numba_part,
    put_together,
    scalar_passer,
    type_of,
    types_by_place,
    with_aligned_records,
    with_any_strides,
)
from layoutevo.backends.gpu.numba_cuda.assembly import assembly_of, compile_failure, parameters_of
from layoutevo.backends.gpu.packing import flattened
from layoutevo.backends.gpu.ptx.arithmetic import SeenArray, at_indices
from layoutevo.backends.gpu.ptx.assembly import Assembly, SharedArray, packed_in_vain
from layoutevo.backends.gpu.ptx.mapping import Move, is_linear, moved
from layoutevo.backends.gpu.ptx.reach import FOR_COOPERATION
from layoutevo.backends.gpu.variants import Swapped, Variant
from layoutevo.backends.interface import Unusable
from layoutevo.cuda.library import architecture, loaded_module, module_of
from layoutevo.errors import InputError, KernelError
from layoutevo.layout.scheme import Scheme
from layoutevo.layout.strides import dense_strides, order_of
from layoutevo.packed.gpu.methods import OnDevice
from layoutevo.program import Launch
from layoutevo.program.fingerprint import Reach, global_names
from layoutevo.program.obstacle import Obstacle

_DEPENDS_ON_ORDER = {"ravel", "reshape", "view", "strides", "flags", "ctypes", "nditer", "as_strided"}
"""Code that mentions one of these may mean something else for a plain array in another order."""
_DEPENDS_ON_ORDER |= {"ascontiguousarray", "asfortranarray", "frombuffer"}
_AXIS = re.compile(r"(%n?(?:tid|ctaid)\.)([xy])\b")
_SPARE_BITS = 2  # above each index of a traced array, so that one past its axis cannot pass for another
_GAPS = Obstacle("it is a view with gaps, in a kernel that depends on the order of its arrays")
Placement = tuple[int, Sequence[int]]
"""The byte of its storage at which an array starts, and the strides that the kernel is told."""


@dataclass(frozen=True)
class NumbaLaunch:
    """`args` show how the places form tuples."""

    dispatcher: Any
    launch: Launch
    args: tuple[Any, ...]

    def arguments(self, values: Mapping[str, Any]) -> tuple[Any, ...]:
        """From values by place."""
        return put_together(parameters_of(self.dispatcher), self.args, values)


class _Machine(NamedTuple):
    """A kernel on the device."""

    module: Any
    function: Any
    is_cooperative: bool


class _Loaded(NamedTuple):
    """`passers` give the parameters of each place, for values of the shapes and layouts of these."""

    machine: _Machine
    passers: Sequence[Passer]
    values: Sequence[Any]

    @property
    def module(self) -> Any:
        return self.machine.module

    def take_state(self) -> None:
        """numba's kernels have no variables of their own."""

    def bound(self, launch: Launch) -> Callable[[], None]:
        parameters = [one for passer, value in zip(self.passers, self.values) for one in passer(value)]
        _, function, is_cooperative = self.machine
        return partial(
            function, launch.grid, launch.block, parameters, launch.shared_mem, None, is_cooperative
        )


class NumbaCudaCode(Code):
    """Its methods take the arguments by place, with every array a CuPy array or a packed one.

    The kernel takes the arrays at the `flat` places with one axis, whatever axes they have here.
    """

    def __init__(self, call: NumbaLaunch, values: Mapping[str, Any], flat: Collection[str] = ()) -> None:
        self._flat = [place for place in flat if values[place].ndim > 1]
        dispatcher = call.dispatcher
        if dispatcher.targetoptions.get("debug") or dispatcher.targetoptions.get("extensions"):
            raise InputError(
                f"The kernel {dispatcher.__name__} has debug=True or extensions, which cannot be carried "
                "into other layouts. Leave that option out."
            )
        self._call, self.launches, self.kernel = call, (call.launch,), dispatcher
        self.kinds = self._declared(values)
        self._places = types_by_place(parameters_of(dispatcher), self.kinds)
        self._numbas_own, self._mapped = cache(_numbas_own), cache(self._compiled)

    @property
    def line(self) -> str:
        code = self.kernel.py_func.__code__
        return f"{code.co_filename}:{code.co_firstlineno}"

    def new_variant(self, variant: Variant) -> Code:
        changed = copy.copy(self)
        changed.variant, changed._mapped, changed._variants = variant, cache(changed._compiled), {}
        return changed

    @property
    def assembly(self) -> Assembly:
        return self._analysed[0]

    @property
    def takes_any_strides(self) -> bool:
        return self._analysed[1]

    @property
    def assemblies(self) -> list[Assembly]:  # type: ignore[override]
        return [self.assembly]

    @property
    def shared(self) -> dict[str, SharedArray]:  # type: ignore[override]
        return self.assembly.shared

    @property
    def may_round(self) -> bool:
        return bool(self.kernel.targetoptions.get("fastmath"))

    @property
    def with_extents(self) -> Iterable[str]:
        return [place for place, one in self.assembly.parameters.items() if one.strides]

    def obstacle(self, place: str, array: Any) -> Obstacle | None:
        return self.assembly.obstacles.get(place) or (
            None if array is None or self._seen(place, array) else _GAPS
        )

    def watchable(self, place: str, array: Any) -> SeenArray | None:
        obstacle = self.obstacle(place, array)
        return None if obstacle and not obstacle.traced else self._seen(place, array, _SPARE_BITS)

    def laid_out(self, values: Mapping[str, Any], shared: Mapping[str, Scheme], constant: bool) -> _Loaded:
        """With `constant`, the code is for these strides alone. So it is for an array that is mapped."""
        moves = {place: shared_move(self.shared[place], one) for place, one in shared.items()}
        placed: dict[str, Placement] = {}
        constants: dict[int, int] = {}
        for place in self.with_extents:
            array = values[place]
            if isinstance(array, OnDevice):
                placed[place], move = self._packed(place, array)
                moves |= {place: move} if move else {}
            strides = placed[place][1] if place in placed else array.strides
            strides = (array.itemsize,) if place in self._flat else strides
            # Any other kernel may compute with a stride, and a constant could change how that is rounded.
            for at, step in (
                zip(self.assembly.parameters[place].strides, strides) if self.takes_any_strides else ()
            ):
                if constant or place in moves or step == array.itemsize:
                    constants[at] = step
        if not (moves or self.variant.swaps) and (kinds := self._in_plain_orders(values, placed)):
            with self.compile_errors():
                return self._loaded(self._numbas_own(self.kernel, kinds), values, placed)
        return self._loaded(self._mapped((*moves.items(),), (*constants.items(),)), values, placed)

    def launcher(self, values: Mapping[str, Any], shared: Mapping[str, Scheme], constant: bool) -> Launcher:
        (_, function, is_cooperative), passers, _ = self.laid_out(values, shared, constant)
        names, has_tuples = parameters_of(self.kernel), any(isinstance(one, tuple) for one in self._call.args)

        def launch(grid: Any, block: Any, args: Sequence[Any], shared_mem: int) -> None:
            flat = by_place(names, args).values() if has_tuples else args
            parameters = [one for passer, value in zip(passers, flat) for one in passer(value)]
            function(grid, block, parameters, shared_mem, None, is_cooperative)

        return launch

    def called(self, function: Any, launch: Launch, values: Mapping[str, Any]) -> Callable[[], None]:
        values = self._as_passed(values)
        if function is self.kernel:
            values = {place: as_numba(value) for place, value in values.items()}
        args = self._call.arguments(values)
        return lambda: function[launch.grid, launch.block, 0, launch.shared_mem](*args)

    def as_written(self, values: Mapping[str, Any]) -> _Loaded:
        if any(not values[place].flags.c_contiguous for place in self._flat):
            raise Unusable("the kernel works out the offsets of a flat buffer itself")
        try:
            kinds = self._declared(values)
        except KernelError:
            raise Unusable("the kernel's signature fixes the order of its arrays") from None
        if not self.takes_any_strides and kinds != self.kinds:
            raise Unusable("the kernel depends on the order of its arrays")
        with self.compile_errors():
            return self._loaded(self._numbas_own(self.kernel, kinds), values, {})

    def rewritten(self, rewrite: Rewrite, helper: str, options: Sequence[str]) -> Callable[..., _Loaded]:
        machine = self._linked([rewrite(self.assembly), helper], options)
        return lambda values, seen: self._loaded(
            machine, values, {place: (0, one.strides) for place, one in seen.items()}
        )

    @contextmanager
    def compile_errors(self) -> Iterator[None]:
        try:
            yield
        except (numba_part("core.errors").NumbaError, TypeError, NotImplementedError) as error:
            raise compile_failure(self.kernel, error) from None

    @cached_property
    def _analysed(self) -> tuple[Assembly, bool]:
        """A device function with explicit signatures may refuse the other types."""
        names = {name for one in Reach(self.kernel).functions for name in global_names(one.__code__)}
        free = [with_any_strides(with_aligned_records(kind)) for kind in self.kinds]
        if names.isdisjoint(_DEPENDS_ON_ORDER):
            try:
                return assembly_of(self.kernel, free, architecture()), True
            except KernelError:
                pass
        return assembly_of(self.kernel, self.kinds, architecture()), False

    def _seen(self, place: str, array: Any, spare_bits: int = 0) -> SeenArray | None:
        """How the mapped kernel sees an array."""
        if not self.takes_any_strides or place in self._flat:
            return as_dense(array)
        spans = tuple(1 << (extent - 1).bit_length() + spare_bits for extent in array.shape)
        return SeenArray(array.shape, dense_strides(spans, array.itemsize, range(array.ndim)), array.itemsize)

    def _packed(self, place: str, array: Any) -> tuple[Placement, Move | None]:
        """With the move, unless the strides say it all."""
        if obstacle := self.obstacle(place, array):
            raise packed_in_vain(place, obstacle)
        seen = self._seen(place, array)
        assert seen
        move = move_of(array, seen)
        is_told = self.takes_any_strides and not array.dtype.names and place not in self._flat
        if not (is_told and is_linear(move.offsets[0])):
            return (0, seen.strides), move
        corners = np.eye(array.ndim + 1, array.ndim, -1, int).tolist()
        first, *others = (at_indices(move.offsets[0], index, 64) * array.itemsize for index in corners)
        return (first, [other - first for other in others]), None

    def _in_plain_orders(self, values: Mapping[str, Any], placed: Mapping[str, Placement]) -> tuple[Any, ...]:
        """The types for arrays that are `placed` so, if numba has types for just those strides."""
        names = parameters_of(self.kernel)
        orders = {
            place: order_of(values[place].shape, tuple(strides), values[place].itemsize)
            for place, (_, strides) in placed.items()
        }
        has_records = any(getattr(getattr(one, "dtype", None), "names", None) for one in values.values())
        is_in_a_tuple = not orders.keys() <= {*names}
        if orders and (
            has_records or is_in_a_tuple or "A" in orders.values() or not self.kernel._can_compile
        ):
            return ()
        return tuple(
            kind.copy(layout=orders[name]) if name in orders else kind
            for name, kind in zip(names, self.kinds)
        )

    def _loaded(
        self, machine: _Machine, values: Mapping[str, Any], placed: Mapping[str, Placement]
    ) -> _Loaded:
        """The arrays that are not `placed` pass their own strides."""
        values = self._as_passed(values)
        placed = {**placed} | {place: (0, (values[place].itemsize,)) for place in self._flat}
        passers = [
            array_passer(values[place], *placed.get(place) or (0, values[place].strides))
            if isinstance(kind, numba_part("types").Array)
            else scalar_passer(kind)
            for place, kind in self._places.items()
        ]
        return _Loaded(machine, passers, [values[place] for place in self._places])

    def _as_passed(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**values} | {place: flattened(values[place]) for place in self._flat}

    def _compiled(self, moves: tuple[tuple[str, Move], ...], constants: tuple[Any, ...]) -> _Machine:
        return self._linked([moved(self.assembly, dict(moves), dict(constants))], ())

    def _linked(self, texts: Sequence[str], options: Sequence[str]) -> _Machine:
        name, most = self.assembly.kernel.name, self.kernel.targetoptions.get("max_registers")
        options = options or [f"-maxrregcount={most}"] * bool(most)
        is_cooperative = FOR_COOPERATION in self.assembly.text
        libraries = (
            [numba_part("cudadrv.libs").get_cudalib("cudadevrt", static=True)] if is_cooperative else []
        )
        if self.variant.swaps:  # any other text is our recorder, which needs the real indices
            texts = [_AXIS.sub(lambda found: found[1] + "xy"[found[2] == "x"], texts[0]), *texts[1:]]
        module = loaded_module(texts, [name], options, libraries)
        function = module.get_function(name)
        return _Machine(module, Swapped(function) if self.variant.swaps else function, is_cooperative)

    def _declared(self, values: Mapping[str, Any]) -> tuple[Any, ...]:
        """The arguments' own types, or those of the explicit signature that takes them."""
        kernel, kinds = self.kernel, tuple(map(type_of, self._call.arguments(self._as_passed(values))))
        if kernel._can_compile:
            return kinds
        signatures = [one.signature for one in kernel.overloads.values()]
        if not (found := kernel.typingctx.resolve_overload(kernel, signatures, kinds, {})):
            raise KernelError(
                f"No signature of {kernel.__name__} takes {kinds}. Pass the types that it declares."
            )
        return tuple(found.args)


def _numbas_own(dispatcher: Any, kinds: tuple[Any, ...]) -> _Machine:
    compiled = dispatcher.compile(kinds)
    module = module_of(bytes(compiled.library.get_cubin().code))
    return _Machine(module, module.get_function(compiled.entry_name), compiled.cooperative)
