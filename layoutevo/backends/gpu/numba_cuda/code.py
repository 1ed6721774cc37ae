"""A numba.cuda kernel as the runner sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from layoutevo.backends.gpu.code import Code, Loaded, Rewrite, SourceEdit
from layoutevo.backends.gpu.numba_cuda.argument_types import put_together, type_of
from layoutevo.backends.gpu.numba_cuda.assembly import parameters_of
from layoutevo.backends.gpu.numba_cuda.compiled import NumbaCode, Ready
from layoutevo.backends.gpu.numba_cuda.shared import edited_kernel, source_edit
from layoutevo.backends.gpu.ptx.arithmetic import SeenArray
from layoutevo.backends.gpu.ptx.assembly import Hindrance
from layoutevo.backends.interface import Unusable
from layoutevo.errors import KernelError
from layoutevo.layout import Plan
from layoutevo.layout.scheme import Scheme
from layoutevo.packed.gpu.methods import OnDevice
from layoutevo.program import Launch

_SPARE_BITS = 2  # above each index of a traced array, so that one past its axis cannot pass for another


@dataclass(frozen=True)
class NumbaLaunch:
    """`args` show how the places form tuples."""

    dispatcher: Any
    launch: Launch
    args: tuple[Any, ...]


class _Loaded(NamedTuple):
    ready: Ready
    values: Mapping[str, Any]

    @property
    def module(self) -> Any:
        return self.ready.module

    def take_state(self) -> None:
        """numba's kernels have no variables of their own."""

    def bound(self, launch: Launch) -> Callable[[], None]:
        return partial(
            self.ready.launch,
            self.ready.parameters(self.values),
            launch.grid,
            launch.block,
            launch.shared_mem,
        )


class NumbaCudaCode(Code):
    def __init__(self, call: NumbaLaunch, values: Mapping[str, Any]) -> None:
        self._call, self.launches, self._dispatcher = call, (call.launch,), call.dispatcher
        self._code_for, self._edited = cache(NumbaCode), cache(partial(edited_kernel, call.dispatcher))
        self._code = self._code_for(call.dispatcher, self._kinds(values))
        self.assemblies, self.shared = [self._code.assembly], self._code.assembly.shared

    @property
    def may_round(self) -> bool:
        return bool(self._dispatcher.targetoptions.get("fastmath"))

    def hindrance(self, place: str, array: Any) -> Hindrance | None:
        return (
            self._code.assembly.hindrances.get(place) if array is None else self._code.hindrance(place, array)
        )

    def watchable(self, place: str, array: Any) -> SeenArray | None:
        hindrance = self.hindrance(place, array)
        return None if hindrance and hindrance.escapes else self._code.seen(array, _SPARE_BITS)

    def laid_out(self, values: Mapping[str, Any], shared: Mapping[str, Scheme], constant: bool) -> Loaded:
        """With nothing changed, it is numba's own machine code."""
        if shared or any(isinstance(value, OnDevice) for value in values.values()):
            return _Loaded(self._code.laid_out(values, shared, constant), values)
        return _Loaded(self._code.as_written(values), values)

    def as_written(self, values: Mapping[str, Any], shared: Plan) -> Loaded:
        kinds = self._kinds(values)
        if not self._code.takes_any_strides and kinds != self._code.kinds:
            raise Unusable("not possible, since the kernel depends on the order of its arrays")
        try:
            code = self._code_for(self._dispatcher, kinds)
        except KernelError:
            raise Unusable(
                "not possible, since the kernel's signature fixes the order of its arrays"
            ) from None
        code = self._code_for(self._edited(self.edit(shared)), code.kinds) if shared else code
        return _Loaded(code.as_written(values), values)

    def edit(self, shared: Plan) -> SourceEdit:
        return source_edit(self._dispatcher.py_func, self.shared, shared)

    def rewritten(self, rewrite: Rewrite, helper: str, options: Sequence[str]) -> Callable[..., Loaded]:
        ready = self._code.rewritten([rewrite(self._code.assembly), helper], options)
        return lambda values, seen: _Loaded(ready(values, seen), values)

    def _kinds(self, values: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(map(type_of, put_together(parameters_of(self._dispatcher), self._call.args, values)))
