"""A fake engine that runs PyTorch's CUDA kernels, for testing on a real GPU without TensorRT."""

from types import SimpleNamespace

import torch

from tassel_edge.model_metadata import INPUT_NAME
from tassel_export.models.base import to_network_input

_DELAY_CYCLES = 5_000_000  # long enough that a missing synchronization reads stale outputs


class TorchEngine:
    """Replaces the TensorRT backend's `_Engine`, for a network with one output tensor."""

    def __init__(self, checkpoint):
        self.network = checkpoint.network.cuda()
        self.info = checkpoint.info
        self.enqueue_count = 0

    def deserialize_plan(self, plan):
        return True

    def get_input_shape_range(self):
        return (1, 32, 32, 3), (2, 512, 512, 3)

    def create_context(self):
        return _TorchExecutionContext(self)

    def close(self):
        """Do nothing, because PyTorch manages its own memory."""


class _TorchExecutionContext:
    def __init__(self, engine):
        self._engine = engine
        self._addresses = {}

    def set_input_shape(self, name, shape):
        self._input_shape = shape
        return True

    def get_tensor_shape(self, name):
        batch_size, height, width, _ = self._input_shape
        info = self._engine.info
        stride = info.strides[0]
        return batch_size, 4 + len(info.class_names), height // stride, width // stride

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    @torch.inference_mode()
    def execute_async_v3(self, stream_handle):
        network = self._engine.network
        (output_name,) = self._engine.info.output_names
        self._engine.enqueue_count += 1
        with torch.cuda.stream(torch.cuda.ExternalStream(stream_handle)):
            torch.cuda._sleep(_DELAY_CYCLES)
            images = self._get_tensor(INPUT_NAME, self._input_shape, "|u1")
            (output,) = network.decode_outputs(network(to_network_input(images)))
            self._get_tensor(output_name, self.get_tensor_shape(output_name), "<f4").copy_(output)
        return True

    def _get_tensor(self, name, shape, typestr):
        """Return a tensor that aliases the device memory bound to `name`."""
        interface = {
            "data": (self._addresses[name], False),
            "shape": shape,
            "typestr": typestr,
            "version": 2,
        }
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
