"""What index arithmetic costs on a GPU: a thread works out a term again only when its index changes."""

from collections.abc import Mapping, Sequence

import numpy as np

from layoutevo.layout import Layout, Plan
from layoutevo.program import Buffer
from layoutevo.simulate.fields import Owners
from layoutevo.simulate.operations import block_operations, constant_terms, twist_operations
from layoutevo.trace.model import Blocks
from layoutevo.trace.words import indices_by_array

# Accesses of one loop body that use the same index on an axis share its term.
_SHARING_DISTANCE = 24
_REMAINDER = 4  # instructions, where the divisor is a constant


class GpuArithmetic:
    """For each array and axis, the share of all accesses that need a new term, under any layout."""

    def __init__(self, names: Sequence[str], arrays: Mapping[str, Buffer], sample: Blocks) -> None:
        owners = Owners(names, arrays)
        shapes = {name: arrays[name].shape for name in owners.names}
        self._fresh = {name: np.zeros(len(shape)) for name, shape in shapes.items()}
        threads = [*map(owners.renumbered, some_threads(sample))]
        total = sum(map(len, threads))
        for thread in threads:
            for name, sites, indices in indices_by_array(thread, shapes):
                self._fresh[name] += [_fresh_terms(sites, index) / total for index in indices]

    def operations(self, plan: Plan) -> float:
        """Masks and shifts for each access, beyond what plain strides need. An addition fuses with them."""
        return sum(_operations(plan[name], shares) for name, shares in self._fresh.items() if name in plan)


def _operations(layout: Layout, shares: np.ndarray) -> float:
    parts = [(shares.max(), block_operations(layout.groups))]
    if twist := layout.twist:
        shares = shares.copy()
        shares[twist.axis] = max(shares[twist.axis], shares[twist.by])
        parts.append((shares[twist.axis], twist_operations(layout)))
    terms = zip(shares, constant_terms(layout))
    parts += [(share, term.operations) for share, term in terms if not term.is_linear]
    return sum(
        share * (len(steps) - steps.count("+") + (_REMAINDER - 1) * steps.count("%"))
        for share, steps in parts
    )


def some_threads(sample: Blocks) -> list[np.ndarray]:
    """The accesses of the busiest lane of a few warps, each in its own order."""
    warps = sample.words.reshape(-1, *sample.words.shape[2:])
    warps = warps[(warps >= 0).any(axis=(1, 2))]
    lanes = [warp[:, (warp >= 0).sum(axis=0).argmax()] for warp in warps[:: len(warps) // 16 + 1]]
    return [lane[lane >= 0] for lane in lanes]


def _fresh_terms(sites: np.ndarray, index: np.ndarray) -> int:
    by_site, fresh = np.argsort(sites, kind="stable"), np.ones(len(index), bool)
    fresh[by_site[1:]] = np.diff(index[by_site]) != 0
    for distance in range(1, _SHARING_DISTANCE):
        fresh[distance:] &= index[distance:] != index[:-distance]
    return int(fresh.sum())
