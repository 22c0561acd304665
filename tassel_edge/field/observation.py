"""The data that a field count keeps for each photo, keyframe or mosaic window."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from msgspec import UNSET, structs

from tassel_edge.array_types import Float32Array, Float64Array, UInt8Array
from tassel_edge.detections import Detections, DetectionWarning, WarningKind, compute_box_sizes
from tassel_edge.errors import TasselError, TooCoarseError
from tassel_edge.field.preview import encode_preview
from tassel_edge.field.stored_formats import (
    StoredAttitude,
    StoredDelay,
    StoredFeatures,
    StoredLens,
    StoredObservation,
    StoredObservationHeader,
    StoredPose,
    StoredWarning,
)
from tassel_edge.inference.image_quality import measure_quality
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.media.pose import Attitude, Lens, Pose

# Without a scale or any box, the longer side of an image is assumed to span this many tassels.
_DEFAULT_SIDE_IN_TASSELS = 40


class Features(NamedTuple):
    """The SIFT features of an image.

    Attributes:
        points_px: The (n, 2) keypoint coordinates.
        descriptors: The (n, 128) descriptors.
    """

    points_px: Float32Array
    descriptors: UInt8Array

    def to_bytes(self) -> bytes:
        return StoredFeatures(points_px=self.points_px, descriptors=self.descriptors).to_bytes()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Features":
        stored = StoredFeatures.from_bytes(content)
        return cls(stored.points_px, stored.descriptors)


class DelayRecord(NamedTuple):
    """The estimate of the video's delay that one pose was interpolated with.

    Attributes:
        delay_s: The time from exposure to arrival.
        sigma_s: Its standard deviation.
        gps_accuracy_m: The accuracy of the position, if the delay were exact.
        east_m_s: The aircraft's eastward velocity.
        north_m_s: Its northward velocity.
    """

    delay_s: float
    sigma_s: float
    gps_accuracy_m: float
    east_m_s: float
    north_m_s: float

    @property
    def accuracy_m(self) -> float:
        """The accuracy of the position, including the distance flown in `sigma_s`."""
        speed_m_s = math.hypot(self.east_m_s, self.north_m_s)
        return math.hypot(self.gps_accuracy_m, speed_m_s * self.sigma_s)


class SkippedInput(NamedTuple):
    """A file, or a time interval of one, that the count excludes.

    Attributes:
        source: The file's path or name, followed by the time interval if there is one.
        reason: Why it was skipped.
        is_failure: Whether an error prevented counting it. `source` is then the file's path.
        is_coarse: Whether that error is a `TooCoarseError`.
    """

    source: str
    reason: str
    is_failure: bool = False
    is_coarse: bool = False

    @classmethod
    def from_error(cls, path: Path, error: TasselError) -> "SkippedInput":
        """Return the failure that `error` caused while `path` was processed."""
        reason = error.reason if error.path == path else str(error)
        return cls(str(path), reason, is_failure=True, is_coarse=isinstance(error, TooCoarseError))


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ImageObservation:
    """The detections and metadata of one image, without its pixels.

    Attributes:
        source: The path of the file that contains the image.
        size_hw: The height and width of the image.
        boxes_px: The (n, 4) boxes: left, top, right, bottom.
        scores: The (n,) scores of the boxes.
        tassel_px: The typical size of a tassel in the image.
        sharpness: `ImageQuality.sharpness`, or None if it was not measured.
        warnings: The warnings from detection and from reading telemetry.
        pose: The camera pose from metadata.
        has_features: Whether `Features` are stored with this observation.
        time_s: For a video frame, its timestamp.
        delay: For a live frame, the estimate of the video delay that `pose` has, if any.
        previous_from_image: For a video frame that was tracked from the previous keyframe, the
            3 x 3 transform to that keyframe.
        window: For a mosaic window, its left, top, width and height in raster pixels.
        corners_lon_lat_deg: For a mosaic window, its corners, clockwise from the top left.
        valid_mask: For a partly masked mosaic window, a low-resolution mask: 0 is nodata, 255 is
            valid.
        preview_jpeg: A small copy of the image. It is set only until `TaskCache` has stored it.
    """

    source: str
    size_hw: tuple[int, int]
    boxes_px: Float32Array
    scores: Float32Array
    tassel_px: float
    sharpness: float | None = None
    warnings: tuple[DetectionWarning, ...] = ()
    pose: Pose = field(default_factory=Pose)
    has_features: bool = False
    time_s: float | None = None
    delay: DelayRecord | None = None
    previous_from_image: Float64Array | None = None
    window: tuple[int, int, int, int] | None = None
    corners_lon_lat_deg: Float64Array | None = None
    valid_mask: UInt8Array | None = None
    preview_jpeg: bytes | None = field(default=None, repr=False)

    @classmethod
    def from_detections(
        cls,
        source: str | Path,
        detections: Detections,
        image: ImagePyramid | None = None,
        **attributes: Any,
    ) -> "ImageObservation":
        """Return the observation of `detections`, with the other `attributes` set by name.

        The sharpness is measured on `image`, if it is given.
        """
        attributes.setdefault("warnings", detections.warnings)
        tassel_px = detections.tassel_px or _estimate_tassel_px(detections)
        if image:
            quality = measure_quality(image, tassel_px, detections.boxes_px)
            attributes["sharpness"] = quality.sharpness
        return cls(
            source=str(source),
            size_hw=detections.size_hw,
            boxes_px=detections.boxes_px,
            scores=detections.scores,
            tassel_px=tassel_px,
            **attributes,
        )

    def with_preview(self, image: ImagePyramid) -> "ImageObservation":
        """Return this observation with `preview_jpeg` made from `image`."""
        return replace(self, preview_jpeg=encode_preview(image, self.tassel_px))

    @property
    def name(self) -> str:
        """The file name, followed by the timestamp for a video frame."""
        file_name = Path(self.source).name
        return file_name if self.time_s is None else f"{file_name} at {self.time_s:.2f} s"

    def to_source_px(self, points_px: Float64Array) -> Float64Array:
        """Convert (n, 2) points from the pixels of this image to the pixels of its file."""
        size_wh = self.size_hw[::-1]
        left, top, width, height = self.window or (0, 0, *size_wh)
        return np.asarray(points_px * np.divide((width, height), size_wh) + (left, top))

    def to_bytes(self) -> bytes:
        header = StoredObservationHeader(
            source=self.source,
            size_hw=self.size_hw,
            tassel_px=self.tassel_px,
            sharpness=UNSET if self.sharpness is None else self.sharpness,
            warnings=to_stored_warnings(self.warnings),
            pose=_to_stored_pose(self.pose),
            has_features=self.has_features,
            time_s=self.time_s,
            delay=StoredDelay(**self.delay._asdict()) if self.delay else UNSET,
            window=self.window,
        )
        return StoredObservation(
            header=header,
            boxes_px=self.boxes_px,
            scores=self.scores,
            previous_from_image=self.previous_from_image,
            corners_lon_lat_deg=self.corners_lon_lat_deg,
            valid_mask=self.valid_mask,
        ).to_bytes()

    @classmethod
    def from_bytes(cls, content: bytes) -> "ImageObservation":
        stored = StoredObservation.from_bytes(content)
        header = stored.header
        return cls(
            source=header.source,
            size_hw=header.size_hw,
            boxes_px=stored.boxes_px,
            scores=stored.scores,
            tassel_px=header.tassel_px,
            sharpness=None if header.sharpness is UNSET else header.sharpness,
            warnings=tuple(
                DetectionWarning(cast(WarningKind, warning.kind), warning.message)
                for warning in header.warnings
            ),
            pose=_from_stored_pose(header.pose),
            has_features=header.has_features,
            time_s=header.time_s,
            delay=None if header.delay is UNSET else DelayRecord(**structs.asdict(header.delay)),
            previous_from_image=stored.previous_from_image,
            window=header.window,
            corners_lon_lat_deg=stored.corners_lon_lat_deg,
            valid_mask=stored.valid_mask,
        )


def to_stored_warnings(warnings: tuple[DetectionWarning, ...]) -> tuple[StoredWarning, ...]:
    return tuple(StoredWarning(kind=warning.kind, message=warning.message) for warning in warnings)


def _estimate_tassel_px(detections: Detections) -> float:
    if not len(detections):
        return max(detections.size_hw) / _DEFAULT_SIDE_IN_TASSELS
    return float(np.median(compute_box_sizes(detections.boxes_px)))


def _to_stored_pose(pose: Pose) -> StoredPose:
    attitude = None
    if pose.attitude:
        attitude = StoredAttitude(down=pose.attitude.down, heading_deg=pose.attitude.heading_deg)
    lens = None
    if pose.lens:
        lens = StoredLens(
            focal_length=pose.lens.focal,
            center_xy=pose.lens.center_xy,
            distortion=pose.lens.distortion,
            focal_sigma=pose.lens.focal_sigma,
        )
    return StoredPose(
        lon_lat_deg=pose.lon_lat_deg,
        accuracy_m=pose.accuracy_m,
        height_m=pose.height_m,
        attitude=attitude,
        lens=lens,
        time=pose.time,
        canopy_distance_m=pose.canopy_distance_m,
        relative_altitude_m=pose.relative_altitude_m,
    )


def _from_stored_pose(stored: StoredPose) -> Pose:
    attitude = None
    if stored.attitude:
        attitude = Attitude(down=stored.attitude.down, heading_deg=stored.attitude.heading_deg)
    lens = None
    if stored.lens:
        lens = Lens(
            focal=stored.lens.focal_length,
            center_xy=stored.lens.center_xy,
            distortion=stored.lens.distortion,
            focal_sigma=stored.lens.focal_sigma,
        )
    return Pose(
        lon_lat_deg=stored.lon_lat_deg,
        accuracy_m=stored.accuracy_m,
        height_m=stored.height_m,
        attitude=attitude,
        lens=lens,
        time=stored.time,
        canopy_distance_m=stored.canopy_distance_m,
        relative_altitude_m=stored.relative_altitude_m,
    )
