"""The manifest, which lists the files that tassel-edge wrote in a directory.

Each line is a JSON object with the keys of `ManifestEntry`. Release 0.1.0 wrote bare paths.
"""

import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec

from tassel_edge.io.files import compute_sha256, open_input

MANIFEST_NAME = ".tassel-results"


class ManifestEntry(msgspec.Struct, frozen=True):
    """One version of an output. A path has two entries while a commit replaces it.

    Attributes:
        path: The POSIX path, relative to the manifest's directory.
        sha256: The digest of the content that was written, or None if it is unknown.
    """

    path: str
    sha256: str | None = None


def read_entries(directory: Path) -> list[ManifestEntry]:
    """Return the entries of the manifest in `directory`, or none if it is missing."""
    try:
        with open_input(directory / MANIFEST_NAME) as file:
            lines = file.read().splitlines()
    except FileNotFoundError:
        return []
    return [_parse_entry(line.decode(errors="surrogateescape")) for line in lines if line]


def is_unchanged(directory: Path, name: str, entries: Collection[ManifestEntry]) -> bool:
    """Return whether `entries` has the digest of the file `name`, or False if it is unreadable."""
    try:
        return ManifestEntry(name, compute_sha256(directory / name)) in entries
    except OSError:
        return False


def append_entries(directory: Path, entries: Iterable[ManifestEntry]) -> None:
    """Append `entries` to the manifest in `directory`, which is created if necessary."""
    # Unlike msgspec, the json module encodes the surrogates of a file name that is not UTF-8.
    text = "".join(json.dumps(msgspec.structs.asdict(entry)) + "\n" for entry in entries)
    with (directory / MANIFEST_NAME).open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a full disk truncated the last line
                text = "\n" + text
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())


def _parse_entry(line: str) -> ManifestEntry:
    try:
        return msgspec.convert(json.loads(line), ManifestEntry)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return ManifestEntry(line)
