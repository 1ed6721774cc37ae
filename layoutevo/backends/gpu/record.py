"""Recording a GPU kernel's own requests, by warp, and checking that each is in range."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from layoutevo.backends.gpu.code import POISON_AXIS_SHIFT, POISONED, Code
from layoutevo.backends.gpu.ptx.arithmetic import SeenArray
from layoutevo.backends.gpu.ptx.assembly import Assembly
from layoutevo.backends.gpu.ptx.recording import Watched, WordForm, recording
from layoutevo.backends.gpu.runtime import elapsed
from layoutevo.backends.gpu.sampling import Stretch, block_count, sampled_launches, stretches, warp_count
from layoutevo.cuda.library import Build, cupy, ptx_of
from layoutevo.errors import InputError, KernelError, out_of_range
from layoutevo.program import Launch, Place, Step
from layoutevo.trace import words
from layoutevo.trace.gpu_sites import Site
from layoutevo.trace.model import Blocks, GpuTrace

RECORDER = Path(__file__).with_name("record.cu").read_text()
_SUM_BITS = 12  # a checksum is gathered in 2**this parts, so that its atomics seldom meet
RECORDER_BUILD = Build(("-rdc=true", f"-DLE_SITE_SHIFT={words.SITE_SHIFT}", f"-DLE_SUM_BITS={_SUM_BITS}"))
_FORM = WordForm(words.SITE_SHIFT, words.SITES, words.ARRAY_SHIFT, words.STORE)
_REQUESTS = {False: 1 << 15, True: 1 << 12}  # by whether they go to shared memory
_MOST_BLOCKS = 2048
_FITS_ANY_BLOCK = "-maxrregcount=64"
_STATE_FIELDS = 8


class Recorder:
    """`fresh_arguments` gives copies to work on. `overrun` has the shared arrays whose ends were passed."""

    def __init__(
        self, step: Step, code: Code, fresh_arguments: Callable[[], dict[str, Any]], limit: float
    ) -> None:
        self._step, self._code, self._fresh_arguments, self._limit = step, code, fresh_arguments, limit
        self._traced: list[tuple[str, str]] = []
        self._watched: dict[str, Watched] = {}
        self._sites: list[Site] = []
        self._checksums: dict[tuple[int, ...], int] = {}
        self.overrun: set[str] = set()
        arguments = fresh_arguments()
        for place in step.arrays:
            self._watch(place, arguments.get(place))
        if len(self._traced) > words.ARRAYS:
            raise InputError(
                f"{step.name} uses {len(self._traced)} arrays and fields. "
                f"The limit is {words.ARRAYS}: split it."
            )
        helper = ptx_of(RECORDER, RECORDER_BUILD)[0]
        self._loaded = code.rewritten(self._recording, helper, [_FITS_ANY_BLOCK]) if self._watched else None

    def trace(self) -> GpuTrace:
        names = [(self._step.arrays[place], field) for place, field in self._traced]
        has_shared = any(Place.of(place).is_site for place in self._watched)
        return GpuTrace(
            tuple(words.FIELD_MARK.join(filter(None, parts)) for parts in names),
            self._samples(is_shared=False) if self._loaded else (),
            self._samples(is_shared=True) if has_shared else (),
            tuple(self._sites),
        )

    def refuse_overruns(self, places: Collection[str]) -> None:
        """Raises unless the kernels are seen to stay inside these arrays, or only read those out of sight."""
        for place in places:
            if place not in self._watched and self._code.is_written(place):
                raise InputError(
                    f"{place} is a view into larger memory, and {self._step.name} could write past it, which "
                    f"tuning cannot check. If the kernel stays inside, pass {place}.copy()."
                )
        if self._loaded:
            self._run(self._code.launches, {}, is_shared=False)

    def stays_in_range(self, launches: Sequence[Launch]) -> bool:
        """Whether these launches can be made, and no access of theirs passes the end of an array."""
        if not all(place in self._watched for place in self._step.arrays):
            return False
        try:
            self._run(launches, {}, is_shared=False)
        except KernelError:
            return False
        return True

    def checksum_of_stores(self, block: tuple[int, ...]) -> int:
        """Of the elements that all threads store to with this block, each as often as it is stored to."""
        if block not in self._checksums:
            sums = cupy().zeros(1 << _SUM_BITS, np.uint64)
            self._run([one.with_block(block) for one in self._code.launches], {}, False, sums.data.ptr)
            self._checksums[block] = int(sums.get().sum())
        return self._checksums[block]

    def _watch(self, place: str, array: Any) -> None:
        """Only the fields that the kernels touch are in the trace."""
        code, obstacle = self._code, self._code.obstacle(place, array)
        if array is None:
            seen = None if obstacle and not obstacle.traced else code.shared[place].seen
        else:
            seen = code.watchable(place, array)
        fields = array.dtype.names if array is not None and array.dtype.names else ("",)
        used = sorted({n for assembly in code.assemblies for n in assembly.fields_used(place)}) or [0]
        numbers = {n: len(self._traced) + count for count, n in enumerate(used)}
        self._traced += [(place, fields[n]) for n in used]
        if seen:
            strides = seen.strides if array is None else array.strides
            each = tuple(numbers.get(n, numbers[used[0]]) for n in range(len(fields)))
            self._watched[place] = Watched(seen, strides, words.shifts(seen.shape), each)

    def _recording(self, assembly: Assembly) -> str:
        own = {place: one for place, one in self._watched.items() if place in assembly.sources}
        return recording(assembly, own, _FORM, self._sites)

    def _samples(self, is_shared: bool) -> tuple[Blocks, ...]:
        """Run once to count each warp's requests, and again for each stretch of them."""
        launches = self._code.launches
        standing_for = sampled_launches(launches)
        counting = {n: Stretch(min(block_count(launches[n]), _MOST_BLOCKS), 0) for n in standing_for}
        room = _REQUESTS[is_shared] // len(counting)
        plans = {
            n: stretches(counts, room) for n, (_, counts) in self._run(launches, counting, is_shared).items()
        }
        samples = []
        for turn in range(max(map(len, plans.values()))):
            wanted = {n: plan[turn] for n, plan in plans.items() if turn < len(plan)}
            for n, (found, _) in self._run(launches, wanted, is_shared).items():
                warm = wanted[n].warm if (found[:, :, wanted[n].warm :] >= 0).any() else 0
                if recorded := int((found[:, :, warm:] >= 0).any(axis=3).sum()):
                    scale = wanted[n].requests * sum(map(block_count, standing_for[n])) / recorded
                    samples.append(Blocks(found, scale, block_count(launches[n]), warm, len(standing_for[n])))
        return tuple(samples)

    def _run(
        self, launches: Sequence[Launch], wanted: Mapping[int, Stretch], is_shared: bool, sums: int = 0
    ) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """For some of the launches, the words of a stretch, and where each warp's count of requests ended."""
        assert self._loaded
        cp, arguments = cupy(), self._fresh_arguments()
        seen = {place: one.seen for place, one in self._watched.items() if place in arguments}
        loaded = self._loaded(arguments, seen)
        loaded.take_state()
        address = loaded.module.get_global_var("le_state")
        memory = cp.cuda.UnownedMemory(address, 8 * _STATE_FIELDS, loaded.module)
        state = cp.ndarray(_STATE_FIELDS, np.int64, cp.cuda.MemoryPointer(memory, 0))
        faults, buffers = cp.zeros((words.ARRAYS, 2), np.int64), {}
        state[...] = idle = cp.array([0, 0, faults.data.ptr, 0, 0, 0, 0, sums])

        def work() -> None:
            for n, launch in enumerate(launches):
                if n in wanted:
                    (blocks, depth, starts, *_), warps = wanted[n], warp_count(launch)
                    found = cp.full((blocks, warps, depth, 32), -1, np.int64)
                    buffers[n] = found, cp.asarray(np.zeros((blocks, warps), np.int32) - starts, np.int32)
                    pointers = [one.data.ptr for one in (*buffers[n], faults)]
                    first = block_count(launch) // 2 - blocks // 2
                    state[...] = cp.array([*pointers, first, blocks, depth, int(is_shared), 0])
                loaded.bound(launch)()
                if n in wanted:
                    state[...] = idle

        elapsed(work, self._limit)
        for (place, _), (count, byte) in zip(self._traced, faults.tolist()):
            if count and Place.of(place).is_site:
                self.overrun.add(place)
            elif count:
                raise _fault(self._step.name, place, self._watched[place].seen, byte)
        return {n: (found.get(), counts.get()) for n, (found, counts) in buffers.items()}


def _fault(kernel: str, name: str, seen: SeenArray, byte: int) -> KernelError:
    element, half = byte // seen.itemsize, 1 << POISON_AXIS_SHIFT - 1
    if POISONED - half <= element < POISONED + (len(seen.shape) << POISON_AXIS_SHIFT):
        axis, index = divmod(element - POISONED + half, 2 * half)
        return out_of_range(kernel, name, seen.shape, axis, index - half)
    indices = seen.indices(byte, 64)[0]
    wrong = [(axis, i) for axis, i in enumerate(indices) if not 0 <= i < seen.shape[axis]]
    return out_of_range(kernel, name, seen.shape, *[(0, element), *wrong][-1])
