"""The ways to start a program: a file, a notebook, `-m MODULE` and a console script.

This runs before the sandbox is entered, so it runs none of the user's code, and imports no NumPy.
"""

import os
import re
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

from layoutevo.applications import canonical_name
from layoutevo.errors import InputError, brief
from layoutevo.script.launch import is_own
from layoutevo.script.notebooks import SUFFIX, Notebook

MODULE_OPTION = "-m"
SOURCE_FOLDER = "source"  # the scratch's folder for a notebook's text, which every run sees
# pip starts with /bin/sh where the interpreter's path is long or has a space.
_INTERPRETER = re.compile(rb"""#!(?:/bin/sh\n'''exec')? *["']?(.*python[\d.]*)""")
_IMPORT = re.compile(r"^\s*(?:from|import) +(\w+)", re.MULTILINE)
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class Script:
    """`path` is the main file. It may be a link, and its modules are then beside the real `file`.

    A `module` is run as by `python -m`. The `path` of a `notebook` has its cells as one Python text.
    `home` is the folder of the program's own files, if that is not the main file's.
    """

    path: Path
    args: tuple[str, ...] = ()
    module: str = ""
    notebook: Notebook | None = None
    home: Path | None = None

    @property
    def file(self) -> Path:
        return self.path.resolve()

    @property
    def folder(self) -> Path:
        return self.home or self.file.parent

    @property
    def name(self) -> str:
        return self.module or self.path.name

    @property
    def given(self) -> Path:
        return self.notebook.path if self.notebook else self.path

    @property
    def start(self) -> tuple[str, list[str], str, str]:
        """The arguments of `launch.run_as_main`."""
        return str(self.path), [*self.args], self.module, str(self.folder) if self.notebook else ""

    @property
    def is_pytest(self) -> bool:
        return self.name in ("pytest", "py.test")


def is_script(word: str) -> bool:
    """Whether a command's first word starts a whole program. A built-in goes before a console script."""
    if word == MODULE_OPTION or word.endswith((".py", SUFFIX)):
        return True
    with suppress(InputError):
        return not canonical_name(word)
    return bool(_interpreter_of(_command(word)))


def script_from(words: list[str], scratch: Path) -> Script:
    """`words` are a file, a console script or `-m` with a module, and then the program's arguments."""
    if words[0] == MODULE_OPTION:
        file, root = _main_of(words[1])
        return Script(file, tuple(words[2:]), words[1], home=_home([root]))
    path, args = Path(os.path.expanduser(words[0])).absolute(), tuple(words[1:])
    if path.suffix not in (".py", SUFFIX):
        return _console_script(_command(words[0]), args)
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        kind = "notebook" if path.suffix == SUFFIX else "Python file"
        raise InputError(f"There is no {kind} {path} that can be read. Check the path.")
    if path.suffix != SUFFIX:
        return Script(path, args)
    notebook = Notebook(path.resolve(), path.read_bytes())
    (text := scratch / SOURCE_FOLDER / path.name).write_bytes(notebook.python.encode(errors="replace"))
    return Script(text, args, notebook=notebook, home=notebook.path.parent)


def _command(word: str) -> Path:
    """It may be beside our own interpreter, in an environment that was not activated."""
    found = None
    with suppress(ValueError):
        found = shutil.which(word) or shutil.which(word, path=os.path.dirname(sys.executable))
    return Path(found or os.path.expanduser(word)).absolute()


def _interpreter_of(file: Path) -> str:
    with suppress(OSError, ValueError), open(file if file.is_file() else os.devnull, "rb") as opened:
        if found := _INTERPRETER.match(opened.read(_HEAD_BYTES)):
            return os.fsdecode(found[1])
    return ""


def _console_script(file: Path, args: tuple[str, ...]) -> Script:
    """One that an installer wrote lies beside its interpreter, and only imports the program."""
    environment = Path(_interpreter_of(file)).parent.parent
    if (environment / "pyvenv.cfg").exists() and environment.resolve() != Path(sys.prefix).resolve():
        raise InputError(f"{file} belongs to {environment}. Install layoutevo there, and run that one.")
    if file.parent == Path.cwd() or (file.parent.name != "bin" and not shutil.which(file.name)):
        return Script(file, args)
    specs = map(_top_level, _IMPORT.findall(file.read_text(errors="replace")))
    return Script(file, args, home=_home([_root_of(spec) for spec in specs if spec]))


def _top_level(name: str) -> ModuleSpec | None:
    with suppress(ImportError, ValueError):
        return find_spec(name)
    return None


def _root_of(spec: ModuleSpec) -> Path:
    """A package's folder, or a module's file."""
    return Path(next(iter(spec.submodule_search_locations or ()), spec.origin or "")).resolve()


def _main_of(module: str) -> tuple[Path, Path]:
    """The file that `python -m` would run, and its top package. `find_spec` would import that package."""
    first, *rest = module.split(".")
    with patch.object(sys, "path", [os.getcwd(), *sys.path]):
        spec = _top_level(first) if first else None
        root = spec and _root_of(spec)
        for name in (*rest, "__main__"):
            if spec and (spec.submodule_search_locations or name != "__main__"):
                spec = PathFinder.find_spec(name, [*(spec.submodule_search_locations or ())])
    if not (root and spec and spec.origin and spec.origin.endswith(".py")):
        raise InputError(
            f"{brief(module)} is no module that `python -m` could run from here. Check its name, "
            "and that a package has a __main__.py."
        )
    return Path(spec.origin), root


def _home(packages: list[Path]) -> Path:
    """The current folder, unless the program lies elsewhere without being installed, as after `pip -e`."""
    libraries = Path(os.__file__).resolve().parent
    for package in packages:
        file = next(package.rglob("*.py"), package) if package.is_dir() else package
        if is_own(str(file), Path("/")) and not file.is_relative_to(libraries):
            return Path.cwd() if file.is_relative_to(Path.cwd()) else package.parent
    return Path.cwd()
