"""The loss and AP50 history of a training run, and its CSV file and plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from tassel_edge.io.csv_table import write_csv
from tassel_edge.io.files import write_atomically
from tassel_edge.io.output_directory import OutputDirectory

# Stored format: the header of curves.csv, and the column order of a resume file's history tensor.
HISTORY_COLUMNS = ("progress", "crops", "elapsed_s", "loss", "held_out_ap50")


@dataclass(frozen=True, slots=True, kw_only=True)
class HistoryEntry:
    """The metrics at one evaluation during training."""

    progress: float
    crop_count: float
    elapsed_s: float
    loss: float  # the mean since the previous entry
    held_out_ap50: float

    @classmethod
    def from_row(cls, row: Sequence[float]) -> "HistoryEntry":
        """Return the entry for values in the order of `HISTORY_COLUMNS`."""
        progress, crop_count, elapsed_s, loss, held_out_ap50 = row
        return cls(
            progress=progress,
            crop_count=crop_count,
            elapsed_s=elapsed_s,
            loss=loss,
            held_out_ap50=held_out_ap50,
        )

    def to_row(self) -> list[float]:
        """Return the values in the order of `HISTORY_COLUMNS`."""
        return [self.progress, self.crop_count, self.elapsed_s, self.loss, self.held_out_ap50]


def write_curves(history: Sequence[HistoryEntry], output_directory: Path) -> None:
    """Write `history` to curves.csv and curves.png in `output_directory`."""
    write_csv(output_directory / "curves.csv", HISTORY_COLUMNS, map(_format_csv_row, history))
    figure = _plot_curves(history)
    plot_path = OutputDirectory(output_directory).register_output("curves.png")
    with write_atomically(plot_path) as temporary_path:
        figure.savefig(temporary_path)


def _format_csv_row(entry: HistoryEntry) -> dict[str, str]:
    cells = [f"{value:.7g}" for value in entry.to_row()]
    return dict(zip(HISTORY_COLUMNS, cells, strict=True))


def _plot_curves(history: Sequence[HistoryEntry]) -> Figure:
    crop_counts = [entry.crop_count for entry in history]
    curves = {
        "Loss": [entry.loss for entry in history],
        "Held-out AP50": [entry.held_out_ap50 for entry in history],
    }
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for index, (title, values) in enumerate(curves.items(), start=1):
        axes = figure.add_subplot(1, len(curves), index, title=title, xlabel="crops")
        axes.plot(crop_counts, values, ".-")
        axes.grid(alpha=0.3)
    return figure
