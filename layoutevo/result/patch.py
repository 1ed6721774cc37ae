"""An edit of the user's source that a run tried, and what became of it."""

from dataclasses import dataclass
from statistics import median

from layoutevo.candidate import LEAST_GAIN, Speedup
from layoutevo.measure.comparison import Comparison
from layoutevo.program.obstacle import Obstacle

PATCH_FILE = "layouts.patch"


_LEAST_REPEATED_GAIN = 1.1  # a gain that the run itself does not show must be worth the wait


@dataclass(frozen=True)
class Patch:
    """For the plan in `row` of a result's candidates. It has a `proof`, or else an `obstacle`.

    `text` is a diff for `patch -p1` in `folder`, as `patch_text` gives it. It is empty if nothing could be
    written, or if the source needs no edit. `usage` has the lines of Python that put it to use.
    With `only_strides`, the proof is of the kernel as it is, on plain arrays with other strides.
    If the edited kernel also packs plain arrays by itself, `with_packing` is the proof of such a call.
    The proof of a patch `of_script` is that of the whole program, and `repeated` is of its repeated part.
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
    repeated: Comparison | None = None
    shown: str = ""
    notebook: str = ""

    @property
    def speedup(self) -> Speedup | None:
        return self.proof.speedup if self.proof else None

    @property
    def pays_from(self) -> float | None:
        """The seconds of the shortest unpatched run that gains, if only longer runs than the proof's do."""
        whole, part = self.proof, self.repeated
        if not (whole and part and whole.given and part.given and part.shows_gain) or whole.shows_gain:
            return None
        seconds, gain = median(whole.given), part.speedup.value
        # Each further second of the repeated part makes up for this much of what is lacking.
        lacking, each = seconds * (LEAST_GAIN / min(whole.speedup.value, 1) - 1), 1 - LEAST_GAIN / gain
        return seconds + lacking / each if gain > _LEAST_REPEATED_GAIN else None

    @property
    def gains_in_a_script(self) -> bool:
        """In the run of its proof and in longer ones, or in longer ones alone."""
        loses_later = self.repeated and self.repeated.speedup.high * LEAST_GAIN < 1
        return bool(self.pays_from or (self.proof and self.proof.shows_gain and not loses_later))

    @property
    def merit_in_a_script(self) -> tuple[bool, bool, float]:
        """Higher is better. A gain at the length that was given goes before a larger one in longer runs."""
        longer = self.repeated or self.proof
        gains_now = bool(self.proof and self.proof.shows_gain)
        return self.gains_in_a_script, gains_now, longer.speedup.value if longer else 0

    @property
    def content(self) -> bytes:
        return self.text.encode(errors="surrogateescape")


def patch_text(diff: bytes) -> str:
    """Bytes that are not UTF-8 become lone surrogates, so that they can be written back as they were."""
    return diff.decode(errors="surrogateescape")
