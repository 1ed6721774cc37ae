"""What the hand-overs of both kinds of GPU kernel share: the block shape, and the trial of an edit."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from layoutevo.backends.gpu import runtime
from layoutevo.backends.gpu.code import Code
from layoutevo.backends.gpu.trial import GpuTrial, checkable
from layoutevo.backends.interface import Trial
from layoutevo.backends.outputs import Outputs, leaves
from layoutevo.cuda.grids import Extents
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

    def as_called(self, step: Step, plan: Plan, block: Extents, packs: bool) -> Trial: ...


def block_constant(name: str, kernel: str, launches: Sequence[Launch], block: Extents) -> str:
    """The lines that name the tuned block, or nothing if it changes none of a kernel's launches."""
    if all(one.with_block(block).block == one.block for one in launches):
        return ""
    return f"{name} = {block}  # the fastest block for {kernel}; its grid must still cover the same threads"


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


def as_given(host: Host, step: Step, block: Extents) -> Trial:
    """For a call that an edit leaves as it is, but for its block."""
    trial = host.as_called(step, {}, (), packs=False)
    trial.use_block(block)
    return trial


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
