"""From the user's settings to the space that is searched."""

import math
from dataclasses import replace
from typing import Any

from layoutevo.backends.interface import Analysis
from layoutevo.errors import InputError, brief
from layoutevo.fitness.models import MODELS
from layoutevo.layout import DEFAULT_OVERHEAD, Layout
from layoutevo.layout.sharing import cell_shape, shared_plan
from layoutevo.machine import Machine
from layoutevo.program import Program
from layoutevo.result.parts import Settings
from layoutevo.search.space import Slot, Space

FAMILIES = ("full", "paper")
SMALLEST_TUNED_BYTES = 4096
_GPU_LINE = 128


def check_model(model: str, application: Program) -> None:
    if model not in MODELS:
        raise InputError(f"Unknown model {brief(model)}. Use {' or '.join(MODELS)}.")
    if model == "paper" and application.device == "gpu":
        raise InputError("The paper's model is for CPUs. Leave out --model on a GPU.")


def check_settings(settings: Settings, application: Program) -> None:
    check_model(settings.model, application)
    if settings.family not in FAMILIES:
        raise InputError(f"Unknown family {brief(settings.family)}. Use {' or '.join(FAMILIES)}.")
    _check_number("The seed", settings.seed, int, 0)
    _check_number("The budget in seconds", settings.budget, int | float, 0.1)
    _check_number("The number of generations", settings.generations, int, 0)
    _check_number("The overhead cap", settings.max_overhead, int | float, 1)
    for name in (*settings.arrays, *settings.reserve):
        if name not in application.buffers:
            raise InputError(
                f"There is no array {brief(name)}. The arrays are: {', '.join(application.buffers)}."
            )
    for name, reserve in settings.reserve.items():
        rank = len(application.buffers[name].shape)
        if len(reserve) != 2 or not -rank <= reserve[0] < rank or reserve[1] < 1:
            raise InputError(
                f"Cannot reserve {reserve} of {name}. Give an axis from 0 to {rank - 1} and at least 1 bit."
            )


def _check_number(what: str, value: Any, kind: Any, least: float) -> None:
    if value is not None and not (isinstance(value, kind) and least <= value < 1e20):
        raise InputError(
            f"{what} is {brief(value)}. Give a {'whole ' * (kind is int)}number of at least {least}."
        )


def build_space(analysis: Analysis, machine: Machine, settings: Settings) -> tuple[Space, list[str]]:
    """The space, and notes on the arrays that it limits or leaves out."""
    arrays, fixed, strided = analysis.program.buffers, analysis.fixed, analysis.strided
    wanted = settings.arrays or [
        name for name, array in arrays.items() if array.nbytes >= SMALLEST_TUNED_BYTES
    ]
    wanted = [
        name for name in arrays if name in wanted and sum(extent > 1 for extent in arrays[name].shape) > 1
    ]
    notes = [f"{name} stays as it is: {fixed[name]}." for name in wanted if name in fixed]
    notes += [
        f"{name} competes with strided layouts only: {strided[name]}."
        for name in wanted
        if name in strided and name not in fixed
    ]
    groups = {name: {name} for name in arrays}
    for tie in analysis.ties:
        merged = set().union(*(groups[name] for name in tie))
        groups |= dict.fromkeys(merged, merged)
    slots = []
    for names in dict.fromkeys(tuple(n for n in arrays if n in groups[name]) for name in wanted):
        if not fixed.keys() & set(names):
            array = arrays[names[0]]
            line = max((_GPU_LINE if machine.gpu else machine.caches[0].line) // array.itemsize, 1)
            reserved = [settings.reserve[name] for name in names if name in settings.reserve]
            reserve = (reserved[0][0] % len(array.shape), reserved[0][1]) if reserved else ()
            slots.append(Slot(names, array.layout, line, bool(strided.keys() & set(names)), reserve))
            notes += [f"{' and '.join(names)} share a layout, because the kernel exchanges them."] * (
                len(names) > 1
            )
    if not slots:
        notes.append(
            "No array can be tuned. That takes two or more axes and, unless it is named, "
            f"{SMALLEST_TUNED_BYTES} bytes."
        )
    space = Space(tuple(slots), settings.max_overhead or DEFAULT_OVERHEAD)
    if settings.family == "paper" and slots:
        space = _paper_space(space, settings.max_overhead)
    return space, notes + [f"Out of reach: {name}: {why}." for name, (why, _) in analysis.unreached.items()]


def _paper_space(space: Space, cap: float | None) -> Space:
    """One pure chromosome for the largest array, and for all others of its rank."""
    slots = [slot for slot in space.slots if not slot.strided_only]
    if not slots:
        raise InputError(
            "The paper's family is interleaved, and no array of this kernel can be. Use --family full."
        )
    largest = max(slots, key=lambda slot: math.prod(slot.shape))
    shape = cell_shape(largest.shape)
    shared = {
        name: slot.shape for slot in slots for name in slot.names if len(cell_shape(slot.shape)) == len(shape)
    }
    needed = max(layout.overhead for layout in shared_plan("morton", shared).values())
    if cap and needed > cap:
        raise InputError(
            f"Pure chromosomes take {needed:.2f}× memory at this shape. Raise --max-overhead, "
            "or use --family full."
        )
    slot = replace(largest, names=tuple(shared), given=Layout.ordered(shape, range(len(shape))))
    return Space((slot,), max(needed, space.max_overhead), shared)
