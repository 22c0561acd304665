"""Writers of videos with embedded telemetry, and an encoder of DJI's protobuf messages."""

import math
import struct
from fractions import Fraction

import av
import numpy as np

FRAME_RATE = 10
MILLISECOND = Fraction(1, 1000)


def encode_varint(value):
    value %= 2**64
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + encode_varint(value >> 7)


def encode_message(fields):
    """Serialize {field number: value}. A dict is a nested message, and a `float` is a double."""
    data = b""
    for number, value in fields.items():
        if isinstance(value, int):
            wire_type, payload = 0, encode_varint(value)
        elif isinstance(value, np.float32):
            wire_type, payload = 5, struct.pack("<f", value)
        elif isinstance(value, float):
            wire_type, payload = 1, struct.pack("<d", value)
        else:
            content = encode_message(value) if isinstance(value, dict) else value.encode()
            wire_type, payload = 2, encode_varint(len(content)) + content
        data += encode_varint(number << 3 | wire_type) + payload
    return data


def create_djmd_frame(lon_deg, lat_deg, height_m=12.5, pitch_deg=-90, yaw_deg=-30):
    """Return the fields of a Mavic 3 Enterprise's frame message."""
    gps = {1: {2: math.radians(lat_deg), 3: math.radians(lon_deg)}, 2: 312_000}
    return {
        3: {3: {1: 15, 2: -40, 3: 900}, 4: gps, 5: {1: np.float32(1000 * height_m)}},
        4: {3: {1: round(10 * pitch_deg), 3: round(10 * yaw_deg)}},
    }


def encode_djmd_packets(frames, protocol="dvtm_wm265e.proto"):
    """Return one packet per frame message. Only the first has the clip header."""
    header = encode_message({1: {1: {1: protocol, 10: "DJI"}}})
    first_packet, *other_packets = (encode_message({3: frame}) for frame in frames)
    return [header + first_packet, *other_packets]


def encode_mov_text(text, encoding="utf-8"):
    content = text.encode(encoding)
    return struct.pack(">H", len(content)) + content


def write_video_with_tracks(path, tracks, images_bgr=None, start_s=0, options=None):
    """Write an H.264 video and `tracks`, a list of (codec, one payload per frame).

    A "bin_data" track is written with the sample description `djmd`.
    """
    if images_bgr is None:
        images_bgr = [np.zeros((32, 32, 3), np.uint8)] * len(tracks[0][1])
    with av.open(str(path), "w", options=options or {}) as container:
        video = container.add_stream("h264", FRAME_RATE, {"crf": "18", "preset": "ultrafast"})
        video.codec_context.height, video.codec_context.width = images_bgr[0].shape[:2]
        streams = [
            (container.add_data_stream if codec == "bin_data" else container.add_mux_stream)(codec)
            for codec, _ in tracks
        ]
        for stream in streams:
            stream.time_base = MILLISECOND
        for index, image_bgr in enumerate(images_bgr):
            frame = av.VideoFrame.from_ndarray(image_bgr.copy(), format="bgr24")
            frame.pts = start_s * FRAME_RATE + index
            container.mux(video.encode(frame))
            for stream, (_, payloads) in zip(streams, tracks, strict=True):
                packet = av.Packet(payloads[index])
                packet.stream = stream
                packet.time_base = MILLISECOND
                packet.duration = 1000 // FRAME_RATE
                packet.pts = packet.dts = 1000 * start_s + index * packet.duration
                container.mux(packet)
        container.mux(video.encode())
    # FFmpeg's muxer labels every data track as GoPro's.
    path.write_bytes(path.read_bytes().replace(b"\x14gpmd", b"\x14djmd"))
    return path
