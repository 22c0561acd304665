"""North-up images of a survey's ground, in which each cell shows the view that counted it."""

import math
from collections.abc import Callable
from typing import NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import find_objects

from tassel_edge.array_types import Float32Array, UInt8Array
from tassel_edge.field.counter import FieldCounter
from tassel_edge.field.ingest.tasks import Task
from tassel_edge.field.survey import Survey
from tassel_edge.geometry.ground_projection import Placement
from tassel_edge.geometry.similarity import ComplexPoints

# Takes a task and an observation's index in it. Returns BGR pixels, or None if none are stored.
PreviewLoader = Callable[[Task, int], UInt8Array | None]
_MAP_STEP_PX = 8  # a projection is interpolated between points this far apart


class PixelGrid(NamedTuple):
    """A north-up raster on the ground.

    Attributes:
        top_left: The position of the raster's top left corner.
        pixel_size: The side of a pixel, in the survey's unit.
        size_hw: The number of rows and columns.
    """

    top_left: complex
    pixel_size: float
    size_hw: tuple[int, int]

    def crop_window(self, rows: slice, columns: slice) -> "PixelGrid":
        """Return a window, clipped to this grid."""
        top, bottom, _ = rows.indices(self.size_hw[0])
        left, right, _ = columns.indices(self.size_hw[1])
        top_left = self.top_left + complex(left, -top) * self.pixel_size
        return PixelGrid(top_left, self.pixel_size, (bottom - top, right - left))

    def compute_centers(self) -> ComplexPoints:
        """Return the (row, column) array of the pixels' centers."""
        south, east = ((np.arange(count) + 0.5) * self.pixel_size for count in self.size_hw)
        return np.asarray(self.top_left + east - 1j * south[:, None])


class Orthoimage(NamedTuple):
    image_bgr: UInt8Array  # black where `is_valid` is false
    is_valid: NDArray[np.bool_]


def render_orthoimage(survey: Survey, grid: PixelGrid, load_preview: PreviewLoader) -> Orthoimage:
    """Return the pixels of `grid`. Only one preview is in memory at a time."""
    result = Orthoimage(np.zeros((*grid.size_hw, 3), np.uint8), np.zeros(grid.size_hw, bool))
    owners = _find_pixel_owners(survey.counter, grid)
    for view_index, window in enumerate(find_objects(owners + 1)):
        if window is None:
            continue
        reference, placement = survey.views[view_index]
        preview_bgr = load_preview(reference.task, reference.observation_index)
        if preview_bgr is None:
            continue
        image_bgr, is_valid = project_preview(preview_bgr, placement, grid.crop_window(*window))
        is_valid &= owners[window] == view_index
        cv2.copyTo(image_bgr, is_valid.view(np.uint8), result.image_bgr[window])
        result.is_valid[window] |= is_valid
    return result


def project_preview(preview_bgr: UInt8Array, placement: Placement, grid: PixelGrid) -> Orthoimage:
    """Resample the preview of one view onto `grid`. Its border pixels fill the invalid part."""
    scale_factor = placement.gsd * placement.size_hw[1] / preview_bgr.shape[1] / grid.pixel_size
    if scale_factor < 0.7:  # bilinear sampling would alias
        size_wh = [math.ceil(side * scale_factor) for side in preview_bgr.shape[1::-1]]
        preview_bgr = cast(
            UInt8Array, cv2.resize(preview_bgr, size_wh, interpolation=cv2.INTER_AREA)
        )
    height, width = preview_bgr.shape[:2]
    fractions_x, fractions_y = _compute_image_fractions(placement, grid)
    is_valid = (np.abs(fractions_x - 0.5) < 0.5) & (np.abs(fractions_y - 0.5) < 0.5)
    image_bgr = cv2.remap(
        preview_bgr,
        fractions_x * width - 0.5,
        fractions_y * height - 0.5,
        cv2.INTER_LINEAR,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return Orthoimage(cast(UInt8Array, image_bgr), is_valid)


def _compute_image_fractions(placement: Placement, grid: PixelGrid) -> list[Float32Array]:
    """Return each pixel's x and y in the view, as fractions of its width and height."""
    step = _MAP_STEP_PX
    height, width = grid.size_hw
    # One extra point on each side, because `resize` does not extrapolate.
    coarse_size_hw = math.ceil(height / step) + 2, math.ceil(width / step) + 2
    coarse_size = step * grid.pixel_size
    coarse_grid = PixelGrid(grid.top_left - (1 - 1j) * coarse_size, coarse_size, coarse_size_hw)
    fractions_xy = placement.to_image(coarse_grid.compute_centers().ravel())
    fractions_xy = fractions_xy / placement.size_hw[::-1]
    maps = []
    for fractions in fractions_xy.T.astype(np.float32):
        fine = cv2.resize(fractions.reshape(coarse_size_hw), None, fx=step, fy=step)
        maps.append(cast(Float32Array, fine[step : step + height, step : step + width]))
    return maps


def _find_pixel_owners(counter: FieldCounter, grid: PixelGrid) -> NDArray[np.int32]:
    """Return the index of the view that owns each pixel, or -1. Each cell is looked up once."""
    height, width = grid.size_hw
    east = grid.top_left.real + (np.arange(width) + 0.5) * grid.pixel_size
    north = grid.top_left.imag - (np.arange(height) + 0.5) * grid.pixel_size
    cell_columns, column_indices = np.unique(east // counter.cell, return_inverse=True)
    cell_rows, row_indices = np.unique(north // counter.cell, return_inverse=True)
    centers = (cell_columns + 1j * cell_rows[:, None] + 0.5 + 0.5j) * counter.cell
    return counter.find_owners(centers)[row_indices][:, column_indices]
