"""The built-in applications, one to a module. Each module's `APP` is a `Builtin`."""

from importlib import import_module
from typing import TYPE_CHECKING

from layoutevo.errors import InputError, brief

if TYPE_CHECKING:  # the names are needed before NumPy may be imported
    from layoutevo.program import Builtin

PAPER = ("mm-ijk", "mmt-ijk", "mm-ikj", "mmt-ikj", "jacobi2d", "crout", "cholesky", "himeno")
NAMES = (
    *PAPER,
    *("transpose", "adi", "rotate", "raymarch", "lorentz", "deposit", "lbm", "dtw"),
    *("nbody", "push", "align", "biquad", "backproject"),
)


def canonical_name(given: str) -> str:
    """A built-in's name, whatever the letter case, hyphens and underscores."""
    for name in NAMES:
        if name.replace("-", "") == given.strip().lower().replace("-", "").replace("_", ""):
            return name
    raise InputError(f"Unknown application {brief(given)}. Use FILE.py:KERNEL or one of: {', '.join(NAMES)}.")


def builtin(name: str) -> "Builtin":
    return import_module(f"layoutevo.applications.{canonical_name(name).replace('-', '_')}").APP
