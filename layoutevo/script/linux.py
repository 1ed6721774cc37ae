"""The calls into Linux that a sandbox needs, and that Python's `os` lacks."""

import ctypes
import os
import re
import signal
from pathlib import Path
from typing import Any, NamedTuple

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR = 442  # the same on x86-64 and Arm; older C libraries have no function for it
_AT_CWD, _AT_RECURSIVE, _ATTRIBUTE_READ_ONLY = -100, 0x8000, 1
_SIGNAL_AT_PARENTS_DEATH, _ADOPT_ORPHANS = 1, 36
_SYS_ADMIN = 1 << 21
_EVERY_USER = ["0", "0", "4294967295"]  # the map of ids outside all user namespaces
_libc = ctypes.CDLL(None, use_errno=True)


class Mount(NamedTuple):
    file_system: str
    is_writable: bool


def _call(name: str, *args: Any) -> None:
    converted = (
        os.fsencode(one) if isinstance(one, str | Path) else ctypes.c_long(one) if type(one) is int else one
        for one in args
    )
    if getattr(_libc, name)(*converted):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def mounts() -> dict[Path, Mount]:
    found = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), fields[4])
        file_system = fields[fields.index(b"-", 6) + 1].decode()
        found[Path(os.fsdecode(point))] = Mount(file_system, fields[5].startswith(b"rw"))
    return found


def is_privileged() -> bool:
    """Whether this process may mount without a user namespace, as root may outside a container."""
    capabilities = int(re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())[0], 16)
    ids = Path("/proc/self/uid_map")
    return bool(capabilities & _SYS_ADMIN) and (not ids.exists() or ids.read_text().split() == _EVERY_USER)


def take_private_mounts(privileged: bool) -> None:
    """Later mounts are this process's own. It must have one thread, and it keeps its user and group."""
    user, group = os.geteuid(), os.getegid()
    _call("unshare", _NEW_MOUNTS if privileged else _NEW_MOUNTS | _NEW_USER)
    if not privileged:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)


def mount(file_system: str, target: Path, options: str = "") -> None:
    _call("mount", file_system, target, file_system, 0, options)


def bind(source: Path, target: Path) -> None:
    _call("mount", source, target, None, _BIND | _RECURSIVE, None)


def make_read_only(target: Path) -> None:
    """Also the mounts below it. Device nodes there can still be written."""
    attributes = (ctypes.c_uint64 * 4)(_ATTRIBUTE_READ_ONLY)
    _call("syscall", _MOUNT_SETATTR, _AT_CWD, target, _AT_RECURSIVE, attributes, ctypes.sizeof(attributes))


def die_with_parent() -> None:
    _call("prctl", _SIGNAL_AT_PARENTS_DEATH, int(signal.SIGKILL), 0, 0, 0)


def adopt_orphans() -> None:
    """A descendant whose parent has ended becomes a child of this process, and so can still be found."""
    _call("prctl", _ADOPT_ORPHANS, 1, 0, 0, 0)
