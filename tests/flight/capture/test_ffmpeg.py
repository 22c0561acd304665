"""Capture from a real RTSP server, and from a fake V4L2 driver."""

import signal
import threading
from contextlib import closing
from pathlib import Path

import av
import numpy as np
import pytest

from flight.helpers import IMAGE_SIZE_WH, deliver_state, wait_for_notice
from flight.timing import disable_frame_dropping
from simulators.flights import CameraState
from simulators.media import compile_library
from simulators.vehicle import GOP_SIZE, MEDIAMTX_PATH, RTSP_PASSWORD, RtspCamera, wait_until
from support import resize_image, run_python
from tassel_edge.field import count_field
from tassel_edge.flight import Flight
from tassel_edge.flight.capture import ffmpeg
from tassel_edge.flight.pipeline import capture_stage


@pytest.fixture
def rtsp_camera(tmp_path):
    if not MEDIAMTX_PATH:
        pytest.skip("mediamtx is not installed; `make test` installs it if micromamba is available")
    camera = RtspCamera(tmp_path)
    yield camera
    camera.stop()


@pytest.fixture
def expected_count(simulated_field, hover_state):
    return simulated_field.get_expected_count([hover_state])


def list_messages(notices, topic):
    return [notice.message for notice in notices if notice.topic == topic]


def test_rtsp_resumes_after_server_restart_with_new_resolution(
    rtsp_camera, hover_image, expected_count, detector, notices, tmp_path
):
    log_directory = tmp_path / "log"
    capture_times_s = {}  # by image size

    def record_capture_time(result):
        capture_times_s.setdefault(result.found.size_hw, []).append(result.captured_s)

    def measure_resumed_duration_s():
        times_s = capture_times_s.get((720, 960)) or [0]
        return times_s[-1] - times_s[0]

    rtsp_camera.start([hover_image])
    with Flight(
        rtsp_camera.url,
        log=log_directory,
        detector=detector,
        on_notice=notices.append,
        on_result=record_capture_time,
    ) as flight:
        wait_until(lambda: flight.status.count)
        rtsp_camera.stop()
        wait_for_notice(notices, "refused")
        rtsp_camera.start([resize_image(hover_image, 1.5)])
        # The tracker starts a new track after 0.5 s without a match.
        wait_until(lambda: measure_resumed_duration_s() > 0.6)

    result = count_field(log_directory)
    assert set(capture_times_s) == {(480, 640), (720, 960)}
    assert flight.status.count == expected_count
    assert result.count == expected_count
    assert [notice.is_fault for notice in notices if notice.topic == "video"][-2:] == [True, False]
    assert any("refused" in skip.reason for skip in result.skipped)
    assert RTSP_PASSWORD not in str(notices)
    assert RTSP_PASSWORD.encode() not in flight.log_path.read_bytes()


def test_rtsp_resumes_after_read_timeout(rtsp_camera, small_field, detector, notices, monkeypatch):
    # Load can only add timeouts, each of which is followed by another attempt.
    monkeypatch.setattr(ffmpeg, "OPEN_TIMEOUT_S", 1)
    monkeypatch.setattr(ffmpeg, "READ_TIMEOUT_S", 0.5)
    rtsp_camera.start([small_field.image_bgr])

    with Flight(rtsp_camera.url, detector=detector, on_notice=notices.append) as flight:
        wait_until(lambda: flight.status.frames)
        rtsp_camera.server.send_signal(signal.SIGSTOP)
        assert wait_for_notice(notices, "timed out").is_fault
        frame_count = flight.status.frames
        rtsp_camera.server.send_signal(signal.SIGCONT)
        wait_until(lambda: flight.status.frames > frame_count + 2)  # two may have been queued


def test_close_does_not_wait_for_suspended_rtsp_server(
    rtsp_camera, small_field, detector, monkeypatch
):
    """pipeline/test_thread_group.py checks the duration of the default join timeout."""
    monkeypatch.setattr("tassel_edge.flight.flight._JOIN_TIMEOUT_S", 0.1)
    read_rtsp_frames = ffmpeg.read_rtsp_frames
    read_finished = threading.Event()

    def read_frames_then_suspend_server(url):
        frames = read_rtsp_frames(url)
        try:
            yield next(filter(None, frames))
            rtsp_camera.server.send_signal(signal.SIGSTOP)
            for _ in frames:  # blocks in FFmpeg after the buffered frames
                pass
        finally:
            read_finished.set()

    monkeypatch.setattr(ffmpeg, "read_rtsp_frames", read_frames_then_suspend_server)
    rtsp_camera.start([small_field.image_bgr])

    with Flight(rtsp_camera.url, detector=detector) as flight:
        wait_until(lambda: flight.status.frames)

    assert not read_finished.is_set()
    rtsp_camera.stop()
    wait_until(read_finished.is_set)


def test_frozen_rtsp_video_is_reported_and_reopened_only_in_motion(
    rtsp_camera,
    small_field,
    mavlink_endpoint,
    autopilot,
    clock,
    fixed_scale_detector,
    notices,
    tmp_path,
    monkeypatch,
):
    hover_end_s = clock.monotonic() + 4
    read_rtsp_frames = ffmpeg.read_rtsp_frames
    flight_created = threading.Event()
    open_times_s = []
    hover_messages = []

    def read_frames_in_lockstep(url):
        """Advance the clock and the aircraft for each frame of the first connection."""
        open_times_s.append(clock.monotonic())
        wait_until(flight_created.is_set)
        with closing(read_rtsp_frames(url)) as frames:
            for frame in filter(None, frames):
                if len(open_times_s) == 1:
                    clock.advance(0.5)
                    autopilot.send_heartbeat()
                    east_m = 2 * max(0, clock.monotonic() - hover_end_s)
                    deliver_state(flight, autopilot, east_m, 0)
                if clock.monotonic() == hover_end_s:
                    hover_messages.extend(list_messages(notices, "count"))
                count = flight.status.frames
                yield frame._replace(time_s=clock.monotonic())
                wait_until(lambda count=count: flight.status.frames > count or flight.wait(0))

    monkeypatch.setattr(ffmpeg, "read_rtsp_frames", read_frames_in_lockstep)
    rtsp_camera.start([small_field.image_bgr])

    with Flight(
        rtsp_camera.url,
        log=tmp_path,
        mavlink=mavlink_endpoint.url,
        detector=fixed_scale_detector,
        on_notice=notices.append,
    ) as flight:
        flight_created.set()
        wait_until(lambda: len(open_times_s) > 1)

    frozen_message = "Not counting: the video is frozen."
    assert hover_messages == ["Counting."]
    assert list_messages(notices, "count")[1] == frozen_message
    assert len(open_times_s) == 2
    assert open_times_s[1] > hover_end_s
    assert frozen_message in [skip.reason for skip in count_field(flight.log_path).skipped]


def test_corrupt_rtsp_frames_add_no_tassels_or_area(
    rtsp_camera, hover_image, simulated_field, expected_count, detector, tmp_path, monkeypatch
):
    """Every second GOP is corrupt and shows other ground, which would increase the count."""
    disable_frame_dropping(monkeypatch.setattr)  # `dropped` then counts only corrupt frames
    other_image = simulated_field.render_image(CameraState(10, 3, size_wh=IMAGE_SIZE_WH))
    random_bytes = np.random.default_rng(70).bytes(900)

    def corrupt_second_keyframe(index, payload):
        loop_index, frame_index = divmod(index, 2 * GOP_SIZE)
        if frame_index != GOP_SIZE:
            return payload
        midpoint = len(payload) // 2
        if loop_index % 2 == 0:
            return payload[:midpoint]
        return payload[:midpoint] + random_bytes + payload[midpoint + len(random_bytes) :]

    rtsp_camera.start([hover_image, other_image], fps=60, modify_packet=corrupt_second_keyframe)
    with Flight(rtsp_camera.url, log=tmp_path / "log", detector=detector) as flight:
        # A partial GOP after connecting, then one GOP with each type of corruption.
        wait_until(lambda: flight.status.dropped >= 3 * GOP_SIZE)

    result = count_field(tmp_path / "log", altitude_m=12.5, fov_deg=24.75)
    assert flight.status.dropped >= 20
    assert flight.status.count == expected_count
    assert result.count == expected_count
    assert result.area_m2 == pytest.approx(640 * 480 * (0.17 / 31) ** 2, rel=0.02)


def test_rtsp_tolerates_malformed_sei_and_reports_truncated_frames(
    rtsp_camera, small_field, detector, notices, monkeypatch
):
    """Many cameras add a malformed SEI message to every frame, which does not affect the image."""
    monkeypatch.setattr(capture_stage, "READ_TIMEOUT_S", 0.2)
    malformed_sei = b"\0\0\0\1\6\5\x40truncated\x80"
    truncation_enabled = threading.Event()

    def modify_packet(_, payload):
        return malformed_sei + (payload[:2000] if truncation_enabled.is_set() else payload)

    rtsp_camera.start([small_field.image_bgr], modify_packet=modify_packet)
    with Flight(rtsp_camera.url, detector=detector, on_notice=notices.append) as flight:
        wait_until(lambda: flight.status.frames)
        notices.clear()
        truncation_enabled.set()
        assert wait_for_notice(notices, "corrupt").is_fault


def test_rtsp_reports_authentication_failure_without_password(
    rtsp_camera, small_field, detector, notices, capfd, caplog
):
    caplog.set_level("DEBUG", "tassel_edge")
    rtsp_camera.start([small_field.image_bgr])
    url = rtsp_camera.url.replace(RTSP_PASSWORD, "hunter2")

    with Flight(url, detector=detector, on_notice=notices.append):
        wait_for_notice(notices, "401")
        rtsp_camera.stop()  # mediamtx delays each response to a wrong password

    assert "hunter2" not in f"{notices}{capfd.readouterr()}{caplog.text}"


@pytest.mark.usefixtures("child_python_path")
def test_v4l2_device_is_reopened_after_read_timeout(
    hover_image, expected_count, tmp_path, monkeypatch
):
    driver_path = compile_library(Path(__file__).with_name("fake_v4l2_driver.c"), tmp_path)
    monkeypatch.setenv("LD_PRELOAD", str(driver_path))
    device_path = tmp_path / "video0"
    frame = av.VideoFrame.from_ndarray(hover_image, format="bgr24").reformat(format="yuyv422")
    device_path.write_bytes(bytes(frame.planes[0]))
    script = """if True:
        import sys
        from flight.timing import disable_frame_dropping, extend_timeouts
        from tassel_edge.flight import Flight
        from tassel_edge.flight.capture import ffmpeg, sources

        extend_timeouts()
        disable_frame_dropping()
        frames = sources.parse_source(sys.argv[1]).read_frames()
        first_frame = next(frames)
        frames.close()
        assert first_frame.image_bgr.any()  # it must not point into an unmapped buffer

        ffmpeg.READ_TIMEOUT_S = 0.2
        with Flight(sys.argv[1], on_notice=print) as flight:
            while flight.status.frames <= 10:  # the driver returns 10 frames after each open
                flight.wait(0.02)
        print(flight.status.frames, flight.status.count)
    """

    source = f"v4l2:{device_path}?video_size=640x480&input_format=yuyv422"
    output = run_python(script, source).stdout

    frame_count, tassel_count = map(int, output.split()[-2:])
    assert "No V4L2 video. The source timed out." in output
    assert frame_count > 10
    assert tassel_count == expected_count
