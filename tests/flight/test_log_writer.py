"""Writing the flight log through crashes, disk failures and wrong clocks."""

import itertools
import json
import resource
import shutil
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from flight.helpers import FLIGHT_UNIX_TIME_S, deliver_state, process_frame, wait_for_notice
from flight.log_simulation import VIEW_INTERVAL_S
from flight.timing import EXTENDED_TIMEOUT_S
from simulators.power_loss import (
    build_sync_recorder_environment,
    find_flight_log,
    query_log,
    read_last_status_time,
    read_logged_views,
    simulate_power_losses,
    write_files,
)
from simulators.vehicle import wait_until
from support import run_python
from tassel_edge import SettingError
from tassel_edge.field import count_field
from tassel_edge.flight import Camera, Flight
from tassel_edge.flight.log_writer import FlightLogWriter

MAX_DATA_LOSS_S = 1


def check_recovered_log(path, added_times_s):
    """Check the log of a writer that crashed after adding views at `added_times_s`.

    Return the number of recovered views.
    """
    crash_time_s = max(added_times_s, default=0) + VIEW_INTERVAL_S
    min_lost_time_s = crash_time_s - MAX_DATA_LOSS_S
    logged_times_s = [view.time_s for view in read_logged_views(path)]
    assert logged_times_s == added_times_s[: len(logged_times_s)]
    assert all(time_s > min_lost_time_s for time_s in added_times_s[len(logged_times_s) :])
    assert read_last_status_time(path) > min_lost_time_s
    return len(logged_times_s)


def read_facts(path):
    return {name: json.loads(value) for name, value in query_log(path, "SELECT * FROM facts")}


@contextmanager
def limit_file_size(max_bytes):
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


@pytest.mark.usefixtures("child_python_path")
def test_sigkill_loses_less_than_one_second(tmp_path):
    script = """if True:
        import sys
        from flight.log_simulation import run_kill_trials
        run_kill_trials(sys.argv[1], 50)
    """

    trials = list(map(json.loads, run_python(script, tmp_path).stdout.splitlines()))

    recovered_counts = [
        check_recovered_log(path, added_times_s)
        for trial, added_times_s in enumerate(trials)
        for path in (tmp_path / str(trial)).glob("flight-*.sqlite")
    ]
    assert len(trials) == 50
    assert np.count_nonzero(recovered_counts) > 30


@pytest.mark.usefixtures("child_python_path")
def test_power_loss_before_any_fsync_loses_less_than_one_second(tmp_path, monkeypatch):
    """The log exceeds SQLite's checkpoint threshold of 4 MB, so the main file is also written."""
    log_directory = tmp_path / "log"
    snapshot_directory = tmp_path / "snapshots"
    for name, value in build_sync_recorder_environment(log_directory, snapshot_directory).items():
        monkeypatch.setenv(name, value)
    script = """if True:
        import sys, time
        from flight.log_simulation import write_log
        write_log(sys.argv[1], 3.5, 1300, lambda time_s: print(time.monotonic(), time_s))
    """
    output = run_python(script, log_directory).stdout
    # Real times only order the views relative to the snapshots.
    real_times_s, view_times_s = np.loadtxt(output.splitlines(), unpack=True)

    recovered_counts = []
    for seed in range(2):
        for time_s, files in simulate_power_losses(snapshot_directory, np.random.default_rng(seed)):
            torn_directory = write_files(tmp_path / "torn", files)
            added_times_s = view_times_s[real_times_s < time_s].tolist()
            log_path = find_flight_log(torn_directory)
            recovered_counts.append(check_recovered_log(log_path, added_times_s))
            shutil.rmtree(torn_directory)

    assert len(recovered_counts) >= 50
    assert max(recovered_counts) == len(view_times_s)


def test_log_stores_configuration_under_format_1_keys(detector, tmp_path):
    camera = Camera(fov_deg=77, mount="fixed", tilt_deg=5, turn_deg=90, delay_s=0.1)

    with Flight(log=tmp_path, camera=camera, canopy_height_m=2, detector=detector) as flight:
        pass

    facts = read_facts(flight.log_path)
    assert facts.pop("release")
    assert facts == {
        "model": detector.model_path.name,
        "threshold": detector.threshold,
        "canopy_height_m": 2,
        "camera": {"fov_deg": 77, "mount": "fixed", "tilt_deg": 5, "turn_deg": 90, "delay_s": 0.1},
        "is_closed": True,
    }


def test_log_date_uses_latest_autopilot_time(
    small_field, mavlink_endpoint, autopilot, clock, detector, tmp_path
):
    def read_start_time_s():
        return flight.log_path.stat().st_size and read_facts(flight.log_path).get("unix_time_s")

    with Flight(log=tmp_path, mavlink=mavlink_endpoint.url, detector=detector) as flight:
        flight.push(small_field.image_bgr)
        autopilot.send_heartbeat()
        autopilot.send_system_time(FLIGHT_UNIX_TIME_S - 7 * 86_400)
        wait_until(read_start_time_s)
        clock.advance(0.6)
        autopilot.send_system_time(FLIGHT_UNIX_TIME_S)
        deliver_state(flight, autopilot, 0, 0)  # confirms the receipt of the earlier messages

    assert count_field(tmp_path).get_summary()["date"] == "2027-07-15"


def test_log_names_and_times_ignore_system_clock(
    small_field, clock, detector, tmp_path, monkeypatch
):
    (tmp_path / "flight-0007.sqlite-wal").write_text("a WAL without its database")
    unix_times_s = itertools.cycle([0, 2e9, 5])
    monkeypatch.setattr(time, "time", lambda: next(unix_times_s))

    with Flight(log=tmp_path, detector=detector) as flight, Flight(log=tmp_path, detector=detector):
        flight.push(small_field.image_bgr)
        clock.advance(1.5)
        wait_until(lambda: read_last_status_time(flight.log_path) > 0.5)

    assert sorted(path.name[7:11] for path in tmp_path.iterdir()) == ["0007", "0008", "0009"]
    (view,) = read_logged_views(flight.log_path)
    assert view.pose.time is None
    assert read_last_status_time(flight.log_path) == flight.status.time_s == 1.5


def test_flight_rejects_file_as_log_directory(detector, tmp_path):
    path = tmp_path / "file"
    path.touch()

    with pytest.raises(SettingError, match="cannot create a flight log") as error:
        Flight(log=path, detector=detector)

    assert error.value.path == path


@pytest.mark.parametrize("free_bytes", [0, 100_000])
def test_full_disk_stops_logging_but_not_counting(
    free_bytes, field, clock, detector, notices, tmp_path
):
    with (
        limit_file_size(free_bytes),
        Flight(log=tmp_path, detector=detector, on_notice=notices.append) as flight,
    ):
        process_frame(flight, field.image_bgr[:, :600])
        wait_until(lambda: not flight.status.is_logging)
        clock.advance(0.6)
        flight.push(field.image_bgr[:, -600:])

    (log_notice,) = (notice for notice in notices if notice.topic == "log")
    assert log_notice.message.startswith("Logging has stopped. Counting continues.")
    assert flight.status.frames == 2
    assert flight.status.count == pytest.approx(len(field.boxes_px), rel=0.1)
    assert read_logged_views(find_flight_log(tmp_path)) == []


def test_blocked_disk_is_reported_and_does_not_block_close(
    small_field, clock, detector, notices, tmp_path, monkeypatch
):
    disk_unblocked = threading.Event()
    monkeypatch.setattr(
        FlightLogWriter, "_commit_rows", lambda *_: disk_unblocked.wait(EXTENDED_TIMEOUT_S)
    )
    monkeypatch.setattr("tassel_edge.flight.flight._JOIN_TIMEOUT_S", 0.1)

    with Flight(log=tmp_path, detector=detector, on_notice=notices.append) as flight:
        clock.advance(2.1)
        flight.push(small_field.image_bgr)
    disk_unblocked.set()

    assert flight.status.count
    assert not flight.status.is_logging
    assert any("Log writes are delayed" in notice.message for notice in notices)


def test_log_writer_reports_recovery_from_delay(
    small_field, clock, detector, notices, tmp_path, monkeypatch
):
    disk_unblocked = threading.Event()
    commit_rows = FlightLogWriter._commit_rows

    def commit_rows_when_unblocked(writer, database):
        disk_unblocked.wait(EXTENDED_TIMEOUT_S)
        commit_rows(writer, database)

    monkeypatch.setattr(FlightLogWriter, "_commit_rows", commit_rows_when_unblocked)

    with Flight(log=tmp_path, detector=detector, on_notice=notices.append) as flight:
        clock.advance(2.1)
        flight.push(small_field.image_bgr)
        wait_for_notice(notices, "Log writes are delayed")
        disk_unblocked.set()

    assert [notice.is_fault for notice in notices if notice.topic == "log"] == [True, False]
    assert flight.status.is_logging


def test_slow_last_frame_does_not_time_out_log_writer(small_field, clock, detector, tmp_path):
    def exceed_join_timeout(_):
        time.sleep(0.1)  # lets `close` start first; in the other order, the test also passes
        clock.advance(2 * EXTENDED_TIMEOUT_S)

    with Flight(log=tmp_path, detector=detector, on_result=exceed_join_timeout) as flight:
        flight.push(small_field.image_bgr)

    assert flight.status.is_logging
    assert count_field(tmp_path).skipped == []
