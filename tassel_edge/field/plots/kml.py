"""Parsing the placemarks of KML. GDAL is not used, because its KML driver follows links."""

import html
import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from urllib.parse import unquote
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np
import shapely

from tassel_edge.errors import DatasetError
from tassel_edge.io.text_encoding import decode_text

_MAX_NESTING_DEPTH = 32
_MAX_ELEMENT_COUNT = 5_000_000
# ArcGIS exports attributes only as a two-column HTML table in the description.
_TABLE_ROW_PATTERN = re.compile(
    r"<tr[^<>]*>\s*<t[dh][^<>]*>([^<]+)</t[dh]>\s*<td[^<>]*>([^<]*)</td>\s*</tr>", re.IGNORECASE
)


def parse_placemarks(
    content: bytes, path: Path, member_names: Collection[str] = ()
) -> Iterator[tuple[shapely.Geometry | None, dict[str, str]]]:
    """Yield the outline and attributes of each placemark, except for pins.

    The outline is None if it is malformed or an open path.

    Args:
        content: A KML document.
        path: Its file, for error messages.
        member_names: The lowercase names of the documents in the same KMZ archive.

    Raises:
        DatasetError: The document is malformed, is over a limit or links to another file.
    """
    declaration = re.match(rb"\s*<\?xml[^>]{0,100}encoding=[\"']([\w.-]+)", content)
    encoding = declaration[1].decode() if declaration else ""
    root = _parse_xml(decode_text(content, path, declared_encoding=encoding), path)
    for link in root.iter("NetworkLink"):
        target = unquote(link.findtext("*/href", "")).strip().lower()
        if "://" in target or PurePosixPath(target).name not in member_names:
            raise DatasetError(
                "the file has a NetworkLink, which is never opened. Pass the linked file, or save "
                "the polygons themselves as KML.",
                path=path,
            )
    for placemark in root.iter("Placemark"):
        if any(element.tag in {"LinearRing", "LineString"} for element in placemark.iter()):
            yield _parse_outline(placemark), _parse_attributes(placemark)


def _parse_xml(text: str, path: Path) -> Element:
    """Return the root element. Tags lose their prefixes, which exporters often leave undeclared."""
    parser = expat.ParserCreate()
    builder = TreeBuilder()
    depth = 0

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        depth += 1
        if depth > _MAX_NESTING_DEPTH:
            raise DatasetError(
                f"the XML exceeds the nesting limit of {_MAX_NESTING_DEPTH} levels.", path=path
            )
        builder.start(tag.rpartition(":")[2], attributes)

    def end_element(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag.rpartition(":")[2])

    def reject_entity(*_: object) -> None:
        raise DatasetError("XML entity declarations are not allowed in KML.", path=path)

    if text.count("<") - text.count("</") > _MAX_ELEMENT_COUNT:
        raise DatasetError(
            f"the file exceeds the limit of {_MAX_ELEMENT_COUNT:,} XML elements.", path=path
        )
    parser.StartElementHandler = start_element
    parser.EndElementHandler = end_element
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = reject_entity
    try:
        parser.Parse(text.lstrip(), True)
    except expat.ExpatError as error:
        raise DatasetError(
            f"invalid XML ({expat.ErrorString(error.code)}).", path=path, line=error.lineno
        ) from error
    return builder.close()


def _parse_outline(placemark: Element) -> shapely.Geometry | None:
    try:
        polygons = [
            shapely.Polygon(
                _parse_ring(polygon.find("outerBoundaryIs/LinearRing")),
                list(map(_parse_ring, polygon.iterfind("innerBoundaryIs/LinearRing"))),
            )
            for polygon in placemark.iter("Polygon")
        ]
        if not polygons:  # an outline that is drawn as a closed path
            for element in placemark.iter():
                if element.tag in {"LinearRing", "LineString"}:
                    polygons.append(shapely.Polygon(_parse_ring(element)))
    except (ValueError, shapely.errors.GEOSException):
        return None
    return polygons[0] if len(polygons) == 1 else shapely.MultiPolygon(polygons)


def _parse_ring(element: Element | None) -> shapely.LinearRing:
    """Parse whitespace-separated `longitude,latitude[,altitude]` tuples."""
    if element is None:
        raise ValueError("The polygon has no outer boundary.")
    text = " ".join(element.findtext("coordinates", "").split())
    points = [point.split(",") for point in re.sub(" ?, ?", ",", text).split()]
    if len(points) < 3 or any(len(point) not in {2, 3} for point in points):
        raise ValueError("Expected at least 3 points of 2 or 3 coordinates.")
    lon_lat_deg = np.array([point[:2] for point in points], float)
    is_open = element.tag == "LineString" and (lon_lat_deg[0] != lon_lat_deg[-1]).any()
    if is_open or not np.isfinite(lon_lat_deg).all():
        raise ValueError("Expected a closed path with finite coordinates.")
    return shapely.LinearRing(lon_lat_deg)


def _parse_attributes(placemark: Element) -> dict[str, str]:
    attributes = {"name": placemark.findtext("name", "")}
    for name, value in _TABLE_ROW_PATTERN.findall(placemark.findtext("description", "")):
        attributes[html.unescape(name).strip()] = html.unescape(value).replace("<Null>", "")
    for element in placemark.iterfind("ExtendedData/Data"):
        attributes[element.get("name", "")] = element.findtext("value", "")
    for element in placemark.iterfind("ExtendedData/SchemaData/SimpleData"):
        attributes[element.get("name", "")] = element.text or ""
    return {name: value.strip() for name, value in attributes.items() if name and value.strip()}
