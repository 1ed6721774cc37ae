"""What may be loaded because a result or a run folder names it. Those can come from anyone."""

import shlex
from collections.abc import Sequence

from layoutevo.errors import InputError
from layoutevo.program import Origin


def is_file(app: str) -> bool:
    return ":" in app or app.endswith(".py")


def names_files(origin: Origin | None) -> bool:
    return bool(origin and any(map(is_file, origin.apps)))


def naming_words(origin: Origin | None, option: Sequence[str] = ()) -> list[str]:
    """The words of a command line that name an origin's code. `option` goes before each kernel."""
    if not origin or not names_files(origin):
        return []
    kernels = [word for app in origin.apps for word in (*option, app)]
    return kernels + [word for name in origin.inputs for word in ("--inputs", name)]


def refuse_unnamed_code(source: str, command: Sequence[str], alternative: str = "") -> InputError:
    """The error for a saved origin that names a file. `command` is the one that names it."""
    typed = "".join(c if c.isprintable() else "?" for c in shlex.join(["layoutevo", *command]))
    return InputError(
        f"{source} names Python code, which is run only if you name it yourself. If you trust it, "
        f"{alternative}run: {typed}"
    )
