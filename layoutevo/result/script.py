"""What a run on a whole script found, beyond its kernels."""

from dataclasses import dataclass

from layoutevo.candidate import Speedup

PATCH_FILE = "layouts.patch"


@dataclass(frozen=True)
class ScriptFinding:
    """The script ran `runs` times. `profile` has the rows of the table of where its time went.

    `original` and `patched` are the seconds of whole runs in pairs, which give the `speedup`. If they were
    stopped early, `calls` says after how many. `check` says how closely the kernels' results agreed.
    `edits` is the patch, less any exported module. `reason` says why there is none.
    """

    path: str
    args: tuple[str, ...]
    runs: int
    profile: tuple[tuple[str, ...], ...]
    calls: int | None = None
    original: tuple[float, ...] = ()
    patched: tuple[float, ...] = ()
    speedup: Speedup | None = None
    check: str = ""
    edits: str = ""
    reason: str = ""

    @property
    def extent(self) -> str:
        return "the whole program" if self.calls is None else f"the program up to call {self.calls:,}"
