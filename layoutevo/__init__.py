"""Find the memory layout that makes an array kernel fastest, and prove it on the hardware."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from layoutevo.errors import InputError, KernelError, LayoutevoError
from layoutevo.systems import require_a_supported_system
from layoutevo.version import VERSION as __version__

if TYPE_CHECKING:
    from layoutevo.api.evolve import evolve
    from layoutevo.api.explain import Profile, explain
    from layoutevo.api.result import Result, load
    from layoutevo.api.score import score
    from layoutevo.api.tuned import tuned
    from layoutevo.api.validate import validate
    from layoutevo.backends.gpu.cuda_c.kernel import CudaKernel
    from layoutevo.backends.numba_cpu.preparing import prepare
    from layoutevo.capturing.watching import capture
    from layoutevo.export.languages import source_code
    from layoutevo.layout import Layout
    from layoutevo.program import Call
    from layoutevo.report import plots
    from layoutevo.report.page import html_report
    from layoutevo.result.loading import catalogue

# Each name loads on first use, so that `--help` is quick and loading a result needs no simulator.
_HOMES = {
    "Call": "program",
    "CudaKernel": "backends.gpu.cuda_c.kernel",
    "Layout": "layout",
    "Profile": "api.explain",
    "Result": "api.result",
    "capture": "capturing.watching",
    "catalogue": "result.loading",
    "evolve": "api.evolve",
    "explain": "api.explain",
    "html_report": "report.page",
    "load": "api.result",
    "prepare": "backends.numba_cpu.preparing",
    "score": "api.score",
    "source_code": "export.languages",
    "tuned": "api.tuned",
    "validate": "api.validate",
}
__all__ = [
    "Call",
    "CudaKernel",
    "InputError",
    "KernelError",
    "Layout",
    "LayoutevoError",
    "Profile",
    "Result",
    "__version__",
    "capture",
    "catalogue",
    "evolve",
    "explain",
    "html_report",
    "load",
    "plots",
    "prepare",
    "score",
    "source_code",
    "tuned",
    "validate",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        require_a_supported_system()
    if name == "plots":
        return import_module("layoutevo.report.plots")
    if name not in _HOMES:
        raise AttributeError(f"module 'layoutevo' has no attribute {name!r}")
    return getattr(import_module(f"layoutevo.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
