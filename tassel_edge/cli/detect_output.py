"""The files that `tassel-detect --output` writes: counts.csv and an annotated copy per source."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from tassel_edge.batch_detection import FileFailure, ImageResult
from tassel_edge.cli.common import print_stderr
from tassel_edge.errors import SettingError
from tassel_edge.io.csv_table import escape_csv_formula
from tassel_edge.io.files import list_files, write_atomically
from tassel_edge.io.output_directory import OutputDirectory
from tassel_edge.io.output_transaction import OutputSet, OutputTransaction, open_transaction
from tassel_edge.io.unique_names import UniqueNameAllocator
from tassel_edge.media.discovery import COUNTS_NAME, DRAWING_STEM_SUFFIX, PARTIAL_COUNTS_NAME
from tassel_edge.media.drawing import draw_detections, save_jpeg
from tassel_edge.media.video import open_video_writer

# The annotated files of sources that a later run does not have are kept.
_DETECT_OUTPUTS = OutputSet("tassel-detect", COUNTS_NAME, (PARTIAL_COUNTS_NAME,))
_MAX_HEADER_BYTES = 1 << 16
_LEADING_COLUMNS = ("source", "frame", "time_s", "count")
_TRAILING_COLUMNS = ("tassel_px", "scale_source", "warnings", "error")


class _AnnotatedMediaWriter(ExitStack):
    """Writes annotated images and videos. The exit stack holds the open video writer, if any."""

    def __init__(
        self, output_directory: Path, staging_directory: Path, sources: Sequence[Path]
    ) -> None:
        super().__init__()
        self._staging_directory = staging_directory
        self._name_allocator = UniqueNameAllocator(
            source.stem
            for source in sources
            if source.resolve().parent == output_directory.resolve()
        )

    def write_image(self, result: ImageResult) -> None:
        annotated_bgr = draw_detections(result.image.read_level(), result.detections)
        if result.time_s is None:
            save_jpeg(self._allocate_path(result.path, ".jpg"), annotated_bgr)
            return
        if result.frame_index == 0:
            self.close()  # finalizes the previous video
            path = self._allocate_path(result.path, ".mp4")
            video_writer = open_video_writer(path, result.detections.size_hw)
            self._write_frame = self.enter_context(video_writer)
        self._write_frame(annotated_bgr, result.time_s)

    def _allocate_path(self, source: Path, suffix: str) -> Path:
        stem = self._name_allocator.allocate_stem(source.stem, DRAWING_STEM_SUFFIX)
        return self._staging_directory / (stem + suffix)


class ResultWriter:
    """Writes a CSV row and an annotated image per result. Use `open_result_writer` to create one.

    Attributes:
        image_count: The number of rows written, excluding failures.
    """

    def __init__(
        self, file: TextIO, class_names: Sequence[str], media_writer: _AnnotatedMediaWriter
    ) -> None:
        self.image_count = 0
        self._class_columns = _get_class_columns(class_names)
        self._media_writer = media_writer
        self._csv_writer = csv.DictWriter(file, _get_columns(class_names))
        self._csv_writer.writeheader()

    def write_result(self, result: ImageResult | FileFailure) -> None:
        """Write the CSV row of `result` and, unless it is a failure, its annotated image."""
        if isinstance(result, FileFailure):
            self._csv_writer.writerow(
                {
                    "source": escape_csv_formula(result.path),
                    "error": escape_csv_formula(result.error),
                }
            )
            return
        self._csv_writer.writerow(self._create_row(result))
        self.image_count += 1
        self._media_writer.write_image(result)

    def _create_row(self, result: ImageResult) -> dict[str, object]:
        detections = result.detections
        row: dict[str, object] = {
            "source": escape_csv_formula(result.path),
            "frame": result.frame_index,
            "time_s": None if result.time_s is None else round(result.time_s, 3),
            "count": len(detections),
            "tassel_px": None if detections.tassel_px is None else round(detections.tassel_px, 1),
            "scale_source": detections.scale_source,
            "warnings": " ".join(map(str, detections.warnings)),
        }
        for class_id, column in enumerate(self._class_columns):
            row[column] = len(detections[detections.class_ids == class_id])
        return row


@contextmanager
def open_result_writer(
    output_directory: Path, sources: Sequence[Path], class_names: Sequence[str]
) -> Iterator[ResultWriter]:
    """Yield a writer for the results of one run.

    The outputs replace the earlier ones together, when the run ends. If it raises an exception, or
    all inputs fail and counts.csv exists, the rows are saved as counts.partial.csv, and neither
    counts.csv nor its annotated files are replaced.

    Args:
        output_directory: The directory for all output files.
        sources: The input paths, whose names the output files must not reuse.
        class_names: The classes of the model. With more than one, each gets a count column.

    Raises:
        SettingError: counts.csv exists, and another program wrote it.
    """
    counts_path = output_directory / COUNTS_NAME
    _require_own_counts(counts_path)
    with open_transaction(output_directory, _DETECT_OUTPUTS) as transaction:
        staging_directory = transaction.staging_directory
        run_error = None
        with (
            write_atomically(staging_directory / COUNTS_NAME) as temporary_path,
            temporary_path.open("w", newline="", encoding="utf-8") as file,
            _AnnotatedMediaWriter(output_directory, staging_directory, sources) as media_writer,
        ):
            writer = ResultWriter(file, class_names, media_writer)
            try:
                yield writer
            except BaseException as error:
                run_error = error  # deferred, so that the atomic writes stage the partial results

        if run_error is None and (writer.image_count or not counts_path.exists()):
            try:
                transaction.commit()
            except OSError as error:  # a spreadsheet has counts.csv open, for example
                run_error = error
        if not transaction.is_committed:
            _commit_partial_results(transaction, output_directory)
        for warning in transaction.warnings:
            print_stderr(f"warning: {warning}")
        if run_error is not None:
            raise run_error


def _require_own_counts(path: Path) -> None:
    """Raise `SettingError` if `path` is a user's table, such as one of manual counts."""
    if not path.is_file() or OutputDirectory(path.parent).find_outputs([path.name]):
        return
    # Release 0.1.0 did not list counts.csv in the manifest. A spreadsheet can have changed its
    # delimiter and its other columns since.
    with path.open("rb") as file:
        if b"scale_source" not in file.readline(_MAX_HEADER_BYTES):
            raise SettingError(
                "cannot replace this file, because tassel-edge did not write it. "
                "Choose another output path.",
                path=path,
            )


def _commit_partial_results(transaction: OutputTransaction, output_directory: Path) -> None:
    """Commit the rows as counts.partial.csv, with the annotated files that replace no others."""
    staging_directory = transaction.staging_directory
    for name in list_files(staging_directory):
        if name != COUNTS_NAME and (output_directory / name).exists():
            (staging_directory / name).unlink()
    (staging_directory / COUNTS_NAME).rename(staging_directory / PARTIAL_COUNTS_NAME)
    transaction.commit()
    print_stderr(f"Wrote the partial results to {output_directory / PARTIAL_COUNTS_NAME}.")


def _get_class_columns(class_names: Sequence[str]) -> list[str]:
    return [f"count {name}" for name in class_names] if len(class_names) > 1 else []


def _get_columns(class_names: Sequence[str]) -> list[str]:
    return [*_LEADING_COLUMNS, *_get_class_columns(class_names), *_TRAILING_COLUMNS]
