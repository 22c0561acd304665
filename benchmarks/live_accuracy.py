"""Measure the running count, and `tassel-count` of its log, on 3D-rendered flights.

The flights and the expected count are those of `field_accuracy.py --video`.
"""

import argparse
import sys
import tempfile
import time
from collections import defaultdict

import numpy as np

from accuracy_tables import format_errors, print_table
from simulators.rendered_flights import REPORTED_VIDEO_SEEDS, VIDEO_PLANS, render_flight
from simulators.vehicle import wait_until
from tassel_edge import Detector
from tassel_edge.field import count_field
from tassel_edge.flight import Flight

COLUMNS = ["Flight", "Live count", "`tassel-count` of its log", "Live, without poses", "Its log"]


def count_flight_tassels(rendered_flight, poses, detector):
    """Push the frames, and return the running count and the count from the log.

    A frame is pushed at its capture time, or else as soon as the previous one is detected, so that
    the result does not depend on the speed of the machine.
    """
    images = rendered_flight.iterate_images()
    with tempfile.TemporaryDirectory() as log_directory:
        with Flight(log=log_directory, detector=detector) as flight:
            start_s = time.monotonic()
            for index, (image, pose) in enumerate(zip(images, poses, strict=True)):
                capture_time_s = start_s + index * rendered_flight.plan.interval_s
                time.sleep(max(0, capture_time_s - time.monotonic()))
                flight.push(image, pose=pose)
                wait_until(lambda index=index: flight.status.frames > index)
        return flight.status.count, count_field(log_directory).count


def measure_relative_errors(rendered_flight, detector):
    """Return the relative count errors of one flight, in the order of COLUMNS."""
    detection_rate = rendered_flight.measure_detection_rate(detector)
    poses = rendered_flight.list_poses()
    counts = [
        *count_flight_tassels(rendered_flight, poses, detector),
        *count_flight_tassels(rendered_flight, [None] * len(poses), detector),
    ]
    return np.divide(counts, detection_rate * len(rendered_flight.tassels_m)) - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, help="By default, the reported seeds.")
    errors_by_name = defaultdict(list)
    with Detector() as detector:
        for seed in parser.parse_args().seeds or REPORTED_VIDEO_SEEDS:
            for name, plan in VIDEO_PLANS.items():
                errors = measure_relative_errors(render_flight(seed, plan), detector)
                errors_by_name[name].append(errors)
                print(f"Seed {seed}, {name}: {errors.round(3)}", file=sys.stderr)
    rows = [
        [name, *map(format_errors, np.transpose(errors))] for name, errors in errors_by_name.items()
    ]
    print_table(COLUMNS, rows)


if __name__ == "__main__":
    main()
