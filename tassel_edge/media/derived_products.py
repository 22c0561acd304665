"""Recognition of the RGB images that photogrammetry software derives from the photos of a flight.

Textures, map tiles and undistorted copies show the crop again, so their pixels cannot identify
them. Their location in a project directory does.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from tassel_edge.io.files import open_input
from tassel_edge.media.capture_tags import read_capture_tags

OVERVIEW_SOFTWARE = "tassel-edge overview"  # a TIFF tag, which stays with a copied file

_TEXTURE = "a texture or a preview of a 3D model"
# Each pattern matches whole directory names. An ordinary name, such as "report", needs its parent.
_PROJECT_DIRECTORIES = {
    _TEXTURE: (
        r"odm_texturing(_25d)?|odm_25dtexturing|odm_meshing"  # OpenDroneMap
        r"|2_densification"  # PIX4Dmapper
        r"|terra_(obj|ply|osgbs|b3dms)"  # DJI Terra
    ),
    "a figure of a processing report": r"odm_report|opensfm/stats|1_initial/report|(map|at)/report",
    "an elevation product": r"odm_dem|3_dsm_ortho/(1_dsm|extras)",
    "an index map": r"4_index/indices|index_map_color|map/index_map",
    "a map tile": r"(orthophoto|dsm|dtm)_tiles|google_tiles",
    "a working file of processing software": (
        r"opensfm(?!/undistorted/images/)|submodels/submodel_\d+"
        r"|(1_initial|3_dsm_ortho|4_index)/project_data"
        r"|[^/]+\.files/\d+/\d+"  # Metashape
    ),
}
_PROJECT_PATTERNS = {
    kind: re.compile(rf"/({pattern})/", re.IGNORECASE)
    for kind, pattern in _PROJECT_DIRECTORIES.items()
}
# These are copies only if the original, whose name starts with the group `stem`, is also present.
_COPY_PATTERN = re.compile(
    r"/(undistort(ed)?([_ -]?(images|photos))?|thumb(nail)?s?|previews?|images_resize|@eadir)"
    r"(/images)?/(?P<stem>[^/.]+)\.[^/]+(/synophoto_[^/]+)?$"
    r"|/(?P<orthophoto_stem>odm_orthophoto)(\.original|_render|_cut|_feathered)\.\w+$",
    re.IGNORECASE,
)
_TILE_PATTERN = re.compile(r"(.*)/(\d{1,2})/(\d{1,10})/(\d{1,10})\.\w+")
_TILE_SIZES_HW = {(256, 256), (512, 512), (1024, 1024)}
_MIN_DISTINCTIVE_TILE_INDEX = 10_000  # larger than a year or a plot number
_MAX_MATERIAL_MB = 10


def find_derived_products(
    root: Path, image_paths: Sequence[Path], material_paths: Sequence[Path]
) -> dict[Path, str]:
    """Return the kind of each derived image, as a noun phrase.

    A photo with a camera's GPS position is a derived image only if its original is present.

    Args:
        root: The directory that was searched. Its own name and those of its parents are ignored.
        image_paths: The images under `root`.
        material_paths: The Wavefront material (.mtl) files under `root`.
    """
    root_length = len(root.parts)
    locations = {path: "/" + "/".join(path.parts[root_length:]) for path in image_paths}
    kinds = dict.fromkeys(_find_map_tiles(locations), "a map tile")
    texture_paths = {path for mtl_path in material_paths for path in _read_texture_paths(mtl_path)}
    for path, location in locations.items():
        if path in texture_paths:
            kinds[path] = _TEXTURE
        if path.suffix == ".tif" and read_capture_tags(path).software == OVERVIEW_SOFTWARE:
            kinds[path] = "an overview mosaic that tassel-count wrote"
        for kind, pattern in _PROJECT_PATTERNS.items():
            if pattern.search(location):
                kinds.setdefault(path, kind)
    kinds = {path: kind for path, kind in kinds.items() if not read_capture_tags(path).has_position}
    remaining = {path: location for path, location in locations.items() if path not in kinds}
    return kinds | dict(_find_copies(remaining))


def _find_map_tiles(locations: dict[Path, str]) -> Iterator[Path]:
    """Yield the files of each zoom/x/y tile pyramid."""
    pyramids: defaultdict[str, dict[Path, tuple[int, int, int]]] = defaultdict(dict)
    for path, location in locations.items():
        if match := _TILE_PATTERN.fullmatch(location):
            zoom, x, y = map(int, match.groups()[1:])
            if max(x, y) < 2**zoom:
                pyramids[match[1]][path] = zoom, x, y
    for tiles in pyramids.values():
        indices = set(tiles.values())
        is_pyramid = any(
            min(x, y) >= _MIN_DISTINCTIVE_TILE_INDEX or (zoom - 1, x // 2, y // 2) in indices
            for zoom, x, y in indices
        )
        if is_pyramid and read_capture_tags(next(iter(tiles))).size_hw in _TILE_SIZES_HW:
            yield from tiles


def _read_texture_paths(material_path: Path) -> list[Path]:
    """Return the files that the `map_` statements of a material file name."""
    text = ""
    with suppress(OSError), open_input(material_path, _MAX_MATERIAL_MB) as file:
        text = file.read().decode(errors="surrogateescape")
    names = re.findall(r"^[ \t]*map_\w+[ \t]+(.+)", text, re.MULTILINE)
    return [material_path.parent / PureWindowsPath(name.strip()).as_posix() for name in names]


def _find_copies(locations: dict[Path, str]) -> Iterator[tuple[Path, str]]:
    copy_stems = {}
    originals_by_stem = defaultdict(list)
    for path, location in locations.items():
        if match := _COPY_PATTERN.search(location):
            copy_stems[path] = match["stem"] or match["orthophoto_stem"]
        else:
            originals_by_stem[path.stem].append(path)
    for path, stem in copy_stems.items():
        # Cameras reuse file names, so an image with another capture time is not a copy.
        time = read_capture_tags(path).time
        for original_path in originals_by_stem[stem]:
            if time is None or time == read_capture_tags(original_path).time:
                yield path, f"a processed copy of {original_path}"
                break
