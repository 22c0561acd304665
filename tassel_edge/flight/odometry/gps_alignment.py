"""Georeferencing the latest view, by fitting the recent visual-odometry track to GPS.

The fit is less noisy than one GPS position, and corrects the error of the compass. It also measures
the height above the canopy, which differs from the stated one on a slope or after a take-off from
other ground.
"""

import cmath
import math
from collections import deque
from typing import NamedTuple

import numpy as np

from tassel_edge.field.registration.gps_scale import estimate_track_scale
from tassel_edge.field.registration.pairwise import RectifiedView
from tassel_edge.geometry.ground_projection import compute_pose_scaled_rotation
from tassel_edge.geometry.local_projection import LocalProjection
from tassel_edge.geometry.similarity import ComplexPoints, Similarity2D, fit_scaled_rotation
from tassel_edge.media.pose import GPS_ACCURACY_M, Pose

_MAX_TRACK_LENGTH = 40  # views
# A larger GPS innovation starts a new track, because the fit would absorb it as a scale change.
_MAX_INNOVATION_M = 6
# The weight of height and heading relative to GPS, which dominates after a few metres of flight.
_TELEMETRY_WEIGHT = 0.2
_SCALE_INTERVAL = 5  # views between measurements of the scale
_MIN_CALIBRATION_LENGTH = 15  # views, over which an unreported tilt averages out
_MAX_SCALE_SIGMA = 0.1  # relative


class _TrackPoint(NamedTuple):
    view: RectifiedView
    odometry_rotation: complex
    odometry_position: complex
    telemetry_rotation: complex  # 0 if the height, the heading or the lens is unknown
    gps_position: complex


class GpsAligner:
    """Estimates map coordinates, in metres east and north of the first GPS position.

    Attributes:
        gps_position: The GPS position of the latest view, if it has one.
        height_offset_m: The measured height above the canopy minus the stated one, at the latest
            measurement. It is 0 while the difference is within the error of the measurement.
        is_calibrated: Whether GPS has measured the scale and the heading at any time.
    """

    def __init__(self) -> None:
        self.gps_position: complex | None = None
        self.height_offset_m = 0.0
        self.is_calibrated = False
        self._projection: LocalProjection | None = None
        self._track_scale: float | None = None  # in metres per unit of the track, from GPS alone
        self._view_count = 0
        self._track_from_view = Similarity2D()  # from visual odometry alone
        self._track: deque[_TrackPoint] = deque(maxlen=_MAX_TRACK_LENGTH)

    def add_view(self, view: RectifiedView, previous_from_view: Similarity2D | None) -> None:
        """Add the next view. `previous_from_view` is None if it is not registered to the last."""
        predicted_position = self.gps_position or 0
        if previous_from_view and (map_from_previous := self.estimate_map_from_view()):
            predicted_position = (map_from_previous @ previous_from_view).translation

        self.gps_position = self._project_position(view.pose)
        if self.gps_position is None:
            self._track.clear()
            return
        innovation_m = abs(self.gps_position - predicted_position)
        if previous_from_view and self._track and innovation_m < _MAX_INNOVATION_M:
            self._track_from_view @= previous_from_view
        else:
            self._track_from_view = Similarity2D()
            self._track.clear()
            self._track_scale = None
        telemetry_rotation = compute_pose_scaled_rotation(view.pose) or 0
        if view.pose.height_m:
            telemetry_rotation *= max(0, 1 + self.height_offset_m / view.pose.height_m)
        self._track.append(
            _TrackPoint(view, *self._track_from_view, telemetry_rotation, self.gps_position)
        )
        self._view_count += 1
        if self._view_count % _SCALE_INTERVAL == 0:
            self._measure_scale()

    def estimate_map_from_view(self) -> Similarity2D | None:
        """Return the transform of the latest view, or None if its scale or heading is unknown."""
        if not self._track:
            return None
        rotations, positions, telemetry_rotations, gps_positions = self._get_track_arrays()
        offsets = positions - positions.mean()
        gps_offsets = gps_positions - gps_positions.mean()
        has_telemetry = telemetry_rotations != 0
        rotation = fit_scaled_rotation(
            np.concatenate([offsets, _TELEMETRY_WEIGHT * rotations * has_telemetry]),
            np.concatenate([gps_offsets, _TELEMETRY_WEIGHT * telemetry_rotations]),
        )
        if not has_telemetry.any() and abs(rotation) * offsets.std() < GPS_ACCURACY_M:
            return None
        if self._track_scale and rotation:
            rotation *= self._track_scale / abs(rotation)
        translation = complex(gps_positions.mean() - rotation * positions.mean())
        map_from_view = Similarity2D(rotation, translation) @ self._track_from_view
        if not has_telemetry[-1]:
            return map_from_view
        # Odometry drifts within the track, and a compass does not: it only has a bias.
        differences = telemetry_rotations / rotations
        drift_rad = cmath.phase(differences[-1] * differences.sum().conjugate())
        return map_from_view @ Similarity2D(cmath.rect(1, drift_rad))

    def _get_track_arrays(self) -> ComplexPoints:
        return np.array([point[1:] for point in self._track], complex).T

    def _measure_scale(self) -> None:
        """Update the scale of the track and the height offset, if the GPS track is long enough."""
        rotations, positions, _, gps_positions = self._get_track_arrays()
        map_from_track = Similarity2D.fit_points(positions, gps_positions)
        views = [point.view for point in self._track]
        heights_m = map_from_track.scale * abs(rotations)
        nadirs = map_from_track.transform_points(positions)
        scale = estimate_track_scale(views, nadirs, heights_m, gps_positions)
        if scale is None or scale.sigma > _MAX_SCALE_SIGMA * scale.factor:
            return
        self._track_scale = scale.factor * map_from_track.scale
        self.is_calibrated |= len(views) >= _MIN_CALIBRATION_LENGTH
        pose = views[-1].pose
        if pose.height_m and pose.lens:
            offset_m = float(scale.factor * heights_m[-1] - pose.height_m)
            sigma_m = math.hypot(scale.sigma, pose.lens.focal_sigma) * heights_m[-1]
            self.height_offset_m = offset_m if abs(offset_m) > 2 * sigma_m else 0

    def _project_position(self, pose: Pose) -> complex | None:
        if not pose.lon_lat_deg:
            return None
        self._projection = self._projection or LocalProjection(*pose.lon_lat_deg)
        position = complex(self._projection.to_ground(pose.lon_lat_deg)[0])
        return position if cmath.isfinite(position) else None  # infinite far from the origin
