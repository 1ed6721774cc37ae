"""Machines: the caches that a fitness is simulated for."""

from layoutevo.machine.lookup import PRESETS, find_machine
from layoutevo.machine.spec import Cache, Gpu, Machine

__all__ = ["PRESETS", "Cache", "Gpu", "Machine", "find_machine"]
