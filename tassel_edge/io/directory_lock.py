"""A work directory that one process at a time can use."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tassel_edge.errors import TasselError

if sys.platform == "win32":
    import msvcrt

    def _lock_file(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock_file(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def lock_work_directory(path: Path) -> Iterator[None]:
    """Create and lock the directory `path`, and delete it on exit if it is empty.

    The lock ends with its process, so any initial contents are left over from an interrupted run.

    Raises:
        TasselError: Another process or thread holds the lock.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    path.mkdir(exist_ok=True)
    lock_path = path / "lock"
    with lock_path.open("ab") as file:
        try:
            _lock_file(file.fileno())
        except OSError as error:
            # Any other error means that the file system has no locks, as on some network mounts.
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise TasselError(
                    "another run is writing to this directory. Wait until it ends, or choose "
                    "another output directory.",
                    path=path.parent,
                ) from error
        try:
            yield
        finally:
            file.close()  # Windows cannot delete an open file
            with suppress(OSError):
                lock_path.unlink()
                path.rmdir()
