"""Checking what the user asked of a run."""

from typing import Any

from layoutevo.errors import InputError, brief
from layoutevo.program import Device, Program
from layoutevo.result.settings import Settings
from layoutevo.simulate.simulators import check_model

FAMILIES = ("full", "strided", "paper")
_LARGEST_NUMBER = 1e20  # a result file holds none much larger


def check_settings(settings: Settings, device: Device, workers: int | None) -> None:
    check_model(settings.model, device)
    if settings.family not in FAMILIES:
        raise InputError(f"Unknown family {brief(settings.family)}. Use one of: {', '.join(FAMILIES)}.")
    _check_number("The seed", settings.seed, int, 0)
    _check_number("The budget in seconds", settings.budget, int | float, 0.1)
    _check_number("The number of generations", settings.generations, int, 0)
    _check_number("The overhead cap", settings.max_overhead, int | float, 1)
    _check_number("The number of workers", workers, int, 1)


def check_names(settings: Settings, program: Program) -> None:
    """Only the analysis knows the arrays that kernels allocate, so this comes after it."""
    for name in (*settings.arrays, *settings.reserve):
        if name not in program.buffers:
            raise InputError(
                f"There is no array {brief(name)}. The arrays are: {', '.join(program.buffers)}."
            )
    for name, reserve in settings.reserve.items():
        rank = len(program.buffers[name].shape)
        if len(reserve) != 2 or not -rank <= reserve[0] < rank or reserve[1] < 1:
            raise InputError(
                f"Cannot reserve {reserve} of {name}. Give an axis from 0 to {rank - 1} and at least 1 bit."
            )


def _check_number(what: str, value: Any, kind: Any, least: float) -> None:
    if value is not None and not (isinstance(value, kind) and least <= value < _LARGEST_NUMBER):
        raise InputError(
            f"{what} is {brief(value)}. Give a {'whole ' * (kind is int)}number of at least {least}."
        )
