"""`Flight` with pushed frames: counts, georeferencing, callbacks and process isolation."""

import threading
import time

import numpy as np
import pytest

from flight.helpers import (
    FLIGHT_UNIX_TIME_S,
    IMAGE_SIZE_WH,
    deliver_state,
    process_frame,
    process_frames,
)
from flight.timing import EXTENDED_TIMEOUT_S
from simulators.flights import (
    FIELD_PROJECTION,
    CameraState,
    SimulatedField,
    build_pose,
    plan_lawnmower_route,
    simulate_flight,
)
from simulators.vehicle import wait_until
from support import run_python
from tassel_edge import MediaError, SettingError, TasselError
from tassel_edge.datasets.render import render_field
from tassel_edge.field import count_field
from tassel_edge.flight import Camera, Flight
from tassel_edge.media.pose import Attitude, Lens

pytestmark = pytest.mark.usefixtures("clock")

FOV_DEG = 2 * np.degrees(np.arctan(np.hypot(*IMAGE_SIZE_WH) / 2 / CameraState.focal_px))


def compute_position_errors_m(lon_lat_deg, field):
    """Return the distance from each position to the nearest true tassel of `field`."""
    points_m = np.column_stack(FIELD_PROJECTION(*np.transpose(lon_lat_deg)))
    return np.linalg.norm(points_m[:, None] - field.tassels_m[:, :2], axis=-1).min(axis=1)


@pytest.fixture(scope="module")
def lawnmower_flight(simulated_field):
    route = plan_lawnmower_route(2.5, 2, 7, 3.5, 1.5)
    camera_states = simulate_flight(3, route, 0.5, period=30, size_wh=IMAGE_SIZE_WH)
    return camera_states, list(map(simulated_field.render_image, camera_states))


@pytest.fixture(scope="module")
def sparse_field():
    """Its tassels are too far apart for a misplaced one to match a neighbor."""
    return SimulatedField(5, 15, 6, tasselled=0.06)


@pytest.mark.parametrize("has_poses", [True, False])
def test_flight_counts_each_tassel_once(
    has_poses, lawnmower_flight, simulated_field, clock, detector, tmp_path
):
    camera_states, images = lawnmower_flight

    with Flight(log=tmp_path, detector=detector) as flight:
        for index, (state, image) in enumerate(zip(camera_states, images, strict=True)):
            clock.advance(0.1)
            buffer = image.copy()
            flight.push(buffer, pose=build_pose(state) if has_poses else None)
            buffer[:] = 0  # `push` must have copied it
            wait_until(lambda index=index: flight.status.frames > index)

    result = count_field(tmp_path)
    expected_count = simulated_field.get_expected_count(camera_states)
    assert flight.status.count == expected_count
    assert result.count == expected_count
    assert result.surveys[0].coordinate_system == ("map" if has_poses else "pixels")
    assert flight.status.dropped == 0
    assert flight.status.lon_lat_deg is None


@pytest.mark.parametrize(("mount", "camera_pitch_deg"), [("gimbal", -90), ("fixed", -105)])
def test_flight_georeferences_delayed_video_from_pitched_aircraft(
    mount,
    camera_pitch_deg,
    sparse_field,
    mavlink_endpoint,
    autopilot,
    clock,
    fixed_scale_detector,
    tmp_path,
):
    """The aircraft flies east at 5 m/s with a pitch of -15 degrees. The video delay is 0.3 s."""
    camera_states = [
        CameraState(5.5 + index / 2, 3, 90, camera_pitch_deg, size_wh=IMAGE_SIZE_WH)
        for index in range(12)
    ]
    results = []

    with Flight(
        log=tmp_path,
        mavlink=mavlink_endpoint.url,
        camera=Camera(fov_deg=FOV_DEG, mount=mount, delay_s=0.3),
        detector=fixed_scale_detector,
        on_result=results.append,
    ) as flight:
        autopilot.send_heartbeat()
        autopilot.send_system_time(FLIGHT_UNIX_TIME_S)
        for index in range(-6, len(camera_states)):
            # When frame `index` arrives, the aircraft is 1.5 m past the frame's position.
            deliver_state(flight, autopilot, 5.5 + index / 2 + 1.5, 3, angles_deg=(90, -15, 0))
            if index >= 0:
                process_frame(flight, sparse_field.render_image(camera_states[index]))
            clock.advance(0.1)

    result = count_field(tmp_path)
    records = result.iterate_tassel_records(result.surveys[0])
    logged_positions = [(record["lon"], record["lat"]) for record in records]
    live_positions = np.concatenate([frame_result.lon_lat_deg() for frame_result in results])
    true_count = len(sparse_field.list_visible_tassels(camera_states))
    assert len(results) == len(camera_states)
    assert len(logged_positions) == pytest.approx(true_count, abs=1)
    assert compute_position_errors_m(logged_positions, sparse_field).max() < 0.3
    assert compute_position_errors_m(live_positions, sparse_field).max() < 0.3
    assert result.get_summary()["date"] == "2027-07-15"


def test_results_use_measured_height_after_takeoff_from_lower_ground(
    simulated_field, clock, fixed_scale_detector
):
    camera_states = [CameraState(east_m, 3, size_wh=(400, 300)) for east_m in np.arange(2, 9, 0.25)]
    poses = [build_pose(state, altitude_m=17.5, accuracy_m=0.03) for state in camera_states]
    results = []

    with Flight(detector=fixed_scale_detector, on_result=results.append) as flight:
        process_frames(flight, clock, map(simulated_field.render_image, camera_states), poses)

    assert results[0].pose.height_m == 15
    assert results[-1].pose.height_m == pytest.approx(10, abs=0.4)


def test_flight_count_recovers_after_climb_with_wrong_altitude(simulated_field, clock, detector):
    """The first tassels are too large to detect, and the reported altitude is 6 m too low."""
    climb_states = [
        CameraState(3, 3, altitude_m=2.5 + height_m, size_wh=IMAGE_SIZE_WH)
        for height_m in np.geomspace(0.6, 10, 24)
    ]
    cruise_states = [
        CameraState(east_m, 3, size_wh=IMAGE_SIZE_WH) for east_m in np.arange(3, 6, 0.25)
    ]
    camera_states = climb_states + cruise_states
    poses = [build_pose(state, altitude_m=state.altitude_m - 6) for state in camera_states]

    with Flight(detector=detector) as flight:
        process_frames(flight, clock, map(simulated_field.render_image, camera_states), poses)

    # The bundled model overcounts this climb by 5 to 6%.
    true_count = len(simulated_field.list_visible_tassels(camera_states))
    assert 0.95 <= flight.status.count / true_count <= 1.1


def test_frozen_video_and_log_without_gps_do_not_distort_map(
    simulated_field, clock, fixed_scale_detector, tmp_path
):
    camera_states = [
        CameraState(east_m, 3, size_wh=IMAGE_SIZE_WH) for east_m in np.arange(3, 7.5, 0.25)
    ]
    freeze_index = 4
    images = list(map(simulated_field.render_image, camera_states[: freeze_index + 1]))
    images += [images[-1]] * (len(camera_states) - len(images))
    with Flight(log=tmp_path, detector=fixed_scale_detector) as flight:
        process_frames(flight, clock, images, map(build_pose, camera_states))
    # A ground test without GPS, which has more keyframes than the flight.
    bare_ground = render_field(3, size_hw=(160, 640), tasselled=0).image_bgr
    images = [bare_ground[:, left : left + 213] for left in range(0, 400, 40)]
    with Flight(log=tmp_path, detector=fixed_scale_detector) as flight:
        process_frames(flight, clock, images, [None] * len(images))

    result = count_field(tmp_path)
    last_view, _ = result.surveys[0].views[-1]
    last_east_m, _ = FIELD_PROJECTION(*last_view.observation.pose.lon_lat_deg)
    # The tracker can skip four frames in five, so it can detect the freeze four frames late.
    assert last_east_m < camera_states[freeze_index + 4].east_m + 0.01
    skipped_logs = [skip.source[:11] for skip in result.skipped if "georeference" in skip.reason]
    assert skipped_logs == ["flight-0002"]


def test_push_replaces_unprocessed_frame(small_field, detector):
    processed_widths = []
    resume = threading.Event()

    def record_width_and_block(result):
        processed_widths.append(result.found.size_hw[1])
        resume.wait(EXTENDED_TIMEOUT_S)

    with Flight(detector=detector, on_result=record_width_and_block) as flight:
        flight.push(small_field.image_bgr[:, :320])
        wait_until(lambda: processed_widths)
        for width in (352, 384, 416):
            flight.push(small_field.image_bgr[:, :width])
        resume.set()

    assert processed_widths == [320, 416]
    assert flight.status.frames == 2
    assert flight.status.dropped == 2


@pytest.mark.parametrize(
    ("pose_fields", "expected_text"),
    [
        ({"height_m": 120}, "too high"),
        ({"attitude": Attitude.of_body(0, 60, 0)}, "not looking down"),
        ({"attitude": Attitude.of_body(0, 25, 0), "lens": Lens.of_view(130)}, "not looking down"),
    ],
)
def test_flight_reports_excessive_height_or_tilt(pose_fields, expected_text, detector, notices):
    pose = build_pose(CameraState(0, 0), **pose_fields)

    with Flight(detector=detector, on_notice=notices.append) as flight:
        flight.push(np.full((600, 800, 3), 90, np.uint8), pose=pose)

    assert expected_text in notices[0].message


def test_flight_reports_blank_video(clock, fixed_scale_detector, notices):
    def push_frame_and_find_notices():
        clock.advance(0.5)
        process_frame(flight, np.zeros((96, 128, 3), np.uint8))
        return [notice for notice in notices if "the video is blank" in notice.message]

    with Flight(detector=fixed_scale_detector, on_notice=notices.append) as flight:
        assert wait_until(push_frame_and_find_notices)


@pytest.mark.parametrize(
    ("pose_fields", "is_georeferenced"),
    [
        ({"height_m": np.float32(12.5), "lon_lat_deg": np.array([-93.6, 42])}, True),
        ({"lon_lat_deg": (np.nan, np.nan)}, False),
        ({"lon_lat_deg": (0, 0), "height_m": np.inf}, False),
    ],
)
def test_push_accepts_numpy_values_and_placeholders_in_pose(
    pose_fields, is_georeferenced, small_field, detector, tmp_path
):
    with Flight(log=tmp_path, detector=detector) as flight:
        flight.push(small_field.image_bgr, pose=build_pose(CameraState(0, 0), **pose_fields))

    result = count_field(tmp_path)
    assert result.count == flight.status.count
    assert (result.surveys[0].coordinate_system == "map") == is_georeferenced


def test_flight_raises_argument_and_callback_errors_in_caller(small_field, detector):
    image_bgr = small_field.image_bgr

    with Flight(detector=detector, on_result=lambda _: 1 / 0) as flight:
        with pytest.raises(MediaError, match="float"):
            flight.push(image_bgr / 255)
        with pytest.raises(SettingError, match="monotonic"):
            flight.push(image_bgr, captured_s=time.time())
        flight.push(image_bgr)
        with pytest.raises(ZeroDivisionError):
            flight.wait(EXTENDED_TIMEOUT_S)
        with pytest.raises(TasselError, match="ended"):
            flight.push(image_bgr)

    assert len(detector.detect(image_bgr))  # the flight did not close the caller's detector


def test_close_from_callback_ends_flight(small_field, detector):
    with Flight(detector=detector, on_result=lambda _: flight.close()) as flight:
        flight.push(small_field.image_bgr)
        assert flight.wait(EXTENDED_TIMEOUT_S)

    assert flight.status.count


@pytest.mark.usefixtures("child_python_path")
def test_flight_does_not_modify_process_state(tmp_path):
    script = """if True:
        import glob, logging, os, signal, sys, threading, cv2
        from tassel_edge import Detector
        from tassel_edge.datasets.render import render_field

        def get_process_state():
            descriptors = filter(os.path.exists, glob.glob("/proc/self/fd/*"))
            return {
                "signal handlers": [signal.getsignal(number) for number in signal.valid_signals()],
                "OpenCV threads": cv2.getNumThreads(),
                "threads": threading.enumerate(),
                "switch interval": sys.getswitchinterval(),
                # pyproj keeps its database open.
                "files": {
                    path for path in map(os.readlink, descriptors) if not path.endswith("proj.db")
                },
                "environment": dict(os.environ),
                "log handlers": logging.root.handlers[:],
            }

        def reject_socket_creation(event, _):
            assert event != "socket.__new__"

        Detector().close()
        initial_state = get_process_state()
        sys.addaudithook(reject_socket_creation)
        from flight.timing import extend_timeouts
        from tassel_edge.flight import Flight
        extend_timeouts()
        with Flight(log=sys.argv[1]) as flight:
            flight.push(render_field(1, size_hw=(320, 320), tassel_px=31).image_bgr)
            assert get_process_state()["signal handlers"] == initial_state["signal handlers"]
        assert flight.status.count
        for name, value in get_process_state().items():
            assert value == initial_state[name], (name, value)
    """

    process = run_python(script, tmp_path)

    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
