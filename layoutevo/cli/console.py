"""How commands print, and how they end."""

import errno
import json
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache, wraps
from typing import Any

import typer

from layoutevo.cli import stage
from layoutevo.errors import InputError, LayoutevoError

_WIDTH_IN_A_LOG = 140


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Our errors end in one message and an exit status, and warnings in one line."""

    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> None:
        note = cache(lambda message: say(f"Note: {message}"))  # each is said once
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: note(str(message))
                function(*args, **kwargs)
        except LayoutevoError as error:
            say(f"Error: {_as_the_user_knows(str(error))}")
            raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            place = f" at {_as_the_user_knows(str(error.filename))}" if error.filename else ""
            say(
                f"Error: There is no room left for temporary files{place}. "
                "Free some space, or set TMPDIR to a folder that has room."
            )
            raise typer.Exit(2) from None
        except MemoryError as error:
            say(f"Error: Out of memory ({error}). Use a smaller shape.")
            raise typer.Exit(1) from None
        except KeyboardInterrupt:
            say("Interrupted.")
            raise typer.Exit(1) from None

    return guarded


def _as_the_user_knows(message: str) -> str:
    from layoutevo.script.sandbox import current

    return current.as_the_user_knows(message) if current else message


@contextmanager
def working() -> Iterator[Callable[[str, float], None]]:
    """Show progress, and send what the user's code prints to stderr, so that stdout stays ours."""
    from layoutevo.report.progress import showing

    with redirect_stdout(sys.stderr), showing(True) as report:

        def progress(doing: str, done: float) -> None:
            stage.announce(doing)
            report(doing, done)

        yield progress


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def show(*renderables: Any) -> None:
    from rich.console import Console

    console = Console(
        markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _WIDTH_IN_A_LOG
    )
    for renderable in renderables:
        console.print(renderable, soft_wrap=isinstance(renderable, str))


def show_json(document: Any) -> None:
    print(json.dumps(document, indent=1))


def typed(*words: Any) -> str:
    """A command as the user would type it."""
    return shlex.join(["layoutevo", *map(str, words)])
