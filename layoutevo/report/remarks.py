"""The sentences on what a run could not try or do."""

from layoutevo.candidate import EVOLVED, GUESS, Candidate, Status
from layoutevo.program.obstacle import ObstacleKind
from layoutevo.program.rewrite import kinds_of
from layoutevo.report.rewrites import REWRITE_NAMES
from layoutevo.result.patch import Patch
from layoutevo.result.record import Record
from layoutevo.result.remark import Remark, Topic

_SENTENCES = {
    Topic.FIXED: "{0} stays as it is{like}: {obstacle}.",
    Topic.STRIDES_ONLY: "{0} competes with strided layouts only{like}: {obstacle}.",
    Topic.NO_AXES: "{0} is flat and is walked {1} elements at a time, but it got no axes: {obstacle}.",
    Topic.UNTRACED: "Only timing can judge the layouts of {0}: {obstacle}.",
    Topic.FIXED_SHARED: "The shared array {0} stays as it is: {obstacle}.",
    Topic.FIXED_BLOCK: "The block was not varied, since {obstacle}.",
    Topic.AS_WRITTEN: "Some code stays as it is written: {obstacle}.",
    Topic.TIED: "{together} share a layout, because they are exchanged.",
    Topic.NOTHING_TO_TUNE: (
        "No array can be tuned. That takes two or more axes, or records, and, unless it is named, {0} bytes."
    ),
    Topic.BASELINE: "The baseline '{0}' was not timed{because}.",
    Topic.NO_TRACE: "The budget ran out while {0} was being compiled for its trace. Raise --budget.",
    Topic.SHORT_SEARCH: "The budget ended the search after {0} of {1} generations.",
    Topic.NOT_COUNTED: "The counts leave out accesses to {listed}: {obstacle}.",
    Topic.PARTLY_COUNTED: "The counts may lack some accesses to {listed}: {obstacle}.",
    Topic.COUNTED_APART: "{0} shares memory with {others}, so it may miss less than it would by itself.",
    Topic.KERNEL: "{0} was not tuned: {obstacle}.",
    Topic.UNPATCHABLE: "{0} ({1}, in {2} at {3}) cannot be patched: {obstacle}.",
    Topic.MAINTAINERS_PATCH: (
        "Whoever maintains that code can have the patch {0}. "
        "The kernels are then {1} as fast, and this program would be about {2}× as fast."
    ),
    Topic.MAINTAINERS_LAYOUTS: (
        "Whoever maintains that code could have {0}. "
        "The kernels are then {1} as fast, and this program would be about {2}× as fast."
    ),
    Topic.NO_PATCH: "No patch could be proved{because}.",
    Topic.ROUNDING: (
        "With {0}, the work on arrays would be {1} as fast, but its sums could round otherwise: "
        "here they differed by at most {2} of their largest value. Pass --allow-rounding to have that."
    ),
    Topic.ROUNDED: "Sums may now round otherwise. They differed by at most {0} of their largest value.",
    Topic.TEXT: "{0}",
}
_MOST_SUBJECTS = 4


def sentence_on(remark: Remark) -> str:
    subjects, template = remark.subjects, _SENTENCES[remark.topic]
    if remark.topic == Topic.BASELINE and subjects in ((EVOLVED,), (GUESS,)):
        template = "The evolved layouts were not timed{because}."
    return template.format(
        *subjects,
        *["?"] * _MOST_SUBJECTS,  # a file may have fewer than its topic needs
        obstacle=remark.obstacle,
        because=f": {remark.obstacle}" if remark.obstacle else "",
        like=f", like {subjects[1]}, with which it is exchanged" if len(subjects) > 1 else "",
        listed=", ".join(subjects),
        others=" and ".join(subjects[1:]),
        together=" and ".join(subjects),
    )


def untried(record: Record) -> tuple[str, ...]:
    """What leaves a verdict undecided."""
    sentences = [*map(sentence_on, record.omissions)]
    if record.proof and any(one.topic == Topic.NO_PATCH for one in record.omissions):
        sentences += [f"The kernels alone can be {record.proof.speedup} as fast.", *_script_failures(record)]
    return tuple(sentences)


def notes(record: Record) -> tuple[str, ...]:
    is_said = any(one.topic == Topic.NO_PATCH for one in record.omissions)
    return (*([] if is_said else _script_failures(record)), *dict.fromkeys(map(sentence_on, record.remarks)))


def status_of(row: Candidate) -> str:
    """Why a row of the table could not win, if anything kept it from that."""
    if row.obstacle:
        return f"{'rejected' if row.status == Status.REJECTED else 'not timed'}: {row.obstacle}"
    return "" if row.eligible else "not eligible"


def failure_of(record: Record, patch: Patch) -> str:
    """Of a patch that has an obstacle, or does not gain."""
    layouts = ", ".join(f"{name} in {text}" for name, text in record.candidates[patch.row].layouts.items())
    others = [f"the new {REWRITE_NAMES[kind]}" for kind in kinds_of(record.candidates[patch.row].rewrites)]
    layouts, obstacle = " with ".join(filter(None, [layouts, *others])) or "the block shape", patch.obstacle
    subject = "The patch" if patch.text or patch.of_script else "Plain arrays" if patch.only_strides else ""
    if obstacle and (obstacle.kind == ObstacleKind.SOURCE or not subject):
        return f"No patch can be written for {layouts}: {obstacle}."
    if subject == "Plain arrays":
        outcome = f"failed: {obstacle}" if obstacle else f"run at {patch.speedup}, which is no gain"
        return f"Plain arrays with {layouts} {outcome}."
    if not obstacle:
        return f"The patch for {layouts} runs at {patch.speedup}, which is no gain."
    is_rejected = obstacle.kind == ObstacleKind.WRONG_OUTPUT
    return f"The patch for {layouts} was {'rejected' if is_rejected else 'not timed'}: {obstacle}."


def _script_failures(record: Record) -> list[str]:
    return [*dict.fromkeys(failure_of(record, p) for p in record.patches if p.of_script and p.obstacle)]
