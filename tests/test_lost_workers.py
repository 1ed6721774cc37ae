"""Losing Dask workers costs only their tasks."""

import os
import signal

import pytest

from experiments.programs import loopback_cluster
from layoutevo.errors import LayoutevoError
from layoutevo.simulate import workers


@pytest.mark.slow
def test_all_workers_may_die_when_idle_or_busy_and_an_empty_cluster_is_reported(monkeypatch):
    class Doubler:  # local, so that it travels by value
        def estimates(self, plans, fidelity):
            return [os.getpid() if fidelity else 2 * plan for plan in plans]

    def kill_all():
        for pid in client.run(os.getpid).values():
            os.kill(pid, signal.SIGKILL)

    monkeypatch.setattr(workers, "pickle", pytest.importorskip("cloudpickle"))
    monkeypatch.setattr(workers, "POLL_SECONDS", 0.2)
    expected = {n: [2 * n] for n in range(20)}
    with loopback_cluster(2) as client, workers.Workers([Doubler()], client) as pool:
        assert len({pid for _, (pid,) in pool.estimates(range(2), 1)}) == 2  # even a small batch is spread
        assert dict(pool.estimates(range(20), 0)) == expected
        kill_all()
        arriving = pool.estimates(range(20), 0)
        first = next(arriving)
        kill_all()
        assert dict([first, *arriving]) == expected
        client.cluster.scale(0)
        client.sync(client.cluster._correct_state)
        monkeypatch.setattr(workers, "REPLACEMENT_SECONDS", 0.5)
        with pytest.raises(LayoutevoError, match=r"no worker for 0\.5 s"):
            next(pool.estimates([1], 0))
