"""From what the user typed after `--machine` to a machine."""

from pathlib import Path

from layoutevo.errors import InputError, brief
from layoutevo.files import PathLike
from layoutevo.machine.host import detect_cpu, with_calibration
from layoutevo.machine.spec import Machine
from layoutevo.machine.yaml_file import read_machine

PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def find_machine(given: PathLike) -> Machine:
    """The host's CPU, a preset or a YAML file."""
    name = str(given).lower()
    if name == "host":
        return with_calibration(detect_cpu())
    if name in PRESETS:
        return read_machine(PRESETS[name])
    if Path(given).suffix or Path(given).exists():
        return read_machine(given)
    raise InputError(f"Unknown machine {brief(given)}. Use host, {', '.join(PRESETS)} or a YAML file.")
