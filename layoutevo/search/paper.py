"""The search space of Swatman et al.: one pure chromosome for all arrays."""

import math
from dataclasses import dataclass, replace

from layoutevo.errors import InputError
from layoutevo.layout import Layout, Plan, Shape
from layoutevo.layout.sharing import cell_shape, shared_plan
from layoutevo.search.space import Chromosome, Slot, Space, all_bits


def _in_c_order(shape: Shape) -> Layout:
    return Layout.ordered(shape, range(len(shape)))


@dataclass(frozen=True)
class PaperSpace(Space):
    """Its one slot has the cells of the largest array, and `shapes` has the shape of every array."""

    is_pure = True

    @classmethod
    def within(cls, space: Space, cap: float | None) -> "PaperSpace":
        """For the largest array of a space, and for all others of its rank. `cap` is the user's own."""
        slots = [slot for slot in space.slots if not slot.strided_only]
        if not slots:
            raise InputError(
                "The paper's family is interleaved, and no array of this kernel can be. Use --family full."
            )
        largest = max(slots, key=lambda slot: math.prod(slot.shape))
        cells = cell_shape(largest.shape)
        shapes = {
            name: slot.shapes.get(name, slot.shape)
            for slot in slots
            for name in slot.names
            if len(cell_shape(slot.shape)) == len(cells)
        }
        needed = max(layout.overhead for layout in shared_plan("morton", shapes).values())
        if cap and needed > cap:
            raise InputError(
                f"Pure chromosomes take {needed:.2f}× memory at this shape. Raise --max-overhead, "
                "or use --family full."
            )
        slot = replace(largest, names=tuple(shapes), given=_in_c_order(cells), shapes=shapes)
        return cls((slot,), max(needed, space.max_overhead))

    def plan(self, chromosome: Chromosome) -> Plan:
        return shared_plan(str(chromosome[0]), self.slots[0].shapes)

    def chromosome_of(self, plan: Plan) -> Chromosome:
        (slot,) = self.slots
        whole = [plan[name] for name in plan if cell_shape(slot.shapes[name]) == slot.shape]
        bits = [axis for axis in all_bits(whole[0] if whole else slot.given) if axis < len(slot.shape)]
        return (replace(slot.given, tile=tuple(bits)),)

    def repaired(self, slot: Slot, layout: Layout) -> Layout:
        return replace(slot.given, tile=tuple(all_bits(slot.with_reserve(layout))))

    def allows(self, plan: Plan) -> bool:
        return super().allows(plan) and not any(any(layout.pad) for layout in plan.values())

    def mutations(self, slot: Slot) -> dict[str, int]:
        return {"move bit": 12, "move bits": 6, "swap bits": 6, "invert": 2, "transpose": 1}

    def baselines(self) -> dict[str, Plan]:
        (slot,) = self.slots
        each = [replace(slot, names=(name,), given=_in_c_order(s)) for name, s in slot.shapes.items()]
        return Space(tuple(each), self.max_overhead).baselines()
