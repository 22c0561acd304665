"""Running the network over the tiles of a scaled image, or of a region of one."""

import math
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from tassel_edge.array_types import UInt8Array
from tassel_edge.backends.base import MAX_IN_FLIGHT_BATCHES, Backend
from tassel_edge.detections import Boxes
from tassel_edge.inference.decoding import decode_boxes
from tassel_edge.inference.nms import apply_nms
from tassel_edge.inference.stage_timer import StageTimer
from tassel_edge.inference.tiling import Tile, plan_tiles
from tassel_edge.media.image_pyramid import ImagePyramid, Region
from tassel_edge.model_metadata import ModelInfo


@dataclass(slots=True, eq=False)
class InferencePass:
    """The state of one pass of the network. A pass can safely be left unfinished.

    Attributes:
        image: The source image.
        scale_factor: The number of network input pixels per source pixel.
        threshold: The minimum score.
        origin_yx: The top-left corner of the region, in the scaled image.
        pending_batches: The batches of tiles that are not yet submitted.
        tile_boxes: The decoded boxes of each completed tile and stride, before NMS.
        boxes: The result, once the pass is finished.
    """

    image: ImagePyramid
    scale_factor: float
    threshold: float
    origin_yx: tuple[int, int]
    pending_batches: deque[list[Tile]]
    tile_boxes: list[Boxes] = field(default_factory=list)
    boxes: Boxes | None = None


class TiledInference:
    """Submits batches of tiles to a backend, and decodes the outputs. It is not thread-safe.

    Attributes:
        backend: The backend that runs the model.
        info: The model's metadata.
        stage_timer: The cumulative time of each inference stage.
    """

    def __init__(self, backend: Backend, info: ModelInfo) -> None:
        self.backend = backend
        self.info = info
        self.stage_timer = StageTimer()
        self._input_buffer = np.empty(0, np.uint8)
        self._in_flight: deque[tuple[InferencePass, list[Tile]]] = deque()

    def run_pass(
        self,
        image: ImagePyramid,
        scale_factor: float,
        threshold: float,
        region: Region | None = None,
    ) -> Boxes:
        """Return the boxes after NMS, in source pixels and sorted by descending score.

        Args:
            image: The source image.
            scale_factor: The number of network input pixels per source pixel.
            threshold: The minimum score.
            region: The region of the scaled image to process. The default is the full image.
        """
        return self.finish_pass(self.begin_pass(image, scale_factor, threshold, region))

    def begin_pass(
        self,
        image: ImagePyramid,
        scale_factor: float,
        threshold: float,
        region: Region | None = None,
    ) -> InferencePass:
        """Submit as many batches as the backend accepts. The arguments are as for `run_pass`."""
        origin_yx, size_hw = region or image.get_full_region(scale_factor)
        tiles = plan_tiles(size_hw, self.backend.shapes, self.info)
        batch_size = self.backend.shapes.batch
        batches = deque(
            tiles[start : start + batch_size] for start in range(0, len(tiles), batch_size)
        )
        inference_pass = InferencePass(image, scale_factor, threshold, origin_yx, batches)
        self._submit_batches(inference_pass)
        return inference_pass

    def finish_pass(self, inference_pass: InferencePass) -> Boxes:
        """Run the remaining batches of `inference_pass`, and return its cached boxes."""
        if inference_pass.boxes is not None:
            return inference_pass.boxes
        while inference_pass.pending_batches or any(
            owner is inference_pass for owner, _ in self._in_flight
        ):
            self._submit_batches(inference_pass)
            self._collect_batch()
        with self.stage_timer.measure_stage("nms"):
            ltrb, scores, class_ids = Boxes.concatenate(inference_pass.tile_boxes)
            top, left = inference_pass.origin_yx
            height, width = inference_pass.image.size_hw
            offsets, limits = np.array(
                [(left, top, left, top), (width, height, width, height)], np.float32
            )
            ltrb = (ltrb + offsets) / np.float32(inference_pass.scale_factor)
            ltrb = np.minimum(np.maximum(ltrb, 0), limits)
            inference_pass.boxes = apply_nms(Boxes(ltrb, scores, class_ids), self.info.nms_iou)
        return inference_pass.boxes

    def _submit_batches(self, inference_pass: InferencePass) -> None:
        pending_batches = inference_pass.pending_batches
        while pending_batches and len(self._in_flight) < MAX_IN_FLIGHT_BATCHES:
            with self.stage_timer.measure_stage("preprocess"):
                images = self._assemble_batch(inference_pass, pending_batches[0])
            with self.stage_timer.measure_stage("network"):
                self.backend.submit(images)
            self._in_flight.append((inference_pass, pending_batches.popleft()))

    def _collect_batch(self) -> None:
        """Decode the oldest in-flight batch, and add its boxes to the pass that submitted it."""
        inference_pass, tiles = self._in_flight.popleft()
        # The batch is pending until it is decoded, so that it is resubmitted after an exception.
        inference_pass.pending_batches.append(tiles)
        with self.stage_timer.measure_stage("network"):
            outputs = self.backend.collect()
        with self.stage_timer.measure_stage("decode boxes"):
            class_count = len(self.info.class_names)
            inference_pass.tile_boxes += [
                decode_boxes(output[index], stride, class_count, tile, inference_pass.threshold)
                for index, tile in enumerate(tiles)
                for output, stride in zip(outputs, self.info.strides, strict=True)
            ]
        inference_pass.pending_batches.pop()

    def _assemble_batch(self, inference_pass: InferencePass, tiles: list[Tile]) -> UInt8Array:
        """Return the NHWC input for `tiles`. It is valid until the next call."""
        batch_size = max(len(tiles), self.backend.shapes.min_batch)
        tile_hw = tiles[0].rows.size, tiles[0].columns.size
        shape = batch_size, *tile_hw, 3
        byte_count = math.prod(shape)
        if self._input_buffer.size < byte_count:
            self._input_buffer = np.zeros(byte_count, np.uint8)
        batch = self._input_buffer[:byte_count].reshape(shape)
        top, left = inference_pass.origin_yx
        for slot, (rows, columns) in zip(batch, tiles, strict=False):
            origin_yx = top + rows.start, left + columns.start
            view = inference_pass.image.read_region(inference_pass.scale_factor, origin_yx, tile_hw)
            if shape == (1, *view.shape) and view.flags.c_contiguous:
                return view[None]
            height, width = view.shape[:2]
            slot[:height, :width] = view
            # Zero padding matches the padding of the convolutions.
            slot[height:] = 0
            slot[:height, width:] = 0
        return batch
