"""One run to a folder, with and without `flock`."""

import errno
import fcntl
import os

import pytest

from layoutevo import files
from layoutevo.errors import InputError
from layoutevo.files import FolderLock
from tests.support import run_python


def break_flock(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.parametrize("code", [None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_second_run_is_kept_out_until_the_first_closes(tmp_path, monkeypatch, code):
    if code:
        break_flock(monkeypatch, code)
    first = FolderLock(tmp_path / "run")
    for _ in range(2):  # a refusal leaves the holder's lock in place
        with pytest.raises(InputError, match="Another run is using"):
            FolderLock(tmp_path / "run")
    first.close()
    FolderLock(tmp_path / "run").discard()
    assert not [*(tmp_path / "run").iterdir()]


def test_a_killed_run_does_not_block_the_next(tmp_path, monkeypatch):
    script = f"""
import fcntl, os
from layoutevo.files import FolderLock
def flock(*_): raise OSError({errno.ENOSYS}, "")
fcntl.flock = flock
lock = FolderLock({str(tmp_path)!r})
os.kill(os.getpid(), 9)
"""
    assert run_python("-c", script).returncode == -9
    (left,) = tmp_path.glob(".lock-*")
    break_flock(monkeypatch, errno.ENOSYS)
    monkeypatch.setattr(files, "_last_beat", lambda _: pytest.fail("waited for a local process"))
    FolderLock(tmp_path).close()
    assert not left.exists()


def test_a_run_on_another_host_holds_the_folder_while_its_heart_beats(tmp_path, monkeypatch):
    break_flock(monkeypatch, errno.ENOSYS)
    monkeypatch.setattr(files, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(files.socket, "gethostname", lambda: "node1")
    remote = FolderLock(tmp_path)
    (claim,) = tmp_path.glob(".lock-*")
    monkeypatch.setattr(files.socket, "gethostname", lambda: "node2")
    with pytest.raises(InputError, match="Another run is using"):
        FolderLock(tmp_path)
    remote.close()
    claim.touch()  # as a crash leaves it
    monkeypatch.setattr(files, "SILENCE_SECONDS", 0.1)
    FolderLock(tmp_path).close()
    assert not claim.exists()
