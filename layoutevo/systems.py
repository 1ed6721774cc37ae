"""The systems that layoutevo runs on."""

import platform
import sys

from layoutevo.errors import InputError

_PROCESSORS = ("x86_64", "aarch64")


def require_a_supported_system() -> None:
    """It reads caches and memory from Linux's files, forks, and calls pycachesim by the 64-bit convention."""
    if sys.platform != "linux" or platform.machine() not in _PROCESSORS or sys.maxsize < 1 << 32:
        raise InputError(
            f"layoutevo needs Linux and a 64-bit Python on x86-64 or Arm, and this is {platform.system()} on "
            f"{platform.machine()}. Run it on the Linux machine that your kernel is for, or in WSL 2."
        )
