"""Flat buffers in a run: the axes that the user states, and the long strides that a trace shows."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from layoutevo.backends.interface import Runner
from layoutevo.errors import InputError, brief
from layoutevo.layout.shapes import MAX_RANK
from layoutevo.program import Program
from layoutevo.program.obstacle import Obstacle, ObstacleKind
from layoutevo.result.remark import Remark, Topic
from layoutevo.simulate.fields import buffer_and_field
from layoutevo.trace.model import CpuTrace, GpuTrace
from layoutevo.trace.words import indices_by_array

_LONG_BYTES = 128  # a step this long takes each access to a line of its own, past the adjacent one
_SECTOR_BYTES = 32  # on a GPU, such a step from lane to lane gives each a sector of its own
_SMALLEST_BYTES = 1 << 18  # a smaller buffer stays in the second cache, however it is walked
_LONG_SHARE = 0.02  # of a call's steps; each may cost as much as twenty others
_NOT_FOUND = Obstacle("its subscripts do not show them", kind=ObstacleKind.AXES)


def stated_axes(given: Any) -> dict[str, tuple[str, ...]]:
    """From what a user passed: for each buffer a tuple, or text with commas.

    >>> stated_axes({"A": "ny, min(nx, 8)", "B": (-1, 3)})
    {'A': ('ny', 'min(nx, 8)'), 'B': ('-1', '3')}
    """
    if not isinstance(given or {}, Mapping):
        raise InputError(f'Cannot read the axes {brief(given)}. Write axes={{"A": ("ny", "nx")}}.')
    stated = {}
    for name, extents in (given or {}).items():
        parts = _split(extents) if isinstance(extents, str) else np.array(extents, object).ravel()
        stated[str(name)] = texts = tuple(str(one).strip() for one in parts)
        if not (1 < len(texts) <= MAX_RANK and all(texts)):
            raise InputError(
                f"Cannot read the axes {brief(extents)} of {name}. "
                f"Give 2 to {MAX_RANK} extents, slowest first, as in ny,nx or -1,3."
            )
    return stated


def _split(text: str) -> list[str]:
    parts: list[str] = []
    for part in text.split(","):
        is_open = parts and parts[-1].count("(") > parts[-1].count(")")
        parts.append(f"{parts.pop()},{part}" if is_open else part)
    return parts


def long_strides(program: Program, traces: Sequence[Any]) -> dict[str, int]:
    """The flat buffers that are often walked in long and even steps, each with the commonest, in elements."""
    found: dict[str, int] = {}
    for step, trace in zip(program.steps, traces):
        if isinstance(trace, GpuTrace):
            walks, long_bytes = [_lane_by_lane(one.counted) for one in trace.samples], _SECTOR_BYTES
        elif isinstance(trace, CpuTrace):
            walks, long_bytes = [one.measured for one in trace.windows], _LONG_BYTES
        else:
            continue
        names = [buffer_and_field(name, step.buffers)[0] for name in trace.arrays]
        shapes = {text: step.buffers[name].shape for text, name in zip(trace.arrays, names)}
        strides: dict[str, Counter[int]] = defaultdict(Counter)
        for walk in walks:
            for name, (_, sites, indices) in zip(names, indices_by_array(walk, shapes)):
                buffer = step.buffers[name]
                if len(indices) == 1 and buffer.nbytes >= _SMALLEST_BYTES and not buffer.site:
                    steps = abs(np.diff(indices[0][np.argsort(sites, kind="stable")]))
                    even = steps[1:][(steps[1:] == steps[:-1]) & (steps[1:] * buffer.itemsize >= long_bytes)]
                    strides[name].update(dict(zip(*np.unique(even, return_counts=True))))
        least = _LONG_SHARE * sum(map(len, walks))
        found |= {name: int(one.most_common(1)[0][0]) for name, one in strides.items() if one.total() > least}
    return found


def _lane_by_lane(words: np.ndarray) -> np.ndarray:
    return words[words >= 0]


def with_traced_axes(runner: Runner, strides: Mapping[str, int]) -> Runner | None:
    """Another runner, in which buffers have rows as long as their strides. None if none of them can."""
    sizes = {name: runner.program.buffers[name].shape[0] for name in strides if name not in runner.flat}
    stated = {name: ("-1", str(strides[name])) for name, size in sizes.items() if not size % strides[name]}
    try:
        return runner.with_axes(stated) if stated and runner.with_axes else None
    except InputError:
        return None


def without_axes(runner: Runner, strides: Mapping[str, int]) -> tuple[Remark, ...]:
    in_a_script = Obstacle("a script's patch leaves flat buffers as they are", kind=ObstacleKind.FLAT_SCRIPT)
    others = _NOT_FOUND if runner.with_axes else in_a_script
    return tuple(
        Remark(
            Topic.NO_AXES,
            (name, f"{stride:,}"),
            runner.analysis.fixed.get(name) or runner.flat.get(name, others),
        )
        for name, stride in strides.items()
    )
