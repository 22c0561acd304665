"""Optimizer steps: learning rate schedule, mixed precision and EMA of the weights."""

import copy
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tassel_edge.errors import TasselError
from tassel_export.models.base import Architecture, Targets, to_network_input
from tassel_export.training.config import SgdConfig, TrainingConfig
from tassel_export.training.data.samples import Batch
from tassel_export.training.distributed import DistributedContext
from tassel_export.training.muon import Muon

_LOGGER = logging.getLogger(__name__)

_ADAM_WARMUP_FRACTION = 0.03  # of the training budget
# Adam's first steps move every weight by the full learning rate, which degrades trained weights.
_FINE_TUNING_WARMUP_STEPS = 180
_MAX_CONSECUTIVE_OVERFLOWS = 10


class DivergenceError(TasselError):
    """The loss or its gradient is NaN or infinite."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class OptimizationState:
    """The state of a `NetworkOptimizer`, except its EMA weights."""

    weights: dict[str, Tensor]
    parameter_states: dict[int, dict[str, Tensor]]  # the optimizer's, by parameter index
    step_count: int
    batch_count: int


class NetworkOptimizer:
    """Trains a network in place, and maintains an exponential moving average (EMA) of its weights.

    Attributes:
        ema_network: A copy of the network with the EMA weights, in evaluation mode.
        step_count: The number of optimizer steps that were applied.
        batch_count: The number of batches that this process has consumed.
        uses_bfloat16: Whether the forward pass runs under bfloat16 autocast.
    """

    def __init__(
        self,
        network: Architecture,
        config: TrainingConfig,
        context: DistributedContext,
        epoch_size: int,
    ) -> None:
        self.step_count = 0
        self.batch_count = 0
        self.uses_bfloat16 = _has_fast_bfloat16(context.device)
        self._overflow_count = 0
        self._config = config
        self._context = context
        self._epoch_size = epoch_size
        self._global_batch_size = config.batch * context.world_size
        self._network = network.to(context.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.ema_network: Architecture = copy.deepcopy(network).eval().requires_grad_(False)
        self._parallel_network = (
            DistributedDataParallel(network) if context.world_size > 1 else network
        )
        self._optimizers = _create_optimizers(network, config)
        self._ema_tensors = _get_float_tensors(self.ema_network)
        self._network_tensors = _get_float_tensors(network)

    @property
    def crop_count(self) -> int:
        """The number of crops that all processes have consumed."""
        return self.batch_count * self._global_batch_size

    def run_step(self, batches: Iterator[Batch], progress: float) -> float:
        """Run one optimizer step at `progress` (0 to 1), and return its mean loss.

        A step whose gradient overflows is skipped. Neither it nor a step that raises
        `DivergenceError` modifies `ema_network`.
        """
        self._network.zero_grad()
        if self._config.sgd:
            accumulation_count = self._update_sgd_schedule(self._config.sgd, progress)
        else:
            self._update_adam_schedule(progress)
            accumulation_count = 1
        losses = [self._accumulate_gradients(*next(batches)) for _ in range(accumulation_count)]
        loss = torch.stack(losses).mean()
        gradient_norm = nn.utils.clip_grad_norm_(
            self._network.parameters(), self._config.max_gradient_norm, foreach=True
        )
        # In a deep network, the gradient of a constant batch can overflow while its loss is finite.
        self._overflow_count = 0 if gradient_norm.isfinite() else self._overflow_count + 1
        if not loss.isfinite() or self._overflow_count > _MAX_CONSECUTIVE_OVERFLOWS:
            raise DivergenceError(
                f"Training diverged at step {self.step_count + 1}: the loss is {loss.item():g} and "
                f"the gradient norm is {gradient_norm.item():g}. Check the initial weights, or "
                f"reduce learning_rate (--learning-rate) from {self._config.learning_rate:g}."
            )
        if self._overflow_count:
            _LOGGER.debug("Skipping step %d: the gradient is not finite", self.step_count + 1)
        else:
            for optimizer in self._optimizers:
                optimizer.step()
            self.step_count += 1
            torch._foreach_lerp_(
                self._ema_tensors, self._network_tensors, self._compute_ema_update_weight()
            )
        return float(loss)

    def get_state(self) -> OptimizationState:
        """Return the current state. Its tensors are references, not copies."""
        parameter_states = {
            index: optimizer.state[parameter]
            for index, (optimizer, parameter) in enumerate(self._list_parameters())
        }
        return OptimizationState(
            weights=self._network.state_dict(),
            parameter_states=parameter_states,
            step_count=self.step_count,
            batch_count=self.batch_count,
        )

    def restore_state(self, state: OptimizationState, ema_network: Architecture) -> None:
        """Load `state` and the weights of `ema_network`."""
        self.step_count = state.step_count
        self.batch_count = state.batch_count
        self.ema_network.load_state_dict(ema_network.state_dict())
        self._network.load_state_dict(state.weights)
        parameters = self._list_parameters()
        for index, parameter_state in state.parameter_states.items():
            optimizer, parameter = parameters[index]
            for name, saved_tensor in parameter_state.items():
                if saved_tensor.ndim:
                    # The fused optimizer requires each moment to have its parameter's strides.
                    tensor = torch.empty_like(parameter).copy_(saved_tensor)
                else:
                    tensor = saved_tensor.to(parameter.device)
                optimizer.state[parameter][name] = tensor

    def _list_parameters(self) -> list[tuple[torch.optim.Optimizer, Tensor]]:
        """Return each trainable parameter and its optimizer, in the order of resume files."""
        return [
            (optimizer, parameter)
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        ]

    def _accumulate_gradients(self, images_bgr: Tensor, targets: Targets) -> Tensor:
        """Run the forward and backward pass of one batch, and return its loss."""
        device = self._context.device
        with torch.autocast(device.type, torch.bfloat16, enabled=self.uses_bfloat16):
            outputs = self._parallel_network(to_network_input(images_bgr.to(device)))
        targets = Targets(*(tensor.to(device) for tensor in targets))
        loss: Tensor = self._network.compute_loss([output.float() for output in outputs], targets)
        # The papers' learning rates assume a loss that is summed over images. AdamW is invariant
        # to the scale of the loss.
        loss_scale = len(images_bgr) * self._context.world_size if self._config.sgd else 1
        torch.autograd.backward(loss * loss_scale)
        self.batch_count += 1
        return loss.detach()

    def _compute_cosine_factor(self, progress: float) -> float:
        final_factor = self._config.final_learning_rate_fraction
        return final_factor + (1 - final_factor) * (1 + math.cos(math.pi * progress)) / 2

    def _update_adam_schedule(self, progress: float) -> None:
        factor = min(self._compute_cosine_factor(progress), 0.05 + progress / _ADAM_WARMUP_FRACTION)
        if self._config.start_from and self.step_count < _FINE_TUNING_WARMUP_STEPS:
            factor *= (1 + self.step_count) / _FINE_TUNING_WARMUP_STEPS
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self._config.learning_rate * factor

    def _update_sgd_schedule(self, sgd: SgdConfig, progress: float) -> int:
        """Set the learning rates and momentum, and return the number of batches to accumulate."""
        warmup_batches = max(
            sgd.min_warmup_batches, sgd.warmup_epochs * self._epoch_size / self._global_batch_size
        )

        def interpolate_warmup(initial: float, final: float) -> float:
            return float(np.interp(self.batch_count, (0, warmup_batches), (initial, final)))

        learning_rate = self._config.learning_rate * self._compute_cosine_factor(progress)
        initial_rates = (0, 0, sgd.initial_bias_learning_rate)
        (optimizer,) = self._optimizers
        for group, initial_rate in zip(optimizer.param_groups, initial_rates, strict=True):
            group["lr"] = interpolate_warmup(initial_rate, learning_rate)
            group["momentum"] = interpolate_warmup(*sgd.momentum_range)
        return max(1, round(interpolate_warmup(1, sgd.images_per_step / self._global_batch_size)))

    def _compute_ema_update_weight(self) -> float:
        """Return 1 minus the EMA decay of the current step."""
        if self._config.sgd:
            return 1 - 0.9999 * (1 - math.exp(-self.step_count / 2000))
        # This averages about the last 5% of the steps, so that short runs benefit too.
        return max(5e-4, 20 / (20 + self.step_count))


def _get_float_tensors(network: nn.Module) -> list[Tensor]:
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]


def _create_optimizers(network: nn.Module, config: TrainingConfig) -> list[torch.optim.Optimizer]:
    """Return an optimizer of three groups (kernels, other weights, biases), and optionally Muon."""
    muon_kernels = []
    kernels = []
    other_weights = []
    biases = []
    for name, parameter in network.named_parameters():
        if not parameter.requires_grad:
            continue
        if parameter.ndim == 4 and config.muon and not name.startswith("head"):
            muon_kernels.append(parameter)
        elif parameter.ndim == 4:
            kernels.append(parameter)
        elif name.endswith("bias"):
            biases.append(parameter)
        else:
            other_weights.append(parameter)
    # The order of the groups determines the parameter indices in resume files.
    groups = [
        {"params": kernels, "weight_decay": config.weight_decay},
        {"params": other_weights, "weight_decay": 0},
        {"params": biases, "weight_decay": 0},
    ]
    if config.sgd:
        return [torch.optim.SGD(groups, momentum=config.sgd.momentum_range[1], nesterov=True)]
    adamw = torch.optim.AdamW(groups, fused=True)
    return [adamw, Muon(muon_kernels, config.weight_decay)] if muon_kernels else [adamw]


def _has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether bfloat16 is faster than float32 on `device`.

    It is slower if it is emulated, and on Intel CPUs without AMX.
    """
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    is_intel = "Intel" in capabilities.get("cpu_name", "")
    return bool(capabilities.get("amx_bf16" if is_intel else "avx512_bf16"))
