"""What the child process is doing, in memory that its parent can still read after a crash."""

import mmap

board: mmap.mmap | None = None


def announce(stage: str) -> None:
    if board is not None:
        board[:] = stage.partition(":")[0].encode().ljust(len(board))


def current() -> str:
    return "" if board is None else board[:].decode().strip()
