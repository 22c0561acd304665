"""The count scatter plot and the precision-recall curve of an evaluation."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from tassel_edge.errors import WarningMessage
from tassel_edge.evaluation.evaluator import Evaluation
from tassel_edge.evaluation.metrics import compute_precision_curves, count_per_image
from tassel_edge.io.output_transaction import OutputSet, open_transaction

_COUNTS_FILE_NAME = "counts.png"
_PR_CURVE_FILE_NAME = "pr-curve.png"
CHART_FILE_NAMES = _COUNTS_FILE_NAME, _PR_CURVE_FILE_NAME
_CHART_OUTPUTS = OutputSet("tassel-eval", _COUNTS_FILE_NAME, CHART_FILE_NAMES)


def write_charts(evaluation: Evaluation, output_directory: Path) -> list[WarningMessage]:
    """Write counts.png, and pr-curve.png if the labels are boxes.

    Args:
        evaluation: The result of `evaluate_detector`.
        output_directory: The directory to write to. It is created if necessary.

    Returns:
        A warning if earlier charts were edited, and were therefore moved to a backup directory.
    """
    figures_by_name = {_COUNTS_FILE_NAME: _plot_counts(evaluation)}
    if evaluation.overall.ap50 is not None:
        figures_by_name[_PR_CURVE_FILE_NAME] = _plot_precision_recall(evaluation)
    with open_transaction(output_directory, _CHART_OUTPUTS) as transaction:
        for file_name, figure in figures_by_name.items():
            figure.savefig(transaction.staging_directory / file_name, dpi=120)
        transaction.commit()
    return transaction.warnings


def _plot_counts(evaluation: Evaluation) -> Figure:
    metrics = evaluation.overall
    true_counts, predicted_counts = count_per_image(evaluation.image_evaluations, metrics.threshold)
    figure = _create_figure()
    axes = figure.add_subplot(xlabel="True count", ylabel="Predicted count")
    axes.set_title(f"Count per image: MAE {metrics.count_mae:.2f}")
    axes.axline((0, 0), slope=1, color="gray", linewidth=1)
    axes.scatter(true_counts, predicted_counts, alpha=0.5)
    axes.set_aspect("equal")
    return figure


def _plot_precision_recall(evaluation: Evaluation) -> Figure:
    metrics = evaluation.overall
    precisions = compute_precision_curves(evaluation.image_evaluations)[0]
    figure = _create_figure()
    axes = figure.add_subplot(xlabel="Recall", ylabel="Precision", ylim=(0, 1.02))
    axes.set_title(f"At IoU 0.5: AP {metrics.ap50:.3f}")
    axes.plot(np.linspace(0, 1, len(precisions)), precisions)
    label = f"threshold {metrics.threshold:.2f}"
    axes.plot(metrics.recall or 0, metrics.precision or 0, "o", label=label)
    axes.legend(loc="lower left")
    return figure


def _create_figure() -> Figure:
    return Figure(figsize=(4.8, 4.6), layout="constrained")
