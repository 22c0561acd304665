"""Selecting the orthomosaics to count among the rasters that processing software writes."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import shapely

from tassel_edge.errors import MediaError, SettingError, TooCoarseError
from tassel_edge.field.ingest.mosaic_comparison import has_same_content, is_covered
from tassel_edge.field.observation import SkippedInput
from tassel_edge.field.survey import MIN_COARSE_GSD_RATIO
from tassel_edge.geometry.ground_projection import get_image_corners
from tassel_edge.media import false_color
from tassel_edge.media.raster import Raster

_DATES_ADVICE = "If it is from another flight, pass both as sources, and set dates (--date)."
_COLOR_WINDOW_COUNT = 9
_GSD_STEPS_PER_OCTAVE = 8  # reprojection changes the GSD by less than one step


@dataclass(slots=True, eq=False, kw_only=True)
class Mosaic:
    """A georeferenced raster that can be RGB imagery.

    Attributes:
        path: The file.
        date: The date from the settings or the path, or else that of a skipped copy.
        footprint: The outline of all pixels, in degrees of longitude and latitude.
        gsd_m: The longer side of a pixel.
        colors: The statistics of a sample of the valid pixels.
        is_8_bit_rgb: See `Raster.is_8_bit_rgb`.
        is_lossy: See `Raster.is_lossy`.
    """

    path: Path
    date: date | None
    footprint: shapely.Polygon
    gsd_m: float
    colors: false_color.ColorStatistics
    is_8_bit_rgb: bool
    is_lossy: bool

    def may_share_flight(self, other: "Mosaic") -> bool:
        """Return whether the two intersect, and their dates are equal or not both known."""
        has_other_date = self.date and other.date and self.date != other.date
        return not has_other_date and self.footprint.intersects(other.footprint)

    def overlaps(self, other: "Mosaic") -> bool:
        """Return whether the two may share a flight, and share over half of the smaller one."""
        if not self.may_share_flight(other):
            return False
        common_area = (self.footprint & other.footprint).area
        return bool(common_area > min(self.footprint.area, other.footprint.area) / 2)


def inspect_raster(raster: Raster, survey_date: date | None) -> Mosaic | SkippedInput:
    """Return the description of `raster`, or the reason why it is not RGB imagery."""
    source = str(raster.path)
    if raster.is_grayscale:
        return SkippedInput(source, "The raster has a single band.")
    if raster.is_infrared:
        return SkippedInput(source, "The raster is multispectral, without red, green and blue.")
    windows = list(itertools.islice(raster.iterate_sample_windows(), _COLOR_WINDOW_COUNT))
    if not windows:
        return SkippedInput(source, "The raster has no valid pixels.")
    pixels_bgr = raster.sample_pixels(windows)
    if false_color.is_grayscale(pixels_bgr):
        return SkippedInput(source, "The raster is grayscale, like a hillshade or a thermal map.")
    if false_color.is_false_color(pixels_bgr):
        return SkippedInput(source, f"The raster is {false_color.FALSE_COLOR_KIND}.")
    return Mosaic(
        path=raster.path,
        date=survey_date,
        footprint=shapely.Polygon(raster.to_lon_lat(get_image_corners(*raster.size_hw[::-1]))),
        gsd_m=max(raster.pixel_wh_m),
        colors=false_color.ColorStatistics.from_pixels(pixels_bgr),
        is_8_bit_rgb=raster.is_8_bit_rgb,
        is_lossy=raster.is_lossy,
    )


def select_mosaics(
    mosaics: Sequence[Mosaic], plan_mosaic: Callable[[Mosaic], object]
) -> Iterator[SkippedInput]:
    """Call `plan_mosaic` for each mosaic to count, best first, and yield the reasons for the rest.

    Raises:
        SettingError: Two different mosaics overlap, and at least one of them has no date.
    """
    selected: list[Mosaic] = []
    for mosaic in sorted(mosaics, key=_get_rank):
        neighbors = [other for other in selected if mosaic.may_share_flight(other)]
        overlapping = [other for other in neighbors if mosaic.overlaps(other)]
        try:
            originals = [other for other in neighbors if has_same_content(mosaic.path, other.path)]
            for original in originals:
                mosaic.date = original.date = original.date or mosaic.date
            reason = _describe_other_product(mosaic, mosaics, overlapping, originals)
            if reason:
                yield SkippedInput(str(mosaic.path), reason)
                continue
            plan_mosaic(mosaic)
        except TooCoarseError as error:
            if overlapping:
                reason = f"The raster is too coarse to count, and overlaps {overlapping[0].path}."
                yield SkippedInput(str(mosaic.path), reason)
            else:
                yield SkippedInput.from_error(mosaic.path, error)
            continue
        except MediaError as error:
            yield SkippedInput.from_error(mosaic.path, error)
            continue
        _require_dates(mosaic, [other for other in overlapping if other not in originals])
        selected.append(mosaic)


def _get_rank(mosaic: Mosaic) -> tuple[int, bool, bool, float, int]:
    """Return a sort key that puts the copy with the most information first."""
    gsd_step = round(_GSD_STEPS_PER_OCTAVE * math.log2(mosaic.gsd_m))
    area = float(f"{mosaic.footprint.area:.2g}")
    return gsd_step, not mosaic.is_8_bit_rgb, mosaic.is_lossy, -area, len(str(mosaic.path))


def _describe_other_product(
    mosaic: Mosaic, mosaics: Sequence[Mosaic], overlapping: list[Mosaic], originals: list[Mosaic]
) -> str | None:
    """Return why `mosaic` is a by-product of another mosaic's flight, or None if it is not.

    Args:
        mosaic: The candidate.
        mosaics: All candidates.
        overlapping: The selected mosaics that it overlaps.
        originals: The selected mosaics that have the same content.
    """
    for other in mosaics:
        is_preview = other.gsd_m > MIN_COARSE_GSD_RATIO * mosaic.gsd_m
        if (
            not is_preview
            and mosaic.colors.is_false_color_of(other.colors)
            and mosaic.overlaps(other)
        ):
            return f"The raster appears to be a false-color map of {other.path}. {_DATES_ADVICE}"
    if originals and is_covered(mosaic.path, [original.path for original in originals]):
        return f"The raster is a copy or a part of {originals[0].path}."
    if not mosaic.is_8_bit_rgb:
        for other in overlapping:
            is_excerpt = other.footprint.area < mosaic.footprint.area / 2
            if other.is_8_bit_rgb and (
                not is_excerpt or other.gsd_m < mosaic.gsd_m / MIN_COARSE_GSD_RATIO
            ):
                return (
                    f"The raster appears to be a reflectance map of {other.path}. {_DATES_ADVICE}"
                )
    return None


def _require_dates(mosaic: Mosaic, overlapping: list[Mosaic]) -> None:
    """Different mosaics of one field come from two flights, which one survey would mix."""
    for other in overlapping:
        undated, second = (other, mosaic) if other.date is None else (mosaic, other)
        if undated.date is None:
            raise SettingError(
                f"the mosaic has no date, and overlaps {second.path}. Pass the mosaics as "
                "separate sources, and set dates (--date).",
                path=undated.path,
            )
