"""The options that shape a search."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    model: str = "default"
    family: str = "full"
    seed: int = 0
    budget: float | None = None
    generations: int | None = None
    max_overhead: float | None = None
    arrays: tuple[str, ...] = ()
    reserve: dict[str, tuple[int, ...]] = field(default_factory=dict)
    thorough: bool = False
    axes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    keep_loops: bool = False
    allow_rounding: bool = False
