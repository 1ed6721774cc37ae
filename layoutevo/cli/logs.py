"""Keeping the files that the command's output is redirected to out of the reach of the user's code.

To open /dev/stdout is to open such a file anew, past any sandbox, and mode "w" would empty it. So the child
that runs the code writes to pipes, and its parent passes on what comes.
"""

import os
import select
import stat
from contextlib import suppress

_PIPE_BYTES = 1 << 20  # a read of this size empties a pipe
_POLL_SECONDS = 0.02


class Logs:
    """One pipe serves both streams if they share a file, which keeps their order."""

    def __init__(self) -> None:
        self._pipes: dict[int, tuple[int, int]] = {}
        for stream in (1, 2):
            with suppress(OSError):
                if stat.S_ISREG(os.fstat(stream).st_mode):
                    is_shared = self._pipes and os.path.sameopenfile(1, 2)
                    self._pipes[stream] = self._pipes[1] if is_shared else os.pipe()

    def divert(self) -> None:
        """In the child."""
        for stream, (_, written) in self._pipes.items():
            os.dup2(written, stream)
        for end in {end for pipe in self._pipes.values() for end in pipe}:
            os.close(end)

    def relay(self, child: int) -> bool:
        """In the parent, until the child has ended. Gives whether the files took it all."""
        is_whole = True
        streams, has_ended = {read: stream for stream, (read, _) in self._pipes.items()}, False
        while streams and not has_ended:
            has_ended = bool(os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT))
            for read in select.select(streams, [], [], 0 if has_ended else _POLL_SECONDS)[0]:
                content = os.read(read, _PIPE_BYTES)
                try:
                    with open(streams[read], "wb", closefd=False) as log:
                        log.write(content)
                except OSError:
                    is_whole = False
        return is_whole
