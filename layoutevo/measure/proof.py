"""What the hardware said of a plan, on timings taken after it was chosen."""

from dataclasses import dataclass

from layoutevo.candidate import Speedup
from layoutevo.layout import Shape
from layoutevo.measure.statistics import LEAST_GAIN, clears


@dataclass(frozen=True)
class KernelTimes:
    """One call's confirmation: fresh timings in pairs."""

    name: str
    weight: float
    given: tuple[float, ...]
    winner: tuple[float, ...]
    speedup: Speedup


@dataclass(frozen=True)
class SizeProof:
    """The calls at one size. `shape` is that of their largest array."""

    shape: Shape
    speedup: Speedup

    @property
    def is_loss(self) -> bool:
        return self.speedup.value * LEAST_GAIN < 1


@dataclass(frozen=True)
class Proof:
    """`challenger` is the row of the best candidate other than the arrays as given."""

    challenger: int
    speedup: Speedup
    kernels: tuple[KernelTimes, ...]
    sizes: tuple[SizeProof, ...]
    check: str
    pack_seconds: float
    unpack_seconds: float
    break_even: int | None

    @property
    def losses(self) -> list[SizeProof]:
        return [size for size in self.sizes if size.is_loss]

    @property
    def shows_gain(self) -> bool:
        """Whether the whole program gains beyond the noise, and no size pays for that."""
        return clears(self.speedup) and not self.losses
