"""What a run has to say beside its timings. `report/remarks.py` has the sentences."""

from dataclasses import dataclass
from enum import StrEnum

from layoutevo.program.obstacle import Obstacle


class Topic(StrEnum):
    """Each with what its `subjects` are."""

    FIXED = "fixed"  # an array that stays as it is, and any other that forces this on it
    STRIDES_ONLY = "strides only"  # likewise
    NO_AXES = "no axes"  # a flat buffer, and the long stride with which it is walked
    UNTRACED = "untraced"  # an array whose layouts only timing can judge
    FIXED_SHARED = "fixed shared array"  # an array in a GPU's shared memory
    FIXED_BLOCK = "fixed block"
    AS_WRITTEN = "as written"  # none: code that a rewrite could not change
    TIED = "tied"  # the arrays that must have one layout
    NOTHING_TO_TUNE = "nothing to tune"  # the bytes of the smallest array that would be
    BASELINE = "baseline"  # the label of the plans that were never timed
    NO_TRACE = "no trace"  # the kernel that there was no time to trace
    SHORT_SEARCH = "short search"  # the generations that were searched, and those that were asked for
    NOT_COUNTED = "not counted"  # the arrays whose accesses a profile leaves out
    PARTLY_COUNTED = "partly counted"  # those of which it may lack some
    COUNTED_APART = "counted apart"  # an array, and those with which it shares memory
    KERNEL = "kernel"  # a script's kernel that was not tuned
    UNPATCHABLE = "unpatchable"  # a script's array, its shape, its kernel, and that kernel's `file:line`
    MAINTAINERS_PATCH = "patch for maintainers"  # its file, the kernels' gain, and the program's
    MAINTAINERS_LAYOUTS = "layouts for maintainers"  # likewise, with the layouts where there is no patch
    NO_PATCH = "no patch"  # none: a script's kernels gain, but no patch could be proved
    ROUNDING = "rounding"  # layouts that would reorder a sum, their gain, and the largest difference
    ROUNDED = "rounded"  # the largest difference that the recommended layouts make
    TEXT = "text"  # a whole sentence, which is all that files before version 3 hold


@dataclass(frozen=True)
class Remark:
    topic: Topic
    subjects: tuple[str, ...] = ()
    obstacle: Obstacle | None = None
