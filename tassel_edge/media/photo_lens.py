"""The intrinsics of a camera, from the tags of its photo."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from PIL import ExifTags

from tassel_edge.media.photo_tags import PhotoTags, parse_positive_number
from tassel_edge.media.pose import FULL_FRAME_DIAGONAL_MM, Lens

_Tag = ExifTags.Base
_FOCAL_PLANE_UNIT_MM: dict[object, float] = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}
_CAMERA_ASPECT_RATIOS = (1, 4 / 3, 3 / 2, 16 / 9)
_MAX_CENTER_OFFSET = 0.1  # of the principal point, relative to half of the image side
_MAX_CROP_FACTOR = 6.5  # a 1/2.3-inch sensor, the smallest in common use on drones, has 5.6
_WIDE_FOCAL_35MM = 24  # of almost every drone's main camera
_UNCERTAIN_FOCAL_SIGMA = 0.15  # relative; lets GPS positions determine the scale


def parse_lens(tags: PhotoTags) -> Lens | None:
    """Return the lens of the upright image from the most accurate plausible tags, or None."""
    zoom = tags.parse_exif_number(_Tag.DigitalZoomRatio)
    for lens in _iterate_candidates(tags, zoom if zoom > 1 else 1):
        if lens.is_plausible:
            return _rotate_lens(lens, tags.header.rotation_deg)
    return None


def _iterate_candidates(tags: PhotoTags, zoom: float) -> Iterator[Lens]:
    """Yield a lens for each source of focal length, in order of decreasing accuracy."""
    recorded_size_wh = tags.parse_recorded_size_wh()

    def create_lens(
        focal_px: float, center_px: Sequence[float], distortion: tuple[float, ...]
    ) -> Lens:
        """Convert a calibration of the whole sensor to the resized, cropped or zoomed image."""
        width, offset_x = _resolve_calibrated_axis(recorded_size_wh[0], center_px[0])
        height, offset_y = _resolve_calibrated_axis(recorded_size_wh[1], center_px[1])
        scale = zoom / _compute_visible_diagonal((width, height), tags.header.size_hw)
        return Lens(focal_px * scale, (offset_x * scale, offset_y * scale), distortion)

    dji_center_px = [tags.parse_positive_number(f"dji:CalibratedOpticalCenter{a}") for a in "XY"]
    dewarp_data = tags.parse_numbers("dji:DewarpData")  # fx, fy, cx, cy, k1, k2, p1, p2, k3
    is_dewarped = tags.parse_number("dji:DewarpFlag") == 1
    if len(dewarp_data) == 9 and dewarp_data[0] > 0 and not is_dewarped:
        focal_px, _, offset_x, offset_y, *coefficients = dewarp_data
        lens = create_lens(focal_px, dji_center_px, tuple(coefficients))
        scale = lens.focal / focal_px
        yield replace(lens, center_xy=(offset_x * scale, offset_y * scale))

    distortion = () if is_dewarped else _parse_distortion(tags)
    dji_focal_px = tags.parse_positive_number("dji:CalibratedFocalLength")
    yield create_lens(dji_focal_px, dji_center_px, distortion)

    focal_xy_px = [tags.parse_positive_number(f"skydio:CalibratedFocalLength/{a}") for a in "XY"]
    center_px = [tags.parse_positive_number(f"skydio:CalibratedOpticalCenter/{a}") for a in "XY"]
    # Skydio's origin is the center of the first pixel.
    yield create_lens(sum(focal_xy_px) / 2, [value + 0.5 for value in center_px], distortion)

    unit_mm = _FOCAL_PLANE_UNIT_MM.get(tags.exif.get(_Tag.FocalPlaneResolutionUnit, 2), math.nan)
    px_per_mm = tags.parse_exif_number(_Tag.FocalPlaneXResolution) / unit_mm
    center_mm = list(map(parse_positive_number, tags.parse_numbers("camera:PrincipalPoint")))
    if len(center_mm) != 2:
        center_mm = [math.nan, math.nan]
    center_px = [value * px_per_mm for value in center_mm]
    pix4d_focal = tags.parse_positive_number("camera:PerspectiveFocalLength")
    is_in_mm = tags.get_text("camera:PerspectiveFocalLengthUnits") in {"", "mm"}
    yield create_lens(pix4d_focal * (px_per_mm if is_in_mm else 1), center_px, distortion)

    yield replace(_parse_35mm_lens(tags, zoom), distortion=distortion)
    yield create_lens(tags.parse_exif_number(_Tag.FocalLength) * px_per_mm, center_px, distortion)
    if is_in_mm:  # without a pixel pitch, only the principal point gives the sensor size
        sensor_size_mm = [2 * value for value in center_mm]
        diagonal_mm = _compute_visible_diagonal(sensor_size_mm, tags.header.size_hw)
        yield Lens(zoom * pix4d_focal / diagonal_mm, distortion=distortion)


def _resolve_calibrated_axis(recorded_px: float, center_px: float) -> tuple[float, float]:
    """Return the length of one image axis at calibration, and the principal point's offset.

    A principal point far from the recorded center shows that the calibration has another size.
    """
    if math.isnan(center_px):
        return recorded_px, 0
    if math.isclose(center_px, recorded_px / 2, rel_tol=_MAX_CENTER_OFFSET):
        return recorded_px, center_px - recorded_px / 2
    return 2 * center_px, 0


def _compute_visible_diagonal(frame_size: Sequence[float], size_hw: tuple[int, int]) -> float:
    """Return the diagonal of the largest crop of `frame_size` with the aspect ratio of `size_hw`.

    A camera that changes the aspect ratio keeps either the whole width or the whole height.
    """
    if not math.isfinite(sum(frame_size)):
        return math.nan
    scale = min(max(frame_size) / max(size_hw), min(frame_size) / min(size_hw))
    return scale * math.hypot(*size_hw)


def _parse_distortion(tags: PhotoTags) -> tuple[float, ...]:
    """Return the coefficients in Pix4D's or Skydio's tags in OpenCV's order, or ()."""
    coefficients = tags.parse_numbers("camera:PerspectiveDistortion")
    if len(coefficients) == 5:
        k1, k2, k3, p1, p2 = coefficients
        return (k1, k2, p1, p2, k3)
    coefficients = tags.parse_numbers("skydio:DewarpData")
    is_dewarped = tags.get_text("skydio:PhotoDewarpResult") not in {"", "photo_dewarp_none"}
    if len(coefficients) == 3 and not is_dewarped:
        k1, k2, k3 = coefficients
        return (k1, k2, 0, 0, k3)
    return ()


def _parse_35mm_lens(tags: PhotoTags, zoom: float) -> Lens:
    """Return the lens for the 35 mm equivalent focal length, which refers to the whole sensor."""
    focal_35mm = tags.parse_exif_number(_Tag.FocalLengthIn35mmFilm)
    aspect_ratio = _estimate_sensor_aspect_ratio(tags)
    visible_diagonal = _compute_visible_diagonal((aspect_ratio, 1), tags.header.size_hw)
    lens = Lens(
        focal_35mm / FULL_FRAME_DIAGONAL_MM * math.hypot(aspect_ratio, 1) / visible_diagonal
    )
    if tags.get_text("camera:ModelType") == "fisheye":
        lens = replace(lens, focal_sigma=_UNCERTAIN_FOCAL_SIGMA)
    if zoom == 1 or tags.convention.includes_digital_zoom:
        return lens

    # EXIF does not specify whether this focal length includes the digital zoom. It does if it
    # implies an impossibly small sensor, or if it is the zoomed focal length of a wide lens.
    crop_factor = focal_35mm / tags.parse_exif_number(_Tag.FocalLength)
    is_zoomed_wide_lens = (
        tags.convention.has_gimbal
        and not tags.convention.has_optical_zoom
        and abs(focal_35mm / zoom - _WIDE_FOCAL_35MM) < 1
    )
    if crop_factor > _MAX_CROP_FACTOR or is_zoomed_wide_lens:
        zoom = 1
    return Lens(lens.focal * zoom, focal_sigma=_UNCERTAIN_FOCAL_SIGMA)


def _estimate_sensor_aspect_ratio(tags: PhotoTags) -> float:
    recorded_size_wh = tags.parse_recorded_size_wh()
    size = recorded_size_wh if math.isfinite(sum(recorded_size_wh)) else tags.header.size_hw
    aspect_ratio = max(size) / min(size)
    if not any(math.isclose(aspect_ratio, ratio, rel_tol=0.01) for ratio in _CAMERA_ASPECT_RATIOS):
        return aspect_ratio  # not a camera's own crop, so the retained part is unknown
    if tags.convention.sensor_aspect_ratio:
        return tags.convention.sensor_aspect_ratio
    # A still camera's 16:9 photo is a crop. Of a 3:2 sensor, this overestimates by only 4%.
    return 4 / 3 if tags.camera_name and aspect_ratio > 1.7 else aspect_ratio


def _rotate_lens(lens: Lens, rotation_deg: int) -> Lens:
    """Return the lens of an image after a clockwise rotation by `rotation_deg`."""
    if not rotation_deg:
        return lens
    rotation = 1j ** (rotation_deg // 90)
    center = complex(*lens.center_xy) * rotation
    distortion = lens.distortion
    if distortion:
        k1, k2, p1, p2, k3 = distortion
        tangential = complex(p2, p1) * rotation  # these coefficients transform as a vector
        distortion = (k1, k2, tangential.imag, tangential.real, k3)
    return replace(lens, center_xy=(center.real, center.imag), distortion=distortion)
