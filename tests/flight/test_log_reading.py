"""`tassel-count` on complete, partial, corrupt and released flight logs."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from flight.helpers import wait_for_logged_view
from flight.log_simulation import write_log
from simulators.power_loss import find_flight_log, query_log
from support import run_cli
from tassel_edge import MediaError
from tassel_edge.cli.count import app as count_app
from tassel_edge.field import count_field
from tassel_edge.field.flight_log import read_log_info, read_observations
from tassel_edge.flight import Camera, Flight, Notice
from tassel_edge.media.pose import Attitude, Lens, Pose

FORMAT_1_LOG_PATH = Path(__file__).parents[1] / "fixtures" / "format-1" / "flight-log.sqlite"


@pytest.fixture(scope="module")
def closed_flight(small_field, detector, tmp_path_factory):
    """A flight whose log has one view without a pose."""
    with Flight(log=tmp_path_factory.mktemp("log"), detector=detector, canopy_height_m=2) as flight:
        flight.push(small_field.image_bgr)
    return flight


@pytest.fixture
def format_1_log(tmp_path):
    """A copy, because even a read-only connection creates files beside a database in WAL mode."""
    return Path(shutil.copy(FORMAT_1_LOG_PATH, tmp_path))


def test_count_writes_outputs_without_modifying_log(closed_flight, tmp_path):
    log_path = closed_flight.log_path
    expected_count = closed_flight.status.count
    directory = shutil.copytree(log_path.parent, tmp_path / "it's #1?")

    results = [run_cli(count_app, directory, "-o", directory) for _ in range(2)]

    summary = json.loads((directory / "summary.json").read_text())
    assert [result.exit_code for result in results] == [0, 0]
    assert summary["count"] == expected_count
    assert summary["canopy_height_m"] == 2
    assert summary["date"] is None
    assert summary["coordinates"] == "pixels"
    assert summary["skipped"] == []
    assert len((directory / "tassels.csv").read_text().splitlines()) == 1 + expected_count
    assert str(expected_count) in (directory / "report.html").read_text()
    assert (directory / log_path.name).read_bytes() == log_path.read_bytes()


def test_count_field_reads_format_1_log():
    result = count_field(FORMAT_1_LOG_PATH)

    summary = result.get_summary()
    assert result.count == 52
    assert summary["date"] == "2027-07-15"
    assert summary["coordinates"] == "map"
    assert summary["canopy_height_m"] == 2.5


def test_format_1_log_views_deserialize():
    ((observation, features),) = read_observations(FORMAT_1_LOG_PATH, 0, 1e9)

    assert observation.time_s == pytest.approx(0.2835, abs=1e-4)
    assert observation.size_hw == (480, 640)
    assert observation.boxes_px.shape == (52, 4)
    assert observation.scores.shape == (52,)
    assert observation.tassel_px == 31
    assert observation.pose == Pose(
        lon_lat_deg=(-93.5999698, 42.000018),
        accuracy_m=2,
        height_m=12.5,
        attitude=Attitude((0, 0, 1), 0),
        lens=Lens(2.2794117647058822),
        time="2027-07-15T12:00:00.263206",
    )
    assert features.points_px.shape == (30, 2)
    assert features.descriptors.shape == (30, 128)


def test_format_1_log_facts_deserialize(format_1_log):
    rows = query_log(format_1_log, "SELECT name, value FROM facts")

    facts = {name: json.loads(value) for name, value in rows}
    assert Camera(**facts.pop("camera")) == Camera(fov_deg=24.744310501036473, delay_s=0)
    assert facts == {
        "release": "0.1.0",
        "model": "swift-int8.onnx",
        "threshold": 0.238,
        "canopy_height_m": 2.5,
        "unix_time_s": 1815652799.9797063,
        "is_closed": True,
    }
    assert read_log_info(format_1_log).is_closed


def test_format_1_log_statuses_and_notices_deserialize(format_1_log):
    statuses = query_log(
        format_1_log, "SELECT time_s, count, frames, dropped, fps, lon, lat FROM statuses"
    )
    notice_rows = query_log(format_1_log, "SELECT topic, message, is_fault FROM notices")

    assert len(statuses) == 5
    assert statuses[-1] == pytest.approx(
        (0.85253, 52, 2, 0, 1.81279, -93.59996, 42.00002), abs=1e-5
    )
    assert [Notice(*row) for row in notice_rows] == [
        Notice("link", "Linked to vehicle 7.", is_fault=False),
        Notice("count", "Counting.", is_fault=False),
        Notice("position", "Positions are known.", is_fault=False),
    ]


def test_new_log_has_format_1_schema(closed_flight, format_1_log, tmp_path):
    new_log = Path(shutil.copy(closed_flight.log_path, tmp_path))
    columns_query = """
        SELECT tables.name, columns.name, columns.type, columns.pk
        FROM sqlite_master AS tables, pragma_table_info(tables.name) AS columns
        ORDER BY tables.name, columns.cid
    """

    assert query_log(format_1_log, "PRAGMA integrity_check") == [("ok",)]
    table_names = {row[0] for row in query_log(format_1_log, columns_query)}
    assert table_names == {"facts", "views", "statuses", "notices"}
    for query in (columns_query, "PRAGMA application_id", "PRAGMA user_version"):
        assert query_log(new_log, query) == query_log(format_1_log, query)


def test_count_field_writes_waypoints_without_thumbnails_for_log(tmp_path):
    result = count_field(FORMAT_1_LOG_PATH, tmp_path, scout=True)

    assert (tmp_path / "waypoints.gpx").read_text().count("<wpt") == result.count
    assert "img" not in (tmp_path / "waypoints.kml").read_text()
    assert "found in flight" in result.warnings[0]


def test_count_field_rejects_newer_unrelated_empty_and_corrupt_logs(closed_flight, tmp_path):
    shutil.copy(closed_flight.log_path, tmp_path / "version-2.sqlite")
    with closing(sqlite3.connect(tmp_path / "version-2.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with closing(sqlite3.connect(tmp_path / "unrelated.sqlite")) as database:
        database.execute("CREATE TABLE views (name)")
    (tmp_path / "empty.sqlite").touch()
    (tmp_path / "text.sqlite").write_text("flight 1" * 99)

    expected_causes = {
        "version-2": "newer",
        "unrelated": "not a flight",
        "empty": "no ground",
        "text": "not a flight log",
    }
    for name, cause in expected_causes.items():
        with pytest.raises(MediaError, match=f"{name}.sqlite.*{cause}"):
            count_field(tmp_path / f"{name}.sqlite")


def test_truncated_log_yields_remaining_views_then_raises(tmp_path):
    added_times_s = []
    write_log(tmp_path, duration_s=2.5, feature_count=50, on_view=added_times_s.append)
    path = find_flight_log(tmp_path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])

    log_info = read_log_info(path)
    views = []
    with pytest.raises(MediaError, match="not a flight log"):
        views.extend(read_observations(path, 0, 1e9))

    assert log_info.last_view_s
    assert 0 < len(views) < len(added_times_s)


@pytest.mark.usefixtures("clock")
def test_count_field_reports_missing_wal(small_field, detector, tmp_path):
    with Flight(log=tmp_path / "log", detector=detector) as flight:
        flight.push(small_field.image_bgr)
        wait_for_logged_view(flight)
        result_with_wal = count_field(shutil.copytree(tmp_path / "log", tmp_path / "copy"))
        with pytest.raises(MediaError, match="-wal"):
            count_field(shutil.copy(flight.log_path, tmp_path))
        with closing(sqlite3.connect(flight.log_path)) as database:
            database.execute("PRAGMA wal_checkpoint")
        result_without_wal = count_field(shutil.copy(flight.log_path, tmp_path))

    assert result_with_wal.count == flight.status.count
    assert "-wal" not in result_with_wal.skipped[0].reason
    assert "-wal" in result_without_wal.skipped[0].reason


def test_repeated_log_copies_keep_all_flights_and_ignore_stale_wal(
    small_field, clock, detector, tmp_path
):
    log_directory = tmp_path / "log"
    archive_directory = tmp_path / "archive"
    expected_counts = {}
    for day in (15, 22):
        pose = Pose(time=f"2027-07-{day} 10:00:00Z")
        with Flight(log=log_directory, detector=detector) as flight:
            flight.push(small_field.image_bgr[:, :192], pose=pose)
            wait_for_logged_view(flight)
            # This copy includes a WAL, which is stale after the next copy.
            shutil.copytree(log_directory, archive_directory, dirs_exist_ok=True)
            clock.advance(0.6)
            flight.push(small_field.image_bgr[:, 200:], pose=pose)
        shutil.copytree(log_directory, archive_directory, dirs_exist_ok=True)
        expected_counts[day] = count_field(log_directory).count
        shutil.rmtree(log_directory)

    surveys = count_field(archive_directory).surveys
    assert {survey.date.day: survey.count for survey in surveys} == expected_counts
