"""The `tassel-detect` command."""

import json
import shlex
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tassel_edge import Detector
from tassel_edge.batch_detection import FileFailure, ImageResult, detect_files
from tassel_edge.cli.common import JsonOption, create_app, open_detector, print_stderr
from tassel_edge.detector_config import DetectorConfig
from tassel_edge.errors import SettingError
from tassel_edge.formatting import escape_unprintable, format_count
from tassel_edge.io.output_directory import OutputDirectory
from tassel_edge.media.input_selection import SkippedFile


def detect_tassels(
    sources: Annotated[
        list[Path], Argument(help="Images, videos, or directories of them.", readable=False)
    ],
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", help="Output directory for counts.csv and annotated images or videos."
        ),
    ] = None,
    pre_label: Annotated[
        Path | None,
        Option(
            help="Output directory for copies of the images and their pseudo-labels, for CVAT or "
            "Label Studio. It must be empty or absent."
        ),
    ] = None,
    worst: Annotated[
        int | None,
        Option(
            help="Number of images to write to --pre-label, in order of decreasing uncertainty. "
            "Default: all images.",
            min=1,
        ),
    ] = None,
    as_json: JsonOption = False,
    *,
    detector_config: DetectorConfig,
) -> None:
    """Detect and count the tassels in each image or video frame."""
    _validate_pre_label_options(pre_label, worst, output)
    with ExitStack() as stack:
        detector = stack.enter_context(open_detector(detector_config))
        writer = None
        if output:
            from tassel_edge.cli.detect_output import open_result_writer

            writer = stack.enter_context(open_result_writer(output, sources, detector.class_names))

        reporter = _ResultReporter(detector, as_json)
        start_s = time.perf_counter()
        for result in detect_files(detector, sources):
            if isinstance(result, SkippedFile):
                print_stderr(f"skipped: {result.path}: {result.reason}")
                continue
            reporter.report_result(result)
            if writer:
                writer.write_result(result)
        elapsed_s = time.perf_counter() - start_s
        detection_s = sum(detector.stage_timer.seconds.values())
        if pre_label and reporter.image_count:
            _write_pre_labels(
                detector, reporter.photo_paths, reporter.video_paths, pre_label, worst
            )

    image_count = reporter.image_count
    if image_count:
        stages = "decoding, detection and drawing" if output else "decoding and detection"
        print_stderr(
            f"{format_count(image_count, 'image')} on {detector.backend} ({detector.precision}): "
            f"{image_count / elapsed_s:.1f} FPS for {stages}; "
            f"{image_count / detection_s:.1f} FPS for detection only."
        )
        if output:
            print_stderr(f"Wrote counts.csv and the annotated files to {output}.")
    if reporter.has_failures or not image_count:
        raise typer.Exit(1)


@dataclass
class _ResultReporter:
    """Prints each result and accumulates the totals of a run."""

    detector: Detector
    as_json: bool
    image_count: int = 0  # photos and video frames
    photo_paths: list[Path] = field(default_factory=list)
    video_paths: list[Path] = field(default_factory=list)
    has_failures: bool = False
    _printed_warnings: set[tuple[Path, str]] = field(default_factory=set)

    def report_result(self, result: ImageResult | FileFailure) -> None:
        if isinstance(result, FileFailure):
            self.has_failures = True
            print_stderr(f"error: {result.error}")
            if self.as_json:
                record = {"source": str(result.path), "error": str(result.error)}
                print(json.dumps(record), flush=True)
            return

        self.image_count += 1
        if result.frame_index is None:
            self.photo_paths.append(result.path)
        elif result.frame_index == 0:
            self.video_paths.append(result.path)
        self._print_new_warnings(result)
        if self.as_json:
            print(json.dumps(_to_json_record(result, self.detector)), flush=True)
        else:
            print(_format_result(result, self.detector.class_names), flush=True)

    def _print_new_warnings(self, result: ImageResult) -> None:
        """Print each warning kind once per file, instead of once per video frame."""
        for warning in result.detections.warnings:
            key = (result.path, warning.kind)
            if key not in self._printed_warnings:
                self._printed_warnings.add(key)
                print_stderr(f"warning: {_format_location(result)}: {warning}")


def _validate_pre_label_options(
    pre_label: Path | None, worst: int | None, output: Path | None
) -> None:
    if pre_label is None:
        if worst is not None:
            raise SettingError("worst requires pre_label.", parameters=["worst", "pre_label"])
        return
    OutputDirectory(pre_label).require_empty()
    if output and output.resolve().is_relative_to(pre_label.resolve()):
        raise SettingError(
            "output must be outside the pre_label directory, "
            "because annotated images would become part of the dataset.",
            parameters=["output", "pre_label"],
        )


def _write_pre_labels(
    detector: Detector,
    photo_paths: list[Path],
    video_paths: list[Path],
    output_directory: Path,
    worst: int | None,
) -> None:
    from tassel_edge.datasets.pseudo_labels import write_pseudo_labels

    if video_paths:
        command = shlex.join(["tassel-data", "frames", *map(str, video_paths), "-o", "frames"])
        message = f"--pre-label does not support videos. Run `{command}`, and pass that directory."
        if not photo_paths:
            raise SettingError(message)
        print_stderr(f"warning: {message}")
    unique_paths = list(dict.fromkeys(photo_paths))
    labeled_images = write_pseudo_labels(detector, unique_paths, output_directory, worst=worst)
    print_stderr(
        f"Wrote pseudo-labels for {format_count(len(labeled_images), 'image')} to "
        f"{output_directory}; review.csv ranks them by uncertainty."
    )


def _format_location(result: ImageResult) -> str:
    path_text = escape_unprintable(result.path)
    return path_text if result.frame_index is None else f"{path_text}, frame {result.frame_index}"


def _format_result(result: ImageResult, class_names: tuple[str, ...]) -> str:
    detections = result.detections
    if class_names == ("tassel",):
        counts_text = format_count(len(detections), "tassel")
    else:
        counts_text = ", ".join(
            f"{len(detections[detections.class_ids == class_id])} {class_name}"
            for class_id, class_name in enumerate(class_names)
        )
    line = f"{_format_location(result)}: {escape_unprintable(counts_text)}"
    if detections.tassel_px:
        line += f" ({detections.tassel_px:.0f} px, {detections.scale_source})"
    return line


def _to_json_record(result: ImageResult, detector: Detector) -> dict[str, object]:
    detections = result.detections
    height, width = detections.size_hw
    record: dict[str, object] = {"source": str(result.path)}
    if result.frame_index is not None:
        record |= {"frame": result.frame_index, "time_s": result.time_s}
    return record | {
        "width": width,
        "height": height,
        "count": len(detections),
        "boxes": detections.boxes_px.astype(float).round(2).tolist(),
        "scores": detections.scores.astype(float).round(4).tolist(),
        "classes": detections.class_ids.tolist(),
        "tassel_px": None if detections.tassel_px is None else round(detections.tassel_px, 2),
        "scale_source": detections.scale_source,
        "backend": detector.backend,
        "precision": detector.precision,
        "warnings": [str(warning) for warning in detections.warnings],
    }


app = create_app(detect_tassels, example="tassel-detect DCIM/100MEDIA flight.mp4 -o counts")
