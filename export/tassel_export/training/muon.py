"""The Muon optimizer (Jordan et al., 2024), for convolution kernels.

`torch.optim.Muon` accepts only 2D parameters, and orthogonalizes one matrix at a time.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEP_COUNT = 5
# AdamW's typical update size (Liu et al., 2025), so that both use the same learning rate.
_UPDATE_RMS = 0.2


class Muon(torch.optim.Optimizer):
    """Applies each kernel's orthogonalized Nesterov momentum, with decoupled weight decay."""

    def __init__(self, kernels: Iterable[Tensor], weight_decay: float) -> None:
        kernels_by_shape = defaultdict(list)
        for kernel in kernels:
            kernels_by_shape[kernel.shape].append(kernel)
        groups = [{"params": group} for group in kernels_by_shape.values()]
        super().__init__(groups, {"lr": 0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update the kernels. Those of one shape are orthogonalized in one batch."""
        for group in self.param_groups:
            kernels = group["params"]
            for kernel in kernels:
                if not self.state[kernel]:
                    self.state[kernel]["momentum"] = torch.zeros_like(kernel)
            gradients = [kernel.grad for kernel in kernels]
            momenta = [self.state[kernel]["momentum"] for kernel in kernels]
            torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
            directions = torch.stack(torch._foreach_lerp(gradients, momenta, _MOMENTUM))
            matrices = orthogonalize_matrices(directions.flatten(2))
            step_size = group["lr"] * _UPDATE_RMS * math.sqrt(max(matrices.shape[1:]))
            torch._foreach_mul_(kernels, 1 - group["lr"] * group["weight_decay"])
            updates = matrices.reshape(directions.shape).unbind()
            torch._foreach_add_(kernels, updates, alpha=-step_size)


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return (N, rows, columns) `matrices` with their singular values moved to about 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
    for _ in range(_NEWTON_SCHULZ_STEP_COUNT):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices
