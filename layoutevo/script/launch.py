"""Runs a script as `python SCRIPT` would, with the changes that a proof needs.

A run's folder has a copy of this file as `sitecustomize.py`, beside the run's settings. Python imports that
into every process of the script, workers too, and the first process also runs it as its main program.
A timed run must be what the user will run, so it imports only a few small modules of layoutevo.
"""

import _io
import atexit
import errno
import io
import json
import os
import random
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

MODULE, SPEC_FILE, REPORT_FILE = "sitecustomize", "spec.json", "report.json"
_INSTALLED = {"site-packages", "dist-packages"}
_MOST_IGNORED_STOPS = 3


def is_own(file: str, folder: Path) -> bool:
    """Whether a file belongs to the program in a folder, and not to a library that is installed there.

    A notebook's text lies in the scratch folder.
    """
    path = Path(file).resolve()
    is_inside = path.is_relative_to(folder) and not _INSTALLED & {*path.relative_to(folder).parts}
    return (is_inside or path.suffix == ".ipynb") and os.path.isfile(path)


def run_as_main(script: str, args: list[str], module: str, notebook_folder: str) -> None:
    main, loader = ModuleType("__main__"), SourceFileLoader("__main__", script)
    sys.modules["__main__"], sys.argv = main, [script, *args]
    # pytest would load its own rewriting of a test's file, and hide what the test prints from the proof.
    os.environ["PYTEST_ADDOPTS"] = f"{os.getenv('PYTEST_ADDOPTS', '')} --assert=plain --capture=no"
    if notebook_folder:
        import_module("layoutevo.script.notebooks").run_cells(script, notebook_folder, main)
    elif module:
        sys.path.insert(0, os.getcwd())
        import_module("runpy")._run_module_as_main(module)
    else:
        vars(main).update(__file__=script, __loader__=loader)
        sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
        exec(loader.source_to_code(loader.get_data(script), script), vars(main))


def rename_across_mounts() -> None:
    """Overlays part one disk into several mounts, and refuse to rename a folder or another user's file."""

    def rename(usual: Callable[..., None], src: Any, dst: Any, **folders: Any) -> None:
        try:
            return usual(src, dst, **folders)
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EOVERFLOW) or any(folders.values()):
                raise
        source, draft = (
            os.path.abspath(os.fsdecode(src)),
            f"{os.path.abspath(os.fsdecode(dst))}.{os.getpid()}~",
        )
        is_folder = os.path.isdir(source) and not os.path.islink(source)
        remove: Any = shutil.rmtree if is_folder else os.remove
        if is_folder:
            shutil.copytree(source, draft, symlinks=True)
        else:
            shutil.copy2(source, draft, follow_symlinks=False)
        try:
            usual(draft, dst)
        except OSError:
            remove(draft)
            raise
        return remove(source)

    os.rename, os.replace = partial(rename, os.rename), partial(rename, os.replace)


def _load_edited_files(edited: Mapping[str, str]) -> None:
    """Each file that a patch edits is read from the path given for it, and never from a `.pyc` file.

    The original's runs compile those files too. The paths differ only for a patch that runs in place.
    """
    usual_stats, usual_open = SourceFileLoader.path_stats, io.open_code

    def path_stats(loader: SourceFileLoader, path: str) -> Any:
        if os.path.realpath(path) in edited:
            raise OSError
        return usual_stats(loader, path)

    SourceFileLoader.path_stats = path_stats  # type: ignore[assignment, method-assign]
    if any(path != other for path, other in edited.items()):
        io.open_code = _io.open_code = lambda path: usual_open(edited.get(os.path.realpath(path), path))


def _brief_warning(message: Any, category: type, *_: Any, **__: Any) -> str:
    """A patch moves and edits the line that a warning shows. numba's come only while it compiles."""
    return "" if category.__module__.startswith("numba") else f"{category.__name__}: {message}\n"


def _prepare_process(spec: dict[str, Any]) -> None:
    def keep_to_our_cache(config: Any) -> None:
        os.environ["NUMBA_CACHE_DIR"] = spec["numba_cache"]
        config.reload_config()

    _load_edited_files(spec["edited"])
    _after_import("numba.core.config", keep_to_our_cache)
    warnings.formatwarning = _brief_warning
    if not spec["in_place"]:
        rename_across_mounts()
    if (slowdown := spec["slowdown"]) > 1:  # the pauses of a slowed run do not show on this clock
        time.process_time = partial(lambda usual: slowdown * usual(), time.process_time)


def _after_import(name: str, work: Callable[[Any], object]) -> None:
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


def _pause_for_libraries(clock: Any, folder: Path) -> None:
    """The program's own modules may do its work as they are imported."""
    usual = SourceFileLoader.exec_module

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        if clock.is_paused or is_own(loader.path, folder):
            return usual(loader, module)
        clock.pause(True)
        try:
            return usual(loader, module)
        finally:
            clock.pause(False)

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
    os.environ.setdefault("CUPY_SEED", str(seed))
    _after_import("numpy.random", in_numpy)
    _after_import("numba", in_numba)


def _interceptor(
    spec: dict[str, Any], observer: Any, clock: Any
) -> Callable[[Any, Callable[[], Any], Any, Any, Any], Any]:
    """What hands the program's numba calls to the observer, and ends it after as many as were captured."""
    from layoutevo.capturing.kernels import is_the_programs, kernel_called

    count = 0

    @cache
    def counts(dispatcher: Any) -> bool:
        return is_the_programs(dispatcher) and dispatcher.py_func.__name__ not in spec["uncounted"]

    def intercepted(dispatcher: Any, call: Callable[[], Any], args: Any, kwargs: Any, caller: Any) -> Any:
        nonlocal count
        dispatcher, args = kernel_called(dispatcher, args)
        if not counts(dispatcher):
            return call()
        count += 1
        if spec["stops"] and count > spec["calls"]:
            if count > spec["calls"] + _MOST_IGNORED_STOPS:
                sys.stdout.flush()
                os._exit(0)
            raise SystemExit(0)
        clock.calling(count)
        returned = call()
        if observer:
            start = time.perf_counter()
            observer.called(count, dispatcher, args, kwargs, returned, caller)
            clock.set_aside += time.perf_counter() - start
        return returned

    return intercepted


def _intercept(intercepted: Callable[..., Any], kind: str, name: str, parts: Any, module: Any) -> None:
    """Wrap a method. `parts` gives the kernel, its arguments and its keywords from the method's own."""
    if not hasattr(module, kind):
        return
    usual = getattr(getattr(module, kind), name)

    def method(*args: Any, **kwargs: Any) -> Any:
        if not (found := parts(args, kwargs)):
            return usual(*args, **kwargs)
        kernel, *given = found
        caller: Any = sys._getframe(1)
        while caller.f_globals.get("__name__", "").startswith(
            ("numba.cuda", "numba_cuda", "numba.experimental")
        ):
            caller = caller.f_back
        return intercepted(kernel, partial(usual, *args, **kwargs), *given, caller)

    setattr(getattr(module, kind), name, method)


def _intercept_kernels(spec: dict[str, Any], observer: Any, clock: Any) -> None:
    from layoutevo.capturing.kernels import LOOPED_CLASSES, looped_call
    from layoutevo.capturing.raw_kernels import listen

    def looped(args: Any, kwargs: Any) -> Any:
        found = looped_call(args[0], args[1:], kwargs)
        return found and (found[0], (), found[1])

    intercepted = _interceptor(spec, observer, clock)
    entries: list[tuple[str, str, str, Callable[[Any, Any], Any]]] = [
        (
            "numba.core.registry",
            "CPUDispatcher",
            "__call__",
            lambda args, kwargs: (args[0], args[1:], kwargs),
        ),
        ("numba.cuda.dispatcher", "CUDADispatcher", "call", lambda args, _: (args[0], args[1], {})),
        *((module, kind, "__call__", looped) for module, kind in LOOPED_CLASSES.items()),
    ]
    for module, kind, name, parts in entries:
        _after_import(module, partial(_intercept, intercepted, kind, name, parts))

    def launched(kernel: Any, launch: Callable[[], None], args: Any, settings: Any) -> None:
        intercepted(kernel, launch, args, {}, sys._getframe(2))

    _after_import("cupy", lambda cupy: listen(cupy, launched))


def _note_written_files(written: set[str]) -> None:
    def hear(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(args[0], int) and args[2] & (os.O_WRONLY | os.O_RDWR):
            written.add(os.path.realpath(os.fsdecode(args[0])))
        elif event == "os.rename":
            written.add(os.path.realpath(os.fsdecode(args[1])))

    sys.addaudithook(hear)


def _main(spec: dict[str, Any], report_file: Path) -> None:
    from layoutevo.script.clock import Clock

    observer, written = None, set[str]()
    if spec["observed"]:
        from layoutevo.script.observer import Observer

        observer = Observer(spec["calls"])

    def report() -> None:
        if os.getpid() == process:
            found = {"written": sorted(written), "repeated": clock.repeated()}
            report_file.write_text(json.dumps(found | (observer.report() if observer else {})))

    def leave(status: int, usual: Callable[[int], None] = os._exit) -> None:
        report()
        usual(status)

    process, os._exit = os.getpid(), leave  # type: ignore[assignment]
    atexit.register(report)
    clock = Clock(spec["window"], spec["on_gpu"])
    _after_import("numba.core.event", clock.listen)
    _pause_for_libraries(clock, Path(spec["folder"]))
    _seed(spec["seed"])
    if spec["in_place"]:
        _note_written_files(written)
    if observer or spec["stops"] or spec["window"]:
        _intercept_kernels(spec, observer, clock)
    run_as_main(*spec["start"])


if __name__ == "__main__":
    _main(json.loads(Path(__file__).with_name(SPEC_FILE).read_text()), Path(__file__).with_name(REPORT_FILE))
elif __name__ == MODULE:
    _prepare_process(json.loads(Path(__file__).with_name(SPEC_FILE).read_text()))
    sys.path.remove(os.path.dirname(__file__))
    del sys.modules[MODULE]
    import_module(MODULE)  # the system's own; `site` expects the ImportError if there is none
