"""Keeps two live clusters out of one state folder.

Every process of a cluster holds a shared lock on one file, which names their run. A new run can
write its name there only when nobody holds the lock, and the system releases it when they die.
"""

import fcntl
import hashlib
import os
import time

from ps.errors import ConflictError, StorageError

_FILE = "cluster.lock"
_DYING_SECONDS = 3.0  # Processes that were just killed get this long to let go of the lock.


class StateDirLock:
    """This process's hold on a state folder, until `close` or the process's death."""

    def __init__(self, state_dir: str, run: str, *, claim: bool) -> None:
        """Only the coordinator and the keepers may `claim` the folder for a new run."""
        name = hashlib.sha256(run.encode()).hexdigest().encode()
        try:
            os.makedirs(state_dir, mode=0o700, exist_ok=True)
            descriptor = os.open(os.path.join(state_dir, _FILE), os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise StorageError(f"cannot use {state_dir} as the state_dir: {error}") from error
        self._file = os.fdopen(descriptor, "r+b", buffering=0)
        try:
            if claim:
                self._claim(state_dir, name)
            fcntl.flock(self._file, fcntl.LOCK_SH)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise StorageError(f"cannot lock {state_dir}/{_FILE}: {error}") from error
            raise

    def close(self) -> None:
        if not self._file.closed:
            fcntl.flock(self._file, fcntl.LOCK_UN)  # A forked child may share the descriptor.
            self._file.close()

    def _claim(self, state_dir: str, name: bytes) -> None:
        """Another process of the same run may be the first to claim it."""
        until = time.monotonic() + _DYING_SECONDS
        while os.pread(self._file.fileno(), len(name), 0) != name:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.pwrite(self._file.fileno(), name, 0)
            except BlockingIOError:
                if time.monotonic() > until:
                    raise ConflictError(
                        f"the state_dir {state_dir} is in use by a running cluster; shut that "
                        "down, or choose another folder"
                    ) from None
                time.sleep(0.05)
