"""Simulation of the files that a power loss leaves of a flight log."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from simulators.media import compile_library
from tassel_edge.field.flight_log import read_log_info, read_observations

_SECTOR_BYTES = 512
_SECTOR_LOSS_PROBABILITY = 0.05


def build_sync_recorder_environment(log_directory, snapshot_directory):
    """Return the environment variables that snapshot `log_directory` before each fsync call."""
    snapshot_directory.mkdir()
    library = compile_library(Path(__file__).with_name("sync.c"), snapshot_directory.parent)
    return {
        "LD_PRELOAD": str(library),
        "LOG_DIRECTORY": str(log_directory),
        "SNAPSHOT_DIRECTORY": str(snapshot_directory),
    }


def simulate_power_losses(snapshot_directory, rng):
    """Yield (monotonic time, {file name: bytes}) for a power loss just before each fsync call."""
    synced_files = {}
    for snapshot in sorted(snapshot_directory.iterdir()):
        _, time_s, synced_name = snapshot.name.split()
        files = {path.name: path.read_bytes() for path in snapshot.iterdir()}
        torn_files = {
            name: _simulate_torn_write(synced_files.get(name, b""), content, rng)
            for name, content in files.items()
        }
        yield float(time_s), torn_files
        # The temporary file of an atomic write has a prefix before its final name.
        final_name = synced_name[synced_name.index("flight") :]
        synced_files[final_name] = files[synced_name]


def _simulate_torn_write(synced, written, rng):
    """Return a possible disk state between a file's `synced` and `written` contents.

    Each sector written since the sync is kept, reverted or zeroed. The appended bytes may also be
    truncated or zeroed from a random offset.
    """
    if len(written) < len(synced) and rng.random() < 0.5:
        return synced
    content = bytearray(written)
    for offset in range(0, len(written), _SECTOR_BYTES):
        sector = slice(offset, offset + _SECTOR_BYTES)
        old_sector = synced[sector]
        new_sector = written[sector]
        if old_sector != new_sector and rng.random() < _SECTOR_LOSS_PROBABILITY:
            is_appended = new_sector.startswith(old_sector)
            replacement = old_sector if is_appended or rng.random() < 0.5 else b""
            content[sector] = replacement.ljust(len(new_sector), b"\0")[: len(new_sector)]
    end_offset = rng.integers(min(len(synced), len(content)), len(content) + 1)
    truncated = content[:end_offset]
    outcomes = [content, truncated, truncated.ljust(len(content), b"\0")]
    return bytes(outcomes[rng.integers(len(outcomes))])


def write_files(directory, files):
    """Create `directory` with the {file name: bytes} in `files`, and return it."""
    directory.mkdir()
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return directory


def find_flight_log(directory):
    """Return the path of the only flight log in `directory`."""
    (path,) = directory.glob("flight-*.sqlite")
    return path


def query_log(path, query):
    """Return the rows of an SQL `query` on a read-only connection to the log at `path`."""
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=120)) as database:
        return database.execute(query).fetchall()


def read_logged_views(path):
    """Return all observations in the log at `path`, which must pass SQLite's integrity check."""
    views = []
    if read_log_info(path).last_view_s is not None:
        views = [observation for observation, _ in read_observations(path, 0, 1e9)]
    assert query_log(path, "PRAGMA integrity_check") == [("ok",)]
    return views


def read_last_status_time(path):
    """Return the largest `time_s` in the table `statuses`, or 0 if there is none."""
    with suppress(sqlite3.OperationalError):  # the schema has not been created yet
        return query_log(path, "SELECT max(time_s) FROM statuses")[0][0] or 0
    return 0
