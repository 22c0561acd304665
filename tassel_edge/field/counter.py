"""Deduplicating detections across views, by assigning each ground cell to its best view.

Merging the boxes of all views would accumulate their false positives, and voting would lose tassels
to small pose errors. Here a pose error only moves a seam, and affects only the tassels on it.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tassel_edge.array_types import Float32Array, Float64Array, UInt8Array
from tassel_edge.detections import compute_box_centers
from tassel_edge.errors import SettingError
from tassel_edge.geometry.ground_projection import Placement
from tassel_edge.geometry.similarity import ComplexPoints, to_complex_points, to_xy

TASSEL_DTYPE = np.dtype(
    [
        ("point", complex),  # the ground position
        ("anchor", complex),  # the position that determines its cell
        ("view", np.int32),  # the index of the `FieldCounter.add` call
        ("box", np.int32),  # the index among that view's boxes
    ]
)
TasselRecords = NDArray[np.void]

CELL_SIZE_IN_TASSELS = 1.4

_CHUNK_SIDE_CELLS = 64
_MAX_VIEW_SIDE_CELLS = 4096
_MATCH_RADIUS_CELLS = 0.35
_VIDEO_HYSTERESIS_FRACTION = 0.25  # of the shorter side of the image
# An image border truncates tassels, so any other view of a cell near one is better.
_BORDER_WIDTH_CELLS = 1.5
_BORDER_COST = 400
# A view has low resolution if its tassels are smaller than 24 px.
_MIN_FULL_RESOLUTION_CELL_PX = 34
_LOW_RESOLUTION_COST = 100
# Blur that halves the sharpness loses 2 to 5% of the tassels, and blur that divides it by five
# loses 10 to 25%. Between sharp photos of one flight, the sharpness varies by about 15%.
_MIN_SHARPNESS = 0.001
_MAX_USEFUL_SHARPNESS = 0.25
_LOG_SHARPNESS_TOLERANCE = 0.3
_BLUR_COST = 200  # per unit of log sharpness
_MAX_BLUR_COST = 300  # less than the cost of a cell that an image border crosses
_MAX_COST = 60_000  # within the range of float16

_ChunkKey = tuple[int, int]  # (north, east) index


class _Chunk:
    """A square block of cells, allocated when a view first covers it."""

    __slots__ = "costs", "coverage", "owners", "sharpness", "tassels"

    def __init__(self) -> None:
        shape = _CHUNK_SIDE_CELLS, _CHUNK_SIDE_CELLS
        self.costs = np.full(shape, np.inf, np.float16)  # of each cell's best view
        self.coverage = np.zeros(shape, np.uint8)  # the fraction of the cell in that view, 0 to 255
        self.owners = np.full(shape, -1, np.int32)  # the index of that view
        self.sharpness = np.full(shape, np.nan, np.float16)  # of that view
        self.tassels: TasselRecords = np.empty(0, TASSEL_DTYPE)


class FieldCounter:
    """Counts each tassel once across overlapping views, which can be added in any order.

    Memory grows with the covered area, and not with the number of views.

    Args:
        cell: The side of a ground cell, in the unit of the placements.

    Attributes:
        count: The number of distinct tassels.
        view_count: The number of views that have been added.
    """

    def __init__(self, cell: float = 0.25) -> None:
        self.cell = cell
        self.count = 0
        self.view_count = 0
        self._total_coverage = 0
        self._chunks: dict[_ChunkKey, _Chunk] = {}

    @property
    def area(self) -> float:
        """The covered ground area, in the unit of the placements squared."""
        return self._total_coverage / 255 * self.cell**2

    def add(
        self,
        boxes_px: Float32Array,
        placement: Placement,
        valid: UInt8Array | None = None,
        *,
        is_frame: bool = False,
        sharpness: float | None = None,
    ) -> None:
        """Add a view. It replaces earlier views in the cells that are nearer to its nadir.

        A blurred view, or a low-resolution one such as from high altitude, yields to a sharp one.

        Args:
            boxes_px: (n, 4) left, top, right and bottom of each detection.
            placement: The projection of the image onto the ground.
            valid: A mask of any resolution over the image: 0 for nodata, 255 for valid pixels.
            is_frame: Whether the image is a video frame. A frame must be better by a margin, or
                consecutive frames would each contribute a thin strip, with a seam between them.
            sharpness: A positive measure of the image's fine detail. Only its ratio between two
                views matters, and values above 0.25 are equivalent. None if it is unknown.
        """
        keys = self._list_chunk_keys(placement)
        tassels = np.empty(len(boxes_px), TASSEL_DTYPE)
        tassels["point"] = placement.to_ground(compute_box_centers(boxes_px))
        tassels["anchor"] = tassels["point"]
        tassels["view"] = view_index = self.view_count
        tassels["box"] = np.arange(len(tassels))
        self.view_count += 1
        for key in keys:  # one chunk at a time, because the matching is quadratic
            tassels["anchor"] = self._match_anchors(tassels, self._collect_tassels([key]))

        cell_px = self.cell / placement.gsd
        margin = _VIDEO_HYSTERESIS_FRACTION * min(placement.size_hw) / cell_px if is_frame else 0
        useful_sharpness = math.nan
        if sharpness is not None:
            useful_sharpness = min(max(sharpness, _MIN_SHARPNESS), _MAX_USEFUL_SHARPNESS)
        for key in keys:
            centers = self._get_cell_centers(key)
            costs, coverage = self._compute_cell_costs(centers, placement, cell_px, valid)
            chunk = self._chunks.get(key) or _Chunk()
            blur_costs = _compute_blur_costs(useful_sharpness, chunk.sharpness)
            is_better = costs + margin + blur_costs < chunk.costs
            if not is_better.any():
                continue
            self._total_coverage += int(coverage[is_better].sum())
            self._total_coverage -= int(chunk.coverage[is_better].sum())
            chunk.costs[is_better] = costs[is_better]
            chunk.coverage[is_better] = coverage[is_better]
            chunk.owners[is_better] = view_index
            chunk.sharpness[is_better] = useful_sharpness
            kept = chunk.tassels[~self._sample_cells(is_better, key, chunk.tassels["anchor"])]
            added = tassels[self._sample_cells(is_better, key, tassels["anchor"])]
            self.count += len(kept) + len(added) - len(chunk.tassels)
            chunk.tassels = np.concatenate([kept, added])
            self._chunks[key] = chunk

    def tassels(self) -> TasselRecords:
        """Return the counted tassels, as records of `point`, `view` and `box`, sorted by view."""
        tassels = self._collect_tassels(self._chunks)
        return tassels[np.lexsort((tassels["box"], tassels["view"]))]

    def find_nearby_tassels(self, placement: Placement) -> TasselRecords:
        """Return a superset of the counted tassels within the footprint of `placement`."""
        return self._collect_tassels(self._list_chunk_keys(placement))

    def iterate_covered_cells(self) -> Iterator[tuple[ComplexPoints, Float64Array]]:
        """Yield batches of the centers of the covered cells, and the covered area of each."""
        for key, chunk in self._chunks.items():
            is_covered = chunk.coverage > 0
            if is_covered.any():
                areas = chunk.coverage[is_covered] / 255 * self.cell**2
                yield self._get_cell_centers(key)[is_covered], areas

    def compute_owned_areas(self) -> Float64Array:
        """Return the ground area that is assigned to each view, in the order of `add`."""
        areas = np.zeros(self.view_count)
        for chunk in self._chunks.values():
            is_covered = chunk.coverage > 0
            np.add.at(areas, chunk.owners[is_covered], chunk.coverage[is_covered] / 255)
        return areas * self.cell**2

    def find_owners(self, points: ComplexPoints) -> NDArray[np.int32]:
        """Return the index of the view that each of `points` is assigned to, or -1."""
        owners = np.full(points.shape, -1, np.int32)
        for key in self._find_chunk_keys(points):
            owners += self._sample_cells(self._chunks[key].owners + 1, key, points)
        return owners

    def compute_coverage(self, points: ComplexPoints) -> Float64Array:
        """Return whether each of `points` is covered, from 0 to 1.

        A partly covered cell is split by a straight line, perpendicular to the coverage gradient.
        """
        coverage = self._sample_coverage(points)
        partial = np.flatnonzero((coverage > 0) & (coverage < 1))
        edge_points = points[partial]
        directions = np.array([1, 1j, -1, -1j])
        neighbor_coverage = [
            self._sample_coverage(edge_points + direction * self.cell) for direction in directions
        ]
        gradients = directions @ np.array(neighbor_coverage)
        offsets = to_complex_points(to_xy(edge_points / self.cell) % 1 - 0.5)
        distances = (coverage[partial] - 0.5) * abs(gradients) + (offsets * gradients.conj()).real
        coverage[partial] = np.where(distances == 0, coverage[partial], distances > 0)
        return coverage

    def _sample_coverage(self, points: ComplexPoints) -> Float64Array:
        coverage = np.zeros(len(points))
        for key in self._find_chunk_keys(points):
            coverage += self._sample_cells(self._chunks[key].coverage / 255, key, points)
        return coverage

    def _find_chunk_keys(self, points: ComplexPoints) -> list[_ChunkKey]:
        """Return the keys of the allocated chunks that contain any of `points`."""
        side = self.cell * _CHUNK_SIDE_CELLS
        indices = np.unique(np.floor(points.real / side) + 1j * np.floor(points.imag / side))
        keys = ((int(index.imag), int(index.real)) for index in indices)
        return [key for key in keys if key in self._chunks]

    def _list_chunk_keys(self, placement: Placement) -> list[_ChunkKey]:
        footprint = placement.compute_footprint() / self.cell
        span = max(np.ptp(footprint.real), np.ptp(footprint.imag))
        if not span < _MAX_VIEW_SIDE_CELLS:
            raise SettingError(
                f"The placement spans {span:.0f} cells, and the limit is {_MAX_VIEW_SIDE_CELLS}. "
                "Check its scale."
            )
        rows, columns = (
            range(
                math.floor((coordinates.min() - 1) / _CHUNK_SIDE_CELLS),
                math.floor((coordinates.max() + 1) / _CHUNK_SIDE_CELLS) + 1,
            )
            for coordinates in (footprint.imag, footprint.real)
        )
        return list(itertools.product(rows, columns))

    def _collect_tassels(self, keys: Iterable[_ChunkKey]) -> TasselRecords:
        batches = [self._chunks[key].tassels for key in keys if key in self._chunks]
        return np.concatenate([np.empty(0, TASSEL_DTYPE), *batches])

    def _match_anchors(self, tassels: TasselRecords, counted: TasselRecords) -> ComplexPoints:
        """Return the anchors of `tassels`, taken from the matching `counted` tassel where one is.

        Two detections of one tassel then share a cell, even if a seam runs between them.
        """
        anchors: ComplexPoints = tassels["anchor"].copy()
        if not len(counted):
            return anchors
        origin = counted["point"][0]
        new_xy = to_xy((tassels["point"] - origin) / self.cell).astype(np.float32)
        counted_xy = to_xy((counted["point"] - origin) / self.cell).astype(np.float32)
        is_in_bounds = (new_xy > counted_xy.min(axis=0) - 1) & (new_xy < counted_xy.max(axis=0) + 1)
        candidates = np.flatnonzero(is_in_bounds.all(axis=1))
        if len(candidates):
            distances, nearest = cv2.batchDistance(new_xy[candidates], counted_xy, cv2.CV_32F, K=1)
            is_match = distances[:, 0] < _MATCH_RADIUS_CELLS
            anchors[candidates[is_match]] = counted["anchor"][np.asarray(nearest[is_match, 0], int)]
        return anchors

    def _get_cell_centers(self, key: _ChunkKey) -> ComplexPoints:
        north, east = (
            (index * _CHUNK_SIDE_CELLS + np.arange(_CHUNK_SIDE_CELLS) + 0.5) * self.cell
            for index in key
        )
        return np.asarray(east + 1j * north[:, None])

    def _sample_cells(
        self, values: NDArray[Any], key: _ChunkKey, points: ComplexPoints
    ) -> NDArray[Any]:
        """Return the cell value at each of `points`, or zero for a point outside the chunk."""
        side = _CHUNK_SIDE_CELLS
        rows = np.floor(points.imag / self.cell).astype(int) - key[0] * side
        columns = np.floor(points.real / self.cell).astype(int) - key[1] * side
        is_inside = (rows >= 0) & (rows < side) & (columns >= 0) & (columns < side)
        return np.asarray(values[rows % side, columns % side] * is_inside)

    def _compute_cell_costs(
        self,
        centers: ComplexPoints,
        placement: Placement,
        cell_px: float,
        valid_mask: UInt8Array | None,
    ) -> tuple[NDArray[np.float16], UInt8Array]:
        """Return a view's cost for each cell (lower is better), and its coverage, 0 to 255."""
        distances_px = placement.compute_border_distance_px(centers.ravel())
        border_distances = distances_px.reshape(centers.shape) / cell_px
        coverage = (border_distances + 0.5).clip(0, 1)
        is_visible = border_distances > -0.75
        if valid_mask is not None:
            validity = _sample_mask(valid_mask, placement, centers)
            coverage = coverage * validity
            is_visible &= validity > 0
            border_distances = np.minimum(border_distances, _BORDER_WIDTH_CELLS * validity)

        costs = abs(centers - placement.nadir) / self.cell
        costs += _LOW_RESOLUTION_COST * math.log(max(1, _MIN_FULL_RESOLUTION_CELL_PX / cell_px))
        costs += _BORDER_COST * (_BORDER_WIDTH_CELLS - border_distances).clip(0, 3)
        costs = np.where(is_visible, costs.clip(max=_MAX_COST), np.inf)
        return costs.astype(np.float16), np.rint(255 * coverage).astype(np.uint8)


def _compute_blur_costs(sharpness: float, owner_sharpness: NDArray[np.float16]) -> Float32Array:
    """Return a view's cost relative to each cell's owner. It is 0 where either value is NaN."""
    log_ratios = np.nan_to_num(np.log(owner_sharpness.astype(np.float32) / sharpness))
    excess = log_ratios - log_ratios.clip(-_LOG_SHARPNESS_TOLERANCE, _LOG_SHARPNESS_TOLERANCE)
    return np.asarray((_BLUR_COST * excess).clip(-_MAX_BLUR_COST, _MAX_BLUR_COST), np.float32)


def _sample_mask(mask: UInt8Array, placement: Placement, points: ComplexPoints) -> Float64Array:
    """Interpolate an image's `mask` at a 2D array of ground `points`, scaled to 0..1."""
    x, y = placement.to_image(points.ravel()).T.reshape(2, *points.shape)
    height, width = placement.size_hw
    row_count, column_count = mask.shape
    map_x, map_y = np.array([x * column_count / width, y * row_count / height], np.float32) - 0.5
    samples = cv2.remap(mask, map_x, map_y, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
    return np.asarray(samples / 255, np.float64)
