"""An edit of the user's source that a run tried, and what became of it."""

from dataclasses import dataclass

from layoutevo.candidate import Speedup
from layoutevo.measure.comparison import Comparison
from layoutevo.program.obstacle import Obstacle

PATCH_FILE = "layouts.patch"


@dataclass(frozen=True)
class Patch:
    """For the plan in `row` of a result's candidates. It has a `proof`, or else an `obstacle`.

    `text` is a diff for `patch -p1` in `folder`, as `patch_text` gives it. It is empty if nothing could be
    written, or if the source needs no edit. `usage` has the lines of Python that put it to use.
    With `only_strides`, the proof is of the kernel as it is, on plain arrays with other strides.
    If the edited kernel also packs plain arrays by itself, `with_packing` is the proof of such a call.
    The proof of a patch `of_script` is that of the whole program.
    One that `is_offered` gains by its own proof, and is among the result's advice.
    Where the diff is of a notebook's JSON, `shown` has the changed cells. If it changes no other file,
    `notebook` names the patched copy in the run folder.
    """

    row: int
    text: str = ""
    folder: str = ""
    usage: tuple[str, ...] = ()
    proof: Comparison | None = None
    obstacle: Obstacle | None = None
    with_packing: Comparison | None = None
    only_strides: bool = False
    of_script: bool = False
    is_offered: bool = False
    shown: str = ""
    notebook: str = ""

    @property
    def speedup(self) -> Speedup | None:
        return self.proof.speedup if self.proof else None

    @property
    def content(self) -> bytes:
        return self.text.encode(errors="surrogateescape")


def patch_text(diff: bytes) -> str:
    """Bytes that are not UTF-8 become lone surrogates, so that they can be written back as they were."""
    return diff.decode(errors="surrogateescape")
