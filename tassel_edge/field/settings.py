"""The validated options of a field count."""

import math
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from tassel_edge.detector_config import DetectorConfig
from tassel_edge.errors import SettingError
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.media.pose import DEFAULT_CANOPY_HEIGHT_M, Lens, Pose

MAX_TILT_DEG = 35
TILT_SKIP_REASON = f"The camera tilt exceeds {MAX_TILT_DEG} degrees from nadir."
_MAX_CANOPY_HEIGHT_M = 30
_MAX_FOV_DEG = 170
# A camera height within the canopy was measured from other ground, such as a hill.
_MIN_CAMERA_HEIGHT_M = 0.5


@dataclass(frozen=True, slots=True)
class CameraOverrides:
    """The camera parameters that replace an image's metadata.

    Attributes:
        altitude_m: The height of the camera above the ground.
        fov_deg: The diagonal field of view.
    """

    altitude_m: float | None = None
    fov_deg: float | None = None

    def resolve_pose(self, pose: Pose, reference_height_m: float) -> Pose:
        """Return `pose` with the overrides, and its height measured from `reference_height_m`."""
        height_m = (self.altitude_m or pose.height_m or 0) - reference_height_m
        return replace(
            pose,
            height_m=height_m if height_m > _MIN_CAMERA_HEIGHT_M else None,
            lens=Lens.of_view(self.fov_deg) if self.fov_deg else pose.lens,
        )

    def attach_gsd(self, image: ImagePyramid, pose: Pose) -> ImagePyramid:
        """Return `image` with its GSD at ground level, so that detection can reject a large GSD."""
        pose = self.resolve_pose(pose, reference_height_m=0)
        if pose.height_m and pose.lens:
            return image.with_gsd(pose.lens.compute_gsd(pose.height_m, image.size_hw))
        return image


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """The options that a count ran with. `count_field` describes each of them in full.

    Attributes:
        canopy_height_m: The height of the tassels above the ground.
        altitude_m: The override for the camera's height above the ground.
        fov_deg: The override for the diagonal field of view.
        accuracy_m: The override for the accuracy of positions.
        surface_model: The path of a raster of ground elevations.
        takeoff_elevation_m: The elevation of the take-off point in `surface_model`.
        dates: The capture date of each source, or an empty tuple.
        plots: The path of the plot outlines.
        plot_id: The attribute that identifies a plot.
        control_points: The path of the ground control points.
        hand_counts: The path of the manual plot counts.
        scout: Whether to write waypoints.
        plants_per_m2: The plant density of plots that have no stand count.
        model: The model's path or bundled name.
        backend: The name of the inference backend.
        threshold: The minimum detection score.
        tassel_px: The size of a tassel in the source images.
        threads: The number of CPU threads for inference.
        window_px: The tile size for an Ultralytics model.
        scheduler: The address of a dask.distributed scheduler.
    """

    canopy_height_m: float = DEFAULT_CANOPY_HEIGHT_M
    altitude_m: float | None = None
    fov_deg: float | None = None
    accuracy_m: float | None = None
    surface_model: str | Path | None = None
    takeoff_elevation_m: float | None = None
    dates: tuple[date, ...] = ()

    plots: str | Path | None = None
    plot_id: str | None = None
    control_points: str | Path | None = None
    hand_counts: str | Path | None = None
    scout: bool = False
    plants_per_m2: float | None = None

    model: str | Path | None = None
    backend: str = "auto"
    threshold: float | None = None
    tassel_px: float | None = None
    threads: int | None = None
    window_px: int | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        for name in ("altitude_m", "fov_deg", "accuracy_m", "plants_per_m2"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise SettingError(
                    f"{name} must be positive and finite, got {value}.", parameters=[name]
                )
        if not 0 <= self.canopy_height_m <= _MAX_CANOPY_HEIGHT_M:
            raise SettingError(
                f"canopy_height_m must be between 0 and {_MAX_CANOPY_HEIGHT_M} m, "
                f"got {self.canopy_height_m:g}.",
                parameters=["canopy_height_m"],
            )
        if self.altitude_m is not None and self.canopy_height_m >= self.altitude_m:
            raise SettingError(
                f"canopy_height_m ({self.canopy_height_m:g}) must be less than "
                f"altitude_m ({self.altitude_m:g}).",
                parameters=["canopy_height_m", "altitude_m"],
            )
        if self.fov_deg is not None and self.fov_deg >= _MAX_FOV_DEG:
            raise SettingError(
                f"fov_deg must be less than {_MAX_FOV_DEG}, got {self.fov_deg:g}.",
                parameters=["fov_deg"],
            )
        if self.takeoff_elevation_m is not None and not math.isfinite(self.takeoff_elevation_m):
            raise SettingError(
                f"takeoff_elevation_m must be finite, got {self.takeoff_elevation_m}.",
                parameters=["takeoff_elevation_m"],
            )
        if self.takeoff_elevation_m is not None and not self.surface_model:
            raise SettingError(
                "takeoff_elevation_m requires surface_model, which is not set.",
                parameters=["takeoff_elevation_m", "surface_model"],
            )
        if self.hand_counts and not self.plots:
            raise SettingError(
                "hand_counts requires plots, which is not set.", parameters=["hand_counts", "plots"]
            )

    @property
    def camera_overrides(self) -> CameraOverrides:
        return CameraOverrides(self.altitude_m, self.fov_deg)

    @property
    def detector_config(self) -> DetectorConfig:
        return DetectorConfig(
            model=self.model,
            backend=self.backend,
            threshold=self.threshold,
            tassel_px=self.tassel_px,
            threads=self.threads,
            window_px=self.window_px,
        )

    @property
    def has_bundled_model(self) -> bool:
        """Whether `model` names a bundled model, whose detections are known to be tassels."""
        return not (self.model and Path(self.model).is_file())

    def resolve_pose(self, pose: Pose, ground_height_m: float = 0) -> Pose:
        """Return `pose` with the overrides applied, and its heights measured from the canopy.

        Args:
            pose: The pose from metadata.
            ground_height_m: The height of the ground below the camera, above the take-off point.
        """
        reference_height_m = self.canopy_height_m + ground_height_m
        pose = self.camera_overrides.resolve_pose(pose, reference_height_m)
        if self.altitude_m:
            pose = replace(pose, canopy_distance_m=None, relative_altitude_m=None)
        if pose.canopy_distance_m:
            pose = replace(pose, height_m=pose.canopy_distance_m)
        if pose.relative_altitude_m:
            pose = replace(pose, relative_altitude_m=pose.relative_altitude_m - reference_height_m)
        return replace(pose, accuracy_m=self.accuracy_m or pose.accuracy_m)

    def attach_gsd(self, image: ImagePyramid, pose: Pose) -> ImagePyramid:
        """Return `image` with its GSD at ground level, if its height and lens are known."""
        return self.camera_overrides.attach_gsd(image, pose)


def is_too_tilted(pose: Pose) -> bool:
    """Return whether the camera points more than `MAX_TILT_DEG` from nadir."""
    return bool(pose.attitude and pose.attitude.tilt_deg > MAX_TILT_DEG)
