"""Reading vector files: GeoJSON, GeoPackage, Shapefile and KML."""

import json
import math
import tempfile
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyogrio
import shapely

from tassel_edge.errors import DatasetError
from tassel_edge.field.plots.kml import parse_placemarks
from tassel_edge.field.plots.shapefile import (
    SHAPEFILE_SUFFIXES,
    ShapefileParts,
    find_declared_encoding,
    read_shapefile_parts,
    select_shapefile_parts,
)
from tassel_edge.io.archive import read_archive
from tassel_edge.io.files import open_input, read_bytes
from tassel_edge.io.text_encoding import decode_text

MAX_PLOT_COUNT = 100_000
_MAX_TEXT_MB = 100
_MAX_ARCHIVE_MB = 200
_MAX_BINARY_MB = 2000  # a GeoPackage can also contain imagery
_MAX_ATTRIBUTE_COUNT = 1000
_MAX_NESTING_DEPTH = 32
# GDAL selects its driver by content, and some drivers open other files or network connections.
_FILE_SIGNATURES = {".gpkg": b"SQLite format 3", ".shp": b"\0\0\x27\x0a"}
_WGS84_CRS = "OGC:CRS84"


class VectorFeature(NamedTuple):
    """One feature of a vector layer.

    Attributes:
        outline: The geometry, or None if it is missing or malformed.
        attributes: The attribute values. Every feature of a layer has the same keys.
        id: The `id` member of a GeoJSON feature, which is separate from its properties.
    """

    outline: shapely.Geometry | None
    attributes: dict[str, Any]
    id: object = None


def read_layer(path: Path) -> tuple[list[VectorFeature], str]:
    """Return the features of a single-layer vector file, and their CRS.

    Raises:
        DatasetError: The file is unreadable, exceeds a limit, or has no features or no CRS.
    """
    suffix = path.suffix.lower()
    if not path.is_file():
        raise DatasetError("no such file.", path=path)
    if suffix == ".gpkg":
        features, crs = _read_with_gdal(path, path)
    elif suffix == ".shp":
        features, crs = _read_shapefile(read_shapefile_parts(path, _MAX_BINARY_MB), path)
    elif suffix in {".geojson", ".json"}:
        features, crs = _read_geojson(path)
    elif suffix == ".kml":
        features, crs = _read_kml([read_bytes(path, _MAX_TEXT_MB)], path)
    elif suffix in {".kmz", ".zip"}:
        features, crs = _read_zipped_layer(path)
    else:
        raise DatasetError(
            "plots must be GeoJSON (.geojson, .json), a GeoPackage (.gpkg), a Shapefile (.shp, "
            ".zip) or KML (.kml, .kmz).",
            path=path,
        )
    if not features:
        raise DatasetError("the file contains no plots. Each must be a polygon.", path=path)
    if not crs:
        raise DatasetError("the file has no CRS. A Shapefile needs its .prj sidecar.", path=path)
    return features, crs


def _read_zipped_layer(path: Path) -> tuple[list[VectorFeature], str]:
    members = read_archive(read_bytes(path, _MAX_ARCHIVE_MB), path, {".kml", *SHAPEFILE_SUFFIXES})
    documents = {name: content for name, content in members.items() if name.suffix == ".kml"}
    if documents and not any(name.suffix == ".shp" for name in members):
        return _read_kml(documents.values(), path, {name.name for name in documents})
    return _read_shapefile(select_shapefile_parts(members, path), path)


def _read_kml(
    documents: Iterable[bytes], path: Path, member_names: Collection[str] = ()
) -> tuple[list[VectorFeature], str]:
    features: list[VectorFeature] = []
    for content in documents:
        _validate_feature_count(path, len(features) + content.count(b"<Placemark"))
        for outline, attributes in parse_placemarks(content, path, member_names):
            features.append(VectorFeature(outline, attributes))
            _validate_feature_count(path, len(features))
    return _fill_null_attributes(features, path), _WGS84_CRS


def _read_shapefile(parts: ShapefileParts, path: Path) -> tuple[list[VectorFeature], str]:
    """Read a copy of `parts` in a temporary directory, where GDAL finds no other file."""
    _validate_signature(parts[".shp"], ".shp", path)
    for suffix in ".shx", ".dbf":
        if suffix not in parts:
            raise DatasetError(f"the Shapefile needs its {suffix} sidecar.", path=path)
    encoding = find_declared_encoding(parts)
    with tempfile.TemporaryDirectory() as directory:
        copy_path = Path(directory, "plots.shp")
        for suffix, content in parts.items():
            if suffix == ".prj":  # only the names in a CRS can be non-ASCII
                content = content.decode("ascii", "ignore").encode()
            copy_path.with_suffix(suffix).write_bytes(content)
        # Latin-1 maps each byte to one character, so that the bytes can be decoded below.
        features, crs = _read_with_gdal(copy_path, path, None if encoding is None else "ISO-8859-1")

    def decode_value(value: Any) -> Any:
        if encoding is None or not isinstance(value, str) or value.isascii():
            return value
        advice = "Name the encoding in a .cpg file beside the .shp file, such as GBK or 1251."
        content = value.encode("latin-1", "replace")
        return decode_text(content, path, declared_encoding=encoding, advice=advice)

    return [
        VectorFeature(
            outline, {decode_value(name): decode_value(value) for name, value in attributes.items()}
        )
        for outline, attributes, _ in features
    ], crs


def _read_geojson(path: Path) -> tuple[list[VectorFeature], str]:
    """Parse GeoJSON without GDAL, which coerces attributes to one type and fetches a linked CRS."""
    text = decode_text(read_bytes(path, _MAX_TEXT_MB), path)
    # Checked before parsing, which takes seconds for a file over the limit.
    _validate_feature_count(path, text.count('"geometry"'))
    try:
        root = json.loads(text)
    except json.JSONDecodeError as error:
        raise DatasetError(f"invalid JSON ({error.msg}).", path=path, line=error.lineno) from error
    except (RecursionError, ValueError) as error:
        raise DatasetError(
            "the JSON is nested too deeply, or has a number with too many digits.", path=path
        ) from error
    try:
        entries = root["features"] if root["type"] == "FeatureCollection" else [root]
        _validate_feature_count(path, len(entries))
        crs = root["crs"]["properties"]["name"] if root.get("crs") else _WGS84_CRS
        features = [
            VectorFeature(
                _parse_geometry(entry.get("geometry", entry)),
                {**(entry.get("properties") or {})},
                entry.get("id"),
            )
            for entry in entries
        ]
        return _fill_null_attributes(features, path), str(crs)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise DatasetError(
            "expected GeoJSON features, in WGS 84 or in a CRS that is specified by name.", path=path
        ) from error


def _parse_geometry(geometry: object) -> shapely.Geometry | None:
    try:
        with np.errstate(all="ignore"):  # `read_plots` reports NaN coordinates
            return shapely.force_2d(shapely.geometry.shape(geometry))
    except Exception:  # Shapely raises many exception types for values of the wrong type
        return None


def _fill_null_attributes(features: list[VectorFeature], path: Path) -> list[VectorFeature]:
    """Validate the attributes of `features`, and give every feature the same attribute names."""
    properties = [feature.attributes for feature in features]
    null_attributes = dict.fromkeys(name for attributes in properties for name in attributes)
    _validate_attributes(path, properties, len(null_attributes))
    return [
        feature._replace(attributes=null_attributes | feature.attributes) for feature in features
    ]


def _validate_signature(content: bytes, suffix: str, path: Path) -> None:
    if not content.startswith(_FILE_SIGNATURES[suffix]):
        raise DatasetError(f"the content is not in the {suffix} format.", path=path)


def _validate_feature_count(path: Path, feature_count: int) -> None:
    if feature_count > MAX_PLOT_COUNT:
        raise DatasetError(f"the file exceeds the limit of {MAX_PLOT_COUNT:,} plots.", path=path)


def _validate_attributes(
    path: Path, properties: list[dict[str, Any]], attribute_count: int
) -> None:
    if attribute_count > _MAX_ATTRIBUTE_COUNT:
        raise DatasetError(
            f"the file exceeds the limit of {_MAX_ATTRIBUTE_COUNT:,} attributes.", path=path
        )
    containers: list[Any] = properties
    for _ in range(_MAX_NESTING_DEPTH + 1):
        containers = [
            child
            for container in containers
            for child in (container.values() if isinstance(container, dict) else container)
            if isinstance(child, dict | list)
        ]
    if containers:
        raise DatasetError(
            f"an attribute exceeds the nesting limit of {_MAX_NESTING_DEPTH} levels.", path=path
        )


def _read_with_gdal(
    source_path: Path, path: Path, encoding: str | None = None
) -> tuple[list[VectorFeature], str]:
    """Read `source_path`. Error messages name `path`, of which it can be a copy."""
    try:
        with open_input(source_path, _MAX_BINARY_MB) as file:
            _validate_signature(file.peek(), source_path.suffix.lower(), path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # GDAL's warnings would duplicate the errors below
            metadata, geometries_wkb, columns = _read_single_layer(source_path, path, encoding)
            outlines = shapely.from_wkb(geometries_wkb, on_invalid="ignore")
    except OSError as error:
        raise DatasetError(f"{error.strerror}.", path=path) from error
    except UnboundLocalError as error:  # pyogrio raises this when it cannot decode a CRS
        raise DatasetError("its CRS is not encoded in UTF-8.", path=path) from error
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, UnicodeError) as error:
        cause = str(error).partition("\n")[0][:120]
        raise DatasetError(f"GDAL cannot read the file ({cause}).", path=path) from error
    table = {
        name: [_restore_value_type(value, str(dtype)) for value in column.tolist()]
        for name, column, dtype in zip(metadata["fields"], columns, metadata["dtypes"], strict=True)
    }
    features = [
        VectorFeature(outline, {name: column[index] for name, column in table.items()})
        for index, outline in enumerate(outlines)
    ]
    return features, metadata["crs"]


def _read_single_layer(
    source_path: Path, path: Path, encoding: str | None
) -> tuple[dict[str, Any], Any, list[Any]]:
    """Return the metadata, WKB geometries and attribute columns of the only vector layer."""
    absolute_path = source_path.absolute()
    layers = [name for name, geometry_type in pyogrio.list_layers(absolute_path) if geometry_type]
    if len(layers) != 1:
        raise DatasetError(f"expected 1 layer with geometries, got {len(layers)}.", path=path)
    layer_info = pyogrio.read_info(absolute_path, layer=layers[0], encoding=encoding)
    _validate_feature_count(path, layer_info["features"])
    metadata, _, geometries_wkb, columns = pyogrio.raw.read(
        absolute_path, layer=layers[0], encoding=encoding, force_2d=True, datetime_as_string=True
    )
    return metadata, geometries_wkb, columns


def _restore_value_type(value: Any, dtype: str) -> Any:
    """Convert `value` to its declared `dtype`. pyogrio reads a column with nulls as floats."""
    if isinstance(value, float) and math.isnan(value):
        return None
    if dtype.startswith("int"):
        return int(value)
    return bool(value) if dtype == "bool" else value
