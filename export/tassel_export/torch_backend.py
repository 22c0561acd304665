"""A backend that runs the unfolded PyTorch network, as the reference for parity checks."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import torch

from tassel_edge.array_types import Float32Array, UInt8Array
from tassel_edge.backends.base import BlockingBackend, ShapeRange
from tassel_edge.errors import TooCoarseError
from tassel_edge.inference.scale_search import ScaleSearch
from tassel_edge.inference.scale_selection import choose_scale
from tassel_edge.inference.tiled_inference import TiledInference
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_export.checkpoint import Checkpoint
from tassel_export.models.base import to_network_input

_GPU_TILES_PER_BATCH = 64


class TorchBackend(BlockingBackend):
    """Runs the network of `checkpoint` on the device that holds its parameters."""

    name = "PyTorch"

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._network = checkpoint.network
        self._device = next(self._network.parameters()).device
        shapes = ShapeRange.from_input_shape(checkpoint.info)
        if checkpoint.info.window_px and self._device.type == "cuda":
            shapes = replace(shapes, batch=_GPU_TILES_PER_BATCH)
        super().__init__(shapes, "fp32")

    @torch.inference_mode()
    def run(self, images: UInt8Array | Float32Array) -> Sequence[Float32Array]:
        """Return the decoded output tensors for a batch of (N, H, W, 3) BGR `images`."""
        batch = torch.tensor(images, device=self._device)
        outputs = self._network.decode_outputs(self._network(to_network_input(batch)))
        return [output.cpu().numpy() for output in outputs]

    def close(self) -> None:
        """Do nothing, because the checkpoint owns the network."""


class CachingBackend(TorchBackend):
    """Caches the outputs of each batch, so that several parity checks share one forward pass."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._cache: dict[tuple[tuple[int, ...], bytes], Sequence[Float32Array]] = {}

    def run(self, images: UInt8Array | Float32Array) -> Sequence[Float32Array]:
        """Return copies of the output tensors for `images`, computing them on a cache miss."""
        cache_key = (images.shape, hashlib.sha256(images.tobytes()).digest())
        if cache_key not in self._cache:
            self._cache[cache_key] = super().run(images)
        return [output.copy() for output in self._cache[cache_key]]


def create_reference_inference(checkpoint: Checkpoint) -> TiledInference:
    """Return a `TiledInference` that runs the PyTorch network of `checkpoint`."""
    return TiledInference(TorchBackend(checkpoint), checkpoint.info)


def compute_working_scale(checkpoint: Checkpoint, image: ImagePyramid) -> float:
    """Return the scale factor by which `Detector` would resize `image` for this network."""
    info = checkpoint.info
    search = ScaleSearch(create_reference_inference(checkpoint), image, info.threshold)
    try:
        return info.object_px / choose_scale(search).tassel_px
    except TooCoarseError as error:
        # The original message recommends --tassel-px, which the training commands do not have.
        raise TooCoarseError(
            "the resolution is too coarse to detect objects. Omit this image, or use one that was "
            "taken at a lower altitude.",
            path=error.path,
        ) from error
