import math
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

from support import corrupt_bytes
from tassel_edge import MediaError
from tassel_edge.media.dji_djmd import parse_djmd_packets
from tassel_edge.media.pose import Attitude, Pose
from telemetry_tracks import create_djmd_frame, encode_djmd_packets

RADIANS = {2: math.radians(-17.75), 3: math.radians(30.5)}
DEGREES = {2: -17.75, 3: 30.5}
HEIGHT = {1: np.float32(12_500)}


def parse_packets(payloads):
    return parse_djmd_packets(enumerate(payloads), Path("a.mp4"))


def parse_frame(frame, protocol="dvtm_wm265e.proto"):
    (cue,) = parse_packets(encode_djmd_packets([frame], protocol)).cues
    return cue.pose


@pytest.mark.parametrize(
    "model", ["wm265e", "wm261", "pm320", "wa345e", "Mini4_Pro", "Air3", "Air3s"]
)
def test_aircraft_has_position_height_and_gimbal_attitude(model):
    pose = parse_frame(create_djmd_frame(-93.6, 42, pitch_deg=-80), f"dvtm_{model}.proto")

    assert pose.lon_lat_deg == pytest.approx((-93.6, 42))
    assert pose.height_m == 12.5
    assert (pose.attitude.tilt_deg, pose.attitude.heading_deg) == pytest.approx((10, -30))


@pytest.mark.parametrize(
    ("model", "frame", "expected_height_m"),
    [
        ("wm265e", {3: {4: {1: {1: 1, **DEGREES}}}}, None),
        ("Mavic4", {3: {4: {1: DEGREES}, 5: HEIGHT}, 4: {3: {1: -900}}}, 12.5),
        ("Mini5Pro", {3: {4: {1: DEGREES}, 5: HEIGHT}}, None),
        ("AVATA2", {4: {3: {1: 15, 2: -40}, 4: {1: RADIANS}, 5: HEIGHT}}, 12.5),
        ("dji_neo", {4: {3: {1: 15, 2: -40}, 4: {1: RADIANS}}}, None),
        ("ac203", {4: {2: {1: {1: 1, **DEGREES}, 2: 312_000}}}, None),
    ],
)
def test_only_documented_fields_of_model_are_read(model, frame, expected_height_m):
    pose = parse_frame(frame, f"dvtm_{model}.proto")

    assert pose.lon_lat_deg == pytest.approx((30.5, -17.75))
    assert (pose.height_m, pose.attitude) == (expected_height_m, None)


@pytest.mark.parametrize("text", ["2027-07-15 10:20:30", "2027-07-15 10-20-30"])
def test_gps_time_is_read(text):
    assert parse_frame({3: {4: {6: {1: text}}}}).time == "2027-07-15T10:20:30"


@pytest.mark.parametrize("gps", [{}, {1: {}}, {1: RADIANS, 3: 1}, {1: {2: math.nan, 3: 0.5}}])
def test_position_is_none_without_valid_fix(gps):
    assert parse_frame({3: {4: gps, 5: {}}}) == Pose()


def test_omitted_field_is_zero():
    pose = parse_frame({3: {5: {2: 1}}, 4: {3: {3: 900}}})

    assert pose.height_m == 0
    assert pose.attitude == Attitude.of_gimbal(90, 0, 0)


def test_malformed_packet_is_skipped_with_warning():
    first, second, third = encode_djmd_packets([create_djmd_frame(-93.6, 42)] * 3)

    telemetry = parse_packets([first, second[:-3], third + bytes(4)])

    assert [cue.start_s for cue in telemetry.cues] == [0, 2]
    assert "1 malformed packet" in telemetry.warning


@pytest.mark.parametrize(
    "first_payload", [b"DEVC\0\1", *encode_djmd_packets([{}], "dbginfo_wm265e.proto")]
)
def test_other_data_track_is_not_read_beyond_first_packet(first_payload):
    payloads = iter([first_payload, b"second"])

    assert parse_packets(payloads).cues == []
    assert list(payloads) == [b"second"]


@settings(max_examples=200)
@given(corrupt_bytes(*encode_djmd_packets([create_djmd_frame(-93.6, 42)])))
def test_arbitrary_packet_gives_valid_pose_or_media_error(payload):
    with suppress(MediaError):
        pose = parse_packets([payload]).interpolate_pose(0, (1080, 1920))

        longitude, latitude = pose.lon_lat_deg or (0, 0)
        assert abs(longitude) <= 180
        assert abs(latitude) <= 90
        assert math.isfinite(pose.height_m or 0)
