"""A file's content in the terms in which it is compared: lines of text, and arrays of values.

An array counts by its values and not by their order in memory, a database by its rows, and an archive by
its members. Formats are known by their first bytes. One that is unknown or damaged counts by its bytes.
"""

import bz2
import gzip
import io
import lzma
import pickle
import re
import sqlite3
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any

import numpy as np

Part = list[str] | np.ndarray
Parts = Iterator[tuple[str, Part]]

_NUMPYS_BUILDERS = ("_reconstruct", "_frombuffer", "scalar", "ndarray", "dtype")
_NOT_IN_TEXT = re.compile(rb"[\x00-\x06\x0e-\x1a]")  # control characters that no log has
_TAR_MARK = slice(257, 262)
_SQLITE_JOURNAL_MODE = slice(18, 20)


def parts_of(data: bytes) -> dict[str, Part]:
    """By names that are unique within the file."""
    return dict(_parts(data, ""))


def _parts(data: bytes, name: str) -> Parts:
    readers = [reader for start, reader in _READERS.items() if data.startswith(start)]
    for reader in (*readers, *[_tar] * (data[_TAR_MARK] == b"ustar"), _text):
        with suppress(Exception):  # each reader has errors of its own
            return iter([*reader(data, name)])
    return iter([(name, np.frombuffer(data, np.uint8))])


def _text(data: bytes, name: str) -> Parts:
    if _NOT_IN_TEXT.search(data):
        raise ValueError("not text")
    yield name, data.decode(errors="surrogateescape").split("\n")


def _array(array: np.ndarray, name: str, seen: dict[int, Any]) -> Parts:
    yield f"{name} type", [f"{array.dtype} {array.shape}"]
    if array.dtype.names:
        for field in array.dtype.names:
            yield from _array(array[field], f"{name} {field}", seen)
    elif array.dtype.hasobject:
        yield from _object(array.tolist(), name, seen)
    elif array.nbytes:
        yield name, np.ascontiguousarray(array).reshape(-1).view(f"V{array.itemsize}")


def _npy(data: bytes, name: str) -> Parts:
    """A file may hold several arrays in a row."""
    file = io.BytesIO(data)
    while (start := file.tell()) < len(data):
        try:
            array = np.lib.format.read_array(file)
        except ValueError:  # it has objects, and they are pickled after the header
            array = _InertUnpickler(file).load()
        yield from _array(array, f"{name} {start}", {})


def _pickle(data: bytes, name: str) -> Parts:
    file, values = io.BytesIO(data), []
    while file.tell() < len(data):
        values.append(_InertUnpickler(file).load())
    return _object(values, name, {})


class _Inert:
    """Stands for an object of any class in a pickle, and only keeps what it is given."""

    given: list[Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> "_Inert":
        self = super().__new__(cls)
        self.given = [cls.__name__, args, kwargs]
        return self

    def _keep(self, *values: Any) -> None:
        self.given.append(values)

    __setstate__ = __setitem__ = append = extend = _keep


class _InertUnpickler(pickle.Unpickler):
    """It runs none of the code that a pickle names, but for NumPy's own builders of arrays."""

    def find_class(self, module: str, name: str) -> Any:
        is_numpys = module == "numpy" or module.startswith(("numpy._core.", "numpy.core."))
        if is_numpys and name in _NUMPYS_BUILDERS:
            return super().find_class(module, name)
        if is_numpys and name in ("recarray", "matrix"):
            return np.ndarray
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 writes bytes
            return lambda text, _: text.encode("latin1")
        return type(f"{module}.{name}", (_Inert,), {})


def _object(value: Any, name: str, seen: dict[int, Any]) -> Parts:
    """`seen` holds the containers so far, since one may contain itself."""
    if isinstance(value, np.ndarray | np.generic):
        yield from _array(np.asarray(value), name, seen)
    elif isinstance(value, bytes | bytearray):
        yield name, np.frombuffer(value, np.uint8)
    elif not isinstance(value, _Inert | dict | list | tuple | set | frozenset):
        yield name, [repr(value)]
    elif id(value) in seen and not isinstance(value, tuple):
        yield name, ["as before"]
    else:
        seen[id(value)] = value
        yield f"{name} type", [type(value).__name__]
        items = (
            value.given if isinstance(value, _Inert) else value.items() if isinstance(value, dict) else value
        )
        for n, item in enumerate(items):
            yield from _object(item, f"{name} {n}", seen)


def _zip(data: bytes, name: str) -> Parts:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        yield f"{name} members", archive.namelist()
        for n, member in enumerate(archive.infolist()):
            yield from _parts(archive.read(member), f"{name} member {n}")


def _tar(data: bytes, name: str) -> Parts:
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        yield f"{name} members", [f"{member.name} {member.linkname}" for member in archive]
        for n, member in enumerate(archive):
            if member.isfile() and (file := archive.extractfile(member)):
                yield from _parts(file.read(), f"{name} member {n}")


def _sqlite(data: bytes, name: str) -> Parts:
    image = bytearray(data)
    image[_SQLITE_JOURNAL_MODE] = 1, 1  # a database in memory cannot have a write-ahead log
    with closing(sqlite3.connect(":memory:")) as database:
        database.deserialize(image)
        for table, definition in database.execute("select name, sql from sqlite_master where type = 'table'"):
            rows = database.execute('select * from "{}"'.format(table.replace('"', '""')))
            yield f"{name} table {table}", [definition, *map(repr, rows)]


_READERS: dict[bytes | tuple[bytes, ...], Callable[[bytes, str], Parts]] = {
    b"\x93NUMPY": _npy,
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): _pickle,
    b"PK\x03\x04": _zip,
    b"SQLite format 3\0": _sqlite,
    b"\x1f\x8b": lambda data, name: _parts(gzip.decompress(data), name),
    b"BZh": lambda data, name: _parts(bz2.decompress(data), name),
    b"\xfd7zXZ": lambda data, name: _parts(lzma.decompress(data), name),
}
