"""The schema of a flight log, and its reader. `tassel_edge.flight.log_writer` writes it."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import msgspec

from tassel_edge.errors import MediaError, SettingError
from tassel_edge.field.observation import DelayRecord, Features, ImageObservation, SkippedInput
from tassel_edge.geometry.local_offsets import apply_offset
from tassel_edge.media.pose import Pose, validate_position

FLIGHT_LOG_SUFFIX = ".sqlite"
FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"Tfly", "big")
# Every `time_s` is measured on a monotonic clock, from the start of the flight.
FLIGHT_LOG_SCHEMA = f"""
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {FORMAT_VERSION};
    CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT);
    CREATE TABLE views (time_s REAL, count INTEGER, sighting BLOB, features BLOB);
    CREATE TABLE statuses (
        time_s REAL, count INTEGER, frames INTEGER, dropped INTEGER, fps REAL, lon REAL, lat REAL
    );
    CREATE TABLE notices (time_s REAL, topic TEXT, message TEXT, is_fault INTEGER);
"""
_READ_WITH_WAL = "mode=ro"
_READ_WITHOUT_WAL = "immutable=1"  # also works on a write-protected card
_CORRUPTION_ERRORS = (
    sqlite3.DatabaseError,
    msgspec.ValidationError,
    BadZipFile,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
)


class FlightLogInfo(NamedTuple):
    """The state of a flight log.

    Attributes:
        last_view_s: The timestamp of the last readable keyframe, or None if there is none.
        is_closed: Whether the writer closed the log normally.
        has_wal: Whether the log is read together with a write-ahead log (WAL) file.
    """

    last_view_s: float | None
    is_closed: bool = True
    has_wal: bool = False


def read_log_info(path: Path) -> FlightLogInfo | None:
    """Return the state of the flight log at `path`, or None for another SQLite database."""
    with _open_log(path) as database:
        if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            return FlightLogInfo(None)  # power was lost while the log was being created
        if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            return None
        last_view_s = _read_last_view_time(database)
        is_closed = bool(_read_metadata(database).get("is_closed"))
        return FlightLogInfo(last_view_s, is_closed, _is_wal_required(path))


def read_fault_intervals(path: Path) -> Iterator[SkippedInput]:
    """Yield the time intervals in which the flight received no video, or could not count it."""
    query = """
        SELECT time_s, lead(time_s) OVER (PARTITION BY topic ORDER BY rowid), message, is_fault
        FROM notices WHERE topic IN ('video', 'count') ORDER BY time_s
    """
    # `read_observations` reports a corrupt database.
    with _open_log(path) as database, suppress(sqlite3.DatabaseError):
        for start_s, end_s, message, is_fault in database.execute(query):
            if not is_fault:
                continue
            if end_s is None:
                yield SkippedInput(f"{path}, from {start_s:.1f} s", message)
            else:
                yield SkippedInput(f"{path}, {start_s:.1f} to {end_s:.1f} s", message)


def read_canopy_height(paths: Iterable[Path]) -> float:
    """Return the `canopy_height_m` that all the flight logs at `paths` were recorded with."""
    heights_m = set()
    for path in paths:
        with _open_log(path) as database:
            heights_m.add(float(_read_metadata(database)["canopy_height_m"]))
    if len(heights_m) > 1:
        values = ", ".join(f"{height_m:g} m" for height_m in sorted(heights_m))
        raise SettingError(
            f"The flight logs have different canopy heights ({values}). Set canopy_height_m.",
            parameters=["canopy_height_m"],
        )
    return heights_m.pop()


def read_observations(
    path: Path, start_s: float, end_s: float
) -> Iterator[tuple[ImageObservation, Features | None]]:
    """Yield the keyframes of a flight log in order, each with its features if it has any.

    If the autopilot reported UTC at any point of the flight, every `pose.time` derives from it.
    If the video's delay was measured at any point, the earlier positions are corrected for it.

    Args:
        path: The flight log.
        start_s: The first timestamp to include. 0 also includes negative timestamps.
        end_s: The first timestamp to exclude.
    """
    query = "SELECT sighting, features FROM views WHERE time_s < ? AND (time_s >= ? OR NOT ?)"
    with _open_log(path) as database:
        facts = _read_metadata(database)
        unix_time_s = facts.get("unix_time_s")
        for observation_blob, features_blob in database.execute(query, [end_s, start_s, start_s]):
            observation = ImageObservation.from_bytes(observation_blob)
            pose = observation.pose
            if unix_time_s and observation.time_s is not None:
                utc = datetime.fromtimestamp(unix_time_s + observation.time_s, timezone.utc)
                pose = replace(pose, time=utc.replace(tzinfo=None).isoformat())
            if observation.delay and "estimated_delay" in facts:
                pose = _correct_delay(pose, observation.delay, *facts["estimated_delay"])
            features = Features.from_bytes(features_blob) if features_blob else None
            yield replace(observation, source=str(path), pose=pose), features


def _correct_delay(pose: Pose, applied: DelayRecord, delay_s: float, sigma_s: float) -> Pose:
    """Return `pose` for the final `delay_s`, if that is distinctly more precise than `applied`."""
    if not pose.lon_lat_deg or 1.5 * sigma_s > applied.sigma_s:
        return pose
    offset_m = complex(applied.east_m_s, applied.north_m_s) * (applied.delay_s - delay_s)
    position = validate_position(*apply_offset(pose.lon_lat_deg, offset_m))
    accuracy_m = applied._replace(sigma_s=sigma_s).accuracy_m
    return replace(pose, lon_lat_deg=position, accuracy_m=accuracy_m)


def _read_last_view_time(database: sqlite3.Connection) -> float | None:
    last_view_s = None
    try:
        for row in database.execute("SELECT time_s FROM views"):
            (last_view_s,) = row
    except sqlite3.DatabaseError:
        # If any rows are readable, `read_observations` yields them and then reports the error.
        if last_view_s is None:
            raise
    return last_view_s


def _read_metadata(database: sqlite3.Connection) -> dict[str, Any]:
    return {name: json.loads(value) for name, value in database.execute("SELECT * FROM facts")}


def _is_wal_required(path: Path) -> bool:
    """Return whether a WAL file has the latest commits of a log that is open or was never closed.

    A WAL file beside a closed log is stale, from an earlier copy, and would restore old pages.
    """
    wal_path = Path(f"{path}-wal")
    if not wal_path.exists() or not wal_path.stat().st_size:
        return False
    with suppress(*_CORRUPTION_ERRORS), _connect_database(path, _READ_WITHOUT_WAL) as database:
        return not _read_metadata(database).get("is_closed")
    return True


def _connect_database(path: Path, uri_query: str) -> AbstractContextManager[sqlite3.Connection]:
    return closing(sqlite3.connect(f"{path.resolve().as_uri()}?{uri_query}", uri=True))


@contextmanager
def _open_log(path: Path) -> Iterator[sqlite3.Connection]:
    """Open a log read-only, so that the data that survived a power loss is never modified."""
    try:
        uri_query = _READ_WITH_WAL if _is_wal_required(path) else _READ_WITHOUT_WAL
        with _connect_database(path, uri_query) as database:
            # Without this, SQLite returns no rows from a truncated file.
            database.execute("PRAGMA writable_schema = ON")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise MediaError(
                    f"the flight log has format version {version}, from a newer release. "
                    "Upgrade tassel-edge to read it.",
                    path=path,
                )
            yield database
    except sqlite3.OperationalError as error:
        raise MediaError(f"{error}. Copy its directory to a writable disk.", path=path) from error
    except _CORRUPTION_ERRORS as error:
        raise MediaError("the file is corrupt, or is not a flight log.", path=path) from error
