"""Full disks, little memory, and files whose size or depth could make a reader slow."""

import errno
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from numba.core.caching import IndexDataCacheFile

from layoutevo.cli.tables import LayoutRow, read_layouts
from layoutevo.compiling import cached_jit
from layoutevo.errors import InputError
from layoutevo.files import FolderLock
from layoutevo.machine import Cache, memory
from layoutevo.machine.yaml_file import parse_machine
from layoutevo.simulate.pycachesim import Hierarchy
from layoutevo.simulate.workers import Workers


def no_space(*args):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_full_temporary_folder_is_named_and_left_clean(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(Path, "write_bytes", no_space)
    with ProcessPoolExecutor(1) as executor, pytest.raises(InputError, match=r"No space left.*set TMPDIR"):
        Workers([], executor)
    assert not [*tmp_path.iterdir()]


def test_our_loops_run_although_their_cache_is_full(monkeypatch):
    monkeypatch.setattr(IndexDataCacheFile, "save", no_space)
    assert cached_jit()(lambda n: n + 1)(1) == 2


def test_a_cache_that_memory_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda: 400 << 20)
    with pytest.raises(InputError, match="2048 MiB of L3 needs 1024 MiB"):
        Hierarchy([Cache("L3", 1 << 21, 16, 64, 40)])


@pytest.mark.parametrize("opening", ["[", "{", "{a: ", "- ", "? "])
def test_deep_yaml_is_refused_at_once(opening):
    with pytest.raises(InputError, match="nested more than 16"):
        parse_machine(opening * (60_000 // len(opening)), "deep")


@pytest.mark.parametrize("blank", ["\n", ",,\n", " ;\t\r\n"])
def test_blank_lines_of_a_table_are_passed_over_and_counted(tmp_path, blank):
    blanks = blank * 1_000_000
    (path := tmp_path / "layouts.csv").write_text(f"{blanks}pattern,layout\n{blanks},F\n{blanks}")
    assert read_layouts(path) == [LayoutRow("F")]
    path.write_text(f"pattern,layout\n{blanks}gemm,\n")
    with pytest.raises(InputError, match=r"Row 1000002 .* no layout"):
        read_layouts(path)


def test_too_many_rows_are_refused_before_they_are_parsed(tmp_path):
    (path := tmp_path / "layouts.csv").write_text("a\n" * 8_000_000)
    with pytest.raises(InputError, match="more than 100000 rows"):
        read_layouts(path)


def test_a_forked_child_does_not_keep_a_run_folder_locked(tmp_path):
    fork = multiprocessing.get_context("fork")
    started, may_end = fork.Event(), fork.Event()
    child = fork.Process(target=lambda: (started.set(), may_end.wait(60)), daemon=True)
    with closing(FolderLock(tmp_path)):
        child.start(), started.wait(60)
        with pytest.raises(InputError, match="Another run"):
            FolderLock(tmp_path)
    FolderLock(tmp_path).close()
    may_end.set(), child.join()
