"""Bounded reads of ZIP archives. No member is extracted under its own name."""

import io
import lzma
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from tassel_edge.errors import DatasetError

_MAX_UNCOMPRESSED_MB = 200
_MAX_MEMBER_COUNT = 10_000
_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,  # a password or an unknown compression method
    ValueError,
)


def read_archive(
    content: bytes, path: Path, suffixes: Collection[str]
) -> dict[PurePosixPath, bytes]:
    """Return the members of a ZIP archive that have one of `suffixes`, by lowercase name.

    Args:
        content: The archive.
        path: Its file, for error messages.
        suffixes: Lowercase suffixes, each with its dot.

    Raises:
        DatasetError: The archive is corrupt, encrypted or over a limit.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = {}
            for member in archive.infolist():
                name = PurePosixPath(member.filename.replace("\\", "/").lower())
                is_macos_metadata = name.name.startswith("._")
                if name.suffix in suffixes and not is_macos_metadata:
                    members[name] = member
            _validate_size(members.values(), path)
            return {name: _read_member(archive, member) for name, member in members.items()}
    except _ARCHIVE_ERRORS as error:
        raise DatasetError(
            "the ZIP archive is corrupt or has a password. Save or export the file again.",
            path=path,
        ) from error


def _validate_size(members: Collection[zipfile.ZipInfo], path: Path) -> None:
    size_mb = sum(member.file_size for member in members) / 1e6
    if size_mb > _MAX_UNCOMPRESSED_MB or len(members) > _MAX_MEMBER_COUNT:
        raise DatasetError(
            f"the archive is over the limit of {_MAX_UNCOMPRESSED_MB} MB uncompressed, or of "
            f"{_MAX_MEMBER_COUNT:,} files.",
            path=path,
        )


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as file:
        # Without a size, all the data is decompressed, even if it exceeds the declared size.
        return file.read(member.file_size)
