"""The `tassel-data` command group."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tassel_edge.cli.common import create_app_group, print_stderr, require_extra
from tassel_edge.datasets.frame_extraction import extract_frames
from tassel_edge.datasets.split import split_dataset
from tassel_edge.errors import SettingError
from tassel_edge.formatting import escape_unprintable, format_count


def save_frames(
    videos: Annotated[list[Path], Argument(help="Video files to extract frames from.")],
    output: Annotated[Path, Option("--output", "-o", help="Output directory for the JPEG files.")],
    every: Annotated[int, Option(help="Interval between saved frames, in frames.")] = 48,
) -> None:
    """Save every Nth frame of each video as a JPEG file for labeling."""
    for path in extract_frames(videos, output, every):
        print(escape_unprintable(path))


def create_splits(
    data: Annotated[Path, Argument(help="Labeled dataset. Its existing splits are merged first.")],
    output: Annotated[
        Path, Option("--output", "-o", help="Output directory, which must be empty or absent.")
    ],
    val: Annotated[float, Option(help="Fraction of the images for the validation split.")] = 0.2,
    test: Annotated[float, Option(help="Fraction of the images for the test split.")] = 0,
    source: Annotated[
        str | None,
        Option(
            help="Regular expression that matches the source identifier, such as the flight, in "
            "an image path. Default: the photo or video that the file name derives from."
        ),
    ] = None,
    seed: Annotated[int, Option(help="Random seed for the assignment of sources to splits.")] = 0,
) -> None:
    """Split a dataset, keeping all images from one source in the same split."""
    image_counts, warnings = split_dataset(
        data, output, val=val, test=test, source=source, seed=seed
    )
    for warning in warnings:
        print_stderr(f"warning: {warning}")
    for split_name, image_count in image_counts.items():
        print(f"{split_name}: {format_count(image_count, 'image')}")


def create_plots(
    corners: Annotated[
        list[str],
        Option(
            "--corner",
            help="Trial corner as LON,LAT in degrees. Repeat it for all four corners in perimeter "
            "order, starting at range 1, row 1 and continuing along range 1.",
        ),
    ],
    ranges: Annotated[int, Option(help="Number of ranges, from the front to the back.")],
    rows: Annotated[int, Option(help="Number of adjacent plots in each range.")],
    output: Annotated[Path, Option("--output", "-o", help="Path of the output GeoJSON file.")],
    field_book: Annotated[
        Path | None,
        Option(
            help="CSV or Excel file with range and row columns. Only its plots are created, "
            "and its columns become their attributes."
        ),
    ] = None,
    alley_m: Annotated[
        float, Option(help="Width of the alley that is excluded between ranges, in meters.")
    ] = 0,
) -> None:
    """Create the plot boundaries of a trial for tassel-count --plots."""
    with require_extra("field"):
        from tassel_edge.field.plots.grid import write_plot_grid

    corners_lon_lat_deg = [_parse_corner(text) for text in corners]
    plot_count = write_plot_grid(
        output, corners_lon_lat_deg, ranges, rows, field_book=field_book, alley_m=alley_m
    )
    print(f"{format_count(plot_count, 'plot')} in {escape_unprintable(output)}")


def _parse_corner(text: str) -> tuple[float, float]:
    from tassel_edge.field.registration.coordinate_parsing import parse_lon_lat

    # With decimal commas, the two values are separated by a semicolon or a space.
    for separator in ";", ", ", ",", r"(?<=[NSEW])\s+", r"\s+":
        values = re.split(separator, text.strip("() "))
        if len(values) == 2 and (lon_lat_deg := parse_lon_lat(*values)):
            return lon_lat_deg
    raise SettingError(
        f"corner must be longitude,latitude in degrees, such as -93.6,42.01; got {text!r}.",
        parameters=["corner"],
    )


app = create_app_group(
    "Prepare a dataset or the plot boundaries of a trial.",
    {
        save_frames: "tassel-data frames flight.mp4 -o frames --every 48",
        create_splits: "tassel-data split labeled -o my-field --val 0.2",
        create_plots: (
            "tassel-data plots --corner LON,LAT ... --ranges 8 --rows 12 -o trial.geojson"
        ),
    },
    names={save_frames: "frames", create_splits: "split", create_plots: "plots"},
)
