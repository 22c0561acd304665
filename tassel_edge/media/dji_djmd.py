"""A parser for `djmd`, the data track in which DJI cameras store one protobuf message per frame.

The field numbers of each model are those in ExifTool 13.54's table of DJI protobuf tags. Those
inside a position, altitude or gimbal message are common to all models (`dvtm_library.proto`).
"""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tassel_edge.errors import MediaError
from tassel_edge.formatting import format_count
from tassel_edge.media.pose import Attitude, Pose, validate_height, validate_position
from tassel_edge.media.protobuf import Message, ProtobufError
from tassel_edge.media.telemetry import Cue, Telemetry, create_gimbal_attitude, parse_timestamp

_FRAME_FIELD = 3
_GPS_STATUS_INVALID = 1
_COORDINATE_UNIT_DEGREES = 1
_MAX_PROTOCOL_LENGTH = 32


class _Layout(NamedTuple):
    """The paths of field numbers in a frame message. None means that the model has no such field.

    Attributes:
        gps: The path of the position and the GPS time.
        height: The path of the altitude relative to the takeoff point.
        gimbal: The path of the gimbal's Euler angles.
        is_always_degrees: Whether the position is in degrees regardless of its unit field.
    """

    gps: tuple[int, ...] | None = None
    height: tuple[int, ...] | None = None
    gimbal: tuple[int, ...] | None = None
    is_always_degrees: bool = False


_GIMBAL_AIRCRAFT = _Layout(gps=(3, 4), height=(3, 5), gimbal=(4, 3))
_ACTION_CAMERA = _Layout(gps=(4, 2))
_LAYOUTS = {
    "dvtm_wm265e.proto": _GIMBAL_AIRCRAFT,  # Mavic 3 Enterprise
    "dvtm_wm261.proto": _GIMBAL_AIRCRAFT,  # Mavic 3 Pro
    "dvtm_pm320.proto": _GIMBAL_AIRCRAFT,  # Matrice 30
    "dvtm_wa345e.proto": _GIMBAL_AIRCRAFT,  # Matrice 4E
    "dvtm_Mini4_Pro.proto": _GIMBAL_AIRCRAFT,
    "dvtm_Air3.proto": _GIMBAL_AIRCRAFT,
    "dvtm_Air3s.proto": _GIMBAL_AIRCRAFT,
    "dvtm_Mavic4.proto": _Layout(gps=(3, 4), height=(3, 5), is_always_degrees=True),
    "dvtm_Mini5Pro.proto": _Layout(gps=(3, 4), is_always_degrees=True),
    "dvtm_AVATA2.proto": _Layout(gps=(4, 4), height=(4, 5)),
    "dvtm_dji_neo.proto": _Layout(gps=(4, 4)),
    "dvtm_ac203.proto": _ACTION_CAMERA,  # Osmo Action 4
    "dvtm_ac204.proto": _ACTION_CAMERA,  # Osmo Action 5
    "dvtm_ac206.proto": _ACTION_CAMERA,  # Osmo Action 6
    "dvtm_oq101.proto": _ACTION_CAMERA,  # Osmo 360
    "dvtm_PP-101.proto": _Layout(),  # Osmo Pocket 3
}


def parse_djmd_packets(packets: Iterator[tuple[float, bytes]], path: Path) -> Telemetry:
    """Parse a data track. If it is not `djmd`, consume only one packet and return no cues.

    Args:
        packets: The time in seconds and the payload of each packet.
        path: The video file, for messages.

    Raises:
        MediaError: The field numbers of the track's protocol are unknown.
    """
    first_packet = next(packets, (0, b""))
    protocol = _read_protocol(first_packet[1])
    if not protocol.startswith("dvtm_"):
        return Telemetry([])
    layout = _LAYOUTS.get(protocol)
    if layout is None:
        raise MediaError(
            f"the djmd telemetry track has the unsupported protocol {protocol!r}, so it is "
            "ignored. Record with video subtitles enabled, and keep the SRT file with the video.",
            path=path,
        )

    cues = []
    malformed_count = 0
    for time_s, payload in itertools.chain([first_packet], packets):
        try:
            frame = Message(payload).get_message(_FRAME_FIELD)
            if frame is not None:
                cues.append(Cue(time_s, _parse_frame(frame, layout)))
        except ProtobufError:
            malformed_count += 1
    warning = None
    if malformed_count:
        warning = (
            f"The djmd telemetry track of {path.name} is read without "
            f"{format_count(malformed_count, 'malformed packet')}."
        )
    return Telemetry(sorted(cues, key=lambda cue: cue.start_s), warning)


def _read_protocol(payload: bytes) -> str:
    """Return the name of the schema file in the clip header, or "" if there is no header."""
    try:
        header = Message(payload).get_message(1, 1)
        return header.get_string(1)[:_MAX_PROTOCOL_LENGTH].rstrip("\0") if header else ""
    except ProtobufError:
        return ""


def _parse_frame(frame: Message, layout: _Layout) -> Pose:
    gps, height, gimbal = (
        frame.get_message(*numbers) if numbers else None
        for numbers in (layout.gps, layout.height, layout.gimbal)
    )
    gps_time = gps.get_message(6) if gps else None
    return Pose(
        lon_lat_deg=_parse_position(gps, layout.is_always_degrees) if gps else None,
        height_m=_parse_height(height) if height else None,
        attitude=_parse_attitude(gimbal) if gimbal else None,
        time=parse_timestamp(gps_time.get_string(1)) if gps_time else None,
    )


def _parse_position(gps: Message, is_always_degrees: bool) -> tuple[float, float] | None:
    coordinates = gps.get_message(1)
    if coordinates is None or gps.get_number(3) == _GPS_STATUS_INVALID:
        return None
    unit, latitude, longitude = map(coordinates.get_number, (1, 2, 3))
    if is_always_degrees or unit == _COORDINATE_UNIT_DEGREES:
        return validate_position(longitude, latitude)
    return validate_position(math.degrees(longitude), math.degrees(latitude))


def _parse_height(height: Message) -> float | None:
    height_mm, is_valid = map(height.get_number, (1, 2))
    # Not every model is known to set the validity flag, so it is required only for the value 0.
    return validate_height(height_mm / 1000) if height_mm or is_valid else None


def _parse_attitude(gimbal: Message) -> Attitude | None:
    pitch_deg, roll_deg, yaw_deg = (gimbal.get_number(number) / 10 for number in (1, 2, 3))
    return create_gimbal_attitude(pitch_deg, roll_deg, yaw_deg)
