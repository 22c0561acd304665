"""The priors of the pose graph: GPS positions, heights and headings from image metadata."""

import math

import numpy as np

from tassel_edge.array_types import Float64Array
from tassel_edge.field.registration.pairwise import RectifiedView
from tassel_edge.geometry.similarity import ComplexPoints, Similarity2D
from tassel_edge.media.pose import Pose

COMPASS_SIGMA_RAD = math.radians(3)
_DEFAULT_HEIGHT_M = 20
# The errors of one view relative to the others. Those of the height include the terrain's relief.
_VIEW_HEADING_SIGMA_RAD = math.radians(4)
_MIN_VIEW_HEIGHT_SIGMA_M = 1.5
_VIEW_HEIGHT_SIGMA_FRACTION = 0.1
_SLOPE_SIGMA = 0.15
_SURFACE_MODEL_SLOPE_SIGMA = 0.03
_KNOWN_TILT_SIGMA_RAD = math.radians(0.5)
_UNKNOWN_TILT_SIGMA_RAD = math.radians(2)
_MAX_TRACK_SIGMA = 0.25  # below this, the GPS track alone determines scale and heading
# GPS errors are correlated over minutes, so further positions add little information.
_MAX_INDEPENDENT_POSITION_COUNT = 16
_MIN_GPS_NOISE_FRACTION = 0.15  # of the stated accuracy


def get_tilt_sigma_rad(pose: Pose) -> float:
    """Return the standard deviation of the tilt that remains in a rectified view."""
    return _KNOWN_TILT_SIGMA_RAD if pose.attitude and pose.lens else _UNKNOWN_TILT_SIGMA_RAD


def compute_cruising_height(heights_m: list[float]) -> float:
    """Return the median of `heights_m`, weighted by footprint area to discount a climb."""
    sorted_m = np.sort(heights_m)
    cumulative_area = (sorted_m**2).cumsum()
    return float(sorted_m[cumulative_area.searchsorted(cumulative_area[-1] / 2)])


class PosePriors:
    """The metadata of connected views, with standard deviations. Missing values are NaN.

    Args:
        views: The views.
        gps_positions: The GPS position of each view, in metres.
        nadirs: The nadir of each view from image matching alone, in any coordinate frame.

    Attributes:
        heights_m: Each view's stated height above the canopy.
        angles_rad: Each view's counterclockwise rotation from north.
        height_sigmas_m: The standard deviation of each of `heights_m`, relative to the others.
        heading_sigma_rad: The same for `angles_rad`.
        surface_slopes: Each view's slope in the surface model, or 0.
        slope_sigmas: The standard deviation of the true slopes about `surface_slopes`.
        tilt_sigmas_rad: The standard deviation of each view's tilt.
        track_sigma: The relative error of the scale and heading that the GPS track gives.
    """

    def __init__(
        self, views: list[RectifiedView], gps_positions: ComplexPoints, nadirs: ComplexPoints
    ) -> None:
        poses = [view.pose for view in views]
        self.heights_m = np.array([pose.height_m if pose.lens else None for pose in poses], float)
        headings_deg = [pose.attitude and pose.attitude.heading_deg for pose in poses]
        self.angles_rad = -np.radians(np.array(headings_deg, float))
        self.height_sigmas_m = np.hypot(
            _MIN_VIEW_HEIGHT_SIGMA_M, _VIEW_HEIGHT_SIGMA_FRACTION * self.heights_m
        )
        self.heading_sigma_rad = _VIEW_HEADING_SIGMA_RAD

        self.tilt_sigmas_rad = np.array([get_tilt_sigma_rad(pose) for pose in poses])
        self.surface_slopes = np.array([view.surface_slope or 0 for view in views], complex)
        has_surface = [view.surface_slope is not None for view in views]
        terrain_sigmas = np.where(has_surface, _SURFACE_MODEL_SLOPE_SIGMA, _SLOPE_SIGMA)
        self.slope_sigmas = np.hypot(terrain_sigmas, self.tilt_sigmas_rad)

        cruising_m = compute_cruising_height([pose.height_m or _DEFAULT_HEIGHT_M for pose in poses])
        self._tilt_sigmas_m = cruising_m * self.tilt_sigmas_rad
        self._accuracies_m = np.array([pose.accuracy_m for pose in poses])
        self.track_sigma = math.inf
        self._track_rotation = 0j
        has_gps = np.isfinite(gps_positions)
        if has_gps.sum() > 1:
            self._fit_gps_track(nadirs[has_gps], gps_positions[has_gps])

    @property
    def has_long_track(self) -> bool:
        return self.track_sigma < _MAX_TRACK_SIGMA

    @property
    def has_compass(self) -> bool:
        return bool(np.isfinite(self.angles_rad).any())

    @property
    def has_heading(self) -> bool:
        return self.has_compass or self.has_long_track

    @property
    def has_scale(self) -> bool:
        return bool(np.isfinite(self.heights_m).any()) or self.has_long_track

    def estimate_global_rotation(self, scaled_rotations: ComplexPoints) -> complex:
        """Return the factor that converts the views' relative `scaled_rotations` to metres.

        A heading tag can be wrong by 180 degrees, so a long GPS track takes precedence.
        """
        scales = self.heights_m / abs(scaled_rotations)
        scales = scales[np.isfinite(scales)]
        if self.has_long_track:
            track_scale = abs(self._track_rotation)
            scale = np.median(scales) if len(scales) and self.track_sigma > 0.1 else track_scale
            return complex(scale * self._track_rotation / track_scale)

        rotations = np.exp(1j * (self.angles_rad - np.angle(scaled_rotations)))
        rotations = rotations[np.isfinite(rotations)]
        if not len(rotations):
            return complex(np.median(scales))
        nearest_to_mean = rotations[(rotations * rotations.sum().conj()).real.argmax()]
        return complex(np.median(scales) * nearest_to_mean)

    def estimate_gps_sigmas_m(self, residuals_m: ComplexPoints) -> Float64Array:
        """Return the standard deviation of each nadir about its GPS position, given `residuals_m`.

        Within one flight, the scatter of GPS is much smaller than its stated accuracy.
        """
        distances_m = abs(residuals_m[np.isfinite(residuals_m)])
        noise_m = self._accuracies_m
        if len(distances_m) > 4:
            noise_m = np.maximum(np.median(distances_m), _MIN_GPS_NOISE_FRACTION * noise_m)
        return np.asarray(np.hypot(noise_m, self._tilt_sigmas_m))

    def estimate_position_sigma_m(self, radius_m: float) -> float:
        """Return the standard deviation of positions at `radius_m` from the center of the views."""
        rotation_sigma = min(self.track_sigma, COMPASS_SIGMA_RAD if self.has_compass else 1)
        independent_count = min(len(self.heights_m), _MAX_INDEPENDENT_POSITION_COUNT)
        tilt_sigma_m = np.median(self._tilt_sigmas_m) / math.sqrt(independent_count)
        return math.hypot(np.median(self._accuracies_m), rotation_sigma * radius_m, tilt_sigma_m)

    def _fit_gps_track(self, nadirs: ComplexPoints, gps_positions: ComplexPoints) -> None:
        gps_from_views = Similarity2D.fit_points(nadirs, gps_positions)
        self._track_rotation = gps_from_views.scaled_rotation
        track = gps_from_views.transform_points(nadirs)
        if track.std() > 0.5 * np.median(self._accuracies_m):
            weight = track.std() * math.sqrt(min(len(track), _MAX_INDEPENDENT_POSITION_COUNT))
            # The nadirs assume level ground, so on a slope the residuals are not all GPS noise.
            max_sigmas_m = np.hypot(2 * self._accuracies_m, self._tilt_sigmas_m)
            sigmas_m = np.minimum(self.estimate_gps_sigmas_m(track - gps_positions), max_sigmas_m)
            self.track_sigma = float(np.median(sigmas_m) / weight)
