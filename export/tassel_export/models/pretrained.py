"""Loading pretrained backbone weights from third-party safetensors files."""

import re
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tassel_edge.errors import ModelError


def load_pretrained_weights(
    state_dict: Mapping[str, Tensor],
    path: Path,
    key_substitutions: Mapping[str, str],
    backbone_name: str,
) -> None:
    """Overwrite every tensor of `state_dict` with its counterpart in a safetensors file.

    Args:
        state_dict: The tensors to overwrite in place.
        path: The safetensors file.
        key_substitutions: Regular expressions and their replacements, applied in order, that map
            a key of `state_dict` to a key of the file.
        backbone_name: The name of the expected network, for the error message.

    Raises:
        ModelError: If the file is corrupt, lacks a tensor or has a tensor of another shape.
    """
    try:
        pretrained = load_file(path)
        for key, tensor in state_dict.items():
            pretrained_key = key
            for pattern, replacement in key_substitutions.items():
                pretrained_key = re.sub(pattern, replacement, pretrained_key)
            tensor.copy_(pretrained[pretrained_key])
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise ModelError(
            f"the file does not contain {backbone_name} weights ({error}).", path=path
        ) from error
