"""Measure `count_field` on 3D-rendered flights, with slope, wind and a take-off offset.

The expected count is the number of tassels in view times the detector's rate on single images, so
that the errors are those of registration and deduplication. The row with true poses has only the
latter, which include the detector's dependence on the viewing angle.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import shapely

from accuracy_tables import format_errors, print_table
from simulators.flights import FIELD_PROJECTION
from simulators.rendered_flights import (
    REPORTED_SEEDS,
    REPORTED_VIDEO_SEEDS,
    VIDEO_PLANS,
    plan_survey,
    render_flight,
)
from tassel_edge import Detector
from tassel_edge.field import count_field
from tassel_edge.field.plots.grid import write_plot_grid
from tassel_edge.geometry.similarity import to_xy

INTERVAL_NAMES = "count", "area_m2", "tassels_per_m2"
PLOT_RANGES, PLOT_ROWS = 3, 2
PLOT_MARGIN_M = 0.8  # inside the bounds of the covered ground
TOTAL_TOLERANCE, AREA_TOLERANCE, PLOT_TOLERANCE = 0.03, 0.05, 0.05


def measure_errors(result, flight, detection_rate):
    """Return the relative errors of a count, and whether each stated interval covers the truth."""
    expected_count = detection_rate * len(flight.tassels_m)
    area_m2 = flight.footprint.area
    errors = {"total": result.count / expected_count - 1}
    if result.area_m2:
        errors["area"] = result.area_m2 / area_m2 - 1
    summary = result.get_summary()
    true_values = expected_count, area_m2, expected_count / area_m2
    for name, true_value in zip(INTERVAL_NAMES, true_values, strict=True):
        if interval := summary[f"{name}_interval"]:
            low, high = interval
            errors[f"{name}_is_covered"] = low <= true_value <= high
            errors[f"{name}_half_width"] = (high - low) / max(high + low, 1e-9)
    return errors


def get_plot_bounds(flight):
    return shapely.buffer(flight.footprint, -PLOT_MARGIN_M).bounds


def write_plots(path, flight):
    west, south, east, north = get_plot_bounds(flight)
    corners_m = (west, south), (east, south), (east, north), (west, north)
    corners_deg = [FIELD_PROJECTION(*corner_m, inverse=True) for corner_m in corners_m]
    write_plot_grid(path, corners_deg, ranges=PLOT_RANGES, rows=PLOT_ROWS)
    return path


def count_per_plot(points_m, flight):
    """Return the number of (east, north) points in each plot, in the order of `write_plots`."""
    west, south, east, north = get_plot_bounds(flight)
    counts, _, _ = np.histogram2d(
        points_m[:, 1], points_m[:, 0], (PLOT_RANGES, PLOT_ROWS), [(south, north), (west, east)]
    )
    return counts.ravel()


def measure_survey(seed, detector, directory):
    """Count the same photos with the tags of GPS, with those of RTK, and with the true poses."""
    flight = render_flight(seed, plan_survey())
    detection_rate = flight.measure_detection_rate(detector)
    expected_counts = detection_rate * count_per_plot(flight.tassels_m, flight)

    gps_result = count_field(flight.write_photos(directory / "gps"))
    rtk_result = count_field(
        flight.write_photos(directory / "rtk", has_rtk=True),
        plots=write_plots(directory / "plots.geojson", flight),
    )
    rtk_errors = measure_errors(rtk_result, flight, detection_rate)
    rtk_counts = [record["count"] or 0 for record in rtk_result.iterate_plot_records()]
    rtk_errors["plots"] = np.abs((rtk_counts or 0) / expected_counts - 1).mean()

    counter = flight.count_with_true_poses(detector)
    true_pose_counts = count_per_plot(to_xy(counter.tassels()["point"]), flight)
    return {
        "Photos, GPS": measure_errors(gps_result, flight, detection_rate),
        "Photos, RTK": rtk_errors,
        "Photos, true poses": {
            "total": counter.count / detection_rate / len(flight.tassels_m) - 1,
            "plots": np.abs(true_pose_counts / expected_counts - 1).mean(),
            "detection_rate": detection_rate,
        },
    }


def measure_videos(seed, detector, directory):
    errors = {}
    for name, plan in VIDEO_PLANS.items():
        flight = render_flight(seed, plan)
        detection_rate = flight.measure_detection_rate(detector)
        video_path = flight.write_video(directory / "flight.mp4")
        errors[name] = measure_errors(count_field(video_path), flight, detection_rate)
        video_path.with_suffix(".SRT").unlink()
        errors[f"{name}, no SRT"] = measure_errors(count_field(video_path), flight, detection_rate)
    return errors


def format_row(name, errors_per_seed):
    def collect(key):
        return [errors[key] for errors in errors_per_seed if key in errors]

    def format_coverage(interval_name):
        is_covered = collect(f"{interval_name}_is_covered")
        if not is_covered:
            return ""
        half_width = np.median(collect(f"{interval_name}_half_width"))
        return f"{sum(is_covered)} of {len(errors_per_seed)} (±{half_width:.1%})"

    return [
        name,
        format_errors(collect("total"), TOTAL_TOLERANCE),
        format_errors(collect("area"), AREA_TOLERANCE),
        format_errors(collect("plots"), PLOT_TOLERANCE),
        *map(format_coverage, INTERVAL_NAMES),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--video", action="store_true", help="Count videos instead of photos.")
    parser.add_argument("seeds", nargs="*", type=int, help="By default, the reported seeds.")
    arguments = parser.parse_args()
    default_seeds = REPORTED_VIDEO_SEEDS if arguments.video else REPORTED_SEEDS
    measure = measure_videos if arguments.video else measure_survey
    errors_by_name = defaultdict(list)
    with Detector() as detector:
        for seed in arguments.seeds or default_seeds:
            with tempfile.TemporaryDirectory() as directory:
                for name, errors in measure(seed, detector, Path(directory)).items():
                    errors_by_name[name].append(errors)
                    values = ", ".join(f"{key} {value:.3f}" for key, value in errors.items())
                    print(f"Seed {seed}, {name}: {values}", file=sys.stderr)
    print_table(
        ["Flight", "Total", "Area", "Plots", "Count covered", "Area covered", "Density covered"],
        [format_row(name, errors) for name, errors in errors_by_name.items()],
    )


if __name__ == "__main__":
    main()
