"""What an answer is remembered by: the kernel's code, its arguments' types and sizes, and the machine."""

import math
import re
from collections.abc import Hashable, Mapping
from typing import Any

import numba
import numpy as np
from llvmlite import binding

from layoutevo.digests import digest
from layoutevo.machine.facts import read_fact
from layoutevo.machine.host import CPU_INFO
from layoutevo.packed.containers import arrays_in, is_instance, parts
from layoutevo.program.fingerprint import fingerprint
from layoutevo.version import VERSION

_ROUND_EXTENT = 128  # multiples of it meet cache conflicts that other extents do not


def arguments_text(values: Mapping[str, Any]) -> str:
    """The type of each argument, and the size class of each array. With no array, integers set the size."""
    arrays = {place: array for name, value in values.items() for place, array in arrays_in(value, name)}
    words = [f"{name}: {_type_text(value)}" for name, value in values.items()]
    words += [f"{place} {'×'.join(map(_size_class, array.shape))}" for place, array in arrays.items()]
    if not arrays:
        words += [f"{name} {_size_class(n)}" for name, n in values.items() if isinstance(n, int | np.integer)]
    return ", ".join(words)


def _type_text(value: Any) -> str:
    if hasattr(value, "py_func"):
        return f"function {fingerprint(value)[:12]}"
    text = re.sub(r"#[0-9a-f]+", "", str(numba.typeof(value)))  # a jitclass's name has its address
    classes = [one._numba_type_ for one in (value, *(part for _, part in parts(value))) if is_instance(one)]
    return " ".join([text, *(fingerprint(kind)[:12] for kind in classes)])


def _size_class(extent: Any) -> str:
    """The nearest power of two, and a star for a round extent."""
    nearest = 2 ** round(math.log2(extent)) if extent > 0 else 0
    return f"~{nearest}" + "*" * bool(extent and not extent % _ROUND_EXTENT)


def machine_text() -> str:
    """One cache folder may serve a cluster's many kinds of node."""
    facts = re.findall(r"^(?:model name|cache size)\s*:\s*(.+)", read_fact(CPU_INFO), re.MULTILINE)
    threads = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    return ", ".join([*dict.fromkeys(facts), binding.get_host_cpu_name(), f"{threads} threads"])


def key_of(code: str, arguments: str, machine: str) -> str:
    facts: list[Hashable] = [VERSION, numba.__version__, np.__version__, code, arguments, machine]
    return digest(facts)[:32]
