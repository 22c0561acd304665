"""The MAVLink connection over UDP, TCP and a pseudo-terminal, with pymavlink as its peer."""

import os
import pty
import socket
import threading
import tty
from contextlib import closing, suppress

import numpy as np
import pytest
from pymavlink import mavutil
from pymavlink.dialects.v20 import common as mavlink

from flight.helpers import deliver_state, process_frame
from flight.timing import EXTENDED_TIMEOUT_S
from simulators.flights import FIELD_PROJECTION
from simulators.vehicle import MavlinkSender, find_free_port, wait_until
from tassel_edge import SettingError
from tassel_edge.flight import Camera, Flight
from tassel_edge.flight.events import Notifier, Status
from tassel_edge.flight.mavlink import connection as connection_module
from tassel_edge.flight.mavlink.connection import MavlinkConnection
from tassel_edge.flight.mavlink.telemetry import Telemetry

STATUS = Status(
    time_s=1, count=99_999, frames=1, dropped=1, fps=30.1, lon_lat_deg=None, is_logging=True
)


@pytest.mark.parametrize(("name", "position_count"), [("flight", 846), ("no-fix", 90)])
def test_recorded_tlog_over_udp_matches_pymavlink_positions(
    name, position_count, real_data, mavlink_endpoint, clock
):
    tlog_path = real_data / "samples" / "mavlink" / f"{name}.tlog"
    telemetry = Telemetry()
    positions = telemetry.positions
    stop_event = threading.Event()
    connection = MavlinkConnection(
        mavlink_endpoint.url, 1, telemetry, lambda: STATUS, Notifier(print)
    )
    thread = threading.Thread(target=connection.run, args=(stop_event,))
    thread.start()
    connection.wait_for_open_attempt(EXTENDED_TIMEOUT_S)

    actual = []
    expected = []
    try:
        with closing(mavutil.mavlink_connection(str(tlog_path))) as tlog:
            for message in iter(tlog.recv_msg, None):
                previous_s = positions.latest_time_s
                mavlink_endpoint.write(bytes(message.get_msgbuf()))
                if message.get_type() != "GLOBAL_POSITION_INT":
                    continue
                wait_until(lambda previous_s=previous_s: positions.latest_time_s > previous_s)
                pose = telemetry.interpolate_pose(positions.latest_time_s, Camera())
                actual.append([*(pose.lon_lat_deg or (0, 0)), pose.height_m])
                expected.append([message.lon / 1e7, message.lat / 1e7, message.relative_alt / 1e3])
                clock.advance(0.002)
    finally:
        stop_event.set()
        thread.join()

    assert len(actual) == position_count
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)
    assert (telemetry.unix_offset_s is None) == (name == "no-fix")
    last_reply = wait_until(mavlink_endpoint.list_received_messages)[-1]
    assert last_reply.get_msgbuf()[0] == mavlink.PROTOCOL_MARKER_V1


def test_connection_identifies_as_onboard_computer_and_requests_rates_after_reboot(
    mavlink_endpoint, autopilot, clock, detector
):
    list_messages = mavlink_endpoint.list_received_messages

    def list_requested_ids():
        return [command.param1 for command in list_messages("COMMAND_LONG")]

    with Flight(mavlink=mavlink_endpoint.url, detector=detector) as flight:
        MavlinkSender(mavlink_endpoint.write, 3, 154, mavlink.MAV_TYPE_GIMBAL).send_heartbeat()
        autopilot.send_heartbeat()
        deliver_state(flight, autopilot, 0, 0)
        wait_until(lambda: len(list_requested_ids()) == 4)
        initial_ids = set(list_requested_ids())
        clock.advance(1)
        autopilot.boot_time_s = clock.monotonic() - 1
        autopilot.send_state(0, 0)
        wait_until(lambda: list_requested_ids().count(mavlink.MAVLINK_MSG_ID_ATTITUDE) == 2)

    senders = {(message.get_srcSystem(), message.get_srcComponent()) for message in list_messages()}
    heartbeats = {(message.type, message.autopilot) for message in list_messages("HEARTBEAT")}
    commands = {
        (message.command, message.target_system) for message in list_messages("COMMAND_LONG")
    }
    message_types = {message.get_type() for message in list_messages()}
    pose_ids = {mavlink.MAVLINK_MSG_ID_GLOBAL_POSITION_INT, mavlink.MAVLINK_MSG_ID_ATTITUDE}
    assert pose_ids < initial_ids
    assert senders == {(7, 191)}
    assert heartbeats == {(mavlink.MAV_TYPE_ONBOARD_CONTROLLER, mavlink.MAV_AUTOPILOT_INVALID)}
    assert commands == {(mavlink.MAV_CMD_SET_MESSAGE_INTERVAL, 7)}
    assert message_types == {"HEARTBEAT", "COMMAND_LONG", "NAMED_VALUE_FLOAT", "STATUSTEXT"}


def test_repeated_notices_and_reboots_stay_within_bandwidth_limit(clock, monkeypatch):
    duration_s = 60
    start_s = clock.monotonic()
    incoming_packets = []
    sent_packets = []
    stop_event = threading.Event()
    autopilot = MavlinkSender(incoming_packets.append)

    class FakeTransport:
        """Each read advances the clock and reports notices. Every second read is a reboot."""

        def read(self):
            clock.advance(0.05)
            elapsed_s = clock.monotonic() - start_s
            if elapsed_s > duration_s:
                stop_event.set()
            notifier.report_failure("log", "Logging has stopped.", "This detail is not sent.")
            if elapsed_s < 45:
                notifier.report_failure("video", f"{elapsed_s}{'x' * 99}")
            else:
                notifier.report_normal_status("video", "Video has recovered.")
            uptime_ms = 9001 if len(incoming_packets) % 2 else 1
            autopilot.mav.attitude_send(uptime_ms, 0, 0, 0, 0, 0, 0)
            return incoming_packets[-1]

        def write(self, packet):
            sent_packets.append(packet)

        def close(self):
            pass

    monkeypatch.setattr(connection_module, "create_transport_factory", lambda _: FakeTransport)
    notifier = Notifier(lambda notice: connection.queue_notice(notice))
    connection = MavlinkConnection("", 7, Telemetry(), lambda: STATUS, notifier)

    connection.run(stop_event)

    sent_bytes = b"".join(sent_packets)
    messages = mavlink.MAVLink(None).parse_buffer(sent_bytes)
    texts = {message.text for message in messages if message.get_type() == "STATUSTEXT"}
    assert texts > {
        "Tassels: 99999 at 30 FPS",
        "Tassels: Logging has stopped.",
        "Tassels: Video has recovered.",
    }
    assert 80 < len(sent_bytes) / duration_s < 300


@pytest.mark.parametrize(
    ("station_scheme", "flight_scheme", "socket_type"),
    [("udpin", "udpout", socket.SOCK_DGRAM), ("tcpin", "tcp", socket.SOCK_STREAM)],
    ids=["udp", "tcp"],
)
def test_pymavlink_ground_station_receives_count(
    station_scheme, flight_scheme, socket_type, small_field, clock, detector
):
    address = f"127.0.0.1:{find_free_port(socket_type)}"
    named_values = {}
    texts = []

    def receive_value(name):
        """Exchange messages, and return the latest value of `name`."""
        MavlinkSender(station.write).send_heartbeat()
        while message := station.recv_msg():
            if message.get_type() == "NAMED_VALUE_FLOAT":
                named_values[message.name] = message.value
            elif message.get_type() == "STATUSTEXT":
                texts.append(message.text)
        return named_values.get(name)

    with (
        closing(mavutil.mavlink_connection(f"{station_scheme}:{address}")) as station,
        Flight(mavlink=f"{flight_scheme}:{address}", detector=detector) as flight,
    ):
        wait_until(lambda: receive_value("TASSELS") == 0)
        for _ in range(2):
            clock.advance(0.25)
            process_frame(flight, small_field.image_bgr)
        wait_until(lambda: flight.status.count)
        clock.advance(0.5)  # the next heartbeat is now due
        wait_until(lambda: receive_value("TASSELS") and receive_value("TASSEL_FPS") and texts)

    assert named_values["TASSELS"] == flight.status.count
    assert flight.status.count == pytest.approx(len(small_field.boxes_px), rel=0.05)
    assert all(text.startswith("Tassels: ") for text in texts)


@pytest.fixture
def pseudo_terminal():
    """The (controller, device) file descriptors of a raw, non-blocking pseudo-terminal."""
    controller_fd, device_fd = pty.openpty()
    tty.setraw(device_fd)
    os.set_blocking(controller_fd, False)
    yield controller_fd, device_fd
    os.close(controller_fd)
    os.close(device_fd)


def test_connection_retries_until_serial_port_exists(
    pseudo_terminal, clock, detector, notices, tmp_path, monkeypatch
):
    monkeypatch.setattr(connection_module, "_RECONNECT_INTERVAL_S", 0.01)
    controller_fd, device_fd = pseudo_terminal
    device_path = tmp_path / "tty"
    autopilot = MavlinkSender(lambda packet: os.write(controller_fd, packet), clock=clock)
    received_bytes = bytearray()

    def send_state_and_get_position():
        with suppress(BlockingIOError):  # the buffer can fill before the flight opens the port
            autopilot.send_heartbeat()
            autopilot.send_state(3, 4)
        return flight.status.lon_lat_deg

    def read_received_bytes():
        with suppress(BlockingIOError):
            received_bytes.extend(os.read(controller_fd, 4096))
        return received_bytes

    with Flight(
        mavlink=f"{device_path},921600", detector=detector, on_notice=notices.append
    ) as flight:
        wait_until(lambda: notices)
        device_path.symlink_to(os.ttyname(device_fd))
        lon_lat_deg = wait_until(send_state_and_get_position)
        assert wait_until(lambda: b"TASSELS" in read_received_bytes())

    assert FIELD_PROJECTION(*lon_lat_deg) == pytest.approx((3, 4), abs=0.02)
    assert [notice.is_fault for notice in notices] == [True, False]


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"mavlink": "14550"}, "mavlink"),
        ({"mavlink": "tcp:127.0..1:5760"}, "mavlink"),
        ({"mavlink": "udpin:127.0.0.1:1", "system_id": 255}, "system_id"),
    ],
)
def test_flight_rejects_invalid_mavlink_options_before_creating_log(options, parameter, tmp_path):
    with pytest.raises(SettingError) as error:
        Flight(log=tmp_path, **options)

    assert error.value.parameters == (parameter,)
    assert not any(tmp_path.iterdir())
