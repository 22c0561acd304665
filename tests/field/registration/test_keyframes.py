"""Tracking and keyframe selection over a canopy that sways."""

import cv2
import numpy as np
import pytest

from simulators.flights import CameraState, build_pose, write_flight_video
from tassel_edge.field import count_field
from tassel_edge.field.registration.keyframes import KeyframeSelector
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.media.pose import Pose
from tassel_edge.media.video import VideoFrame

WIDTH, HEIGHT = 400, 300
SWAY_PX = 14  # 8 cm
FPS = 10
HOVER_STATE = CameraState(5, 3.5, size_wh=(WIDTH, HEIGHT))


@pytest.fixture(scope="module")
def render_frame(maize):
    canopy = maize.render_image(CameraState(5, 3.5, size_wh=(1200, 700)))
    y, x = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32)

    def render_frame(index, offset_px=0j, sway_px=SWAY_PX):
        """Return a frame of a canopy that two traveling waves displace."""
        canopy_x, canopy_y = x + 200 + float(offset_px.real), y + 200 + float(offset_px.imag)
        map_x = canopy_x + sway_px * np.sin(canopy_x / 50 + canopy_y / 80 + 0.6 * index)
        map_y = canopy_y + sway_px * np.sin(canopy_x / 70 - canopy_y / 60 + 0.45 * index)
        return cv2.remap(canopy, map_x, map_y, cv2.INTER_LINEAR)

    return render_frame


def select_keyframes(images, pose=None):
    """Return the keyframes at the live counter's latency, and the offset of the last frame."""
    selector = KeyframeSelector(max_latency_s=0.25)
    keyframes = []
    for index, image in enumerate(images):
        frame = VideoFrame(ImagePyramid.from_array(image), index / FPS)
        keyframes += selector.push(frame, pose or Pose())
    keyframes += selector.finish()
    return keyframes, selector.tracker.point.center - complex(WIDTH, HEIGHT) / 2


def test_hover_in_wind_keeps_count_and_area(render_frame, tmp_path):
    images = [render_frame(index) for index in range(40)]
    states = [HOVER_STATE] * len(images)

    still, swaying = (
        count_field(write_flight_video(tmp_path / "a.mp4", frames, states, gps_m=0, rate=FPS))
        for frames in (images[:1], images)
    )

    assert swaying.count == pytest.approx(still.count, abs=1)
    assert swaying.area_m2 == pytest.approx(still.area_m2, rel=0.03)
    assert swaying.skipped == []


@pytest.mark.parametrize(
    "path_px",
    [np.zeros(100), 80 * (np.exp(np.linspace(0, 4j * np.pi, 100)) - 1), np.linspace(0, 200, 100)],
    ids=["stationary", "circling", "creeping"],
)
def test_wind_does_not_accumulate_in_track(render_frame, path_px):
    keyframes, offset_px = select_keyframes(map(render_frame, range(100), path_px))

    assert abs(offset_px - path_px[-1]) < SWAY_PX + 0.05 * abs(path_px[-1])
    assert all(keyframe.previous_from_image is not None for keyframe in keyframes[1:])


def test_exposure_change_does_not_end_track(render_frame):
    images = (render_frame(index) // (1 + index // 10) for index in range(20))

    keyframes, _ = select_keyframes(images)

    assert len(keyframes) == 1


@pytest.mark.parametrize(("pose", "track_count"), [(build_pose(HOVER_STATE), 1), (None, 2)])
def test_stationary_gps_holds_track_when_canopy_is_unrecognizable(render_frame, pose, track_count):
    """A mirrored image stands for a canopy that downwash has rearranged."""
    image = render_frame(0)

    keyframes, _ = select_keyframes([image] * 32 + [image[::-1]] * 10, pose)

    assert len(keyframes) == track_count


def test_frozen_gps_does_not_stop_track(render_frame):
    path_px = np.r_[np.zeros(32), np.linspace(0, 300, 20)]
    images = (render_frame(0, offset_px) for offset_px in path_px)

    _, offset_px = select_keyframes(images, build_pose(HOVER_STATE))

    assert offset_px == pytest.approx(300, abs=3)


def test_focusing_during_hover_gives_sharp_keyframe(render_frame):
    sharp = render_frame(0)

    keyframes, _ = select_keyframes([cv2.blur(sharp, (5, 5))] * 5 + [sharp] * 5)

    assert len(keyframes) == 2
    assert np.array_equal(keyframes[1].frame.image_bgr, sharp)
