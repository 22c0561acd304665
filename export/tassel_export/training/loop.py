"""The training loop, with periodic evaluation and saving of the resume state."""

import itertools
import logging
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tassel_edge.evaluation.metrics import compute_metrics
from tassel_edge.formatting import format_count
from tassel_edge.system import get_available_cpu_count
from tassel_export.checkpoint import Checkpoint
from tassel_export.training.backup import back_up_checkpoint
from tassel_export.training.config import TrainingConfig
from tassel_export.training.data.echoing import echo_batches
from tassel_export.training.data.loader import create_loader
from tassel_export.training.data.mosaic import MosaicDataset
from tassel_export.training.data.samples import Batch, TrainingSample
from tassel_export.training.distributed import DistributedContext
from tassel_export.training.history import HistoryEntry, write_curves
from tassel_export.training.optimization import DivergenceError, NetworkOptimizer
from tassel_export.training.resume import ResumeState, load_resume_state, save_resume_state
from tassel_export.training.validation import evaluate_samples

_LOGGER = logging.getLogger(__name__)

_EVALUATIONS_PER_RUN = 20
_MAX_SAVE_INTERVAL_S = 120
# Until then, plotting after each evaluation would consume much of a time budget.
_MIN_PLOT_ELAPSED_S = 30
_INITIAL_ENTRY = HistoryEntry(progress=0, crop_count=0, elapsed_s=0, loss=0, held_out_ap50=0)


@dataclass(slots=True, kw_only=True)
class TrainingLoop:
    """One process's loop over the optimizer steps of a run."""

    initial_checkpoint: Checkpoint
    config: TrainingConfig
    dataset: MosaicDataset
    epoch_size: int  # the number of training images
    held_out_samples: list[TrainingSample]
    context: DistributedContext
    resume_path: Path
    fingerprint: bytes  # the resume file is restored only if its fingerprint equals this
    on_message: Callable[[str], object]
    on_progress: Callable[[float], object]

    def run(self) -> Checkpoint:
        """Train until the budget is exhausted, and return a checkpoint of the EMA weights."""
        optimizer = NetworkOptimizer(
            self.initial_checkpoint.network, self.config, self.context, self.epoch_size
        )
        ema_checkpoint = replace(self.initial_checkpoint, network=optimizer.ema_network)
        self.on_message(self._format_start_message(optimizer))
        history = self._resume_training(optimizer)
        last_entry = history[-1] if history else _INITIAL_ENTRY
        batches = self.iterate_batches(optimizer.batch_count)
        start_time_s = time.monotonic() - last_entry.elapsed_s
        progress = last_entry.progress
        losses = []
        while progress < 1:
            try:
                losses.append(optimizer.run_step(batches, progress))
            except DivergenceError as error:
                if not history:
                    raise
                raise DivergenceError(
                    f"{error.reason} The last finite weights are in {self.resume_path}."
                ) from None
            # All processes use rank 0's clock. Otherwise they could stop at different steps.
            elapsed_s = self.context.broadcast_value(time.monotonic() - start_time_s)
            progress = self.config.compute_progress(
                optimizer.crop_count, self.epoch_size, elapsed_s
            )
            if self.context.is_main_process and _is_evaluation_due(last_entry, progress, elapsed_s):
                last_entry = HistoryEntry(
                    progress=progress,
                    crop_count=optimizer.crop_count,
                    elapsed_s=elapsed_s,
                    loss=statistics.fmean(losses),
                    held_out_ap50=self._compute_held_out_ap50(ema_checkpoint),
                )
                history.append(last_entry)
                losses.clear()
                self._save_progress(ema_checkpoint, optimizer, history)
            self.on_progress(progress)
        return ema_checkpoint

    def iterate_batches(self, start_index: int) -> Iterator[Batch]:
        """Return an infinite iterator over this process's batches, from `start_index` on."""
        context = self.context
        cpu_count = get_available_cpu_count() // context.world_size
        # When the network runs on the CPU, it uses a few cores more productively than loaders do.
        worker_count = cpu_count // 4 if context.device.type == "cpu" else max(0, cpu_count - 1)
        _LOGGER.debug("Loading batches with %d worker processes", worker_count)
        loaded_count, echo_offset = divmod(start_index, self.config.echo_factor)
        dataset_indices = itertools.count(
            loaded_count * context.world_size + context.rank, context.world_size
        )
        batches = create_loader(self.dataset, dataset_indices, worker_count)
        echoed_batches = echo_batches(batches, self.config.echo_factor, context.device)
        return itertools.islice(echoed_batches, echo_offset, None)

    def _format_start_message(self, optimizer: NetworkOptimizer) -> str:
        precision = "bfloat16" if optimizer.uses_bfloat16 else "float32"
        message = (
            f"Training on {format_count(self.epoch_size, 'image')} "
            f"({len(self.held_out_samples)} held out), "
            f"on device {self.context.device.type} in {precision}"
        )
        if self.context.world_size > 1:
            message += f", in {self.context.world_size} processes"
        return f"{message}."

    def _resume_training(self, optimizer: NetworkOptimizer) -> list[HistoryEntry]:
        """Restore `optimizer` from the resume file if it matches this run, and return its history.

        A resume file of another run is backed up, because this run will overwrite it.
        """
        if not self.resume_path.exists():
            return []
        state = load_resume_state(self.resume_path)
        if state is None or state.fingerprint != self.fingerprint:
            if self.context.is_main_process:
                backup_path = back_up_checkpoint(self.resume_path)
                self.on_message(
                    f"Restarting from step 0: {self.resume_path} was saved with different data, "
                    f"hyperparameters or tassel-edge version. It is backed up as {backup_path}, "
                    "which start_from (--from) accepts."
                )
            return []
        optimizer.restore_state(state.optimization, state.ema_checkpoint.network)
        self.on_message(f"Resuming from {state.history[-1].progress:.0%}.")
        return state.history

    def _compute_held_out_ap50(self, checkpoint: Checkpoint) -> float:
        evaluations = evaluate_samples(checkpoint, self.held_out_samples)
        return compute_metrics(evaluations, 0.5).ap50 or 0

    def _save_progress(
        self, ema_checkpoint: Checkpoint, optimizer: NetworkOptimizer, history: list[HistoryEntry]
    ) -> None:
        state = ResumeState(
            ema_checkpoint=ema_checkpoint,
            optimization=optimizer.get_state(),
            history=history,
            fingerprint=self.fingerprint,
        )
        save_resume_state(state, self.resume_path)
        entry = history[-1]
        if entry.elapsed_s > _MIN_PLOT_ELAPSED_S or entry.progress == 1:
            write_curves(history, self.resume_path.parent)
        self.on_message(
            f"{entry.progress:4.0%}  {entry.crop_count:,} crops  {entry.elapsed_s:.0f} s  "
            f"loss {entry.loss:.3f}  held-out AP50 {entry.held_out_ap50:.3f}"
        )


def _is_evaluation_due(last_entry: HistoryEntry, progress: float, elapsed_s: float) -> bool:
    if elapsed_s > last_entry.elapsed_s + _MAX_SAVE_INTERVAL_S:
        return True
    return int(progress * _EVALUATIONS_PER_RUN) > int(last_entry.progress * _EVALUATIONS_PER_RUN)
