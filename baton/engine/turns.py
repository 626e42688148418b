"""Workers that share cores take turns, step by step, since two busy thread pools slow each other.

A turn is a lock on a file that holds its holder's pid. It is advisory: nobody waits for a holder
that has stopped computing.
"""

import contextlib
import ctypes
import fcntl
import logging
import os
import time
from collections.abc import Iterator

import psutil

from baton.config.errors import StartupError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.001
PATIENCE_SECONDS = 0.25
# Its calls keep the GIL. Were it let go between two steps, the event loop would send the last
# step's outputs first, and the cores would wait for that.
LIBC = ctypes.PyDLL(None)


class Turns:
    def __init__(self, path: str) -> None:
        try:
            # A waiter holds the second lock, which keeps the holder from going twice in a row.
            self._turn, self._next = (
                os.open(name, os.O_RDWR | os.O_CREAT, 0o600) for name in (path, f"{path}.next")
            )
        except OSError as error:
            raise StartupError(f"--turn-file {path}: {error.strerror}") from None
        # Steps that went ahead without a turn, and whether the last one did.
        self.skipped = 0
        self._skipping = False

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        taken = self._wait_for(self._next) and self._wait_for(self._turn)
        if taken:
            LIBC.pwrite(self._turn, os.getpid().to_bytes(4), ctypes.c_size_t(4), ctypes.c_long(0))
        elif not self._skipping:
            log.warning("the worker whose turn it is has stopped computing, so this one goes ahead")
        LIBC.flock(self._next, fcntl.LOCK_UN)
        self.skipped += not taken
        self._skipping = not taken
        try:
            yield
        finally:
            LIBC.flock(self._turn, fcntl.LOCK_UN)

    def _wait_for(self, lock: int) -> bool:
        seen, deadline = None, 0.0
        while True:
            if LIBC.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB) == 0:
                return True
            if time.monotonic() >= deadline:
                progress = self._holders_progress()
                if self._skipping or progress == seen:
                    return False
                seen, deadline = progress, time.monotonic() + PATIENCE_SECONDS
            time.sleep(POLL_SECONDS)

    def _holders_progress(self) -> tuple[int, float]:
        pid = int.from_bytes(os.pread(self._turn, 4, 0))
        # The last holder may be this worker, if the one that is next in line has frozen.
        if pid != os.getpid():
            with contextlib.suppress(psutil.Error):
                return pid, psutil.Process(pid).cpu_times().user
        return pid, 0.0
