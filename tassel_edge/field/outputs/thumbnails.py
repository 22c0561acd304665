"""Thumbnails of counted tassels, for visual inspection."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import closing

import cv2
import numpy as np

from tassel_edge.array_types import Float32Array
from tassel_edge.detections import compute_box_centers
from tassel_edge.errors import MediaError
from tassel_edge.field.ingest.tasks import MosaicTask, PhotoTask, VideoTask
from tassel_edge.field.survey import ObservationRef, Survey
from tassel_edge.media.drawing import CLASS_COLORS_BGR, encode_jpeg
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.media.image_reader import read_photo
from tassel_edge.media.video import read_frames

_LOGGER = logging.getLogger(__name__)
_SIDE_PX = 160
_SIDE_IN_TASSELS = 3


def render_thumbnails(survey: Survey, tassel_indices: Iterable[int]) -> Iterator[bytes | None]:
    """Yield a JPEG for each index into `survey.tassels`, or None if its image is unavailable.

    If `tassel_indices` is sorted, each image is read once.
    """
    selected_tassels = survey.tassels[list(tassel_indices)]
    for view_index, tassels in itertools.groupby(selected_tassels, lambda tassel: tassel["view"]):
        ref, _ = survey.views[view_index]
        try:
            image = _reload_image(ref)
        except MediaError as error:  # a removed memory card must not fail a completed count
            _LOGGER.info("Omitting thumbnails: %s", error)
            image = None
        for tassel in tassels:
            box_px = ref.observation.boxes_px[tassel["box"]]
            yield _render_thumbnail(image, box_px, ref.observation.tassel_px) if image else None


def _render_thumbnail(image: ImagePyramid, box_px: Float32Array, tassel_px: float) -> bytes:
    scale_factor = _SIDE_PX / _SIDE_IN_TASSELS / tassel_px
    center_x, center_y = compute_box_centers(box_px)[0].tolist()
    region = image.get_square_region(scale_factor, _SIDE_PX, (center_y, center_x))
    thumbnail = image.read_region(scale_factor, *region).copy()
    origin_ltrb = np.tile(region.origin_yx[::-1], 2)
    left, top, right, bottom = (box_px * scale_factor - origin_ltrb).astype(int).tolist()
    cv2.rectangle(thumbnail, (left, top), (right, bottom), CLASS_COLORS_BGR[0])
    return encode_jpeg(thumbnail)


def _reload_image(ref: ObservationRef) -> ImagePyramid | None:
    """Return the image of an observation, or None for a flight log, which stores no pixels."""
    task = ref.task
    if isinstance(task, PhotoTask):
        return read_photo(task.path).image
    if isinstance(task, VideoTask):
        with closing(read_frames(task.path, ref.observation.time_s or 0)) as frames:
            return next(frames).image
    if isinstance(task, MosaicTask):
        from tassel_edge.media.raster import open_raster

        with open_raster(task.path) as raster:
            assert raster
            return raster.read_window(task.window, task.white_level)[0]
    return None
