"""Grad-CAM (Selvaraju et al., 2017): heatmaps of the image regions that cause detections."""

from pathlib import Path
from typing import cast

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tassel_edge.array_types import Float32Array, UInt8Array
from tassel_edge.backends.base import ShapeRange
from tassel_edge.inference.tiling import plan_tiles
from tassel_edge.media.discovery import HEATMAP_STEM_SUFFIX
from tassel_edge.media.drawing import save_jpeg
from tassel_edge.media.image_reader import open_image
from tassel_export.checkpoint import Checkpoint
from tassel_export.models.base import Architecture, to_network_input
from tassel_export.torch_backend import compute_working_scale

_DEFAULT_TILE_PX = 640  # smaller than the runtime's tiles, because autograd keeps every activation
_IMAGE_BLEND_WEIGHT = 0.55
_HEATMAP_BLEND_WEIGHT = 0.65


def write_heatmap(
    image_path: Path, output_directory: Path, checkpoint: str | Path | None = None
) -> Path:
    """Write a JPEG of an image, at the network's working scale, blended with its heatmap.

    Args:
        image_path: The input image.
        output_directory: The directory to write to.
        checkpoint: A checkpoint file or a bundled model name. The default is `swift`.

    Returns:
        The path of the JPEG.
    """
    loaded_checkpoint = Checkpoint.load(checkpoint)
    image = open_image(image_path)
    image_bgr = image.read_region(compute_working_scale(loaded_checkpoint, image))
    heatmap = compute_grad_cam(loaded_checkpoint, image_bgr)
    heatmap_bgr = cv2.applyColorMap((255 * heatmap).astype(np.uint8), cv2.COLORMAP_INFERNO)
    blended = cv2.addWeighted(image_bgr, _IMAGE_BLEND_WEIGHT, heatmap_bgr, _HEATMAP_BLEND_WEIGHT, 0)
    output_path = output_directory / f"{image_path.stem}{HEATMAP_STEM_SUFFIX}.jpg"
    save_jpeg(output_path, cast(UInt8Array, blended))
    return output_path


def compute_grad_cam(checkpoint: Checkpoint, image_bgr: UInt8Array) -> Float32Array:
    """Return an (H, W) heatmap in [0, 1]. It is all zeros if nothing is detected.

    Args:
        checkpoint: The network to explain.
        image_bgr: An (H, W, 3) image at the network's working scale.
    """
    height, width = image_bgr.shape[:2]
    tile_px = checkpoint.info.window_px or _DEFAULT_TILE_PX
    tile_hw = (tile_px, tile_px)
    padded_bgr = np.pad(image_bgr, ((0, tile_px), (0, tile_px), (0, 0)))
    heatmap = np.zeros(padded_bgr.shape[:2], np.float32)
    for tile in plan_tiles((height, width), ShapeRange(tile_hw, tile_hw), checkpoint.info):
        tile_region = tuple(slice(span.start, span.start + span.size) for span in tile)
        owned_region = tuple(slice(span.owned_start, span.owned_stop) for span in tile)
        owned_region_in_tile = tuple(
            slice(span.owned_start - span.start, span.owned_stop - span.start) for span in tile
        )
        tile_heatmap = _compute_tile_heatmap(checkpoint, padded_bgr[tile_region])
        heatmap[owned_region] = tile_heatmap[owned_region_in_tile]
    return np.asarray(heatmap[:height, :width] / max(float(heatmap.max()), 1e-12))


def _compute_tile_heatmap(checkpoint: Checkpoint, tile_bgr: UInt8Array) -> Float32Array:
    info = checkpoint.info
    outputs, feature_maps = _run_with_neck_features(checkpoint.network, tile_bgr)
    anchor_shape = (info.anchors_per_cell, 4 + len(info.class_names), -1)
    scores = torch.cat([output.reshape(anchor_shape)[:, 4:].flatten() for output in outputs])
    detection_scores = scores[scores >= info.threshold]
    # The mean keeps the magnitude independent of the tile's detection count.
    mean_score = detection_scores.sum() / max(1, len(detection_scores))
    gradients = torch.autograd.grad(mean_score, feature_maps)

    level_heatmaps = []
    for gradient, feature_map in zip(gradients, feature_maps, strict=True):
        channel_weights = gradient.sum((2, 3), keepdim=True)
        activation = F.relu((channel_weights * feature_map).sum(dim=1, keepdim=True))
        level_heatmaps.append(F.interpolate(activation, tile_bgr.shape[:2], mode="bilinear"))
    return torch.cat(level_heatmaps).detach().sum((0, 1)).numpy()


def _run_with_neck_features(
    network: Architecture, tile_bgr: UInt8Array
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the decoded outputs for `tile_bgr`, and the feature maps that the head reads."""
    feature_maps: list[Tensor] = []
    hook_handles = [
        network.get_submodule(name).register_forward_hook(
            lambda _module, _inputs, output: feature_maps.append(output)
        )
        for name in network.neck_module_names
    ]
    try:
        outputs = network.decode_outputs(network(to_network_input(torch.tensor(tile_bgr[None]))))
    finally:
        for handle in hook_handles:
            handle.remove()
    return outputs, feature_maps
