"""INT8 calibration: activation ranges, input means and per-layer sensitivity analysis."""

import logging
from collections.abc import Sequence
from typing import get_args

import msgspec
import numpy as np
import onnx

from tassel_edge.array_types import Float32Array, UInt8Array
from tassel_edge.backends.base import ShapeRange
from tassel_edge.backends.onnxruntime import open_session
from tassel_edge.evaluation.parity import fit_to_tile
from tassel_edge.model_metadata import INPUT_NAME, Int8Scheme, ModelInfo
from tassel_edge.system import get_available_cpu_count
from tassel_export.checkpoint import Calibration
from tassel_export.quantization.qdq import find_quantizable_layers, quantize_model

_LOGGER = logging.getLogger(__name__)

# A quantile of the per-image extremes, so that one outlier image does not enlarge the scales.
_RANGE_QUANTILE = 0.95
# The root mean square error that quantization may cause in scores above half the threshold.
_MAX_SCORE_RMSE = 0.03
_MAX_FLOAT_LAYER_FRACTION = 0.25
_SENSITIVITY_PIXEL_COUNT = 400_000


def calibrate_network(
    model: onnx.ModelProto, info: ModelInfo, images_bgr: Sequence[UInt8Array]
) -> Calibration:
    """Measure the activation statistics of `model`, and find the layers sensitive to INT8.

    Args:
        model: An FP32 model with dynamic axes, from `convert_to_onnx`.
        info: The model's metadata.
        images_bgr: Images at the model's working scale.
    """
    shapes = ShapeRange.from_input_shape(info)
    tiles = [fit_to_tile(image, shapes, info) for image in images_bgr]
    calibration = _measure_activations(model, tiles)

    # The sensitivity analysis runs the model once per layer, so it uses only the first tiles.
    cumulative_pixel_counts = np.cumsum([tile.size // 3 for tile in tiles])
    tile_count = 1 + np.searchsorted(cumulative_pixel_counts, _SENSITIVITY_PIXEL_COUNT)
    analysis = _SensitivityAnalysis(model, info, calibration, tiles[:tile_count])
    float_layers = {scheme: analysis.select_float_layers(scheme) for scheme in get_args(Int8Scheme)}
    _LOGGER.info("Calibrated on %d images; floating-point layers: %s", len(tiles), float_layers)
    return msgspec.structs.replace(calibration, float_layers=float_layers)


def _measure_activations(model: onnx.ModelProto, images: Sequence[UInt8Array]) -> Calibration:
    """Return the range of every float tensor, and the input channel means of every Conv."""
    instrumented_model = _expose_float_tensors(model)
    session = open_session(instrumented_model.SerializeToString(), get_available_cpu_count())
    tensor_names = [value.name for value in instrumented_model.graph.output]
    conv_inputs = {node.name: node.input[0] for node in model.graph.node if node.op_type == "Conv"}

    magnitudes = []  # (image, tensor, 2): the negated minimum and the maximum
    mean_sums = dict.fromkeys(conv_inputs, np.zeros(1))
    for image in images:
        tensors = dict(zip(tensor_names, session.run(None, {INPUT_NAME: image[None]}), strict=True))
        magnitudes.append([(-tensor.min(), tensor.max()) for tensor in tensors.values()])
        for layer, input_name in conv_inputs.items():
            if input_name in tensors:
                mean_sums[layer] = mean_sums[layer] + tensors[input_name].mean(axis=(0, 2, 3))

    limits = np.quantile(magnitudes, _RANGE_QUANTILE, axis=0).clip(min=0).tolist()
    activation_ranges = {}
    for name, (negated_minimum, maximum) in zip(tensor_names, limits, strict=True):
        if name.startswith(f"{INPUT_NAME}/"):
            activation_ranges[name] = (0.0, 255.0)  # represents uint8 pixels exactly
        else:
            activation_ranges[name] = (-negated_minimum, maximum)
    input_means = {
        layer: (mean_sum / len(images)).round(3).tolist()
        for layer, mean_sum in mean_sums.items()
        if mean_sum.any()
    }
    return Calibration(activation_ranges=activation_ranges, means=input_means)


def _expose_float_tensors(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of `model` that also outputs every intermediate float tensor."""
    instrumented_model = onnx.shape_inference.infer_shapes(model)
    graph = instrumented_model.graph
    node_outputs = {name for node in graph.node for name in node.output}
    graph.output.extend(
        value
        for value in graph.value_info
        if value.name in node_outputs and value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    )
    return instrumented_model


class _SensitivityAnalysis:
    """Measures how much quantizing subsets of the layers changes the scores on `images`."""

    def __init__(
        self,
        model: onnx.ModelProto,
        info: ModelInfo,
        calibration: Calibration,
        images: Sequence[UInt8Array],
    ) -> None:
        self._model = model
        self._info = info
        self._calibration = calibration
        self._images = images
        self._fp32_scores = self._compute_scores(model, scheme=None)
        self._is_candidate = self._fp32_scores >= info.threshold / 2

    def select_float_layers(self, scheme: Int8Scheme) -> list[str]:
        """Return the fewest layers to keep in floating point to meet `_MAX_SCORE_RMSE`.

        The layers are taken in descending order of the error from quantizing each one alone.
        """
        if not self._is_candidate.any() or self._compute_rmse(scheme, []) <= _MAX_SCORE_RMSE:
            return []

        layers = find_quantizable_layers(self._model.graph)
        layer_errors = {
            layer: self._compute_rmse(scheme, [other for other in layers if other != layer])
            for layer in layers
        }
        ranked_layers = sorted(layers, key=lambda layer: -layer_errors[layer])
        max_count = round(_MAX_FLOAT_LAYER_FRACTION * len(layers))
        for count in range(1, max_count):
            if self._compute_rmse(scheme, ranked_layers[:count]) <= _MAX_SCORE_RMSE:
                return ranked_layers[:count]
        return ranked_layers[:max_count]

    def _compute_rmse(self, scheme: Int8Scheme, float_layers: list[str]) -> float:
        """Return the score error of the model with all layers but `float_layers` quantized."""
        calibration = msgspec.structs.replace(
            self._calibration, float_layers={scheme: float_layers}
        )
        scores = self._compute_scores(quantize_model(self._model, calibration, scheme), scheme)
        errors = (scores - self._fp32_scores)[self._is_candidate]
        return float(np.sqrt(np.mean(errors**2)))

    def _compute_scores(self, model: onnx.ModelProto, scheme: Int8Scheme | None) -> Float32Array:
        """Return the scores of all images, levels, anchors, classes and cells as one vector."""
        session = open_session(
            model.SerializeToString(),
            get_available_cpu_count(),
            has_8_bit_weights=scheme == "tensorrt",
        )
        scores = []
        for image in self._images:
            for output in session.run(None, {INPUT_NAME: image[None]}):
                cell_count = output[0, 0].size
                by_anchor = output.reshape(self._info.anchors_per_cell, -1, cell_count)
                scores.append(by_anchor[:, 4:].ravel())
        return np.concatenate(scores)
