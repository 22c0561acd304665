"""Measure memory and latency over a long flight with MAVLink, a log and a 1080p camera.

The camera's frame rate is three times the detector's.

usage: soak.py LOG_DIRECTORY [MINUTES]
"""

import math
import re
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from pymavlink.dialects.v20.common import GPS_FIX_TYPE_RTK_FIXED

from simulators.flights import plan_lawnmower_route
from simulators.vehicle import FakeMavlinkEndpoint, MavlinkSender
from tassel_edge import Detector
from tassel_edge.datasets.render import render_field
from tassel_edge.flight import Camera, Flight

FRAME_HW = (1080, 1920)
TEXTURE_HW = (2160, 3840)
GSD_M = 0.17 / 31
SPEED_M_S = 5
WARM_UP_FRACTION = 0.1  # of the flight
CAMERA_RATE_RATIO = 3.4  # 3 plus a margin, because the detector's rate drifts
TELEMETRY_INTERVAL_S = 0.1
MEMORY_SAMPLE_COUNT = 200
LATENCY_BINS_PER_MS = 10
LATENCY_BIN_COUNT = 20_000
CAMERA = Camera(fov_deg=2 * math.degrees(math.atan(math.hypot(*FRAME_HW) / 2 * GSD_M / 10)))
WAYPOINTS_M = np.array(plan_lawnmower_route(0, 0, 200, 4000, 4.5))
WAYPOINT_DISTANCES_M = np.r_[0, np.linalg.norm(np.diff(WAYPOINTS_M, axis=0), axis=1).cumsum()]


def read_rss_mb():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def interpolate_position_m(time_s):
    return [np.interp(SPEED_M_S * time_s, WAYPOINT_DISTANCES_M, axis) for axis in WAYPOINTS_M.T]


def render_texture():
    """Return a periodic ground texture, padded so that every frame is a slice of it."""
    texture = render_field(7, size_hw=TEXTURE_HW, tassel_px=31).image_bgr
    return np.pad(texture, [(0, FRAME_HW[0]), (0, FRAME_HW[1]), (0, 0)], "wrap")


def crop_frame(texture, time_s):
    east_m, north_m = interpolate_position_m(time_s)
    top = round(-north_m / GSD_M) % TEXTURE_HW[0]
    left = round(east_m / GSD_M) % TEXTURE_HW[1]
    return texture[top : top + FRAME_HW[0], left : left + FRAME_HW[1]]


def measure_detector_time_s(detector, texture):
    """Return the median time per frame of `detector` without a flight."""
    frames = (crop_frame(texture, time_s) for time_s in range(200))
    return np.median(np.diff([time.monotonic() for _ in detector.stream(frames)]))


class LatencyHistogram:
    """A fixed-size histogram, so that recording latencies does not add to the memory measured."""

    def __init__(self):
        self.counts = np.zeros(LATENCY_BIN_COUNT, int)
        self.warm_up_end_s = math.inf

    def add_result(self, result):
        if result.captured_s > self.warm_up_end_s:
            latency_ms = 1000 * (time.monotonic() - result.captured_s)
            self.counts[min(round(latency_ms * LATENCY_BINS_PER_MS), LATENCY_BIN_COUNT - 1)] += 1

    def compute_quantile_ms(self, quantile):
        return self.counts.cumsum().searchsorted(quantile * self.counts.sum()) / LATENCY_BINS_PER_MS


def run_flight(flight, autopilot, texture, duration_s, frame_interval_s):
    """Send frames and telemetry for `duration_s`, and return (RSS in MB, tassel count) samples."""
    autopilot.send_heartbeat()
    # Without RTK, `tassel-count` would register one period of the texture to another.
    autopilot.send_fix_type(GPS_FIX_TYPE_RTK_FIXED)
    memory_samples = []
    start_s = time.monotonic()
    next_frame_s = start_s
    next_telemetry_s = start_s
    while (now_s := time.monotonic()) < start_s + duration_s:
        elapsed_s = now_s - start_s
        if now_s >= next_telemetry_s:
            next_telemetry_s += TELEMETRY_INTERVAL_S
            autopilot.send_state(*interpolate_position_m(elapsed_s), time_s=now_s)
        if elapsed_s >= len(memory_samples) * duration_s / MEMORY_SAMPLE_COUNT:
            memory_samples.append((read_rss_mb() - texture.nbytes / 2**20, flight.status.count))
        flight.push(crop_frame(texture, elapsed_s), captured_s=now_s)
        next_frame_s += frame_interval_s
        time.sleep(max(0, next_frame_s - time.monotonic()))
    return memory_samples


def print_memory_report(samples):
    # Medians of ten samples, because frames of 6 MB are allocated and freed continually.
    first_index = round(MEMORY_SAMPLE_COUNT * WARM_UP_FRACTION)
    first_mb, first_count = np.median(samples[first_index : first_index + 10], axis=0)
    last_mb, last_count = np.median(samples[-10:], axis=0)
    allowed_mb = 0.02 * first_mb + 200 * (last_count - first_count) / 2**20  # 200 bytes per tassel
    print(f"Memory: {first_mb:.1f} to {last_mb:.1f} MB, with {allowed_mb:.1f} MB of growth allowed")
    rss_mb = np.array(samples[:MEMORY_SAMPLE_COUNT])[:, 0]
    medians_mb = [np.median(interval).round(1) for interval in np.array_split(rss_mb, 10)]
    print("Median MB in each tenth of the flight:", *medians_mb)


def print_latency_report(latencies, duration_s, detector_time_s):
    frame_ms = 1000 * (1 - WARM_UP_FRACTION) * duration_s / latencies.counts.sum()
    detector_ms = 1000 * detector_time_s
    median_ms = latencies.compute_quantile_ms(0.5)
    p99_ms = latencies.compute_quantile_ms(0.99)
    print(f"Time per frame: {frame_ms:.1f} ms in flight, {detector_ms:.1f} ms detector only")
    print(f"Latency: median {median_ms} ms; p99 {p99_ms} ms ({p99_ms / frame_ms:.2f} frames)")


def main(log_directory, minutes=20):
    duration_s = 60 * float(minutes)
    texture = render_texture()
    latencies = LatencyHistogram()
    with Detector(threads=1) as detector, closing(FakeMavlinkEndpoint()) as endpoint:
        detector_time_s = measure_detector_time_s(detector, texture)
        with Flight(
            log=log_directory,
            mavlink=endpoint.url,
            camera=CAMERA,
            detector=detector,
            on_result=latencies.add_result,
        ) as flight:
            latencies.warm_up_end_s = time.monotonic() + WARM_UP_FRACTION * duration_s
            autopilot = MavlinkSender(endpoint.write)
            frame_interval_s = detector_time_s / CAMERA_RATE_RATIO
            memory_samples = run_flight(flight, autopilot, texture, duration_s, frame_interval_s)
            status = flight.status
            log_mb = flight.log_path.stat().st_size / 2**20

    print(f"{status.count} tassels; {status.frames} frames, {status.dropped} dropped")
    print(f"Camera rate: {1 + status.dropped / status.frames:.2f} times the processing rate")
    print(f"Log: {log_mb:.0f} MB")
    print_memory_report(memory_samples)
    print_latency_report(latencies, duration_s, detector_time_s)


if __name__ == "__main__":
    main(*sys.argv[1:])
