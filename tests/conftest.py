import gc
import os

import pytest
from hypothesis import HealthCheck, settings

import layoutevo as le
from layoutevo.cuda.library import cupy
from layoutevo.measure.bench import Bench
from tests.scripted_clock import NO_TIME, steady_pace

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
gc.set_threshold(
    50_000
)  # compiling makes so many objects that collecting them would take a tenth of the time


@pytest.fixture(autouse=True)
def private_calibration(tmp_path_factory, monkeypatch):
    """A calibration that the developer stored must not reach the tests, nor the other way round."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(autouse=True)
def no_timed_lines_after_keep(monkeypatch):
    monkeypatch.setattr("layoutevo.pipeline.stages.AFTER_KEEP", NO_TIME)


@pytest.fixture
def equal_timings(monkeypatch):
    """Each plan is really simulated, compiled, run and checked, and then said to take one second."""
    really = Bench._sample
    monkeypatch.setattr(Bench, "_sample", lambda *call: really(*call) * 0 + 1.0)
    steady_pace(monkeypatch.setattr, plans_in_a_span=3)


@pytest.fixture(scope="session")
def cp():
    """CuPy with a GPU. Where LAYOUTEVO_GPU=1 declares one, its absence is a failure."""
    try:
        return cupy()
    except le.InputError as error:
        if os.environ.get("LAYOUTEVO_GPU") == "1":
            pytest.fail(f"LAYOUTEVO_GPU=1, but: {error}")
        pytest.skip("no GPU (set LAYOUTEVO_GPU=1 to require one)")
