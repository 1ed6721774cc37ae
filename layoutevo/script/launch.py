"""Runs a script as `python SCRIPT` would, with the changes that a proof needs. Its argument is a JSON file.

A timed run must be what the user will run, so this imports layoutevo only for a run that is observed or
stopped early.
"""

import atexit
import json
import os
import random
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_INSTALLED = {"site-packages", "dist-packages"}
_MOST_IGNORED_STOPS = 3


def is_own(file: str, folder: Path) -> bool:
    """Whether a file belongs to the program in a folder, and not to a library that is installed there."""
    path = Path(file).resolve()
    is_inside = path.is_relative_to(folder) and not _INSTALLED & {*path.relative_to(folder).parts}
    return is_inside and path.suffix == ".py" and path.is_file()


def run_as_main(script: str, args: list[str]) -> None:
    main, loader = ModuleType("__main__"), SourceFileLoader("__main__", script)
    vars(main).update(__file__=script, __loader__=loader)
    sys.modules["__main__"], sys.argv = main, [script, *args]
    sys.path.insert(0, os.path.dirname(script))
    exec(loader.get_code("__main__"), vars(main))  # type: ignore[arg-type]


def load_own_files_with(folder: Path, compiled: Callable[[str], CodeType]) -> None:
    """The files stay as they are, and get no `__pycache__`."""
    usual = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        return compiled(loader.path) if is_own(loader.path, folder) else usual(loader, name)

    SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]


def _after_import(name: str, work: Callable[[Any], None]) -> None:
    """A script may set variables of the environment that must come before NumPy and numba do."""
    usual = SourceFileLoader.exec_module

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        usual(loader, module)
        if name in (module.__name__, module.__name__.removeprefix("numba_cuda.")):
            work(module)

    if name in sys.modules:
        work(sys.modules[name])
    else:
        SourceFileLoader.exec_module = exec_module  # type: ignore[assignment, method-assign]


def _seed(seed: int) -> None:
    """A script that leaves its random numbers to chance then does the same work in each run."""

    def in_numpy(generators: Any) -> None:
        generators.seed(seed)
        generators.bit_generator.randbits = random.Random(seed).getrandbits

    def in_numba(numba: Any) -> None:
        for state in (numba._helperlib.rnd_get_np_state_ptr(), numba._helperlib.rnd_get_py_state_ptr()):
            numba._helperlib.rnd_seed(state, seed)

    random.seed(seed)
    _after_import("numpy.random", in_numpy)
    _after_import("numba", in_numba)


def _interceptor(
    spec: dict[str, Any], observer: Any
) -> Callable[[Any, Callable[[], Any], Any, Any, Any], Any]:
    """What hands the program's numba calls to the observer, and ends it after as many as were captured."""
    from layoutevo.capturing.kernels import is_the_programs

    count, counts = 0, cache(is_the_programs)

    def intercepted(dispatcher: Any, call: Callable[[], Any], args: Any, kwargs: Any, caller: Any) -> Any:
        nonlocal count
        if not counts(dispatcher):
            return call()
        count += 1
        if spec["stops"] and count > spec["calls"]:
            if count > spec["calls"] + _MOST_IGNORED_STOPS:
                sys.stdout.flush()
                os._exit(0)
            raise SystemExit(0)
        returned = call()
        if observer:
            observer.called(count, dispatcher, args, kwargs, returned, caller)
        return returned

    return intercepted


def _intercept(intercepted: Callable[..., Any], kind: str, name: str, parts: Any, module: Any) -> None:
    """Wrap a method. `parts` gives the kernel, its arguments and its keywords from the method's own."""
    if not hasattr(module, kind):
        return
    usual = getattr(getattr(module, kind), name)

    def method(*args: Any, **kwargs: Any) -> Any:
        kernel, *given = parts(args, kwargs)
        caller: Any = sys._getframe(1)
        while caller.f_globals.get("__name__", "").startswith(("numba.cuda", "numba_cuda")):
            caller = caller.f_back
        return intercepted(kernel, partial(usual, *args, **kwargs), *given, caller)

    setattr(getattr(module, kind), name, method)


def _intercept_numba(spec: dict[str, Any], observer: Any) -> None:
    """An export launches packed arrays by itself, and so has a method of its own to wrap."""
    intercepted = _interceptor(spec, observer)
    for module, kind, name, parts in (
        (
            "numba.core.registry",
            "CPUDispatcher",
            "__call__",
            lambda args, kwargs: (args[0], args[1:], kwargs),
        ),
        ("numba.cuda.dispatcher", "CUDADispatcher", "call", lambda args, _: (args[0], args[1], {})),
        (spec["export"], "NumbaWrapped", "run_laid_out", lambda args, _: (args[0].kernel, args[1], {})),
    ):
        _after_import(module, partial(_intercept, intercepted, kind, name, parts))


def _note_written_files(written: set[str]) -> None:
    def hear(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(args[0], int) and args[2] & (os.O_WRONLY | os.O_RDWR):
            written.add(os.path.abspath(os.fsdecode(args[0])))

    sys.addaudithook(hear)


def _main(spec: dict[str, Any]) -> None:
    folder, observer, written = Path(spec["script"]).parent, None, set[str]()
    if spec["observed"]:
        from layoutevo.script.observer import Observer

        observer = Observer(spec["calls"], spec["jitted"])

    def compiled(file: str) -> CodeType:
        file = spec["patched"].get(str(Path(file).resolve()), file)
        source = Path(file).read_bytes()
        tree = observer.births.instrumented(source, file) if observer and spec["locates"] else source
        return compile(tree, file, "exec", dont_inherit=True)

    def report() -> None:
        if os.getpid() == process:
            found = {"written": sorted(written)} | (observer.report() if observer else {})
            Path(spec["report"]).write_text(json.dumps(found))

    def leave(status: int, usual: Callable[[int], None] = os._exit) -> None:
        report()
        usual(status)

    process, os._exit = os.getpid(), leave  # type: ignore[assignment]
    atexit.register(report)
    load_own_files_with(folder, compiled)
    _seed(spec["seed"])
    _note_written_files(written)
    if observer or spec["stops"]:
        _intercept_numba(spec, observer)
    sys.path[:0] = spec["search_path"]
    run_as_main(spec["script"], spec["args"])


if __name__ == "__main__":
    _main(json.loads(Path(sys.argv[1]).read_text()))
