"""Camera paths, the files that a drone writes, and a layered 2D field that is fast to render.

Soil and leaves are one plane 0.8 m below the tassels, which are on three planes, to give parallax.
Accuracy is measured on `rendered_flights` instead.
"""

import math
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import av
import cv2
import numpy as np
import pyproj
import pytest
from PIL import ExifTags, Image

from simulators.media import to_pillow_image
from tassel_edge.datasets.render import render_field
from tassel_edge.datasets.synthetic.canvas import Canvas
from tassel_edge.datasets.synthetic.plants import paint_tassels
from tassel_edge.datasets.synthetic.style import RenderStyle
from tassel_edge.media.pose import Attitude, Lens, Pose

ORIGIN_LON_DEG, ORIGIN_LAT_DEG = -93.6, 42.0
FIELD_PROJECTION = pyproj.Proj(
    proj="aeqd", lon_0=ORIGIN_LON_DEG, lat_0=ORIGIN_LAT_DEG, datum="WGS84"
)
CANOPY_HEIGHT_M, LEAF_HEIGHT_M, ALTITUDE_M = 2.5, 1.7, 12.5
TEXTURE_TASSEL_PX = 46
TEXTURE_GSD_M = 0.17 / TEXTURE_TASSEL_PX


class SimulatedField:
    """A field whose south-west corner is the origin. `tassels_m` is (n, 3) east, north and up."""

    def __init__(self, seed, width_m, height_m, tasselled=0.9):
        rng = np.random.default_rng(seed)
        self.height_m = height_m
        size_hw = round(height_m / TEXTURE_GSD_M), round(width_m / TEXTURE_GSD_M)
        ground = render_field(
            seed, size_hw=size_hw, tassel_px=TEXTURE_TASSEL_PX, tasselled=0
        ).image_bgr
        self.layers = [(LEAF_HEIGHT_M, self._blur_layer(cv2.cvtColor(ground, cv2.COLOR_BGR2BGRA)))]
        rows = np.meshgrid(
            np.arange(0.2, width_m - 0.2, 0.23), np.arange(0.3, height_m - 0.2, 0.75)
        )
        positions_m = np.stack(rows, -1).reshape(-1, 2)
        positions_m = positions_m[rng.random(len(positions_m)) < tasselled]
        positions_m += rng.uniform(-1, 1, positions_m.shape) * (0.04, 0.1)
        self.tassels_m = np.c_[
            positions_m, CANOPY_HEIGHT_M + 0.12 * rng.integers(-1, 2, len(positions_m))
        ]
        for plane_height_m in np.unique(self.tassels_m[:, 2]):
            canvas = Canvas(rng, size_hw, 0)
            layer_positions_m = positions_m[self.tassels_m[:, 2] == plane_height_m]
            paint_tassels(
                canvas,
                RenderStyle(),
                TEXTURE_TASSEL_PX,
                (layer_positions_m * (1, -1) + (0, height_m)) / TEXTURE_GSD_M,
                0,
            )
            alpha = cv2.compare(cv2.extractChannel(canvas.pixels, 1), 40, cv2.CMP_GT)
            self.layers.append(
                (plane_height_m, self._blur_layer(cv2.merge([canvas.pixels, alpha])))
            )

    @staticmethod
    def _blur_layer(layer):
        return cv2.GaussianBlur(layer, (3, 3), 0.7)

    def render_image(self, camera):
        image = None
        for plane_height_m, layer in self.layers:
            wind = camera.wind_m if plane_height_m > LEAF_HEIGHT_M else (0, 0)
            ground_from_layer = [
                [TEXTURE_GSD_M, 0, TEXTURE_GSD_M / 2 + wind[0]],
                [0, -TEXTURE_GSD_M, self.height_m - TEXTURE_GSD_M / 2 + wind[1]],
                [0, 0, 1],
            ]
            centering = [[1, 0, -0.5], [0, 1, -0.5], [0, 0, 1]]
            view = cv2.warpPerspective(
                layer,
                centering @ camera.image_from_ground(plane_height_m) @ ground_from_layer,
                camera.size_wh,
            )
            color = cv2.cvtColor(view, cv2.COLOR_BGRA2BGR)
            transparency = cv2.merge([~cv2.extractChannel(view, 3)] * 3)
            image = (
                color
                if image is None
                else cv2.add(cv2.multiply(image, transparency, scale=1 / 255), color)
            )
        return image

    def list_visible_tassels(self, cameras, margin_px=0):
        is_visible = np.zeros(len(self.tassels_m), bool)
        for camera in cameras:
            pixels = camera.project(self.tassels_m)
            is_visible |= np.minimum(pixels, camera.size_wh - pixels).min(axis=1) > margin_px
        return self.tassels_m[is_visible]

    def get_expected_count(self, cameras):
        """Return the visible count as a `pytest.approx` with a tolerance of 2%.

        The tolerance also covers tassels within 5 px of an image border, which are ambiguous.
        """
        min_count, max_count = (
            len(self.list_visible_tassels(cameras, margin_px)) for margin_px in (5, -5)
        )
        return pytest.approx(
            (min_count + max_count) / 2, abs=(max_count - min_count) / 2 + 0.02 * max_count
        )


@dataclass
class CameraState:
    """The pose and intrinsics of a camera. At the default altitude, a tassel spans 31 px."""

    east_m: float
    north_m: float
    yaw_deg: float = 0
    pitch_deg: float = -90
    altitude_m: float = ALTITUDE_M
    wind_m: tuple = (0, 0)
    size_wh: tuple = (800, 600)
    focal_px: float = 31 / 0.17 * (ALTITUDE_M - CANOPY_HEIGHT_M)

    def compute_axes(self):
        """Return the right, down and forward axes as rows, in east, north and up coordinates."""
        yaw, pitch = np.radians([self.yaw_deg, self.pitch_deg])
        right = np.array([math.cos(yaw), -math.sin(yaw), 0])
        forward = np.array(
            [math.sin(yaw) * math.cos(pitch), math.cos(yaw) * math.cos(pitch), math.sin(pitch)]
        )
        return np.array([right, np.cross(forward, right), forward])

    def _compute_projection_matrix(self):
        rotation = self.compute_axes()
        intrinsics = [
            [self.focal_px, 0, self.size_wh[0] / 2],
            [0, self.focal_px, self.size_wh[1] / 2],
            [0, 0, 1],
        ]
        return (
            intrinsics @ np.c_[rotation, -rotation @ (self.east_m, self.north_m, self.altitude_m)]
        )

    def image_from_ground(self, plane_height_m):
        return self._compute_projection_matrix() @ [
            [1, 0, 0],
            [0, 1, 0],
            [0, 0, plane_height_m],
            [0, 0, 1],
        ]

    def project(self, points_m):
        rays = np.c_[points_m, np.ones(len(points_m))] @ self._compute_projection_matrix().T
        return rays[:, :2] / rays[:, 2:]


def build_pose(camera, error_m=(0, 0), *, compass_deg=0, altitude_m=None, **changes):
    """Return the pose that an autopilot reports: with GPS and compass errors, and zero tilt."""
    pose = Pose(
        FIELD_PROJECTION(camera.east_m + error_m[0], camera.north_m + error_m[1], inverse=True),
        height_m=altitude_m or camera.altitude_m,
        attitude=Attitude.of_body(camera.yaw_deg + compass_deg, 0, 0),
        lens=Lens(camera.focal_px / math.hypot(*camera.size_wh)),
    )
    return replace(pose, **changes)


def generate_smooth_noise(rng, count, sigma, period):
    """Return `count` samples of low-frequency noise with the standard deviation `sigma`."""
    phases = np.arange(count)[:, None] * math.tau / period * rng.uniform(0.5, 1.5, 4)
    return sigma * np.sin(phases + rng.uniform(0, math.tau, 4)).sum(axis=1) / math.sqrt(2)


def simulate_flight(
    seed, waypoints, step_m, period, yaw_deg=0, altitude_m=ALTITUDE_M, **camera_options
):
    """Return camera states along `waypoints`, with pose noise and wind of the given `period`."""
    rng = np.random.default_rng(seed)
    route = np.array(waypoints, float)
    path_lengths_m = np.r_[0, np.linalg.norm(np.diff(route, axis=0), axis=1).cumsum()]
    distances_m = np.linspace(0, path_lengths_m[-1], 1 + round(path_lengths_m[-1] / step_m))
    noise = [
        generate_smooth_noise(rng, len(distances_m), sigma, period)
        for sigma in (0.05, 0.05, 3, 0.7, 0.1, 0.01, 0.01)
    ]
    east, north = (np.interp(distances_m, path_lengths_m, axis) for axis in route.T)
    return [
        CameraState(
            x + dx,
            y + dy,
            yaw_deg + yaw,
            pitch - 90,
            altitude_m + up,
            (wind_x, wind_y),
            **camera_options,
        )
        for x, y, dx, dy, yaw, pitch, up, wind_x, wind_y in zip(east, north, *noise, strict=True)
    ]


def plan_lawnmower_route(west, south, east, north, spacing_m):
    passes = np.arange(south, north + 1e-6, spacing_m)
    return [(x, y) for index, y in enumerate(passes) for x in (west, east)[:: (-1) ** index]]


def write_photo(
    path, image, camera, error_m=(0, 0), *, time="2027:07:15 10:00:00", gps=True, **xmp
):
    """Write a JPEG with DJI EXIF and XMP tags. An `xmp` value of None omits that tag."""
    lon, lat = FIELD_PROJECTION(
        camera.east_m + error_m[0], camera.north_m + error_m[1], inverse=True
    )
    exif = Image.Exif()
    exif_ifd = exif.get_ifd(ExifTags.IFD.Exif)
    exif_ifd[ExifTags.Base.DateTimeOriginal] = time
    exif_ifd[ExifTags.Base.ExifImageWidth], exif_ifd[ExifTags.Base.ExifImageHeight] = camera.size_wh
    lat_lon_dms = [
        (int(d), int(d * 60) % 60, round(d * 3600 % 60, 5)) if gps else (0, 0, 0)
        for d in (lat, -lon)
    ]
    exif.get_ifd(ExifTags.IFD.GPSInfo).update(
        {1: "N", 2: lat_lon_dms[0], 3: "W", 4: lat_lon_dms[1]}
    )
    tags = {
        "AbsoluteAltitude": 312,
        "RelativeAltitude": f"{camera.altitude_m:+.2f}",
        "GimbalYawDegree": f"{camera.yaw_deg:+.1f}",
        "GimbalPitchDegree": f"{camera.pitch_deg:+.1f}",
        "CalibratedFocalLength": camera.focal_px,
    } | xmp
    packet = " ".join(
        f'drone-dji:{name}="{value}"' for name, value in tags.items() if value is not None
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    to_pillow_image(image).save(
        path, exif=exif, xmp=f"<rdf:Description {packet}/>".encode(), quality=90
    )
    return path


def write_survey(directory, field, cameras, seed=0, gps_m=2, **tags):
    errors_m = np.random.default_rng(seed).normal(0, gps_m / math.sqrt(2), (len(cameras), 2))
    rtk = {"RtkFlag": 50} if gps_m < 0.1 else {}
    for index, (camera, error_m) in enumerate(zip(cameras, errors_m, strict=True)):
        write_photo(
            directory / f"DJI_{index:04}.JPG",
            field.render_image(camera),
            camera,
            error_m,
            **rtk | tags,
        )
    return directory


def write_flight_video(path, images, cameras=None, seed=0, gps_m=2, rate=30):
    """Write an H.264 video and, if `cameras` is given, a DJI SRT file without headings."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", rate, {"crf": "20", "preset": "ultrafast", "g": "15"})
        for index, image in enumerate(images):
            if not index:
                stream.codec_context.height, stream.codec_context.width = image.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="bgr24")))
        container.mux(stream.encode())
    rng = np.random.default_rng(seed)
    cues = []
    errors_m = [generate_smooth_noise(rng, len(cameras or ()), gps_m / 1.5, 3000) for _ in range(2)]
    for index, (camera, *error_m) in enumerate(zip(cameras or (), *errors_m, strict=True)):
        east, north = np.add(error_m, rng.normal(0, gps_m / 4, 2)) + np.array(
            [camera.east_m, camera.north_m]
        )
        lon, lat = FIELD_PROJECTION(east, north, inverse=True)
        start, end = (
            f"{datetime.min + timedelta(seconds=i / rate):%H:%M:%S,%f}"[:-3]
            for i in (index, index + 1)
        )
        cues.append(
            f"{index + 1}\n{start} --> {end}\n2027-07-15 10:00:00.000\n"
            f"[focal_len: {camera.focal_px / camera.size_wh[0] * 34.6:.2f}] [latitude: {lat:.7f}] "
            f"[longitude: {lon:.7f}] [rel_alt: {camera.altitude_m:.3f} abs_alt: 312.000]\n"
        )
    if cues:
        path.with_suffix(".SRT").write_text("\n".join(cues))
    return path
