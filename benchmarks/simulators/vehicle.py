"""A simulated autopilot and RTSP camera on the loopback interface."""

import itertools
import math
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
from pymavlink.dialects.v20 import common as mavlink

from simulators.flights import FIELD_PROJECTION

_VENV_MEDIAMTX_PATH = shutil.which("mediamtx", path=Path(sys.prefix, "mediamtx", "bin"))
MEDIAMTX_PATH = _VENV_MEDIAMTX_PATH or shutil.which("mediamtx")
RTSP_PASSWORD = "s3cr3t-w0rd"
GOP_SIZE = 10
_POLL_INTERVAL_S = 0.002
_INITIAL_UPTIME_S = 100
_DISABLED_SERVICES = ("rtmp", "hls", "webrtc", "srt", "api", "metrics", "pprof", "playback")


def wait_until(condition, timeout_s=120):
    """Poll `condition` and return its first true result. `timeout_s` only guards against hangs."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"{condition} was not true within timeout_s ({timeout_s}).")
        time.sleep(_POLL_INTERVAL_S)
    return result


def find_free_port(socket_type=socket.SOCK_DGRAM):
    with socket.socket(type=socket_type) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class MavlinkSender:
    """A MAVLink component that passes its encoded packets to `write`.

    `clock` provides `monotonic()`, from which the messages are timestamped.
    """

    def __init__(
        self,
        write,
        system_id=7,
        component_id=mavlink.MAV_COMP_ID_AUTOPILOT1,
        mav_type=mavlink.MAV_TYPE_QUADROTOR,
        *,
        clock=time,
    ):
        self.write = write
        self.mav = mavlink.MAVLink(self, system_id, component_id)
        self.boot_time_s = clock.monotonic() - _INITIAL_UPTIME_S
        self._mav_type = mav_type
        self._clock = clock

    def send_heartbeat(self):
        self.mav.heartbeat_send(
            self._mav_type, mavlink.MAV_AUTOPILOT_ARDUPILOTMEGA, 0, 0, mavlink.MAV_STATE_ACTIVE
        )

    def send_state(self, east_m, north_m, up_m=12.5, angles_deg=(0, 0, 0), time_s=None):
        """Send ATTITUDE, then GLOBAL_POSITION_INT. `angles_deg` is (yaw, pitch, roll)."""
        uptime_ms = self._get_uptime_ms(time_s)
        yaw, pitch, roll = map(math.radians, angles_deg)
        self.mav.attitude_send(uptime_ms, roll, pitch, yaw, 0, 0, 0)
        lon_deg, lat_deg = FIELD_PROJECTION(east_m, north_m, inverse=True)
        self.mav.global_position_int_send(
            uptime_ms,
            lat=round(1e7 * lat_deg),
            lon=round(1e7 * lon_deg),
            alt=312_000,
            relative_alt=round(1000 * up_m),
            vx=0,
            vy=0,
            vz=0,
            hdg=65535,  # unknown
        )

    def send_fix_type(self, fix_type):
        self.mav.gps_raw_int_send(0, fix_type, 0, 0, 0, 0, 0, 0, 0, 0)

    def send_system_time(self, unix_time_s):
        self.mav.system_time_send(round(unix_time_s * 1e6), self._get_uptime_ms())

    def _get_uptime_ms(self, time_s=None):
        if time_s is None:
            time_s = self._clock.monotonic()
        return round(1000 * (time_s - self.boot_time_s))


class FakeMavlinkEndpoint:
    """The UDP peer of a flight that listens on `url`."""

    def __init__(self):
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        self._socket.setblocking(False)
        self._flight_port = find_free_port()
        self.url = f"udpin:127.0.0.1:{self._flight_port}"
        self._codec = mavlink.MAVLink(None)
        self._received_messages = []

    def write(self, packet):
        self._socket.sendto(packet, ("127.0.0.1", self._flight_port))

    def list_received_messages(self, message_type=None):
        """Return the messages received so far, or only those of `message_type`."""
        with suppress(BlockingIOError):
            while True:
                self._received_messages += self._codec.parse_buffer(self._socket.recv(65535))
        return [
            message
            for message in self._received_messages
            if message_type is None or message.get_type() == message_type
        ]

    def close(self):
        self._socket.close()


class RtspCamera:
    """A mediamtx server, and a thread that publishes an H.264 clip to it in a loop.

    Attributes:
        url: The stream's URL, which contains RTSP_PASSWORD.
        server: The mediamtx process, or None if it is stopped.
    """

    def __init__(self, directory):
        self._port = find_free_port(socket.SOCK_STREAM)
        self.url = f"rtsp://pilot:{RTSP_PASSWORD}@127.0.0.1:{self._port}/camera"
        self.server = None
        self._publisher = None
        self._config_path = directory / "mediamtx.yml"
        config_lines = [
            f"rtspAddress: 127.0.0.1:{self._port}",
            "rtspTransports: [tcp]",
            "logLevel: error",
            # The defaults disconnect, or discard packets for, a client on an overloaded machine.
            "readTimeout: 120s",
            "writeTimeout: 120s",
            "writeQueueSize: 65536",
            *(f"{service}: false" for service in _DISABLED_SERVICES),
            "authInternalUsers:",
            "  - user: pilot",
            f"    pass: {RTSP_PASSWORD}",
            "    permissions: [{action: publish}, {action: read}]",
            "paths: {camera: {}}",
        ]
        self._config_path.write_text("\n".join(config_lines))

    def start(self, images, *, fps=30, modify_packet=None):
        """Start the server and the publisher, and return after the first packet is sent.

        Args:
            images: One BGR image per group of pictures (GOP). Each is repeated GOP_SIZE times.
            fps: The frame rate.
            modify_packet: Takes a frame's index in the endless stream and its encoded bytes, and
                returns the bytes to send.
        """
        self.server = subprocess.Popen(
            [MEDIAMTX_PATH, self._config_path], stdout=subprocess.DEVNULL
        )
        wait_until(self._is_listening)
        self._stop_event = threading.Event()
        self._first_packet_sent = threading.Event()
        self._publisher = threading.Thread(
            target=self._publish_clip, args=(images, fps, modify_packet)
        )
        self._publisher.start()
        wait_until(self._first_packet_sent.is_set)

    def stop(self):
        if self.server:
            self.server.kill()
            self.server.wait()
            self.server = None
        if self._publisher:
            self._stop_event.set()
            self._publisher.join()
            self._publisher = None

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    def _publish_clip(self, images, fps, modify_packet):
        with (
            suppress(av.FFmpegError),  # raised when the server is killed
            av.open(self.url, "w", "rtsp", {"rtsp_transport": "tcp"}) as container,
        ):
            # The clip is encoded once, so its bytes do not depend on when a client connects.
            stream, payloads = _encode_clip(container, images, fps)
            start_s = time.monotonic()
            timestamp_ms = -1
            for index, payload in enumerate(itertools.cycle(payloads)):
                if self._stop_event.wait(start_s + index / fps - time.monotonic()):
                    return
                timestamp_ms = max(timestamp_ms + 1, round(1000 * (time.monotonic() - start_s)))
                packet = av.Packet(modify_packet(index, payload) if modify_packet else payload)
                packet.stream = stream
                packet.time_base = Fraction(1, 1000)
                packet.pts = timestamp_ms
                packet.dts = timestamp_ms
                container.mux(packet)
                self._first_packet_sent.set()


def _encode_clip(container, images, fps):
    """Add an H.264 stream to `container`, and return it with the bytes of each encoded frame."""
    options = {"preset": "ultrafast", "tune": "zerolatency", "crf": "22", "g": str(GOP_SIZE)}
    stream = container.add_stream("h264", fps, options)
    stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
    stream.codec_context.thread_count = 1
    payloads = []
    for image in images:
        for _ in range(GOP_SIZE):
            frame = av.VideoFrame.from_ndarray(image, format="bgr24")
            payloads += map(bytes, stream.encode(frame))
    return stream, payloads
