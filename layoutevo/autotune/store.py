"""The remembered answers: one small file each, in the user's cache folder."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from platformdirs import user_cache_path

from layoutevo.errors import LayoutevoError
from layoutevo.files import read_text, write_atomically, writing
from layoutevo.layout import Layout, Plan, Shape
from layoutevo.program.axes import Axes
from layoutevo.program.rewrite import Rewrites
from layoutevo.records import decode, encode

_LOCK_FILE = ".lock"
_NO_CACHE = (LayoutevoError, OSError, RuntimeError)  # the last for a user with no home folder


@dataclass(frozen=True)
class Answer:
    """`layouts` has the text and the tuned shape of each place that changes. It is empty if none gains.

    `speedup` is that of the call that was tuned, with its packing. The layouts pay for a call whose original
    takes more than `least_seconds`. `counts` is the class of that call's integers, and `pays` says if it did.
    """

    kernel: str
    arguments: str
    machine: str
    budget: float
    is_settled: bool = True
    layouts: dict[str, tuple[str, Shape]] = field(default_factory=dict)
    speedup: float = 1.0
    least_seconds: float = 0.0
    counts: tuple[int, ...] = ()
    pays: bool = False
    rewrites: Rewrites = ()
    axes: Axes | None = None

    @property
    def plan(self) -> Plan:
        return {place: Layout.parse(text, shape) for place, (text, shape) in self.layouts.items()}


def folder() -> Path:
    return user_cache_path("layoutevo") / "tuned"


def recall(key: str) -> Answer | None:
    """A file that is missing or damaged is no answer."""
    with suppress(*_NO_CACHE, ValueError):
        answer = decode(Answer, json.loads(read_text(folder() / f"{key}.json")))
        return answer if len(answer.plan) == len(answer.layouts) else None
    return None


def remember(key: str, answer: Answer) -> bool:
    """Whether it could be written."""
    with suppress(*_NO_CACHE):
        write_atomically(folder() / f"{key}.json", json.dumps(encode(answer), indent=1))
        return True
    return False


def answers() -> list[Answer]:
    return [answer for path in sorted(folder().glob("*.json")) if (answer := recall(path.stem))]


def forget() -> int:
    """Remove every answer, damaged ones too, and return their number."""
    paths = [path for path in folder().glob("*.json") if not os.path.isdir(path)]
    for path in paths:
        with writing(path):
            path.unlink(missing_ok=True)
    return len(paths)


@contextmanager
def alone() -> Iterator[None]:
    """Wait until no other process is tuning, where a lock is possible. Two would disturb each other.

    Unlike one from `flock`, this lock does not pass to a child that is forked meanwhile.
    """
    with ExitStack() as stack:
        with suppress(*_NO_CACHE):
            folder().mkdir(parents=True, exist_ok=True)
            fcntl.lockf(stack.enter_context((folder() / _LOCK_FILE).open("a")), fcntl.LOCK_EX)
        yield
