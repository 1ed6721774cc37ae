"""What a machine is. Every value is checked here, because pycachesim checks almost none."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from layoutevo.errors import InputError

BANKS, BANK_BYTES = 32, 4  # of a GPU's shared memory
MAX_LEVELS = 4
MAX_LINES = 1 << 25
MAX_WAYS = 1024


def _require(holds: bool, what: str, value: object, rule: str) -> None:
    if not holds:
        raise InputError(f"{what} is {value}, but must be {rule}")


def _require_power_of_two(what: str, value: int, low: int, high: int) -> None:
    holds = low <= value <= high and value.bit_count() == 1
    _require(holds, what, value, f"a power of two from {low} to {high}")


@dataclass(frozen=True)
class Cache:
    """One level. `latency` is the cost of a hit, in cycles."""

    name: str
    sets: int
    ways: int
    line: int
    latency: float
    replacement: str = "LRU"
    write_back: bool = True
    write_allocate: bool = True

    def __post_init__(self) -> None:
        of = f" of {self.name}"
        _require(1 <= self.ways <= MAX_WAYS, "ways" + of, self.ways, f"from 1 to {MAX_WAYS}")
        _require(self.sets >= 1, "sets" + of, self.sets, "at least 1")
        lines = self.sets * self.ways
        _require(lines <= MAX_LINES, "sets × ways" + of, lines, f"at most {MAX_LINES}")
        _require_power_of_two("line" + of, self.line, 16, 4096)
        _require(self.latency > 0, "latency" + of, self.latency, "positive")
        _require(self.replacement in ("LRU", "FIFO"), "replacement" + of, self.replacement, "LRU or FIFO")
        holds = self.write_back or not self.write_allocate
        _require(holds, "write_allocate" + of, "true", "false in a write-through cache")

    @property
    def size(self) -> int:
        return self.sets * self.ways * self.line


@dataclass(frozen=True)
class Gpu:
    """What a GPU has besides caches. Costs are picoseconds of the whole device's time."""

    multiprocessors: int
    resident_warps: int
    instruction: float  # one integer instruction of one warp
    l1_pass: float  # one pass over the 32 banks; a request makes one for each word in its fullest bank
    l2_span: float  # each 1 KiB span that a request needs from L2
    l2_sector: float
    memory_page: float  # each 4 KiB page that is opened in device memory
    memory_sector: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            _require(0 <= value < 1e6, f"gpu.{name}", value, "from 0 to 1000000")
        for name in ("multiprocessors", "resident_warps", "l1_pass"):
            _require(getattr(self, name) > 0, f"gpu.{name}", 0, "positive")


@dataclass(frozen=True)
class Machine:
    """A chain of caches in front of memory. Latencies are in cycles."""

    name: str
    caches: tuple[Cache, ...]
    memory_latency: float
    page: int = 2 << 20  # of arrays of 4 MiB and more, for which NumPy asks for huge pages
    tlb_entries: int = 2048
    tlb_latency: float = 30.0
    stream_latency: float = 16.0  # a line from memory that the prefetcher saw coming
    calibrated: bool = False
    gpu: Gpu | None = None

    def __post_init__(self) -> None:
        count = len(self.caches)
        _require(1 <= count <= MAX_LEVELS, "the number of caches", count, f"from 1 to {MAX_LEVELS}")
        _require(self.gpu is None or count == 2, "the number of caches", count, "2 on a GPU")
        for near, far in pairwise(self.caches):
            _require(far.line >= near.line, f"line of {far.name}", far.line, f"at least that of {near.name}")
        for name in ("memory_latency", "tlb_latency", "stream_latency"):
            _require(getattr(self, name) > 0, name, getattr(self, name), "positive")
        _require_power_of_two("page", self.page, 4096, 1 << 30)
        _require(8 <= self.tlb_entries <= 1 << 16, "tlb_entries", self.tlb_entries, "from 8 to 65536")

    @property
    def device(self) -> Literal["cpu", "gpu"]:
        return "gpu" if self.gpu else "cpu"
