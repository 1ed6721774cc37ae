"""A numba.cuda kernel for arguments of some types, on arrays of any layout.

It is compiled once, as if its arrays could have any strides. A strided layout then only passes its own. Any
other passes made-up strides, which keep each index in bits of its own, and the PTX is mapped to it.
Where all arrays lie in C or F order, it is numba's own code for such arrays, as a fix by hand would have it.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from layoutevo.backends.gpu.accessors import as_dense, move_of, shared_move
from layoutevo.backends.gpu.numba_cuda.argument_types import (
    array_passer,
    by_place,
    numba_part,
    scalar_passer,
    with_aligned_records,
    with_any_strides,
)
from layoutevo.backends.gpu.numba_cuda.assembly import (
    assembly_of,
    compile_failure,
    functions_reached,
    parameters_of,
)
from layoutevo.backends.gpu.ptx.arithmetic import SeenArray, at_indices
from layoutevo.backends.gpu.ptx.assembly import Assembly, Hindrance, packed_in_vain
from layoutevo.backends.gpu.ptx.mapping import Move, is_linear, moved
from layoutevo.backends.gpu.ptx.reach import FOR_COOPERATION
from layoutevo.cuda.library import architecture, loaded_module, module_of
from layoutevo.errors import InputError, KernelError
from layoutevo.layout.scheme import Scheme
from layoutevo.layout.strides import dense_strides, order_of
from layoutevo.packed.clones import DEPENDS_ON_ORDER, global_names
from layoutevo.packed.gpu.methods import OnDevice

_MODULES_KEPT = 64
_GAPS = Hindrance("it is a view with gaps, in a kernel that depends on the order of its arrays", "", True)


class Ready(NamedTuple):
    """A kernel on the device, for arguments of some shapes and layouts. `passers` give their parameters."""

    module: Any
    function: Any
    passers: Mapping[str, Callable[[Any], Sequence[Any]]]
    is_cooperative: bool

    def parameters(self, values: Mapping[str, Any]) -> list[Any]:
        return [one for place, passer in self.passers.items() for one in passer(values[place])]

    def launch(
        self, parameters: list[Any], grid: tuple[int, ...], block: tuple[int, ...], shared_mem: int
    ) -> None:
        self.function(grid, block, parameters, shared_mem, None, self.is_cooperative)


class NumbaCode:
    """Its methods take the arguments by place, with every array a CuPy array or a packed one."""

    def __init__(self, dispatcher: Any, kinds: Sequence[Any]) -> None:
        if dispatcher.targetoptions.get("debug") or dispatcher.targetoptions.get("extensions"):
            raise InputError(
                f"The kernel {dispatcher.__name__} has debug=True or extensions, which cannot be carried "
                "into other layouts. Leave that option out."
            )
        self.dispatcher, self.kinds = dispatcher, _declared(dispatcher, tuple(kinds))
        self._places = by_place(parameters_of(dispatcher), self.kinds)
        self._with_kinds = cache(partial(NumbaCode, dispatcher))
        self._module_for = lru_cache(_MODULES_KEPT)(self._compiled)

    @property
    def assembly(self) -> Assembly:
        return self._analysed[0]

    @property
    def takes_any_strides(self) -> bool:
        return self._analysed[1]

    def hindrance(self, place: str, array: Any) -> Hindrance | None:
        return self.assembly.hindrances.get(place) or (None if self.seen(array) else _GAPS)

    def seen(self, array: Any, spare_bits: int = 0) -> SeenArray | None:
        """How the mapped kernel sees an array."""
        if not self.takes_any_strides:
            return as_dense(array)
        spans = tuple(1 << (extent - 1).bit_length() + spare_bits for extent in array.shape)
        return SeenArray(array.shape, dense_strides(spans, array.itemsize, range(array.ndim)), array.itemsize)

    def as_written(self, values: Mapping[str, Any]) -> Ready:
        """numba's own machine code, on plain arrays."""
        return Ready(*self._original, self._passers(values, {}), self._is_cooperative)

    def laid_out(self, values: Mapping[str, Any], shared: Mapping[str, Scheme], constant: bool) -> Ready:
        """With `constant`, the code is for these strides alone. So it is for an array that is mapped."""
        moves = {place: shared_move(self.assembly.shared[place], one) for place, one in shared.items()}
        given: dict[str, tuple[int, Sequence[int]]] = {}
        constants: dict[int, int] = {}
        for place, parameter in self.assembly.parameters.items():
            if not parameter.strides:
                continue
            array = values[place]
            if isinstance(array, OnDevice):
                given[place], move = self._packed(place, array)
                moves |= {place: move} if move else {}
            strides = given[place][1] if place in given else array.strides
            known = [(at, step) for at, step in zip(parameter.strides, strides)]
            constants |= {
                at: step for at, step in known if constant or place in moves or step == array.itemsize
            }
        if not self.takes_any_strides:  # it may compute with a stride, which a constant could round otherwise
            constants = {}
        if not moves and (plain := self._for_plain_orders(values, given)):
            return Ready(*plain._original, self._passers(values, given), self._is_cooperative)
        module, function = self._module_for((*moves.items(),), (*constants.items(),))
        return Ready(module, function, self._passers(values, given), self._is_cooperative)

    def rewritten(self, texts: Sequence[str], options: Sequence[str]) -> Callable[..., Ready]:
        """What readies the kernel of some other PTX, for arguments of which some are seen in another way."""
        module, function = self._linked(texts, options)

        def ready(values: Mapping[str, Any], seen: Mapping[str, SeenArray]) -> Ready:
            given = {name: (0, one.strides) for name, one in seen.items()}
            return Ready(module, function, self._passers(values, given), self._is_cooperative)

        return ready

    @cached_property
    def _analysed(self) -> tuple[Assembly, bool]:
        """A device function with explicit signatures may refuse the other types."""
        names = {name for one in functions_reached(self.dispatcher) for name in global_names(one.__code__)}
        free = [with_any_strides(with_aligned_records(kind)) for kind in self.kinds]
        if names.isdisjoint(DEPENDS_ON_ORDER):
            try:
                return assembly_of(self.dispatcher, free, architecture()), True
            except KernelError:
                pass
        return assembly_of(self.dispatcher, self.kinds, architecture()), False

    @cached_property
    def _kernel(self) -> Any:
        try:
            return self.dispatcher.compile(self.kinds)
        except (numba_part("core.errors").NumbaError, TypeError, NotImplementedError) as error:
            raise compile_failure(self.dispatcher, error) from None

    @cached_property
    def _original(self) -> tuple[Any, Any]:
        module = module_of(bytes(self._kernel.library.get_cubin().code))
        return module, module.get_function(self._kernel.entry_name)

    @cached_property
    def _is_cooperative(self) -> bool:
        if "_analysed" in vars(self):
            return FOR_COOPERATION in self.assembly.text
        return self._kernel.cooperative

    def _packed(self, place: str, array: Any) -> tuple[tuple[int, Sequence[int]], Move | None]:
        """The first byte in its storage and the strides to pass, and the move if those do not say it all."""
        if hindrance := self.hindrance(place, array):
            raise packed_in_vain(place, hindrance)
        seen = self.seen(array)
        assert seen
        move = move_of(array, seen)
        if array.dtype.names or not self.takes_any_strides or not is_linear(move.offsets[0]):
            return (0, seen.strides), move
        corners = np.eye(array.ndim + 1, array.ndim, -1, int).tolist()
        first, *others = (at_indices(move.offsets[0], index, 64) * array.itemsize for index in corners)
        return (first, [other - first for other in others]), None

    def _for_plain_orders(self, values: Mapping[str, Any], given: Mapping[str, Any]) -> "NumbaCode | None":
        """The kernel for arrays of the `given` strides, if numba has a type for just those."""
        names = parameters_of(self.dispatcher)
        orders = {
            place: order_of(values[place].shape, tuple(strides), values[place].itemsize)
            for place, (_, strides) in given.items()
        }
        has_records = any(getattr(getattr(one, "dtype", None), "names", None) for one in values.values())
        is_in_a_tuple = not orders.keys() <= {*names}
        if has_records or is_in_a_tuple or "A" in orders.values() or not self.dispatcher._can_compile:
            return None
        kinds = tuple(
            kind.copy(layout=orders[name]) if name in orders else kind
            for name, kind in zip(names, self.kinds)
        )
        return self._with_kinds(kinds)

    def _passers(self, values: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """`given` has the first byte and the strides of the arrays that do not pass their own."""
        return {
            place: array_passer(values[place], *given.get(place) or (0, values[place].strides))
            if isinstance(kind, numba_part("types").Array)
            else scalar_passer(kind)
            for place, kind in self._places.items()
        }

    def _compiled(self, moves: tuple[tuple[str, Move], ...], constants: tuple[Any, ...]) -> tuple[Any, Any]:
        return self._linked([moved(self.assembly, dict(moves), dict(constants))], ())

    def _linked(self, texts: Sequence[str], options: Sequence[str]) -> tuple[Any, Any]:
        name, most = self.assembly.kernel.name, self.dispatcher.targetoptions.get("max_registers")
        options = options or [f"-maxrregcount={most}"] * bool(most)
        find = numba_part("cudadrv.libs").get_cudalib
        libraries = [find("cudadevrt", static=True)] if FOR_COOPERATION in self.assembly.text else []
        module = loaded_module(texts, [name], options, libraries)
        return module, module.get_function(name)


def _declared(dispatcher: Any, kinds: tuple[Any, ...]) -> tuple[Any, ...]:
    """The types themselves, or those of the explicit signature that takes them."""
    if len(kinds) != len(names := parameters_of(dispatcher)):
        raise InputError(
            f"The kernel {dispatcher.__name__}({', '.join(names)}) takes {len(names)} arguments, "
            f"not {len(kinds)}. Pass one for each."
        )
    if dispatcher._can_compile:
        return kinds
    signatures = [kernel.signature for kernel in dispatcher.overloads.values()]
    if not (found := dispatcher.typingctx.resolve_overload(dispatcher, signatures, kinds, {})):
        raise KernelError(
            f"No signature of {dispatcher.__name__} takes {kinds}. Pass the types that it declares."
        )
    return tuple(found.args)
