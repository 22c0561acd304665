"""Selection of one autopilot's messages, and the poses that are interpolated from them."""

import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pymavlink.dialects.v20 import common as mavlink

from flight.timing import ManualClock
from simulators.flights import FIELD_PROJECTION
from simulators.vehicle import MavlinkSender
from tassel_edge.flight import Camera
from tassel_edge.flight.events import Notifier
from tassel_edge.flight.mavlink.message_parser import MESSAGE_RATES_HZ, AutopilotMessageParser
from tassel_edge.flight.mavlink.telemetry import Telemetry


class Receiver:
    """An `AutopilotMessageParser` that receives its senders' packets on a manual clock."""

    def __init__(self, system_id=None, on_notice=lambda _: None):
        self.clock = ManualClock()
        self._telemetry = Telemetry()
        self.parser = AutopilotMessageParser(system_id, self._telemetry, Notifier(on_notice))
        self._codec = mavlink.MAVLink(None)
        self._codec.robust_parsing = True

    def create_sender(self, *identifiers):
        return MavlinkSender(self._receive_packet, *identifiers, clock=self.clock)

    def receive_positions(self, sender, *eastings_m, **options):
        """Receive one position from `sender` every 0.1 s."""
        for east_m in eastings_m:
            self.clock.advance(0.1)
            sender.send_state(east_m, 0, **options)

    def get_pose(self, age_s=0, **camera_options):
        time_s = self.clock.monotonic() - age_s
        return self._telemetry.interpolate_pose(time_s, Camera(**camera_options))

    def get_east_m(self, age_s=0):
        lon_lat_deg = self.get_pose(age_s).lon_lat_deg
        return None if lon_lat_deg is None else round(FIELD_PROJECTION(*lon_lat_deg)[0], 1)

    def _receive_packet(self, packet):
        for message in self._codec.parse_buffer(packet) or ():
            self.parser.handle_message(message, self.clock.monotonic())


def test_parser_uses_only_first_aircraft_autopilot(notices):
    receiver = Receiver(on_notice=notices.append)
    gimbal = receiver.create_sender(3, 154, mavlink.MAV_TYPE_GIMBAL)
    antenna_tracker = receiver.create_sender(2, 1, mavlink.MAV_TYPE_ANTENNA_TRACKER)
    ground_station = receiver.create_sender(255)
    autopilot = receiver.create_sender(7)
    other_autopilot = receiver.create_sender(8)
    onboard_camera = receiver.create_sender(7, 100)
    for sender in (gimbal, antenna_tracker, ground_station, autopilot, other_autopilot):
        sender.send_heartbeat()

    receiver.receive_positions(autopilot, 1, 2)
    for sender in (gimbal, antenna_tracker, other_autopilot, onboard_camera):
        receiver.receive_positions(sender, 500)
    receiver.receive_positions(autopilot, 7)

    assert receiver.parser.system_id == 7
    assert [receiver.get_east_m(age_s) for age_s in (0.55, 0.25, 0)] == [1.5, 4.5, 7]
    assert [notice.topic for notice in notices] == ["vehicle"]


def test_explicit_system_id_overrides_first_heartbeat():
    receiver = Receiver(system_id=8)
    other_autopilot = receiver.create_sender(7)
    other_autopilot.send_heartbeat()

    receiver.receive_positions(other_autopilot, 1, 2)
    assert receiver.get_east_m() is None
    receiver.receive_positions(receiver.create_sender(8), 3, 4)
    assert receiver.get_east_m() == 4


def test_position_is_unknown_if_stale_delayed_or_without_fix():
    receiver = Receiver(system_id=7)
    autopilot = receiver.create_sender()
    receiver.receive_positions(autopilot, 1, 2)
    assert receiver.get_east_m(age_s=-0.3) == 5
    assert receiver.get_east_m(age_s=-1) is None

    receiver.clock.advance(2)
    autopilot.send_state(3, 0, time_s=receiver.clock.monotonic() - 1.9)  # delayed in a buffer
    assert receiver.get_east_m() is None

    autopilot.send_fix_type(mavlink.GPS_FIX_TYPE_NO_FIX)
    receiver.receive_positions(autopilot, 4, 5)
    assert receiver.get_east_m() is None
    assert receiver.get_pose().height_m == 12.5

    autopilot.send_fix_type(mavlink.GPS_FIX_TYPE_RTK_FIXED)
    receiver.receive_positions(autopilot, 6, 7)
    assert receiver.get_east_m() == 7
    assert receiver.get_pose().accuracy_m == 0.05


def test_latency_jitter_does_not_shift_positions():
    receiver = Receiver(system_id=7)
    autopilot = receiver.create_sender()
    start_s = receiver.clock.monotonic()

    for index, latency_s in enumerate([0, 0.09, 0.01, 0.08, 0.09]):
        sample_time_s = start_s + index / 10
        receiver.clock.advance(sample_time_s + latency_s - receiver.clock.monotonic())
        autopilot.send_state(index, 0, time_s=sample_time_s)

    assert receiver.get_east_m(age_s=0.09 + 0.15) == pytest.approx(2.5, abs=0.11)


def test_yaw_interpolation_wraps_at_180_degrees():
    receiver = Receiver(system_id=7)
    autopilot = receiver.create_sender()
    receiver.receive_positions(autopilot, 0, angles_deg=(178, 0, 0))
    receiver.receive_positions(autopilot, 0, angles_deg=(-176, 0, 0))

    assert receiver.get_pose(age_s=0.05).attitude.heading_deg == pytest.approx(-179, abs=0.1)


MESSAGE_IDS = st.sampled_from([mavlink.MAVLINK_MSG_ID_HEARTBEAT, *sorted(MESSAGE_RATES_HZ)])


@settings(suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(st.tuples(MESSAGE_IDS, st.binary(min_size=60, max_size=60))))
def test_arbitrary_payloads_give_valid_pose(messages):
    receiver = Receiver(system_id=7)
    autopilot = receiver.create_sender()
    for message_id, payload in messages:
        receiver.clock.advance(0.1)
        message_class = mavlink.mavlink_map[message_id]
        values = message_class.unpacker.unpack(payload[: message_class.unpacker.size])
        autopilot.mav.send(message_class(*(values[index] for index in message_class.orders)))

        pose = receiver.get_pose(fov_deg=80)
        lon_deg, lat_deg = pose.lon_lat_deg or (0, 0)
        assert math.isfinite(sum([lon_deg, lat_deg, pose.height_m or 0, *pose.attitude.down]))
        assert abs(lat_deg) <= 90
