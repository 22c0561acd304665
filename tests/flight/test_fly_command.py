"""`tassel-fly` with a video file, and its systemd unit."""

import configparser
import json
import re
import signal
import subprocess
import sys
from pathlib import Path
from string import Template

import av
import pytest

from flight.helpers import IMAGE_SIZE_WH
from flight.timing import disable_frame_dropping
from simulators.flights import simulate_flight, write_flight_video
from simulators.power_loss import find_flight_log, query_log, read_last_status_time
from support import run_cli
from tassel_edge.cli.fly import app
from tassel_edge.field import count_field

FPS = 10
# The `tassel-fly` entry point, preceded by the patches that a child process cannot inherit.
ENTRY_POINT_SCRIPT = """if True:
    from flight.timing import disable_frame_dropping, extend_timeouts
    from tassel_edge.cli.fly import app
    extend_timeouts()
    disable_frame_dropping()
    app()
"""


@pytest.fixture(scope="module")
def camera_states():
    return simulate_flight(4, [(2.5, 3), (6.5, 3)], 0.35, period=15, size_wh=IMAGE_SIZE_WH)


@pytest.fixture(scope="module")
def video_path(simulated_field, camera_states, tmp_path_factory):
    images = map(simulated_field.render_image, camera_states)
    return write_flight_video(tmp_path_factory.mktemp("video") / "flight.mp4", images, rate=FPS)


def copy_video_with_delayed_frames(source_path, output_path, first_delayed_index):
    """Copy a video, and delay the frames from `first_delayed_index` on by 10 minutes."""
    with av.open(str(source_path)) as source, av.open(str(output_path), "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        packets = (packet for packet in source.demux() if packet.size)
        for index, packet in enumerate(packets):
            if index >= first_delayed_index:
                packet.pts += round(600 / packet.time_base)
                packet.dts += round(600 / packet.time_base)
            packet.stream = stream
            output.mux(packet)
    return output_path


def start_fly_process(*arguments, **popen_options):
    command = [sys.executable, "-c", ENTRY_POINT_SCRIPT, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen_options)


def test_fly_replays_file_in_real_time(
    video_path, camera_states, simulated_field, tmp_path, monkeypatch
):
    disable_frame_dropping(monkeypatch.setattr)

    result = run_cli(app, video_path, "--log", tmp_path, "--json")

    *_, status = map(json.loads, result.stdout.splitlines())
    true_count = len(simulated_field.list_visible_tassels(camera_states))
    assert result.exit_code == 0
    assert " ".join(status) == "time_s count frames dropped fps lon_lat_deg is_logging"
    assert status["time_s"] >= (len(camera_states) - 1) / FPS  # load can only increase it
    assert status["frames"] + status["dropped"] == len(camera_states)
    assert status["count"] == pytest.approx(true_count, rel=0.05)
    assert "warning: Positions are unknown" in result.stderr


@pytest.mark.usefixtures("child_python_path")
def test_fly_closes_log_on_sigterm(video_path, tmp_path):
    frame_count = 6
    # The delay keeps the flight running until the signal arrives.
    source = copy_video_with_delayed_frames(video_path, tmp_path / "delayed.mp4", frame_count)
    log_directory = tmp_path / "log"

    with start_fly_process(source, "--log", log_directory, "--json") as process:
        for line in process.stdout:
            if json.loads(line)["frames"] == frame_count:
                break
        process.send_signal(signal.SIGTERM)
        final_status = json.loads(process.stdout.readlines()[-1])

    assert process.returncode == 0
    assert final_status["frames"] == frame_count
    assert list(log_directory.iterdir()) == [find_flight_log(log_directory)]
    assert count_field(log_directory).count == pytest.approx(final_status["count"], rel=0.03)


@pytest.mark.usefixtures("child_python_path")
def test_fly_continues_after_stdout_is_closed(video_path, camera_states, tmp_path):
    with start_fly_process(video_path, "--log", tmp_path, stderr=subprocess.STDOUT) as process:
        process.stdout.close()

    log_path = find_flight_log(tmp_path)
    assert read_last_status_time(log_path) > (len(camera_states) - 1) / FPS
    assert query_log(log_path, "SELECT max(frames) FROM statuses") == [(len(camera_states),)]


def test_systemd_unit_runs_with_documented_options(
    video_path, camera_states, tmp_path, monkeypatch
):
    repository_root = Path(__file__).parents[2]
    unit = configparser.ConfigParser()
    unit.read(repository_root / "deploy" / "tassel-fly.service")
    guide = (repository_root / "docs" / "jetson.md").read_text()
    options = re.search(r"OPTIONS=(.*)", guide)[1].replace("/dev/", f"{tmp_path}/missing/")
    command = Template(unit["Service"]["ExecStart"]).substitute(
        STATE_DIRECTORY=tmp_path, OPTIONS=options
    )
    monkeypatch.setenv("TASSEL_FLY_SOURCE", str(video_path))

    result = run_cli(app, *command.split()[1:])

    assert result.exit_code == 0
    assert "No MAVLink link" in result.stderr
    assert count_field(tmp_path).count
    # Any number of frames may be dropped here, but each is either processed or dropped.
    query = "SELECT max(frames + dropped) FROM statuses"
    assert query_log(find_flight_log(tmp_path), query) == [(len(camera_states),)]
