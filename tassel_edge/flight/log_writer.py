"""The flight log writer. It runs on a separate thread, so a slow disk does not delay counting.

`tassel_edge.field.flight_log` defines the schema and reads the logs.
"""

import errno
import json
import logging
import re
import secrets
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from tassel_edge.detector import Detector
from tassel_edge.errors import SettingError
from tassel_edge.field.flight_log import FLIGHT_LOG_SCHEMA, FLIGHT_LOG_SUFFIX
from tassel_edge.field.observation import Features, ImageObservation
from tassel_edge.flight.camera import Camera
from tassel_edge.flight.events import Notice, Notifier, Status
from tassel_edge.formatting import escape_unprintable
from tassel_edge.io.files import write_atomically

_LOGGER = logging.getLogger(__name__)
_COMMIT_INTERVAL_S = 0.2
_MAX_COMMIT_DELAY_S = 2  # a longer time without a commit is reported as a failure
_MAX_PENDING_ROWS = 1000  # a row is up to about 130 KB
_DISK_ERROR_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)
_FILE_NAME_PATTERN = re.compile(r"flight-(\d{4,9})\b")


class FlightLogWriter:
    """Queues rows from any thread, and commits them to a new log file in `run`.

    A disk error stops logging and is reported to `notifier`. It does not end the flight.

    Attributes:
        path: The log file, or None if a disk error prevented its creation.
        is_logging: False after a disk error.

    Raises:
        SettingError: The file cannot be created, for a reason other than a disk error.
    """

    def __init__(self, directory: Path, notifier: Notifier) -> None:
        self.path: Path | None = None
        self.is_logging = True
        self._notifier = notifier
        self._pending_rows: deque[tuple[str, tuple[object, ...]]] = deque()
        self._last_commit_s = time.monotonic()
        self._is_delayed = False
        self._is_closed = False
        self._creation_error: OSError | None = None
        try:
            self.path = _create_log_file(directory)
        except OSError as error:
            if error.errno not in _DISK_ERROR_CODES:
                raise SettingError(
                    f"cannot create a flight log in this directory: {error.strerror}.",
                    path=directory,
                ) from error
            self._creation_error = error  # `run` reports it after the flight has started

    def add_configuration(self, detector: Detector, camera: Camera, canopy_height_m: float) -> None:
        """Queue the facts that describe the flight's configuration."""
        self._add_fact("release", version("tassel-edge"))
        self._add_fact("model", detector.model_path.name)
        self._add_fact("threshold", detector.threshold)
        self._add_fact("canopy_height_m", canopy_height_m)
        self._add_fact("camera", _serialize_camera(camera))

    def add_start_time(self, unix_time_s: float) -> None:
        """Queue the Unix time of the start of the flight. It replaces any earlier value."""
        self._add_fact("unix_time_s", unix_time_s)

    def add_view(
        self, observation: ImageObservation, features: Features | None, tassel_count: int
    ) -> None:
        """Queue a keyframe with the running `tassel_count`, and check the write backlog."""
        if delay := observation.delay:
            self._add_fact("estimated_delay", [delay.delay_s, delay.sigma_s])
        features_blob = None if features is None else features.to_bytes()
        self._add_row(
            "views", observation.time_s, tassel_count, observation.to_bytes(), features_blob
        )
        if len(self._pending_rows) >= _MAX_PENDING_ROWS:
            self._stop_logging(f"the write backlog reached {_MAX_PENDING_ROWS} rows")
        elif self.is_logging and time.monotonic() - self._last_commit_s > _MAX_COMMIT_DELAY_S:
            self._is_delayed = True
            self._notifier.report_failure(
                "log",
                "Log writes are delayed: the disk is slow.",
                "A power loss would discard the uncommitted rows.",
            )

    def add_status(self, status: Status) -> None:
        lon_deg, lat_deg = status.lon_lat_deg or (None, None)
        self._add_row(
            "statuses",
            status.time_s,
            status.count,
            status.frames,
            status.dropped,
            status.fps,
            lon_deg,
            lat_deg,
        )

    def add_notice(self, time_s: float, notice: Notice) -> None:
        message = escape_unprintable(notice.message)
        self._add_row("notices", time_s, notice.topic, message, notice.is_fault)

    def run(self, before_commit: Callable[[], object], stop_event: threading.Event) -> None:
        """Commit the queued rows periodically until `stop_event` is set, then close the log."""
        if self.path is None:
            self._stop_logging(_describe_error(self._creation_error))
            return
        try:
            with closing(_create_database(self.path)) as database:
                _LOGGER.info("Writing the flight log to %s", self.path)
                while self.is_logging and not self._is_closed:
                    is_last_commit = stop_event.wait(_COMMIT_INTERVAL_S)
                    before_commit()
                    self._commit_rows(database)
                    if is_last_commit:
                        self._finalize_database(database)
        except (sqlite3.Error, OSError) as error:
            self._stop_logging(_describe_error(error))

    def abort_if_open(self) -> None:
        """Report a failure if `run` has not closed the log. Call this after its join timeout."""
        if not self._is_closed:
            self._stop_logging("a disk write timed out, so the end of the flight is not logged")

    def _add_fact(self, name: str, value: object) -> None:
        self._add_row("facts", name, json.dumps(value))

    def _add_row(self, table: str, *values: object) -> None:
        if self.is_logging:
            placeholders = ",".join("?" * len(values))
            self._pending_rows.append((f"REPLACE INTO {table} VALUES ({placeholders})", values))

    def _commit_rows(self, database: sqlite3.Connection) -> None:
        with database:
            for _ in range(len(self._pending_rows)):
                database.execute(*self._pending_rows.popleft())
        self._last_commit_s = time.monotonic()
        if self._is_delayed and self.is_logging:
            self._is_delayed = False
            self._notifier.report_normal_status("log", "Log writes are no longer delayed.")

    def _finalize_database(self, database: sqlite3.Connection) -> None:
        # The checkpoint comes first, so that a main file with `is_closed` set never needs its WAL.
        database.execute("PRAGMA wal_checkpoint")
        self._add_fact("is_closed", True)
        self._commit_rows(database)
        self._is_closed = True

    def _stop_logging(self, cause: str) -> None:
        if self.is_logging:
            self.is_logging = False
            self._notifier.report_failure(
                "log", "Logging has stopped.", f"Counting continues. Cause: {cause}."
            )


def _serialize_camera(camera: Camera) -> dict[str, object]:
    """Return the `camera` fact. Its keys belong to the log format, and must not be renamed."""
    return {
        "fov_deg": camera.fov_deg,
        "mount": camera.mount,
        "tilt_deg": camera.tilt_deg,
        "turn_deg": camera.turn_deg,
        "delay_s": camera.delay_s,
    }


def _describe_error(error: Exception | None) -> str:
    return getattr(error, "strerror", None) or str(error)


def _create_log_file(directory: Path) -> Path:
    """Create an empty file named with the next sequence number and a random suffix.

    The name has no date, because the system clock may be unset. Sequence numbers repeat after the
    directory is cleared. The suffix prevents a copied log from replacing an earlier flight's log,
    or from being paired with that log's WAL.
    """
    directory.mkdir(parents=True, exist_ok=True)
    matches = (_FILE_NAME_PATTERN.match(path.name) for path in directory.iterdir())
    sequence_number = 1 + max((int(match[1]) for match in matches if match), default=0)
    path = directory / f"flight-{sequence_number:04}-{secrets.token_hex(3)}{FLIGHT_LOG_SUFFIX}"
    path.touch(exist_ok=False)
    return path


def _create_database(path: Path) -> sqlite3.Connection:
    """Atomically replace `path` with a database that has the log schema, and connect to it."""
    with (
        write_atomically(path, durable=True) as temporary_path,
        closing(sqlite3.connect(temporary_path)) as empty_database,
    ):
        empty_database.executescript(
            f"PRAGMA synchronous = OFF; {FLIGHT_LOG_SCHEMA} PRAGMA journal_mode = WAL;"
        )
    database = sqlite3.connect(path)
    # Each commit is appended to the WAL and synced. The WAL's checksums exclude a torn write.
    database.executescript("PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 0;")
    return database
