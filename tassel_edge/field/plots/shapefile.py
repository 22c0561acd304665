"""Collecting the files of a Shapefile from a directory or an archive, and finding its encoding."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from tassel_edge.errors import DatasetError
from tassel_edge.formatting import format_name_list
from tassel_edge.io.files import read_bytes

ShapefileParts = dict[str, bytes]  # the content of each file, by lowercase suffix
SHAPEFILE_SUFFIXES = ".shp", ".shx", ".dbf", ".prj", ".cpg"
_LANGUAGE_DRIVER_OFFSET = 29  # in the .dbf header
# None, and the two for Western text, which programs write whichever encoding they use.
_DEFAULT_LANGUAGE_DRIVERS = b"", b"\x00", b"\x03", b"\x57"


def read_shapefile_parts(path: Path, max_mb: float) -> ShapefileParts:
    """Read the .shp file at `path`, and those of its sidecars that exist."""
    parts = {".shp": read_bytes(path, max_mb)}
    for suffix in SHAPEFILE_SUFFIXES[1:]:
        for sidecar_path in path.with_suffix(suffix.upper()), path.with_suffix(suffix):
            if sidecar_path.exists():
                parts[suffix] = read_bytes(sidecar_path, max_mb)
    return parts


def select_shapefile_parts(members: Mapping[PurePosixPath, bytes], path: Path) -> ShapefileParts:
    """Return the parts of the only Shapefile among the `members` of the archive at `path`."""
    names = [name for name in members if name.suffix == ".shp"]
    if not names:
        raise DatasetError("the archive contains no .shp or .kml file.", path=path)
    if len(names) > 1:
        raise DatasetError(
            f"the archive contains several Shapefiles: {format_name_list(list(map(str, names)))}. "
            "Extract it, and pass the .shp file of the plots.",
            path=path,
        )
    return {
        name.suffix: content
        for name, content in members.items()
        if name.with_suffix(".shp") == names[0]
    }


def find_declared_encoding(parts: ShapefileParts) -> str | None:
    """Return the encoding that the .cpg file names, as a Python codec name, or "" without one.

    The result is None if only the .dbf header names the encoding, which GDAL then applies.
    """
    label = parts.get(".cpg", b"")[:100].decode("ascii", "ignore").strip()
    if not label:
        language_driver = parts[".dbf"][_LANGUAGE_DRIVER_OFFSET : _LANGUAGE_DRIVER_OFFSET + 1]
        return "" if language_driver in _DEFAULT_LANGUAGE_DRIVERS else None
    if match := re.fullmatch(r"(?:ISO )?8859-?(\d+)", label, re.IGNORECASE):
        return f"iso8859-{match[1]}"
    if match := re.fullmatch(r"(?:ANSI |OEM )?(\d+)", label, re.IGNORECASE):
        return f"cp{match[1]}"
    return label
