"""Photos and videos in uncommon formats."""

import cv2
import numpy as np
import pytest

from simulators.flights import FIELD_PROJECTION, simulate_flight
from support import write_resizing_video, write_rotated_video, write_video
from tassel_edge.field import count_field
from telemetry_tracks import create_djmd_frame, encode_djmd_packets, write_video_with_tracks


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_12_bit_photo_matches_8_bit_count(crop_bgr, expected_crop_count, tmp_path, name):
    cv2.imwrite(str(tmp_path / name), np.rint(crop_bgr * (4095 / 255)).astype(np.uint16))

    assert count_field(tmp_path, tmp_path / "out").count == expected_crop_count


def test_single_pixel_image_counts_zero(crop_bgr, write_mosaic, tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), crop_bgr[:1, :1])

    for source in (tmp_path / "a.png", write_mosaic(crop_bgr[:1, :1])):
        assert count_field(source, tmp_path / "out").count == 0


@pytest.mark.parametrize("variant", ["rotated", "resized", "raw-h264", "10-bit", "odd-size"])
def test_stationary_video_counts_each_tassel_once(crop_bgr, expected_crop_count, tmp_path, variant):
    frames = [crop_bgr] * 3
    upscaled = cv2.resize(crop_bgr, None, fx=1.5, fy=1.5, interpolation=cv2.INTER_CUBIC)
    path = tmp_path / "a.mp4"
    video_writers = {
        "rotated": lambda: write_rotated_video(path, frames, [0, 0.1, 2]),
        "resized": lambda: write_resizing_video(tmp_path / "a.ts", frames, [upscaled] * 3),
        "raw-h264": lambda: write_video(tmp_path / "a.h264", frames),
        "10-bit": lambda: write_video(path, frames, pixels="yuv420p10le"),
        "odd-size": lambda: write_video(path, [crop_bgr[1:, 1:]] * 3, pixels="yuv444p"),
    }

    result = count_field(video_writers[variant](), tmp_path / "out")

    assert result.count == expected_crop_count
    assert not any(skipped.is_failure for skipped in result.skipped)


def test_video_is_georeferenced_from_embedded_telemetry(maize, tmp_path):
    shots = simulate_flight(3, [(2.5, 3), (3.5, 3)], 0.25, period=60, size_wh=(400, 300))
    frames = [
        create_djmd_frame(
            *FIELD_PROJECTION(shot.east_m, shot.north_m, inverse=True),
            height_m=shot.altitude_m,
            yaw_deg=shot.yaw_deg,
        )
        for shot in shots
    ]
    track = ("bin_data", encode_djmd_packets(frames))
    path = write_video_with_tracks(tmp_path / "a.mp4", [track], [*map(maize.render_image, shots)])

    result = count_field(path, fov_deg=np.degrees(2 * np.arctan(250 / shots[0].focal_px)))

    assert result.surveys[0].coordinate_system == "map"
    assert result.count == maize.get_expected_count(shots)
    records = result.iterate_tassel_records(result.surveys[0])
    positions = [(record["lon"], record["lat"]) for record in records]
    assert FIELD_PROJECTION(*np.mean(positions, axis=0)) == pytest.approx((3, 3), abs=0.5)
