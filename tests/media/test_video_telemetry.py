import re
from pathlib import Path

import numpy as np
import pytest

from support import write_video
from tassel_edge.media import video_tracks
from tassel_edge.media.pose import Pose
from tassel_edge.media.video_telemetry import find_srt_sidecar, read_video_telemetry
from telemetry_tracks import (
    create_djmd_frame,
    encode_djmd_packets,
    encode_mov_text,
    write_video_with_tracks,
)

SIZE_HW = (1080, 1920)
POSITIONS = [(10.5, 45.25), (10.75, 45.5), (11.0, 45.75)]
SUBTITLES = [
    f"F/2.8, RTK ({lon}, {lat}, 20), D 2.2m,\nH 12.50m, G.PRY (-90.0°, 0.0°, -30.0°)"
    for lon, lat in POSITIONS
]
MOV_TEXT_PACKETS = [encode_mov_text(text) for text in SUBTITLES]
DJMD_FRAMES = [create_djmd_frame(*position) for position in POSITIONS]
DJMD_TRACK = ("bin_data", encode_djmd_packets(DJMD_FRAMES))
UNKNOWN_TRACK = ("bin_data", encode_djmd_packets(DJMD_FRAMES, "dvtm_xy999.proto"))
SIDECAR_TEXT = "[focal_len: 24.00] [latitude: 42.5] [longitude: -93.5] [rel_alt: 0.000]"
PROCESS_IO_PATH = Path("/proc/self/io")


def write_sidecar(path, text=SIDECAR_TEXT):
    path.write_text(f"1\n00:00:00,000 --> 00:00:01,000\n{text}\n")
    return path


def get_read_byte_count():
    return int(re.search(r"rchar: (\d+)", PROCESS_IO_PATH.read_text())[1])


@pytest.mark.parametrize("start_s", [0, 7])
@pytest.mark.parametrize(
    ("name", "track"),
    [
        ("a.mp4", ("mov_text", MOV_TEXT_PACKETS)),
        ("a.mov", ("mov_text", MOV_TEXT_PACKETS)),
        ("a.mp4", ("mov_text", [packet + b"\0\0\0\x0astyl\0\0" for packet in MOV_TEXT_PACKETS])),
        ("a.mp4", ("mov_text", [encode_mov_text(f"\ufeff{s}", "utf-16-be") for s in SUBTITLES])),
        ("a.mov", ("mov_text", [text.encode() for text in SUBTITLES])),
        ("a.mkv", ("subrip", [text.encode() for text in SUBTITLES])),
        ("a.mkv", ("ass", [text.replace("\n", "\\N").encode() for text in SUBTITLES])),
        ("a.mp4", DJMD_TRACK),
    ],
    ids=["mp4", "mov", "styled", "utf-16", "no-length", "subrip", "ass", "djmd"],
)
def test_pose_is_read_from_embedded_track(tmp_path, name, track, start_s):
    path = write_video_with_tracks(tmp_path / name, [track], start_s=start_s)

    telemetry = read_video_telemetry(path)

    pose = telemetry.interpolate_pose(0.05, SIZE_HW)
    assert pose.lon_lat_deg == pytest.approx((10.625, 45.375))
    assert pose.height_m == 12.5
    assert (pose.attitude.tilt_deg, pose.attitude.heading_deg) == pytest.approx((0, -30), abs=1e-4)
    assert telemetry.warnings == ()


def test_video_without_telemetry_has_empty_pose(tmp_path):
    path = write_video(tmp_path / "a.mp4", [np.zeros((32, 32, 3), np.uint8)])

    telemetry = read_video_telemetry(path)

    assert (telemetry.interpolate_pose(0, SIZE_HW), telemetry.warnings) == (Pose(), ())


def test_tracks_without_telemetry_are_skipped(tmp_path):
    tracks = [("mov_text", [encode_mov_text("Plot 7")] * 3), ("bin_data", [b"DEVC"] * 3)]
    path = write_video_with_tracks(tmp_path / "a.mp4", [*tracks, DJMD_TRACK])

    telemetry = read_video_telemetry(path)

    assert telemetry.interpolate_pose(0, SIZE_HW).lon_lat_deg == pytest.approx(POSITIONS[0])
    assert telemetry.warnings == ()


def test_sidecar_has_precedence_and_track_supplies_missing_fields(tmp_path):
    path = write_video_with_tracks(tmp_path / "a.mp4", [DJMD_TRACK])
    write_sidecar(tmp_path / "a.srt")

    pose = read_video_telemetry(path).interpolate_pose(0, SIZE_HW)

    assert (pose.lon_lat_deg, pose.height_m) == ((-93.5, 42.5), 0)
    assert pose.lens is not None
    assert pose.attitude.heading_deg == pytest.approx(-30)


def test_track_replaces_unreadable_sidecar_with_warning(tmp_path):
    path = write_video_with_tracks(tmp_path / "a.mp4", [DJMD_TRACK])
    (tmp_path / "a.SRT").touch()

    telemetry = read_video_telemetry(path)

    assert telemetry.interpolate_pose(0, SIZE_HW).lon_lat_deg == pytest.approx(POSITIONS[0])
    (warning,) = telemetry.warnings
    assert "a.SRT" in warning


def test_unknown_protocol_produces_warning_until_sidecar_is_added(tmp_path):
    path = write_video_with_tracks(tmp_path / "a.mp4", [UNKNOWN_TRACK])

    telemetry = read_video_telemetry(path)

    assert telemetry.interpolate_pose(0, SIZE_HW) == Pose()
    (warning,) = telemetry.warnings
    assert "dvtm_xy999.proto" in warning
    write_sidecar(tmp_path / "a.SRT")
    assert read_video_telemetry(path).warnings == ()


@pytest.mark.parametrize("name", ["DJI_1.SRT", "DJI_1.srt", "DJI_1.Srt", "dji_1.srt"])
def test_find_srt_sidecar_ignores_letter_case(tmp_path, name):
    (tmp_path / "DJI_1.MP4").touch()
    write_sidecar(tmp_path / "DJI_10.SRT")
    expected = write_sidecar(tmp_path / name)

    assert find_srt_sidecar(tmp_path / "DJI_1.MP4") == expected


def test_find_srt_sidecar_excludes_sidecar_of_other_video(tmp_path):
    for name in ("a.mp4", "A.mp4", "A.srt"):
        (tmp_path / name).touch()
    if len(list(tmp_path.iterdir())) < 3:
        pytest.skip("requires a case-sensitive file system")

    assert find_srt_sidecar(tmp_path / "a.mp4") is None


def test_truncated_video_keeps_complete_packets(tmp_path):
    options = {"movflags": "faststart"}
    path = write_video_with_tracks(tmp_path / "a.mp4", [DJMD_TRACK], options=options)
    content = path.read_bytes()
    path.write_bytes(content[: content.rindex(DJMD_TRACK[1][-1]) + 20])

    (source,) = read_video_telemetry(path).sources

    assert [cue.start_s for cue in source.cues] == [0, 0.1]


@pytest.mark.parametrize(("limit", "value"), [("MAX_CUE_COUNT", 2), ("MAX_TELEMETRY_MB", 1e-4)])
def test_oversized_track_is_ignored_with_warning(tmp_path, monkeypatch, limit, value):
    path = write_video_with_tracks(tmp_path / "a.mp4", [DJMD_TRACK])
    monkeypatch.setattr(video_tracks, limit, value)

    telemetry = read_video_telemetry(path)

    assert telemetry.sources == ()
    assert "exceeds the limit" in telemetry.warnings[0]


@pytest.mark.skipif(not PROCESS_IO_PATH.exists(), reason="requires Linux's I/O accounting")
def test_video_packets_of_mp4_are_not_read(tmp_path):
    frame_count = 30
    noise = np.random.default_rng(0).integers(0, 256, (2, 720, 960, 3), np.uint8)
    track = ("bin_data", encode_djmd_packets(DJMD_FRAMES[:1] * frame_count))
    path = write_video_with_tracks(tmp_path / "a.mp4", [track], [*noise] * (frame_count // 2))
    initial_byte_count = get_read_byte_count()

    (source,) = read_video_telemetry(path).sources

    assert len(source.cues) == frame_count
    assert get_read_byte_count() - initial_byte_count < path.stat().st_size / 3
