"""GPX and KML waypoints to the tassels that remain in the female rows of a seed field."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ElementTree, SubElement

from tassel_edge.errors import WarningMessage
from tassel_edge.field.outputs.thumbnails import render_thumbnails
from tassel_edge.field.plots.counts import PlotCount
from tassel_edge.field.plots.reader import Plot
from tassel_edge.field.result import FieldCount
from tassel_edge.field.survey import Survey
from tassel_edge.formatting import escape_unprintable

SCOUTING_NOTICE = "For scouting only: tassels can be missed, so this never certifies a field."
_MAX_WAYPOINT_COUNT = 2000


class _Waypoint(NamedTuple):
    name: str
    lon: str
    lat: str
    attributes: dict[str, str]
    thumbnail_link: str | None


def select_scouting_tassels(survey: Survey, plot_counts: list[PlotCount] | None) -> list[int]:
    """Return the sorted indices of the tassels within the plots, or of all if there are no plots.

    A survey that is not georeferenced has no waypoints.
    """
    if survey.coordinate_system != "map":
        return []
    if plot_counts is None:
        return list(range(survey.count))
    return sorted({int(index) for count in plot_counts for index in count.tassel_indices})


def collect_scouting_warnings(
    survey: Survey,
    plots: list[Plot],
    plot_counts: list[PlotCount] | None,
    plants_per_m2: float | None,
) -> Iterator[WarningMessage]:
    """Yield the warnings about the waypoints of `survey`, the latest one."""
    yield WarningMessage("scouting-only", SCOUTING_NOTICE)
    if not plots:
        yield WarningMessage(
            "scouting-without-plots",
            "The waypoints include male tassels. Set plots (--plots) to the female rows' outlines.",
        )
    elif not plants_per_m2 and not all(plot.stand_count for plot in plots):
        yield WarningMessage(
            "stand-count-missing",
            "tassels_per_plant requires a stand count for each plot, or plants_per_m2 "
            "(--plants-per-m2).",
        )
    if len(select_scouting_tassels(survey, plot_counts)) > _MAX_WAYPOINT_COUNT:
        yield WarningMessage(
            "waypoint-limit",
            f"Only the {_MAX_WAYPOINT_COUNT} tassels with the highest scores are waypoints.",
        )


def write_waypoints(directory: Path, result: FieldCount) -> None:
    """Write waypoints.gpx, waypoints.kml and their thumbnails for the latest survey."""
    survey = result.surveys[-1]
    records = list(result.iterate_tassel_records(survey))
    candidates = select_scouting_tassels(survey, result.plots.get(survey))
    candidates.sort(key=lambda index: -records[index]["score"])
    tassel_indices = sorted(candidates[:_MAX_WAYPOINT_COUNT])

    waypoints = []
    thumbnails = render_thumbnails(survey, tassel_indices)
    for number, (index, thumbnail) in enumerate(zip(tassel_indices, thumbnails, strict=True), 1):
        name = f"T{number:04}"
        link = None
        if thumbnail:
            link = f"waypoints/{name}.jpg"
            (directory / link).parent.mkdir(exist_ok=True)
            (directory / link).write_bytes(thumbnail)
        record = records[index]
        attributes = {
            "plot": escape_unprintable(record["plot_id"] or "none"),
            "score": str(record["score"]),
        }
        waypoints.append(
            _Waypoint(name, f"{record['lon']:.8f}", f"{record['lat']:.8f}", attributes, link)
        )

    documents = {"waypoints.gpx": _build_gpx(waypoints), "waypoints.kml": _build_kml(waypoints)}
    for file_name, root in documents.items():
        ElementTree(root).write(directory / file_name, "utf-8", xml_declaration=True)


def _build_gpx(waypoints: list[_Waypoint]) -> Element:
    root = Element(
        "gpx", version="1.1", creator="tassel-edge", xmlns="http://www.topografix.com/GPX/1/1"
    )
    SubElement(SubElement(root, "metadata"), "desc").text = SCOUTING_NOTICE
    for waypoint in waypoints:
        point = SubElement(root, "wpt", lat=waypoint.lat, lon=waypoint.lon)
        SubElement(point, "name").text = waypoint.name
        SubElement(point, "desc").text = ", ".join(
            f"{key} {value}" for key, value in waypoint.attributes.items()
        )
        if waypoint.thumbnail_link:
            SubElement(point, "link", href=waypoint.thumbnail_link)
    return root


def _build_kml(waypoints: list[_Waypoint]) -> Element:
    root = Element("kml", xmlns="http://www.opengis.net/kml/2.2")
    document = SubElement(root, "Document")
    SubElement(document, "description").text = SCOUTING_NOTICE
    for waypoint in waypoints:
        placemark = SubElement(document, "Placemark")
        SubElement(placemark, "name").text = waypoint.name
        if waypoint.thumbnail_link:
            # Viewers render a description as HTML, so it must not contain user input.
            SubElement(placemark, "description").text = f'<img src="{waypoint.thumbnail_link}">'
        extended_data = SubElement(placemark, "ExtendedData")
        for key, value in waypoint.attributes.items():
            SubElement(SubElement(extended_data, "Data", name=key), "value").text = value
        point = SubElement(placemark, "Point")
        SubElement(point, "coordinates").text = f"{waypoint.lon},{waypoint.lat}"
    return root
