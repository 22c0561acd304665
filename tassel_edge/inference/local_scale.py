"""Detection in an image whose scale varies with position, such as an oblique photo.

The image is divided into blocks. A block whose mean tassel size is far from the global estimate
is processed again at half or twice that size. So are its neighbors, while the result improves.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tassel_edge.array_types import Float64Array
from tassel_edge.detections import Boxes, compute_box_centers, compute_box_sizes
from tassel_edge.inference.nms import apply_nms
from tassel_edge.inference.scale_search import ScaleSearch
from tassel_edge.media.image_pyramid import Region

_BLOCK_SIDE_IN_TASSELS = 8
_CONTEXT_IN_TASSELS = 2
# Both blocks keep a box whose center is this close to their boundary. NMS removes the duplicate.
_BOUNDARY_MARGIN_IN_TASSELS = 0.2
_MIN_BOX_COUNT = 5
_MAX_OFFSET_OCTAVES = 0.7  # the network is accurate within this distance of its object_px
_MAX_NEIGHBOR_OFFSET_OCTAVES = 0.3
_MAX_STEP_COUNT = 2
_MIN_TASSEL_PX = 9
# A rerun must keep this many boxes, and this fraction of the block's previous count.
_MIN_RERUN_BOX_COUNT = 2
_MIN_RERUN_COUNT_FRACTION = 0.7


class LocalScaleResult(NamedTuple):
    """The result of `detect_at_local_scales`.

    Attributes:
        boxes: The boxes of the full image, in source pixels.
        min_tassel_px: The minimum over blocks of the mean tassel size, or infinity if unknown.
    """

    boxes: Boxes
    min_tassel_px: float


class _BlockStatistics(NamedTuple):
    """Per-block statistics of the boxes that reach the model's threshold."""

    counts: NDArray[np.intp]
    mean_log2_sizes: Float64Array  # NaN for a block without boxes


class _BlockGrid:
    def __init__(self, size_hw: tuple[int, int], tassel_px: float) -> None:
        height, width = size_hw
        side_px = _BLOCK_SIDE_IN_TASSELS * tassel_px
        self.row_count = max(1, round(height / side_px))
        self.column_count = max(1, round(width / side_px))
        self.block_count = self.row_count * self.column_count
        self._block_wh = np.divide((width, height), (self.column_count, self.row_count))

    def locate_boxes(self, boxes: Boxes) -> NDArray[np.intp]:
        """Return the index of the block that contains each box's center."""
        columns, rows = (compute_box_centers(boxes.ltrb) / self._block_wh).astype(np.intp).T
        columns = np.minimum(columns, self.column_count - 1)
        return np.asarray(np.minimum(rows, self.row_count - 1) * self.column_count + columns)

    def measure_blocks(self, boxes: Boxes) -> _BlockStatistics:
        indices = self.locate_boxes(boxes)
        counts = np.bincount(indices, minlength=self.block_count)
        sums = np.bincount(indices, np.log2(compute_box_sizes(boxes.ltrb) + 1e-3), self.block_count)
        return _BlockStatistics(counts, sums / np.where(counts, counts, np.nan))

    def get_bounds(self, index: int, margin_px: float) -> Float64Array:
        """Return ((left, top), (right, bottom)) of block `index`, expanded by `margin_px`."""
        row, column = divmod(index, self.column_count)
        corner_xy = np.array([column, row]) * self._block_wh
        return np.array([corner_xy - margin_px, corner_xy + self._block_wh + margin_px])

    def list_neighbors(self, index: int) -> list[int]:
        row, column = divmod(index, self.column_count)
        return [
            y * self.column_count + x
            for y, x in ((row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1))
            if 0 <= y < self.row_count and 0 <= x < self.column_count
        ]


def detect_at_local_scales(search: ScaleSearch, tassel_px: float) -> LocalScaleResult:
    """Return the boxes of `search.image`, with each block detected at its local scale.

    Args:
        search: The image and its cached inference passes.
        tassel_px: The global estimate of the tassel size, in source pixels.
    """
    boxes = search.detect_boxes(tassel_px)
    grid = _BlockGrid(search.image.size_hw, tassel_px)
    if grid.block_count == 1:
        return LocalScaleResult(boxes, math.inf)
    statistics = grid.measure_blocks(boxes.filter_by_score(search.info.threshold))
    offsets = statistics.mean_log2_sizes - math.log2(tassel_px)
    if ((statistics.counts >= _MIN_BOX_COUNT) & (np.abs(offsets) > _MAX_OFFSET_OCTAVES)).any():
        refiner = _BlockRefiner(search, grid, statistics)
        boxes = refiner.refine_boxes(boxes, tassel_px)
        statistics = refiner.statistics
    log2_sizes = statistics.mean_log2_sizes[statistics.counts >= _MIN_BOX_COUNT]
    return LocalScaleResult(boxes, float(2 ** log2_sizes.min(initial=math.inf)))


class _BlockRefiner:
    """Reruns blocks at other scales. `statistics` describes the accepted pass of each block."""

    def __init__(self, search: ScaleSearch, grid: _BlockGrid, statistics: _BlockStatistics) -> None:
        counts, mean_log2_sizes = statistics
        self.statistics = _BlockStatistics(counts.copy(), mean_log2_sizes.copy())
        self._search = search
        self._grid = grid

    def refine_boxes(self, boxes: Boxes, tassel_px: float) -> Boxes:
        """Return `boxes`, detected at `tassel_px`, with the boxes of improved blocks replaced."""
        replacements: dict[int, Boxes] = {}
        for direction, step in itertools.product((-1, 1), range(_MAX_STEP_COUNT)):
            current_log2 = math.log2(tassel_px) + direction * step
            if 2 ** (current_log2 + direction) >= _MIN_TASSEL_PX:
                replacements |= self._rerun_blocks(current_log2, direction)
        if not replacements:
            return boxes
        unchanged = boxes.take(~np.isin(self._grid.locate_boxes(boxes), list(replacements)))
        merged = Boxes.concatenate([unchanged, *replacements.values()])
        return apply_nms(merged, self._search.info.nms_iou)

    def _rerun_blocks(self, current_log2: float, direction: int) -> dict[int, Boxes]:
        """Return, by block index, the boxes that improve at `2 ** (current_log2 + direction)`."""
        counts, log2_sizes = self.statistics
        offsets = direction * (log2_sizes - current_log2)
        is_off_scale = (counts >= _MIN_BOX_COUNT) & (offsets > _MAX_OFFSET_OCTAVES)
        pending = np.flatnonzero(is_off_scale).tolist()
        visited = set(pending)
        replacements = {}
        while pending:
            index = pending.pop()
            boxes = self._detect_in_block(index, 2 ** (current_log2 + direction))
            rerun = self._grid.measure_blocks(boxes.filter_by_score(self._search.info.threshold))
            is_closer = direction * (rerun.mean_log2_sizes[index] - current_log2) > 0.5
            min_count = max(_MIN_RERUN_BOX_COUNT, _MIN_RERUN_COUNT_FRACTION * counts[index])
            if not is_closer or rerun.counts[index] < min_count:
                continue
            replacements[index] = boxes
            counts[index] = rerun.counts[index]
            log2_sizes[index] = rerun.mean_log2_sizes[index]
            for neighbor in self._grid.list_neighbors(index):
                if neighbor in visited:
                    continue
                visited.add(neighbor)
                # The first pass can miss all the tassels of a block that is far off scale.
                is_sparse = counts[neighbor] < _MIN_BOX_COUNT
                if is_sparse or offsets[neighbor] > _MAX_NEIGHBOR_OFFSET_OCTAVES:
                    pending.append(neighbor)
        return replacements

    def _detect_in_block(self, index: int, tassel_px: float) -> Boxes:
        scale_factor = self._search.info.object_px / tassel_px
        bounds = scale_factor * self._grid.get_bounds(index, _CONTEXT_IN_TASSELS * tassel_px)
        scaled_wh = self._search.image.get_scaled_size(scale_factor)[::-1]
        (left, top), (right, bottom) = bounds.clip(0, scaled_wh).astype(int).tolist()
        region = Region((top, left), (bottom - top, right - left))
        boxes = self._search.detect_boxes(tassel_px, region)
        min_xy, max_xy = self._grid.get_bounds(index, _BOUNDARY_MARGIN_IN_TASSELS * tassel_px)
        centers_xy = compute_box_centers(boxes.ltrb)
        return boxes.take(((min_xy <= centers_xy) & (centers_xy < max_xy)).all(axis=1))
