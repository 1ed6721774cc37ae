"""Spreading simulation over local threads, a Dask cluster or the user's executor."""

import os
import pickle
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from functools import lru_cache
from itertools import cycle
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from layoutevo.errors import InputError, LayoutevoError
from layoutevo.layout import Plan
from layoutevo.simulate.estimate import Estimate, Simulator

FIRST_WORKER_SECONDS = 60.0
REPLACEMENT_SECONDS = 600.0  # a batch system may keep a lost worker's replacement in its queue
POLL_SECONDS = 2.0
_SCREENED_TOGETHER = 32  # plans in one job. Handing a job over takes as long as screening a plan.


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _estimate(simulators: Sequence[Simulator], plans: Sequence[Plan], fidelity: int) -> list[list[Estimate]]:
    return [*map(list, zip(*(simulator.estimates(plans, fidelity) for simulator in simulators)))]


@lru_cache(maxsize=1)
def _read(path: str) -> Sequence[Simulator]:
    return pickle.loads(Path(path).read_bytes())


def _estimate_from_file(path: str, plans: Sequence[Plan], fidelity: int) -> list[list[Estimate]]:
    return _estimate(_read(path), plans, fidelity)


def connect(address: str) -> Any:
    """A client of the Dask scheduler at an address."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask. Install it with: pip install 'layoutevo[dask]'") from None
    try:
        return Client(address, timeout=5, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address} ({error}). Check the address.") from None


class Workers(ExitStack):
    """Runs estimates. Each worker receives the traces once.

    `executor` is None for local threads, a Dask client or its executor, or any other `Executor`.
    """

    def __init__(
        self, simulators: Sequence[Simulator], executor: Any = None, threads: int | None = None
    ) -> None:
        super().__init__()
        self._client: Any = executor if hasattr(executor, "scatter") else getattr(executor, "_client", None)
        self._threads = threads or cores()
        self._task: Any = _estimate
        self._payload: Any = simulators
        if self._client:
            self._require_worker(FIRST_WORKER_SECONDS)
            # Scattered data dies with its last holder. A task stays with the scheduler, which runs it again.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                self._payload = self._client.submit(pickle.loads, pickle.dumps(simulators), pure=False)
            self.callback(self._payload.release)
        elif executor is None:
            executor = ThreadPoolExecutor(self._threads)
            self.callback(executor.shutdown, wait=False, cancel_futures=True)
        elif not isinstance(executor, Executor):
            raise InputError("executor must be a concurrent.futures.Executor or a Dask client.")
        elif not isinstance(executor, ThreadPoolExecutor):
            self._task, self._payload = _estimate_from_file, self._in_a_file(simulators)
        self._executor = executor

    def _in_a_file(self, simulators: Sequence[Simulator]) -> str:
        try:
            path = Path(self.enter_context(tempfile.TemporaryDirectory())) / "simulators.pickle"
            path.write_bytes(pickle.dumps(simulators))
        except OSError as error:
            self.close()
            raise InputError(
                f"The traces for the executor's workers cannot be stored in the temporary folder: "
                f"{error.strerror}. Free some space there, or set TMPDIR to another folder."
            ) from None
        return str(path)

    def estimates(self, plans: Sequence[Plan], fidelity: int) -> Iterator[tuple[int, list[Estimate]]]:
        """Each plan's position and its estimate for each call, as they arrive."""
        seats = self._seats() if self._client else []
        each = -(-len(plans) // (len(seats) or self._threads))
        size = 1 if fidelity else min(max(each, 1), _SCREENED_TOGETHER)
        starts = range(0, len(plans), size)
        tasks = [(self._task, self._payload, plans[start : start + size], fidelity) for start in starts]
        if self._client:
            jobs = [
                self._client.submit(*task, pure=False, **seat)
                for task, seat in zip(tasks, cycle(seats or [{}]))
            ]
            done = self._from_cluster(jobs)
        else:
            jobs = [self._executor.submit(*task) for task in tasks]
            done = ((job, job.result()) for job in as_completed(jobs))
        positions = dict(zip(jobs, starts))
        try:
            for job, estimates in done:
                yield from enumerate(estimates, positions[job])
        finally:
            for job in jobs:
                if not job.done():
                    job.cancel()

    def _seats(self) -> list[dict[str, Any]]:
        """A worker to suggest for each job. Dask would pile a small batch on the holder of the traces."""
        threads = self._client.nthreads()
        seats = sorted((n, address) for address, count in threads.items() for n in range(count))
        return [{"workers": [address], "allow_other_workers": True} for _, address in seats]

    def _from_cluster(self, jobs: list[Any]) -> Iterator[tuple[Any, list[list[Estimate]]]]:
        """Dask would wait for ever on a cluster with no workers, so each wait here is short."""
        from distributed import KilledWorker

        finished: SimpleQueue[Any] = SimpleQueue()
        for job in jobs:
            job.add_done_callback(finished.put)
        left = len(jobs)
        while left:
            job = None
            try:
                job = finished.get(timeout=POLL_SECONDS)
                estimates = job.result(timeout=POLL_SECONDS)
            except (Empty, TimeoutError):
                if job is not None:  # its worker died with the result, which is being computed again
                    finished.put(job)
                self._require_worker(REPLACEMENT_SECONDS)
                continue
            except KilledWorker:
                raise LayoutevoError(
                    "One simulation was on several Dask workers in turn when they died. See their logs, "
                    "give them more memory, and carry on with --resume."
                ) from None
            left -= 1
            yield job, estimates

    def _require_worker(self, seconds: float) -> None:
        try:
            self._client.wait_for_workers(1, timeout=seconds)
        except TimeoutError:
            raise LayoutevoError(
                f"The Dask cluster has had no worker for {seconds:g} s. Start one, and use --resume."
            ) from None
