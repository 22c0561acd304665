"""The `tassel-eval` command."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tassel_edge.cli.common import (
    JsonOption,
    create_app,
    open_detector,
    print_stderr,
    require_extra,
    show_progress,
)
from tassel_edge.datasets.labels import Split, read_dataset
from tassel_edge.datasets.labels.splits import format_split_command
from tassel_edge.detector_config import DetectorConfig
from tassel_edge.formatting import escape_unprintable
from tassel_edge.io.output_directory import OutputDirectory

# The title and format specification of the table row for each metric.
_METRIC_ROWS = {
    "images": ("Images", "d"),
    "ap50": ("AP50", ".3f"),
    "ap50_95": ("AP50-95", ".3f"),
    "threshold": ("Threshold", ".3f"),
    "precision": ("Precision", ".3f"),
    "recall": ("Recall", ".3f"),
    "f1": ("F1", ".3f"),
    "true_count": ("Labeled", "d"),
    "count": ("Counted", "d"),
    "count_error": ("Error of the total", "+.1%"),
    "counting_accuracy": ("Counting accuracy", ".1%"),
    "mre": ("MRE per image", ".1%"),
    "mre_skipped": ("  empty, skipped", "d"),
    "count_mae": ("MAE per image", ".2f"),
    "count_rmse": ("RMSE per image", ".2f"),
    "count_r2": ("R squared", ".3f"),
}


def evaluate_model(
    data: Annotated[
        Path, Argument(help="Dataset directory, data.yaml file, or file of labels or counts.")
    ],
    split: Annotated[Split, Option(help="Dataset split to evaluate.")] = "val",
    subset: Annotated[
        list[str] | None,
        Option(
            help="Image subset to report separately, as NAME=GLOB, such as early='0715_*'. "
            "Can be repeated."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="Output directory for the precision-recall curve and the count scatter plot.",
        ),
    ] = None,
    as_json: JsonOption = False,
    *,
    detector_config: DetectorConfig,
) -> None:
    """Measure average precision and counting error on a labeled dataset."""
    from tassel_edge.evaluation import evaluator

    if output:
        with require_extra("plots"):
            from tassel_edge.evaluation.charts import CHART_FILE_NAMES, write_charts

    subset_patterns = _parse_subsets(subset or [])
    dataset = read_dataset(data, split)
    for warning in dataset.warnings:
        print_stderr(f"warning: {warning}")
    if dataset.is_unsplit and split != "all":
        print_stderr(
            f"warning: {data} has no {split} split, so all of its images are evaluated. If the "
            "model was trained on them, the scores are too high: run "
            f"`{format_split_command(data)}` before training."
        )
    images_without_boxes = [image for image in dataset.images if image.kind != "boxes"]
    if images_without_boxes:
        print_stderr(
            f"{images_without_boxes[0].label_path} has points or counts instead of boxes, "
            "so there is no AP."
        )
    if output:
        image_paths = [image.path for image in dataset.images]
        OutputDirectory(output, image_paths).require_replaceable(CHART_FILE_NAMES)

    with (
        open_detector(detector_config) as detector,
        show_progress("Evaluating") as on_progress,
    ):
        result = evaluator.evaluate_detector(detector, dataset, subset_patterns, on_progress)
    if output:
        for warning in write_charts(result, output):
            print_stderr(f"warning: {warning}")

    overall = asdict(result.overall)
    by_density = {name: asdict(metrics) for name, metrics in result.by_density.items()}
    by_subset = {name: asdict(metrics) for name, metrics in result.by_subset.items()}
    if as_json:
        report = {
            "model": detector.model_path.name,
            "backend": detector.backend,
            **overall,
            "by_density": by_density,
            "by_subset": by_subset,
        }
        print(json.dumps(report))
    else:
        print(
            f"{detector.model_path.name} on {detector.backend} ({detector.precision}); "
            "grouped by labels per image and by subset"
        )
        _print_metrics_table([("all", overall), *by_density.items(), *by_subset.items()])


def _parse_subsets(arguments: list[str]) -> dict[str, str]:
    """Return the glob pattern for each subset name, given arguments of the form NAME=GLOB."""
    patterns = {}
    for argument in arguments:
        name, _, pattern = argument.partition("=")
        patterns[name] = pattern
    return patterns


def _print_metrics_table(columns: list[tuple[str, dict[str, Any]]]) -> None:
    _print_table_row("", [escape_unprintable(name) for name, _ in columns])
    for key, (title, format_spec) in _METRIC_ROWS.items():
        values = [metrics[key] for _, metrics in columns]
        cells = ["-" if value is None else format(value, format_spec) for value in values]
        _print_table_row(title, cells)


def _print_table_row(title: str, cells: list[str]) -> None:
    print(f"{title:<18}", *(f"{cell:>9}" for cell in cells))


app = create_app(evaluate_model, example="tassel-eval my-field/data.yaml --json")
