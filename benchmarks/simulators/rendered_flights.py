"""Flights over the 3D renderer's `MaizeField`, with their ground truth.

Renders are cached by their arguments in runs/renders, which all worktrees of a repository share.
Delete that directory after a change to the renderer or to the camera paths.
"""

import hashlib
import math
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path

import cv2
import numpy as np
import shapely

from simulators.flights import (
    CANOPY_HEIGHT_M,
    build_pose,
    plan_lawnmower_route,
    simulate_flight,
    write_flight_video,
    write_photo,
)
from tassel_edge.detections import compute_box_centers
from tassel_edge.field.counter import CELL_SIZE_IN_TASSELS, FieldCounter
from tassel_edge.geometry.ground_projection import Placement, get_image_corners
from tassel_export.rendering import Camera, MaizeField

# Tune on seeds below 100, and never on these.
REPORTED_SEEDS = range(101, 121)
REPORTED_VIDEO_SEEDS = REPORTED_SEEDS[:3]

GSD_M = 0.0055
CAMERA_HEIGHT_M = 8  # above the tassels at the field's center
_FIELD_MARGIN_M = 0.8
_BORDER_PX = 32  # about one tassel
_START_TIME = datetime(2027, 7, 15, 10)
_COMPASS_SIGMA_DEG = 3
_BAROMETER_SIGMA_M = 0.1
# GPS error per axis: a first-order Gauss-Markov process, plus white noise.
_GPS_DRIFT_SIGMA_M = 1.4
_GPS_CORRELATION_TIME_S = 600
_GPS_NOISE_SIGMA_M = 0.1
_RTK_SIGMA_M = 0.02


@dataclass(frozen=True)
class Conditions:
    """The slope's direction and the offset's sign depend on the seed."""

    slope: float = 0.1
    sway_m: float = 0.08
    takeoff_offset_m: float = 5  # the height difference between the field and the take-off point


@dataclass(frozen=True)
class FlightPlan:
    """A route at constant altitude. On each leg of a photo survey, the image's top is forward."""

    legs_m: tuple  # of polylines, each a tuple of (east, north)
    step_m: float
    interval_s: float
    size_wh: tuple
    leg_yaws_deg: tuple = (0,)


def plan_survey(pass_count=4, photos_per_pass=8, overlap=0.7, size_wh=(800, 600)):
    """Return north-south passes of photos, with the same forward and side `overlap`."""
    spacing_m, step_m = (side_px * GSD_M * (1 - overlap) for side_px in size_wh)
    ends_m = 0, (photos_per_pass - 1) * step_m
    legs_m = tuple(
        tuple((index * spacing_m, north_m) for north_m in ends_m[:: (-1) ** index])
        for index in range(pass_count)
    )
    yaws_deg = tuple(180 * (index % 2) for index in range(pass_count))
    return FlightPlan(legs_m, step_m, 0.7, size_wh, yaws_deg)


def plan_video(waypoints_m, speed_m_per_s=5, fps=30):
    route_m = tuple((float(east_m), float(north_m)) for east_m, north_m in waypoints_m)
    return FlightPlan((route_m,), speed_m_per_s / fps, 1 / fps, (640, 480))


# A frame covers 3.5 x 2.6 m.
VIDEO_PLANS = {
    "Straight": plan_video([(0, 0), (12, 2)]),
    "Out and back": plan_video([(0, 0), (9, 0.5), (1, 1)]),
    "Lawnmower with 40% overlap": plan_video(plan_lawnmower_route(0, 0, 7, 3.2, 1.6)),
    "Hover for 10 s": plan_video([(0, 0), (0.01, 0)], speed_m_per_s=0.001, fps=10),
}


@dataclass(frozen=True, eq=False)
class RenderedFlight:
    """The images of one flight, and their ground truth.

    Attributes:
        cameras: The true camera states. Their altitude is above the ground at the field's center.
        takeoff_offset_m: The amount by which the reported altitude exceeds the true one.
        tassels_m: The (n, 3) rest positions of the tassels that lie in at least one image.
        corners_m: The (image, 4, 2) corners of the images on the plane that fits the tassels.
    """

    seed: int
    plan: FlightPlan
    image_paths: list
    cameras: list
    takeoff_offset_m: float
    tassels_m: np.ndarray
    corners_m: np.ndarray

    @property
    def footprint(self):
        """The covered ground, as a shapely geometry."""
        return shapely.union_all(shapely.polygons(self.corners_m))

    def iterate_images(self):
        return (cv2.imread(str(path)) for path in self.image_paths)

    def measure_detection_rate(self, detector):
        """Return the detections per true tassel, with each image detected on its own.

        The border is excluded. A tassel that reaches into the image from outside is often detected
        there, which would raise the rate of such small images by about 2%.
        """
        detection_count = true_count = 0
        for image, camera in zip(self.iterate_images(), self.cameras, strict=True):
            centers_px = compute_box_centers(detector.detect(image).boxes_px)
            detection_count += _is_in_view(camera, centers_px, _BORDER_PX).sum()
            true_count += _is_in_view(camera, camera.project(self.tassels_m), _BORDER_PX).sum()
        return detection_count / true_count

    def count_with_true_poses(self, detector):
        """Return a `FieldCounter` of the images' detections, without any registration error."""
        detections = [detector.detect(image) for image in self.iterate_images()]
        tassel_px = np.median([item.tassel_px or detector.info.object_px for item in detections])
        counter = FieldCounter(CELL_SIZE_IN_TASSELS * tassel_px * GSD_M)
        corners_px = np.float32(get_image_corners(*self.plan.size_wh))
        for item, camera, corners_m in zip(detections, self.cameras, self.corners_m, strict=True):
            ground_from_image = cv2.getPerspectiveTransform(corners_px, np.float32(corners_m))
            nadir = complex(camera.east_m, camera.north_m)
            counter.add(item.boxes_px, Placement(item.size_hw, ground_from_image, nadir))
        return counter

    def list_reported_cameras(self, has_rtk=False):
        """Return the camera states with the errors of GPS, compass and barometer, and no tilt."""
        rng = np.random.default_rng([self.seed, 1])
        count = len(self.cameras)
        compass_error_deg = rng.normal(0, _COMPASS_SIGMA_DEG)
        altitude_errors_m = rng.normal(self.takeoff_offset_m, _BAROMETER_SIGMA_M, count)
        if has_rtk:
            position_errors_m = rng.normal(0, _RTK_SIGMA_M, (count, 2))
        else:
            position_errors_m = _simulate_gps_errors(rng, count, self.plan.interval_s)
        return [
            replace(
                camera,
                east_m=camera.east_m + east_error_m,
                north_m=camera.north_m + north_error_m,
                altitude_m=camera.altitude_m + altitude_error_m,
                yaw_deg=(camera.yaw_deg + compass_error_deg + 180) % 360 - 180,
                pitch_deg=-90,
            )
            for camera, (east_error_m, north_error_m), altitude_error_m in zip(
                self.cameras, position_errors_m, altitude_errors_m, strict=True
            )
        ]

    def list_poses(self, has_rtk=False):
        """Return the poses that an autopilot reports, for `Flight.push`."""
        return list(map(build_pose, self.list_reported_cameras(has_rtk)))

    def write_photos(self, directory, has_rtk=False):
        """Write JPEGs with DJI tags to `directory`, and return it."""
        tags = {"RtkFlag": 50} if has_rtk else {}
        cameras = self.list_reported_cameras(has_rtk)
        for index, (image, camera) in enumerate(zip(self.iterate_images(), cameras, strict=True)):
            time = _START_TIME + timedelta(seconds=index * self.plan.interval_s)
            path = Path(directory, f"DJI_{index:04}.JPG")
            write_photo(path, image, camera, time=f"{time:%Y:%m:%d %H:%M:%S}", **tags)
        return Path(directory)

    def write_video(self, path):
        """Write an H.264 video with an SRT file, and return its path."""
        rate = round(1 / self.plan.interval_s)
        cameras = self.list_reported_cameras()
        return write_flight_video(path, self.iterate_images(), cameras, gps_m=0, rate=rate)


def _simulate_gps_errors(rng, count, interval_s):
    retention = math.exp(-interval_s / _GPS_CORRELATION_TIME_S)
    drifts_m = rng.normal(0, _GPS_DRIFT_SIGMA_M, (count, 2))
    for index in range(1, count):
        drifts_m[index] *= math.sqrt(1 - retention**2)
        drifts_m[index] += retention * drifts_m[index - 1]
    return drifts_m + rng.normal(0, _GPS_NOISE_SIGMA_M, (count, 2))


def render_flight(seed, plan, conditions=None, cache_directory=None):
    """Return the flight, from `cache_directory` (by default runs/renders) if it is there."""
    conditions = conditions or Conditions()
    cameras, size_m = _simulate_cameras(seed, plan)
    key = hashlib.sha256(repr((plan, conditions)).encode()).hexdigest()[:12]
    directory = Path(cache_directory or _find_cache_directory(), f"{seed}-{key}")
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
            staging_directory = Path(temporary_directory, "flight")
            field = _build_field(seed, size_m, conditions)
            _write_renders(staging_directory, field, cameras, plan.interval_s)
            with suppress(OSError):  # another process has rendered the same flight
                staging_directory.rename(directory)
    with np.load(directory / "truth.npz") as truth:
        return RenderedFlight(
            seed,
            plan,
            sorted(directory.glob("*.jpg")),
            cameras,
            conditions.takeoff_offset_m * (-1) ** seed,
            truth["tassels_m"],
            truth["corners_m"],
        )


def _find_cache_directory():
    root = Path(__file__).parents[2]
    with suppress(OSError, subprocess.CalledProcessError):  # not a git checkout
        command = ["git", "rev-parse", "--path-format=absolute", "--git-common-dir"]
        git_directory = subprocess.check_output(command, cwd=root, stderr=subprocess.DEVNULL)
        root = Path(git_directory.decode().strip()).parent
    return root / "runs" / "renders"


def _simulate_cameras(seed, plan):
    """Return the camera states, and the size of a field that contains all their views."""
    margin_m = 0.55 * GSD_M * np.array(plan.size_wh) + _FIELD_MARGIN_M
    period = 3 / plan.interval_s  # of the pose noise, in images
    cameras = []
    for index, (leg_m, yaw_deg) in enumerate(zip(plan.legs_m, plan.leg_yaws_deg, strict=True)):
        cameras += simulate_flight(
            [seed, index],
            leg_m + margin_m,
            plan.step_m,
            period,
            yaw_deg,
            altitude_m=CANOPY_HEIGHT_M + CAMERA_HEIGHT_M,
            size_wh=plan.size_wh,
            focal_px=CAMERA_HEIGHT_M / GSD_M,
        )
    return cameras, tuple(np.concatenate(plan.legs_m).max(axis=0) + 2 * margin_m)


def _build_field(seed, size_m, conditions):
    uphill_rad = np.random.default_rng([seed, 2]).uniform(0, math.tau)
    slope = conditions.slope * math.cos(uphill_rad), conditions.slope * math.sin(uphill_rad)
    return MaizeField(
        seed, size_m, slope=slope, sway_m=conditions.sway_m, canopy_height_m=CANOPY_HEIGHT_M
    )


def to_render_camera(state):
    """Convert a `CameraState` to the renderer's `Camera`."""
    return Camera(
        np.float32([state.east_m, state.north_m, state.altitude_m]),
        state.compute_axes().astype(np.float32),
        state.focal_px,
        state.size_wh[::-1],
        state.altitude_m,
    )


def _write_renders(directory, field, cameras, interval_s):
    directory.mkdir()
    is_covered = np.zeros(len(field.tassels_m), bool)
    for index, camera in enumerate(cameras):
        image = field.render_image(to_render_camera(camera), index * interval_s)
        cv2.imwrite(str(directory / f"{index:05}.jpg"), image, [cv2.IMWRITE_JPEG_QUALITY, 96])
        is_covered |= _is_in_view(camera, camera.project(field.tassels_m))
    np.savez(
        directory / "truth.npz",
        tassels_m=field.tassels_m[is_covered],
        corners_m=[_compute_corners(camera, field.tassels_m) for camera in cameras],
    )


def _is_in_view(camera, points_px, margin_px=0):
    return np.minimum(points_px, camera.size_wh - points_px).min(axis=1) > margin_px


def _compute_corners(camera, tassels_m):
    """Return the east and north of the image's corners, on the plane that fits `tassels_m`."""
    design = np.c_[tassels_m[:, :2], np.ones(len(tassels_m))]
    *slope, intercept_m = np.linalg.lstsq(design, tassels_m[:, 2], rcond=None)[0]
    normal = np.array([-slope[0], -slope[1], 1])
    offsets_px = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * camera.size_wh / 2
    rays = np.c_[offsets_px / camera.focal_px, np.ones(4)] @ camera.compute_axes()
    position_m = np.array([camera.east_m, camera.north_m, camera.altitude_m])
    depths_m = (intercept_m - normal @ position_m) / (rays @ normal)
    return (position_m + depths_m[:, None] * rays)[:, :2]
