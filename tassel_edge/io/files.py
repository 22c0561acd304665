"""Bounded reads, atomic writes, and operations on directory trees."""

import errno
import hashlib
import io
import math
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tassel_edge.errors import DatasetError

_MAX_TEXT_MB = 50
_MAX_LINE_COUNT = 2_000_000
_HASH_BLOCK_BYTES = 1 << 20


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file at `path`."""
    digest = hashlib.sha256()
    with open_input(path) as file:
        while block := file.read(_HASH_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def open_input(path: Path, max_mb: float = math.inf) -> io.BufferedReader:
    """Open a regular file for binary reading. A pipe or a device could block indefinitely.

    Args:
        path: The file.
        max_mb: The maximum file size, in units of 1,000,000 bytes.

    Raises:
        OSError: The file is unreadable, not a regular file or too large. `strerror` has the cause.
    """
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "not a regular file", str(path))
    if status.st_size > max_mb * 1e6:
        reason = f"the file size is over the limit of {max_mb:,} MB for this file type"
        raise OSError(errno.EFBIG, reason, str(path))
    return path.open("rb")


@contextmanager
def write_atomically(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block raises no exception.

    Args:
        path: The destination. Its parent directories are created.
        durable: Whether to call `fsync`, so that a power loss leaves either the old file or the
            complete new one.

    Raises:
        OSError: `path` exists and is not a regular file, or the write fails.
    """
    require_regular_file(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Encoders select a format by the suffix. The name is truncated to stay within NAME_MAX.
    temporary_path = path.with_name(f".{os.urandom(4).hex()}.{path.name[-50:]}")
    try:
        yield temporary_path
        if durable:
            sync_file(temporary_path)
        temporary_path.replace(path)
        if durable:  # the rename modifies the directory, not the file
            sync_directory(path.parent)
    except OSError as error:
        if error.filename == str(temporary_path):  # report the path that the caller passed
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def require_regular_file(path: Path) -> None:
    """Raise `OSError` if `path` exists and is not a regular file, such as a device node."""
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "not a regular file, so it cannot be replaced", str(path))


def sync_file(path: Path) -> None:
    """Flush the content of `path` to the disk. A network mount can first report ENOSPC here."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to the disk, if the file system supports that."""
    if os.name != "posix":
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def list_files(directory: Path) -> list[str]:
    """Return the sorted relative POSIX paths of the files in the tree `directory`, if it exists.

    Unlike `os.walk` and `Path.rglob`, this raises `OSError` if a directory is unreadable.
    """
    try:
        paths = sorted(directory.iterdir())
    except FileNotFoundError:
        return []
    names = []
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            names += [f"{path.name}/{name}" for name in list_files(path)]
        elif not path.name.startswith("._"):  # on FAT, macOS moves these sidecars with their files
            names.append(path.name)
    return names


def delete_tree(path: Path) -> None:
    """Delete the file, symbolic link or directory tree at `path`, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def read_bytes(path: Path, max_mb: float) -> bytes:
    """Return the contents of `path`. Raise `DatasetError` if it is unreadable or over `max_mb`."""
    try:
        with open_input(path, max_mb) as file:
            return file.read()
    except OSError as error:
        raise DatasetError(f"{error.strerror}.", path=path) from error


def read_text(path: Path, max_mb: float = _MAX_TEXT_MB) -> str:
    """Return the text of a UTF-8 file, without a byte order mark and with `\\n` line endings.

    Raises:
        DatasetError: The file is unreadable, not UTF-8, over `max_mb` or over 2,000,000 lines.
    """
    try:
        text = io.TextIOWrapper(io.BytesIO(read_bytes(path, max_mb)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise DatasetError(
            "not UTF-8 text. Save the file with UTF-8 encoding.", path=path, line=line
        ) from error
    if text.count("\n") > _MAX_LINE_COUNT:
        raise DatasetError(f"the file is over the limit of {_MAX_LINE_COUNT:,} lines.", path=path)
    return text
