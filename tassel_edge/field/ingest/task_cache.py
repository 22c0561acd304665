"""The results of completed tasks, stored in SQLite so that an interrupted count can resume."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar
from zipfile import BadZipFile

from tassel_edge.array_types import UInt8Array
from tassel_edge.errors import TasselError
from tassel_edge.field.ingest.extraction import ExtractionConfig, TaskResult
from tassel_edge.field.ingest.tasks import FlightLogTask, MosaicTask, PhotoTask, Task, VideoTask
from tassel_edge.field.observation import (
    Features,
    ImageObservation,
    SkippedInput,
    to_stored_warnings,
)
from tassel_edge.field.preview import decode_preview
from tassel_edge.field.stored_formats import (
    StoredExtractionConfig,
    StoredFileStatus,
    StoredSharedScale,
    StoredSkippedInput,
    StoredTaskKey,
    decode_json,
    encode_json,
)
from tassel_edge.media.raster_sidecars import list_sidecars
from tassel_edge.media.video_telemetry import find_srt_sidecar

FORMAT_VERSION = 1
# `parts` has one row for each task, and `is_whole` is false if the task had a failure.
# `sightings` has one row for each observation, and `place` is its index within the task.
# `previews` has the same keys. A job of release 0.1.0 gains that table when it is opened.
_SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS parts (key TEXT PRIMARY KEY, skipped TEXT, is_whole INTEGER);
    CREATE TABLE IF NOT EXISTS sightings (
        key TEXT, place INTEGER, sighting BLOB, features BLOB, PRIMARY KEY (key, place)
    );
    CREATE TABLE IF NOT EXISTS previews (
        key TEXT, observation_index INTEGER, jpeg BLOB, PRIMARY KEY (key, observation_index)
    );
    PRAGMA user_version = {FORMAT_VERSION};
"""
_DECODING_ERRORS = BadZipFile, EOFError, KeyError, ValueError
_Value = TypeVar("_Value")


class TaskCache:
    """Task results, keyed by a hash of the task, its files and the settings that affect it.

    Args:
        path: The job database, or None for a temporary one that is deleted on `close`.
        config: The settings that the tasks run with.
        model_sha256: The hash of the model file.
    """

    def __init__(self, path: Path | None, config: ExtractionConfig, model_sha256: str) -> None:
        self._path = path
        self._keys: dict[Task, str] = {}
        self._stored_config = StoredExtractionConfig(
            release=version("tassel-edge"),
            model_sha256=model_sha256,
            backend=config.detector.backend,
            threshold=config.detector.threshold,
            tassel_px=config.detector.tassel_px,
            window_px=config.detector.window_px,
            altitude_m=config.camera_overrides.altitude_m,
            fov_deg=config.camera_overrides.fov_deg,
        )
        with self._translate_errors(), ExitStack() as stack:
            self._database = sqlite3.connect(path or "")
            stack.callback(self.close)
            (format_version,) = self._database.execute("PRAGMA user_version").fetchone()
            if format_version > FORMAT_VERSION:
                raise TasselError(
                    f"the job has format version {format_version}, from a newer release. "
                    "Upgrade tassel-edge, or delete the file.",
                    path=path,
                )
            self._database.executescript(_SCHEMA)
            stack.pop_all()

    def has_result(self, task: Task) -> bool:
        """Return whether `task` completed. A failed task is rerun, as its cause may be fixed."""
        query = "SELECT 1 FROM parts WHERE key = ? AND is_whole"
        return bool(self._fetch_rows(query, self._get_key(task)))

    def save_result(self, task: Task, result: TaskResult) -> None:
        """Store `result` in one transaction, replacing any earlier result of `task`."""
        key = self._get_key(task)
        observation_rows = [
            (key, index, observation.to_bytes(), features and features.to_bytes())
            for index, (observation, features) in enumerate(
                zip(result.observations, result.features, strict=True)
            )
        ]
        preview_rows = [
            (key, index, observation.preview_jpeg)
            for index, observation in enumerate(result.observations)
            if observation.preview_jpeg
        ]
        is_complete = not any(skipped.is_failure for skipped in result.skipped)
        task_row = key, encode_skipped_inputs(result.skipped), is_complete
        with self._translate_errors(), self._database as database:
            database.execute("DELETE FROM sightings WHERE key = ?", [key])
            database.executemany("INSERT INTO sightings VALUES (?, ?, ?, ?)", observation_rows)
            database.execute("DELETE FROM previews WHERE key = ?", [key])
            database.executemany("INSERT INTO previews VALUES (?, ?, ?)", preview_rows)
            database.execute("REPLACE INTO parts VALUES (?, ?, ?)", task_row)

    def load_observations(self, task: Task) -> list[ImageObservation]:
        query = "SELECT sighting FROM sightings WHERE key = ? ORDER BY place"
        return self._load_values(ImageObservation.from_bytes, query, self._get_key(task))

    def load_skipped_inputs(self, task: Task) -> list[SkippedInput]:
        query = "SELECT skipped FROM parts WHERE key = ?"
        return self._load_values(decode_skipped_inputs, query, self._get_key(task))[0]

    def load_features(self, task: Task, observation_index: int) -> Features:
        """Return the features of one observation. They are too large to load all at once."""
        query = "SELECT features FROM sightings WHERE key = ? AND place = ?"
        key = self._get_key(task)
        return self._load_values(Features.from_bytes, query, key, observation_index)[0]

    def load_preview(self, task: Task, observation_index: int) -> UInt8Array | None:
        """Return the BGR preview of one observation. A flight log's observations have none."""
        query = "SELECT jpeg FROM previews WHERE key = ? AND observation_index = ?"
        previews = self._load_values(decode_preview, query, self._get_key(task), observation_index)
        return previews[0] if previews else None

    def close(self) -> None:
        self._database.close()

    def _fetch_rows(self, query: str, *parameters: object) -> list[Any]:
        with self._translate_errors():
            return self._database.execute(query, parameters).fetchall()

    def _load_values(
        self, decode_value: Callable[[Any], _Value], query: str, *parameters: object
    ) -> list[_Value]:
        """Return the decoded values of a query that selects one column."""
        rows = self._fetch_rows(query, *parameters)
        try:
            return [decode_value(value) for (value,) in rows]
        except _DECODING_ERRORS as error:  # SQLite has no checksums, so it returns corrupt values
            raise self._create_corruption_error(error) from error

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:  # a full, read-only or locked database is valid
            directory = "the output directory" if self._path else "the temporary directory"
            raise TasselError(
                f"cannot access the job database: {error}. Check that {directory} is writable, "
                "has free disk space and is not in use by another count, then run the count again.",
                path=self._path,
            ) from error
        except sqlite3.DatabaseError as error:
            # SQLITE_CORRUPT and SQLITE_NOTADB have no subclass. Error codes need Python 3.11.
            if type(error) is not sqlite3.DatabaseError:
                raise
            raise self._create_corruption_error(error) from error

    def _create_corruption_error(self, cause: Exception) -> TasselError:
        return TasselError(
            f"the job database is corrupt: {cause}. Delete it to restart the count.",
            path=self._path,
        )

    def _get_key(self, task: Task) -> str:
        if task not in self._keys:
            text = encode_json(_build_task_key(task, self._stored_config))
            self._keys[task] = hashlib.sha256(text.encode()).hexdigest()
        return self._keys[task]


def encode_skipped_inputs(skipped_inputs: list[SkippedInput]) -> str:
    """Return the value of the `skipped` column for `skipped_inputs`."""
    return encode_json(
        [
            StoredSkippedInput(item.source, item.reason, item.is_failure, item.is_coarse)
            for item in skipped_inputs
        ]
    )


def decode_skipped_inputs(text: str) -> list[SkippedInput]:
    """Parse a value of the `skipped` column."""
    return [
        SkippedInput(item.source, item.reason, is_failure=item.is_failure, is_coarse=item.is_coarse)
        for item in decode_json(text, list[StoredSkippedInput])
    ]


def _build_task_key(task: Task, config: StoredExtractionConfig) -> StoredTaskKey:
    key = StoredTaskKey(
        config=config, kind=task.kind, path=str(task.path), files=_read_file_statuses(task)
    )
    if isinstance(task, VideoTask | FlightLogTask):
        key.span_s = task.span_s
    if isinstance(task, PhotoTask | MosaicTask) and task.shared_scale:
        scale = task.shared_scale
        key.shared_scale = StoredSharedScale(
            tassel_px=scale.tassel_px, size_hw=scale.size_hw, gsd_m=scale.gsd_m
        )
    if isinstance(task, MosaicTask):
        key.window = task.window
        key.white_level = task.white_level
        key.warnings = to_stored_warnings(task.warnings)
    return key


def _read_file_statuses(task: Task) -> list[StoredFileStatus]:
    """Return the sizes and times that change when the task's file or a sidecar is modified."""
    paths = [task.path]
    if isinstance(task, VideoTask) and (srt_path := find_srt_sidecar(task.path)):
        paths.append(srt_path)
    if isinstance(task, MosaicTask):
        paths += list_sidecars(task.path)
    if isinstance(task, FlightLogTask):
        paths.append(task.path.with_suffix(".sqlite-wal"))
    statuses = [path.stat() for path in paths if path.exists()]
    return [
        StoredFileStatus(
            size_bytes=status.st_size, mtime_ns=status.st_mtime_ns, ctime_ns=status.st_ctime_ns
        )
        for status in statuses
    ]
