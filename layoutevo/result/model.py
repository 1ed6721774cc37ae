"""The `Result` value."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from layoutevo.backends.registry import backend_on
from layoutevo.errors import InputError, brief
from layoutevo.files import PathLike, write_atomically
from layoutevo.layout import Plan
from layoutevo.machine import Machine
from layoutevo.program import Buffer, Origin, Signature, parse_plan
from layoutevo.records import encode
from layoutevo.result import parts

if TYPE_CHECKING:
    import pandas as pd

FORMAT, FORMAT_VERSION = "layoutevo-result", 1


@dataclass(frozen=True, repr=False)
class Result:
    """What `evolve` found. `chosen` is the recommended row of `candidates`; row 0 is the arrays as given."""

    name: str
    verdict: parts.Verdict
    machine: Machine
    settings: parts.Settings
    arrays: dict[str, Buffer]
    tuned: tuple[str, ...]
    calls: tuple[Signature, ...]
    candidates: tuple[parts.Candidate, ...]
    chosen: int
    evaluations: int
    seconds: float
    created: str
    versions: dict[str, str]
    finished: bool = True
    origin: Origin | None = None
    proof: parts.Proof | None = None
    log: tuple[parts.Generation, ...] = ()
    ranking: tuple[parts.Ranked, ...] = ()
    front: tuple[parts.Ranked, ...] = ()
    before: parts.Explanation | None = None
    after: parts.Explanation | None = None
    notes: tuple[str, ...] = ()
    command: str = ""
    kernels: list[Any] = field(default_factory=list, init=False, compare=False)

    def __post_init__(self) -> None:
        rows = [self.chosen, self.proof.challenger] if self.proof else [self.chosen]
        if not all(0 <= row < len(self.candidates) for row in rows) or not self.calls:
            raise InputError("it points to a candidate or a call that it does not hold")
        if self.verdict == "switch" and not self.proof:
            raise InputError("its verdict is switch, but it holds no timings")
        named = {*self.tuned, *(name for call in self.calls for name in call.arrays.values())}
        named |= {name for row in self.candidates for name in row.layouts}
        if unknown := named - self.arrays.keys():
            raise InputError(f"it names the array {brief(min(unknown))}, but does not describe it")
        for candidate in self.candidates:
            self.plan(candidate)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"kernels": []}

    def plan(self, row: parts.Candidate | parts.Ranked) -> Plan:
        """The layouts of the arrays that a row changes."""
        return parse_plan(row.layouts, self.arrays)

    @cached_property
    def layouts(self) -> Plan:
        """The recommended layout of each tuned array."""
        return {name: self.arrays[name].layout for name in self.tuned} | self.plan(
            self.candidates[self.chosen]
        )

    @property
    def fitness(self) -> float | None:
        return self.candidates[self.chosen].fitness

    @property
    def speedup(self) -> float | None:
        """The measured gain of the recommendation: 1.0 for `keep`, and None when nothing was timed."""
        if self.verdict == "simulated":
            return None
        return self.proof.speedup.value if self.proof and self.verdict == "switch" else 1.0

    @property
    def sentence(self) -> str:
        """The verdict in words."""
        if not self.finished:
            return "Interrupted: these are the best layouts so far in simulation. None is proven faster."
        if self.verdict == "simulated":
            return f"Simulated for {self.machine.name}: nothing was timed, so no layout is proven faster."
        if not self.proof:
            return "Keep your layout: there was no other to compare it with."
        if self.verdict == "keep":
            return (
                f"Keep your layout: the best other one ran at {self.proof.speedup} its speed, "
                "which does not clear the noise and 3%."
            )
        return f"Switch: the new layout is {self.proof.speedup} as fast, confirmed on fresh timings."

    def pack(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The kernel's arguments, with the chosen arrays repacked. The others are passed through."""
        return self.pack_for(0, *args, **kwargs)

    def pack_for(self, call: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`pack` for one of several calls, given by its kernel, its name or its position."""
        n = self._position(call)
        kernel = call if callable(call) else self.kernels[n] if self.kernels else None
        return backend_on(self.machine.device).pack(kernel, self.calls[n], self._by_place(n), args, kwargs)

    def wrap(self, kernel: Any) -> Callable[..., Any]:
        """A function that is called like `kernel`: it packs, runs, and writes the results back."""
        n = self._position(kernel)
        return backend_on(self.machine.device).wrap(kernel, self.calls[n], self._by_place(n))

    def _by_place(self, n: int) -> Plan:
        plan = self.plan(self.candidates[self.chosen])
        return {place: plan[name] for place, name in self.calls[n].arrays.items() if name in plan}

    def _position(self, call: Any) -> int:
        name = getattr(call, "__name__", None) or getattr(call, "name", call)
        same = [n for n, kernel in enumerate(self.kernels) if kernel is call]
        for n in same or [n for n, one in enumerate(self.calls) if name in (n, one.name)]:
            return n
        raise InputError(
            f"The result has no call {brief(call)}. It has: {', '.join(c.name for c in self.calls)}."
        )

    def save(self, path: PathLike) -> None:
        document = {"format": FORMAT, "version": FORMAT_VERSION} | encode(self)
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
        write_atomically(path, "{\n" + ",\n".join(lines) + "\n}\n")

    def timings_frame(self) -> pd.DataFrame:
        """One row for each candidate."""
        from layoutevo.report.frames import timings_frame

        return timings_frame(self)

    def ranking_frame(self) -> pd.DataFrame:
        """One row for each of the best plans that the search scored."""
        from layoutevo.report.frames import ranking_frame

        return ranking_frame(self)

    def __repr__(self) -> str:
        layouts = ", ".join(f"{name}: {layout}" for name, layout in self.layouts.items())
        return f"<Result of {self.name}. {self.sentence} {layouts}>"

    def _repr_html_(self) -> str:
        from layoutevo.report.notebook import result_html

        return result_html(self)
