"""The files beside a raster that hold its georeferencing, its mask or its overviews."""

import os
from collections.abc import Iterable
from pathlib import Path

from tassel_edge.errors import MediaError
from tassel_edge.io.files import open_input
from tassel_edge.media.image_header import TIFF_SIGNATURES

# These formats can store their own georeferencing. The others need a sidecar.
_GEOREFERENCED_SUFFIXES = {".tif", ".tiff", ".btf", ".gtif", ".geotiff", ".jp2", ".jpf", ".jpx"}


def find_world_file(path: Path) -> Path | None:
    """Return the world file of an image: for `a.jpg`, this is `a.jgw`, `a.jpgw` or `a.wld`."""
    suffix = path.suffix
    return _find_sidecar(path, [f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld"])


def find_prj_file(path: Path) -> Path | None:
    """Return the file with the CRS of an image: for `a.jpg`, this is `a.prj` or `a.jpg.prj`."""
    return _find_sidecar(path, [".prj", f"{path.suffix}.prj"])


def list_sidecars(path: Path) -> list[Path]:
    """Return the existing sidecars that affect the position or the mask of a raster."""
    gdal_paths = [_find_sidecar(path, [path.suffix + suffix]) for suffix in (".aux.xml", ".msk")]
    return list(filter(None, [find_world_file(path), find_prj_file(path), *gdal_paths]))


def may_be_georeferenced(path: Path) -> bool:
    """Return whether an image can be an orthomosaic, without opening it."""
    return path.suffix.lower() in _GEOREFERENCED_SUFFIXES or bool(
        find_world_file(path) or _find_sidecar(path, [f"{path.suffix}.aux.xml"])
    )


def validate_tiff_sidecars(path: Path) -> None:
    """Raise `MediaError` if the mask or the overview file of a raster is not a TIFF.

    GDAL opens these with any driver, and some drivers follow references to other files and URLs.
    """
    for suffix in (".msk", ".MSK", ".ovr", ".OVR"):
        sidecar_path = Path(f"{path}{suffix}")
        if os.path.exists(sidecar_path):  # noqa: PTH110 (this accepts names over NAME_MAX)
            with open_input(sidecar_path) as file:
                if file.read(4) not in TIFF_SIGNATURES:
                    raise MediaError("the sidecar is not a TIFF. Remove it.", path=sidecar_path)


def _find_sidecar(path: Path, suffixes: Iterable[str]) -> Path | None:
    base = str(path).removesuffix(path.suffix)
    for suffix in suffixes:
        for variant in dict.fromkeys([suffix, suffix.lower(), suffix.upper()]):
            if os.path.isfile(base + variant):  # noqa: PTH113 (this accepts names over NAME_MAX)
                return Path(base + variant)
    return None
