"""The adapter for Ultralytics ONNX exports: YOLOv8, YOLO11 and end-to-end YOLO26.

Their metadata has no object size, so there is no scale search. The input is the letterboxed full
image, as in Ultralytics, or tiles of `window_px` source pixels.
"""

import ast
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from tassel_edge.array_types import Float32Array, Float64Array, UInt8Array
from tassel_edge.backends.base import Backend
from tassel_edge.detections import (
    Boxes,
    Detections,
    DetectionWarning,
    compute_box_centers,
    compute_box_sizes,
)
from tassel_edge.errors import ModelError
from tassel_edge.formatting import escape_unprintable
from tassel_edge.inference.nms import apply_nms
from tassel_edge.inference.scale_selection import StreamScale
from tassel_edge.inference.stage_timer import StageTimer
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.model_metadata import (
    MAX_LENGTH_PX,
    MAX_METADATA_BYTES,
    ModelInfo,
    Precision,
    read_model_bytes,
)

# Ultralytics' defaults.
_THRESHOLD = 0.25
_NMS_IOU = 0.7
_PADDING_BGR = (114, 114, 114)

_TILE_NMS_IOU = 0.5
_MAX_DOWNSAMPLE_FACTOR = 3  # a larger factor gives the `shrunk` warning
# A tile that saturates the output slots is split. Scores under this are the tail of the
# precision-recall curve, and do not justify a rerun.
_MIN_SATURATION_SCORE = 0.05
_MIN_INSIDE_FRACTION = 0.75
_MIN_SPLIT_PX = 48
_SPLIT_SIDE_FRACTION = 0.6
# Python's parser reports excessive nesting as MemoryError or RecursionError.
_PARSE_ERRORS = ValueError, SyntaxError, LookupError, TypeError, MemoryError, RecursionError


@dataclass(frozen=True, slots=True)
class UltralyticsModel:
    """The metadata of an Ultralytics ONNX export.

    Attributes:
        info: The equivalent `ModelInfo`, with no `strides`.
        size_hw: The input size at export.
        is_end_to_end: Whether the output is a fixed number of slots that need no NMS.
    """

    info: ModelInfo
    size_hw: tuple[int, int]
    is_end_to_end: bool

    @classmethod
    def from_file(cls, path: Path) -> "UltralyticsModel | None":
        """Return the result of `from_bytes` for the file at `path`."""
        return cls.from_bytes(read_model_bytes(path), path)

    @classmethod
    def from_bytes(cls, content: bytes, path: Path) -> "UltralyticsModel | None":
        """Return the metadata in `content`, or None if it is not an Ultralytics export.

        Args:
            content: The contents of a model file.
            path: The file that errors name.

        Raises:
            ModelError: The model is not a detector, or its metadata is corrupt.
        """
        if _read_property(content, "author") != "Ultralytics":
            return None
        task = _read_property(content, "task")
        if task != "detect":
            raise ModelError(
                f"the Ultralytics task must be 'detect', got '{escape_unprintable(task[:60])}'.",
                path=path,
            )
        try:
            names = _parse_property(content, "names")
            class_names = tuple(str(names[index]) for index in range(len(names) or 1))
            height, width = map(_validate_length, _parse_property(content, "imgsz"))
            stride = _validate_length(_parse_property(content, "stride"))
            export_arguments = dict(_parse_property(content, "args"))
        except _PARSE_ERRORS as error:
            raise ModelError(
                "the Ultralytics metadata is corrupt: names, imgsz, stride or args is invalid.",
                path=path,
            ) from error

        precision: Precision = "fp16" if export_arguments.get("half") else "fp32"
        if b"DequantizeLinear" in content:
            precision = "int8"
        info = ModelInfo(
            architecture="ultralytics",
            class_names=class_names,
            strides=(),
            anchors_per_cell=1,
            size_multiple=stride,
            object_px=max(height, width) / 20,  # used only for tassel-bench's synthetic image
            threshold=_THRESHOLD,
            nms_iou=_NMS_IOU,
            precision=precision,
        )
        has_nms = bool(export_arguments.get("nms"))
        return cls(info, (height, width), has_nms or _read_property(content, "end2end") == "True")

    def validate_output(self, output: Float32Array) -> None:
        """Raise `ModelError` if the shape of one image's `output` contradicts the metadata."""
        if self.is_end_to_end:
            is_valid = output.shape[1:] == (6,)
        else:
            is_valid = output.shape[:-1] == (4 + len(self.info.class_names),)
        if not is_valid:
            raise ModelError(
                f"The model's output shape, {output.shape}, does not match its Ultralytics "
                "metadata. Export the model again."
            )


def _read_property(content: bytes, key: str) -> str:
    """Return the value of an ONNX metadata property, or an empty string if it is missing.

    In protobuf, the key is followed by a tag byte, the value's length as a varint, and the value.
    """
    prefix = re.escape(b"\n%c%s\x12" % (len(key), key.encode()))
    matches = list(re.finditer(prefix + rb"([\x80-\xff]{0,3}[\x00-\x7f])", content))
    if not matches:
        return ""
    match = matches[-1]
    length = sum((byte & 127) << 7 * index for index, byte in enumerate(match[1]))
    value = content[match.end() : match.end() + min(length, MAX_METADATA_BYTES)]
    return value.decode(errors="replace")


def _parse_property(content: bytes, key: str) -> Any:
    """Return a property that is a Python literal, or an empty dict if it is missing."""
    return ast.literal_eval(_read_property(content, key) or "{}")


def _validate_length(value: object) -> int:
    if type(value) is not int or not 0 < value <= MAX_LENGTH_PX:
        raise ValueError(f"A length must be an integer between 1 and {MAX_LENGTH_PX}.")
    return value


class _Letterbox(NamedTuple):
    batch: Float32Array  # NCHW, RGB, from 0 to 1
    offset_xy: tuple[int, int]  # of the image within the padding
    scale_xy: Float64Array


class UltralyticsPredictor:
    """A `Predictor` that reproduces Ultralytics' preprocessing and postprocessing.

    Args:
        model: The model's metadata.
        backend: The backend that runs the model.
        window_px: The tile size in source pixels, or None to letterbox the full image.
    """

    def __init__(self, model: UltralyticsModel, backend: Backend, window_px: int | None) -> None:
        self.stage_timer = StageTimer()
        self._model = model
        self._backend = backend
        self._window_px = window_px
        self._input_buffer = np.empty(0, np.float32)

    def choose_downsample_factor(
        self, image: ImagePyramid, stream_scale: StreamScale | None
    ) -> int:
        return 1  # a JPEG that is decoded at reduced size would differ from Ultralytics' input

    def begin_detection(
        self, image: ImagePyramid, threshold: float, stream_scale: StreamScale | None = None
    ) -> Callable[[], Detections]:
        return partial(self._detect_in_image, image, threshold)

    def _detect_in_image(self, image: ImagePyramid, threshold: float) -> Detections:
        height, width = image.size_hw
        tile_hw = min(height, self._window_px or height), min(width, self._window_px or width)
        scale_factor = min(np.divide(self._model.size_hw, self._window_px or tile_hw).tolist())
        boxes = self._detect_in_tiles(image.read_level(), tile_hw, scale_factor, threshold)
        warnings = []
        if scale_factor * _MAX_DOWNSAMPLE_FACTOR < 1 and not self._window_px:
            message = (
                f"The image was downsampled by a factor of {1 / scale_factor:.1f} to fit the "
                "model's input, so small objects may be missed. To run on tiles, set window_px "
                "(--window-px) to the size of the training images."
            )
            warnings.append(DetectionWarning("shrunk", message))
        return Detections(
            *boxes,
            size_hw=image.size_hw,
            tassel_px=None,
            scale_source="given" if self._window_px else "assumed",
            warnings=tuple(warnings),
            threshold=threshold,
        )

    def _detect_in_tiles(
        self, image_bgr: UInt8Array, tile_hw: tuple[int, int], scale_factor: float, threshold: float
    ) -> Boxes:
        if tile_hw == image_bgr.shape[:2]:
            return self._detect_in_tile(image_bgr, scale_factor, threshold)
        tile_height, tile_width = tile_hw
        row_spans = _generate_spans(image_bgr.shape[0], tile_height)
        column_spans = _generate_spans(image_bgr.shape[1], tile_width)
        tile_boxes = []
        for (top, min_y, max_y), (left, min_x, max_x) in itertools.product(row_spans, column_spans):
            tile_bgr = image_bgr[top : top + tile_height, left : left + tile_width]
            boxes = self._detect_in_tile(tile_bgr, scale_factor, threshold)
            boxes.ltrb[:] += (left, top, left, top)
            x, y = compute_box_centers(boxes.ltrb).T
            tile_boxes.append(boxes.take((min_x <= x) & (x <= max_x) & (min_y <= y) & (y <= max_y)))
        with self.stage_timer.measure_stage("nms"):
            return apply_nms(Boxes.concatenate(tile_boxes), _TILE_NMS_IOU, by_class=True)

    def _detect_in_tile(self, tile_bgr: UInt8Array, scale_factor: float, threshold: float) -> Boxes:
        with self.stage_timer.measure_stage("preprocess"):
            letterbox = self._letterbox_tile(tile_bgr, scale_factor)
        with self.stage_timer.measure_stage("network"):
            self._backend.submit(letterbox.batch)
            output = self._backend.collect()[0][0].astype(np.float32, copy=False)
        boxes = self._decode_output(output, threshold)
        ltrb = (boxes.ltrb - np.tile(letterbox.offset_xy, 2)) / np.tile(letterbox.scale_xy, 2)

        # If every output slot is in use, objects may be missing, so the tile is split. That does
        # not help if the boxes are in the padding.
        height, width = tile_bgr.shape[:2]
        is_saturated = self._model.is_end_to_end and (
            np.sum(boxes.scores >= _MIN_SATURATION_SCORE) == len(output)
        )
        if is_saturated and max(height, width) * scale_factor > _MIN_SPLIT_PX:
            centers = compute_box_centers(ltrb)
            is_inside = ((centers >= 0) & (centers <= (width, height))).all(axis=1)
            if is_inside.mean() > _MIN_INSIDE_FRACTION:
                split_hw = (
                    math.ceil(_SPLIT_SIDE_FRACTION * height),
                    math.ceil(_SPLIT_SIDE_FRACTION * width),
                )
                return self._detect_in_tiles(tile_bgr, split_hw, scale_factor, threshold)
        boxes = boxes._replace(ltrb=ltrb.clip(0, (width, height, width, height)).astype(np.float32))
        return boxes.take(compute_box_sizes(boxes.ltrb) > 0)

    def _decode_output(self, output: Float32Array, threshold: float) -> Boxes:
        """Return the boxes in `output` after NMS, in network input pixels."""
        self._model.validate_output(output)
        with self.stage_timer.measure_stage("decode boxes"):
            if self._model.is_end_to_end:
                return _decode_end_to_end_output(output, threshold)
            boxes = _decode_raw_output(output, threshold)
        with self.stage_timer.measure_stage("nms"):
            return apply_nms(boxes, _NMS_IOU, by_class=True)

    def _letterbox_tile(self, tile_bgr: UInt8Array, scale_factor: float) -> _Letterbox:
        shapes = self._backend.shapes
        unit_px = self._model.info.size_multiple
        source_wh = tile_bgr.shape[1::-1]
        scaled_wh = [max(1, round(side * scale_factor)) for side in source_wh]
        padding_x, padding_y = (
            max(min_side, math.ceil(side / unit_px) * unit_px) - side
            for side, min_side in zip(scaled_wh, shapes.min_hw[::-1], strict=True)
        )
        left = padding_x // 2
        top = padding_y // 2
        padded_bgr = cv2.copyMakeBorder(
            cv2.resize(tile_bgr, scaled_wh),
            top,
            padding_y - top,
            left,
            padding_x - left,
            cv2.BORDER_CONSTANT,
            value=_PADDING_BGR,
        )
        shape = shapes.batch, 3, *padded_bgr.shape[:2]
        if self._input_buffer.shape != shape:
            self._input_buffer = np.zeros(shape, np.float32)
        for plane, channel in zip(self._input_buffer[0], cv2.split(padded_bgr)[::-1], strict=True):
            np.divide(channel, np.float32(255), out=plane)
        return _Letterbox(self._input_buffer, (left, top), np.divide(scaled_wh, source_wh))


def _decode_raw_output(output: Float32Array, threshold: float) -> Boxes:
    """Decode an output whose rows are center x, center y, width, height and the class scores."""
    candidates = output[:, output[4:].max(axis=0) >= threshold].T
    centers = candidates[:, :2]
    half_sizes = candidates[:, 2:4] / np.float32(2)
    class_scores = candidates[:, 4:]
    ltrb = np.hstack([centers - half_sizes, centers + half_sizes])
    return Boxes(ltrb, class_scores.max(axis=1), class_scores.argmax(axis=1).astype(np.int32))


def _decode_end_to_end_output(output: Float32Array, threshold: float) -> Boxes:
    """Decode an output whose columns are left, top, right, bottom, score and class index."""
    boxes = Boxes(output[:, :4], output[:, 4], output[:, 5].astype(np.int32))
    return boxes.filter_by_score(threshold)


def _generate_spans(length_px: int, tile_px: int) -> Iterator[tuple[int, float, float]]:
    """Yield each tile's start, and the minimum and maximum box center that it keeps.

    Tiles overlap by a quarter. The kept ranges exclude interior edges, which truncate objects.
    They also overlap, so a box on a boundary is detected twice and merged, and is never dropped.
    """
    count = 1 + math.ceil((length_px - tile_px) / (0.75 * tile_px))
    starts = np.linspace(0, length_px - tile_px, count).round().astype(int).tolist()
    margin_px = tile_px / 10
    for index, start in enumerate(starts):
        start_margin_px = margin_px if index > 0 else 0
        stop_margin_px = margin_px if index < count - 1 else 0
        yield start, start + start_margin_px, start + tile_px - stop_margin_px
