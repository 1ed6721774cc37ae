"""The verdict in words."""

from layoutevo.backends.registry import backend_named
from layoutevo.candidate import Candidate
from layoutevo.layout import format_shape
from layoutevo.measure.comparison import Comparison
from layoutevo.measure.statistics import LEAST_GAIN, LEAST_TILED_GAIN
from layoutevo.program.rewrite import kinds_of
from layoutevo.report.remarks import untried
from layoutevo.report.rewrites import REWRITE_NAMES
from layoutevo.result.patch import Patch
from layoutevo.result.record import Record
from layoutevo.result.script import ScriptRuns

_NO_GAIN = f"does not clear the noise and {LEAST_GAIN - 1:.0%}"


def verdict_sentence(record: Record) -> str:
    if not record.finished and record.verdict != "undecided":
        return "Interrupted: these are the best layouts so far. None is proven faster."
    if record.verdict == "simulated":
        return f"Simulated for {record.machine.name}: nothing was timed, so no layout is proven faster."
    if record.verdict == "undecided":
        return " ".join(["Undecided: no gain was proved, but not everything was tried.", *untried(record)])
    if record.script and (sentence := _of_a_script(record, record.script)):
        return sentence
    if not record.proof:
        return "Keep your layout: there was no other to compare it with."
    speedup, sizes = record.proof.speedup, " and ".join(format_shape(s.shape) for s in record.proof.sizes)
    if record.verdict == "switch":
        row = record.recommended
        return f"Switch: the new {_subject(row)} is {speedup} as fast, confirmed on fresh timings at {sizes}."
    return f"Keep your layout: the best other one ran at {speedup} its speed, {_too_little(record.proof)}."


def _subject(row: Candidate) -> str:
    if row.block and row.keeps_the_code:
        return "layout with its block" if row.plan else "block shape"
    first, *others = ["layout"] * bool(row.plan or not row.rewrites) + [
        REWRITE_NAMES[kind] for kind in kinds_of(row.rewrites)
    ]
    return f"{first} with its {' and '.join(others)}" if others else first


def validation_sentence(proof: Comparison) -> str:
    if proof.shows_gain:
        return "Switch: the gain is confirmed."
    if proof.losses:
        return f"Keep your layout: it loses at {' and '.join(format_shape(s.shape) for s in proof.losses)}."
    too_noisy = " The interval is too wide to tell. A larger --budget narrows it."
    return f"Keep your layout: the gain {_NO_GAIN}." + too_noisy * (proof.speedup.value > LEAST_GAIN)


def when_it_pays(patch: Patch) -> str:
    return f"It pays in runs that now take over about {float(f'{patch.pays_from:.2g}'):g} s"


def tuned_parts(record: Record) -> str:
    return "operations on whole arrays" if backend_named(record.backend).only_strides else "kernels"


def _of_a_script(record: Record, script: ScriptRuns) -> str:
    """Nothing if the kernels' own proof says it all."""
    extent = "the whole program" if script.calls is None else f"the program up to call {script.calls:,}"
    if (share := script.hot_share) is not None:
        return (
            f"Keep your layout: the kernels take only {share:.1%} of the time after start-up and compiling, "
            "so they were not tuned."
        )
    patch = record.script_patch
    part = patch and patch.repeated and patch.repeated.speedup
    if record.interval and patch and patch.pays_from:
        return (
            f"Switch for longer runs: with the patch, the repeated part is {part} as fast. In a run this "
            f"short, {extent} is {record.interval} as fast. {when_it_pays(patch)}."
        )
    if record.interval:
        also = f", and its repeated part {part}" * bool(part)
        return f"Switch: with the patch, {extent} is {record.interval} as fast{also}."
    kernels = record.proof.speedup if record.proof and record.proof.shows_gain else None
    if timed := [patch.speedup for patch in record.patches if patch.of_script and patch.speedup]:
        best, but = (
            max(timed, key=lambda one: one.value),
            f"the {tuned_parts(record)} are {kernels} as fast, but ",
        )
        also = f" Its repeated part ran at {part}." * bool(part)
        whole = f"{extent} ran at {best} its speed, which {_NO_GAIN}"
        return f"Keep your layout: {but * bool(kernels)}{whole}.{also}"
    if kernels and (record.challenger.is_small_edit or kernels.value >= LEAST_TILED_GAIN):
        return "Keep your layout: the arrays that would gain are beyond the reach of a patch."
    return ""


def _too_little(proof: Comparison) -> str:
    if losses := [f"{s.speedup} at {format_shape(s.shape)}" for s in proof.losses]:
        return f"and at {' and '.join(losses)}" if len(proof.sizes) > 1 else "which is a loss"
    if proof.shows_gain:
        return f"which is less than the {LEAST_TILED_GAIN - 1:.0%} that new subscripts or loops must gain"
    return f"which {_NO_GAIN}"
