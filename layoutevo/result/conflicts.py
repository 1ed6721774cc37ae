"""Whether a gain is a cure for cache conflicts. Those come and go with the extents, so it may not carry."""

from dataclasses import dataclass

from layoutevo.candidate import PADDED
from layoutevo.result.record import Record

_MOSTLY = 0.5


@dataclass(frozen=True)
class ConflictEvidence:
    """`padding_gain` is what padding alone measured, beside the winner's `gain`.

    `conflict_share` is the share of conflicts among the simulated misses that the winner removes.
    """

    gain: float
    padding_gain: float | None
    conflict_share: float | None

    @property
    def by_timing(self) -> bool:
        """Gains multiply, so half of one is its root."""
        return bool(self.padding_gain and self.padding_gain >= self.gain**_MOSTLY)

    @property
    def by_simulation(self) -> bool:
        return (self.conflict_share or 0) >= _MOSTLY

    @property
    def is_cure(self) -> bool:
        return self.by_timing or self.by_simulation


def conflict_evidence(record: Record) -> ConflictEvidence | None:
    """None unless the verdict is to switch, and something is known."""
    if record.verdict != "switch" or not record.speedup or record.speedup <= 1:
        return None
    padded = [row.speedup.value for row in record.candidates if row.label == PADDED and row.speedup]
    if not all(buffer.dense for name, buffer in record.arrays.items() if name in record.tuned):
        padded = []  # a padded copy also closes a view's gaps
    evidence = ConflictEvidence(record.speedup, max(padded, default=None), _share(record))
    return None if evidence.padding_gain is None and evidence.conflict_share is None else evidence


def _share(record: Record) -> float | None:
    if not record.before or not record.after:
        return None
    pairs = [*zip(record.before.misses, record.after.misses)]
    conflicts = max(sum(old.conflict - new.conflict for old, new in pairs), 0)
    others = max(sum(old.capacity - new.capacity for old, new in pairs), 0)
    return conflicts / (conflicts + others) if conflicts + others else None
