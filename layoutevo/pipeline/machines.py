"""Choosing the machine and the device of a run, and calibrating this one."""

from layoutevo.backends.registry import backend_on
from layoutevo.errors import InputError, brief
from layoutevo.files import PathLike
from layoutevo.machine import Machine, find_machine
from layoutevo.machine.host import store_calibration, with_calibration
from layoutevo.program.model import Device


def is_host(machine: PathLike | Machine) -> bool:
    return str(machine).lower() == "host"


def _found(machine: PathLike | Machine) -> Machine:
    return machine if isinstance(machine, Machine) else find_machine(machine)


def device_for(device: str | None, machine: PathLike | Machine) -> Device | None:
    """The device that was asked for or, failing that, the one that the machine is."""
    if device is None:
        return None if is_host(machine) else _found(machine).device
    if device.lower() not in ("cpu", "gpu"):
        raise InputError(f"Unknown device {brief(device)}. Use cpu or gpu.")
    return "gpu" if device.lower() == "gpu" else "cpu"


def machine_for(given: PathLike | Machine, device: Device) -> Machine:
    machine = with_calibration(backend_on(device).detect_machine()) if is_host(given) else _found(given)
    if machine.device != device:
        raise InputError(
            f"The machine {machine.name} is a {machine.device.upper()}, "
            f"and the kernel runs on a {device.upper()}. Choose another."
        )
    return machine


def calibrate_host(device: Device) -> Machine:
    backend = backend_on(device)
    detected = backend.detect_machine()
    calibrated = backend.calibrate(detected)
    store_calibration(detected, calibrated)
    return calibrated
