"""Patching and running small scripts within this process, with kernels that stay Python and a forced plan."""

import contextlib
import io
import pickle
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, ClassVar
from unittest import mock

import numba
import numpy as np

from layoutevo.backends.numpy import tape as tapes
from layoutevo.backends.numpy.tape import Tape
from layoutevo.backends.numpy.watching import watch_numpy
from layoutevo.handover.edit import NoEdit
from layoutevo.handover.forms import forms_for
from layoutevo.layout import Layout
from layoutevo.program import Buffer, Program, Step
from layoutevo.records import decode
from layoutevo.script.first_run import FirstRun
from layoutevo.script.flow.files import Files
from layoutevo.script.launch import is_own
from layoutevo.script.locations import homes_of
from layoutevo.script.numpy_lines import homes_of_lines, lines_of
from layoutevo.script.observer import Observer
from layoutevo.script.packing import with_edited_kernels
from layoutevo.script.patching import with_strides
from layoutevo.script.runs import Outcome, Script

KERNELS = """\
import os, pickle, sys
import numpy as np
from numba import njit

@njit
def trickle(water):
    for j in range(water.shape[1]):
        for i in range(1, water.shape[0]):
            water[i, j] = 0.5 * water[i, j] + 0.49 * water[i - 1, j]

@njit
def blend(old, new):
    for j in range(old.shape[1]):
        for i in range(1, old.shape[0]):
            new[i, j] = 0.5 * old[i, j] + 0.49 * old[i - 1, j]

"""
SHAPE = (9, 11)  # the least at which NumPy's sums along either axis round by the order


class Kernel:
    """Stands in for a dispatcher, and tells `hear` of each call."""

    hear: ClassVar[Callable[..., None] | None] = None
    targetoptions: ClassVar[dict[str, Any]] = {}
    signatures, _can_compile = (), True

    def __init__(self, function: Callable[..., Any]) -> None:
        self.py_func, self.__module__ = function, function.__module__
        self.__name__, self.__qualname__ = function.__name__, function.__qualname__

    def __call__(self, *args: Any) -> Any:
        returned = self.py_func(*args)
        if Kernel.hear:
            Kernel.hear(self, args, sys._getframe(1))
        return returned


def _njit(function: Any = None, **_: Any) -> Kernel | type[Kernel]:
    return Kernel(function) if callable(function) else Kernel


def _is_records(value: Any) -> bool:
    return isinstance(value, np.ndarray) and bool(value.dtype.names)


def _inputs(folder: Path) -> None:
    field = np.random.default_rng(7).random(SHAPE) ** 9
    np.save(folder / "in.npy", field)
    np.save(folder / "columns.npy", np.asfortranarray(field))
    np.savez(folder / "in.npz", u=field)
    for name, value in {"in.pkl": field, "state.pkl": {"u": field, "v": field, "dt": 0.5}}.items():
        (folder / name).write_bytes(pickle.dumps(value))


def _content(path: Path) -> Any:
    """An `.npz` file has the time at which it was written."""
    if path.suffix != ".npz":
        return path.read_bytes()
    with np.load(path) as arrays:
        return {name: (one.tobytes("A"), one.strides) for name, one in arrays.items()}


def run(
    files: dict[str, str],
    *words: str,
    then: Callable[[Path, str | None], Any] | None = None,
    tape: Tape | None = None,
) -> Any:
    """What `main.py` prints, raises and leaves. `then` is called with the folder before that is removed."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, printed, raised = Path(name).resolve(), io.StringIO(), None
        _inputs(folder)
        for file, text in files.items():
            stack.callback(sys.modules.pop, Path(file).stem, None)
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_text(text)
        main = ModuleType("__main__")
        with (
            contextlib.chdir(folder),
            contextlib.redirect_stdout(printed),
            warnings.catch_warnings(action="ignore"),
            mock.patch.object(numba, "njit", _njit),
            mock.patch.multiple(
                sys, argv=["main.py", *words], path=[name, *sys.path], dont_write_bytecode=True
            ),
            watch_numpy(tape, lambda file: is_own(file, folder)) if tape else contextlib.nullcontext(),
            np.printoptions(floatmode="unique", precision=None),
        ):
            stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
            sys.modules["__main__"] = main
            try:
                exec(compile(files["main.py"], str(folder / "main.py"), "exec"), vars(main))
            except Exception as error:
                raised = type(error).__name__
        left = {path.name: _content(path) for path in folder.glob("*.*") if path.suffix != ".py"}
        return then(folder, raised) if then else (printed.getvalue(), raised, left)


def patched(files: dict[str, str], layout: str = "F") -> dict[str, str]:
    """The files with a patch for the arrays that the kernels get without arguments. May raise `NoEdit`."""
    observer, steps = Observer(0), {}

    def hear(kernel: Kernel, args: tuple[Any, ...], caller: FrameType) -> None:
        observer.called(1, kernel, args, {}, None, caller)
        names = kernel.py_func.__code__.co_varnames
        buffers = {
            name: Buffer.of(one) for name, one in zip(names, args) if np.ndim(one) > 1 or _is_records(one)
        }
        steps[kernel.__name__] = Step(
            kernel.__name__, kernel, (), dict, dict, arrays={n: n for n in buffers}, buffers=buffers
        )

    def edit(folder: Path, raised: str | None) -> dict[str, str]:
        assert not raised, raised
        program = Program(tuple(steps.values()), "numba_cpu", "cpu")
        homes = homes_of(program, decode(Outcome, observer.report()), Script(folder / "main.py"))
        plan = {name: Layout.parse(layout, one.shape) for name, one in program.buffers.items()}
        if all(one.strides for one in plan.values()):
            found = with_strides(homes, plan, program.buffers)
        else:
            found = with_edited_kernels(homes, plan, program.buffers, next(forms_for(plan)))
        return files | {path.name: content.decode() for path, content in found.files.items()}

    with mock.patch.object(Kernel, "hear", hear):
        return run(files, then=edit)


def lines_patched(files: dict[str, str], layout: str = "F", may_round: bool = False) -> dict[str, str]:
    """The files with a patch for the first array that NumPy works on. May raise `NoEdit`."""
    captured = FirstRun()

    def edit(folder: Path, raised: str | None) -> dict[str, str]:
        assert not raised, raised
        script = Script(folder / "main.py")
        program, sources = lines_of(captured, script), Files(script)
        assert program, "no NumPy line was seen"
        homes, sources.may_round = homes_of_lines(program, sources), may_round
        name, buffer = next((name, one) for name, one in program.buffers.items() if len(one.shape) > 1)
        if name in homes.obstacles:
            raise NoEdit("it has no birthplace", homes.obstacles[name] or "main.py:1")
        found = with_strides(homes, {name: Layout.parse(layout, buffer.shape)}, program.buffers)
        return files | {path.name: content.decode() for path, content in found.files.items()}

    with (
        mock.patch.object(tapes, "SMALLEST_BYTES", 256),
        mock.patch("layoutevo.backends.numpy.replay._COLD_SHARE", 0),
    ):
        return run(files, then=edit, tape=captured.tape)
