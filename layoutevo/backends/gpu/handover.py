"""What the hand-overs of both kinds of GPU kernel share: the block shape, and the trial of an edit."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from layoutevo.backends.gpu import runtime
from layoutevo.backends.gpu.code import Code
from layoutevo.backends.gpu.trial import GpuTrial, checkable
from layoutevo.backends.gpu.variants import Variant
from layoutevo.backends.interface import Trial
from layoutevo.backends.outputs import Outputs, leaves
from layoutevo.cuda.grids import Extents, regrouped
from layoutevo.handover.functions import free_name
from layoutevo.layout import Plan
from layoutevo.packed.gpu.plain import spanned_bytes
from layoutevo.program import Launch, Program, Step

Binder = Callable[[Launch, Mapping[str, Any]], Callable[[], None]]


class Host(Protocol):
    """What a hand-over needs of the runner."""

    @property
    def program(self) -> Program: ...

    @property
    def limit(self) -> float: ...

    def code(self, step: Step) -> Code: ...

    def arguments(self, step: Step, plan: Plan) -> dict[str, Any]: ...

    @property
    def block(self) -> Extents: ...

    def variant(self, step: Step) -> Variant: ...

    def with_block_alone(self, step: Step) -> Trial: ...


class TunedBlock(NamedTuple):
    """The `constant` that holds it in a patch. `regrouping` names the function for a fixed grid."""

    constant: str
    definition: str
    regrouping: str

    @classmethod
    def of(
        cls, name: str, kernel: str, launches: Sequence[Launch], block: Extents, helpers: "Helpers"
    ) -> "TunedBlock | None":
        """None if the block changes none of a kernel's launches."""
        if all(one.with_block(block).block == one.block for one in launches):
            return None
        is_fixed = not any(one.grid_for for one in launches)
        remark = "" if is_fixed else "; its grid must still cover the same threads"
        definition = f"{name} = {block}  # the fastest block for {kernel}{remark}"
        return cls(name, definition, helpers.name_of(regrouped) if is_fixed else "")

    def launch(self, grid: str, block: str) -> str:
        """An expression for the new grid and block."""
        if self.regrouping:
            return f"{self.regrouping}({grid}, {block}, {self.constant})"
        return f"grid_for({self.constant}), {self.constant}"


class Helpers:
    """Small functions of ours that one file's patch has as they are."""

    def __init__(self, taken: Collection[str]) -> None:
        self._taken, self._names = taken, dict[Any, str]()
        self._unwritten: list[str] = []

    def name_of(self, function: Any) -> str:
        if function not in self._names:
            name = self._names[function] = free_name(function.__name__, self._taken)
            self._unwritten.append(_without_annotations(function).replace(function.__name__, name, 1))
        return self._names[function]

    def new_texts(self) -> list[str]:
        """The definitions that were not yet handed out."""
        texts, self._unwritten = self._unwritten, []
        return texts


def _without_annotations(function: Any) -> str:
    """The user's file may not know their names."""
    body = inspect.getsource(function).rstrip().partition("\n")[2]
    parameters = [
        str(one.replace(annotation=one.empty)) for one in inspect.signature(function).parameters.values()
    ]
    return f"def {function.__name__}({', '.join(parameters)}):\n{body}"


class Packed(NamedTuple):
    """`value` is what the edit's function returned. `restore` is the one that writes it back into `plain`."""

    value: Any
    storages: Sequence[Any]
    plain: Any
    restore: Callable[[Any], Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.plain.shape

    def unpack(self) -> Any:
        self.restore(self.plain)
        return checkable(self.plain)


class EditedTrial(GpuTrial):
    """`bind` makes a launch of the edited text, from the arguments as that takes them."""

    def __init__(
        self, bind: Binder, code: Code, arguments: dict[str, Any], block: Extents, limit: float
    ) -> None:
        values = {name: one.value if isinstance(one, Packed) else one for name, one in arguments.items()}
        launches = [one.with_block(block) for one in code.launches]
        super().__init__(_Entries(bind, values), launches, arguments, limit, code.is_repeatable)
        self._compile([name for name in arguments if code.is_written(name)])

    def _compile(self, written: Collection[str]) -> None:
        """The first launch of each kernel compiles it, and is undone."""
        saved = [(storage, storage.copy()) for storage in self.storages(written)]
        for launch in {one.name: one for one in self._launches}.values():
            runtime.elapsed(self._loaded.bound(launch))
        for storage, values in saved:
            storage[...] = values

    def outputs(self) -> Outputs:
        plain = leaves({name: one for name, one in self.arguments.items() if not isinstance(one, Packed)})
        packed = {name: one for name, one in self.arguments.items() if isinstance(one, Packed)}
        return Outputs({name: checkable(one) for name, one in plain.items()} | packed)

    def storages(self, outputs: Collection[str]) -> list[Any]:
        arrays = [self.arguments[name] for name in outputs]
        parts = [part for one in arrays for part in (one.storages if isinstance(one, Packed) else [one])]
        return [*map(spanned_bytes, parts)]


class _Entries(NamedTuple):
    bind: Binder
    values: Mapping[str, Any]

    def take_state(self) -> None:
        """The edited kernels keep their own variables."""

    def bound(self, launch: Launch) -> Callable[[], None]:
        return self.bind(launch, {**self.values, **launch.values})
