"""Extraction of one autopilot's telemetry from the messages on a MAVLink link."""

import logging
import math
from collections import Counter, defaultdict
from typing import Any

from pymavlink.dialects.v20 import common as mavlink

from tassel_edge.flight.clock_sync import ClockOffsetEstimator
from tassel_edge.flight.events import Notifier
from tassel_edge.flight.mavlink.telemetry import Telemetry
from tassel_edge.media.pose import GPS_ACCURACY_M, validate_position

MESSAGE_RATES_HZ = {
    mavlink.MAVLINK_MSG_ID_GLOBAL_POSITION_INT: 10,
    mavlink.MAVLINK_MSG_ID_ATTITUDE: 20,
    mavlink.MAVLINK_MSG_ID_GPS_RAW_INT: 1,
    mavlink.MAVLINK_MSG_ID_SYSTEM_TIME: 1,
}
GROUND_STATION_SYSTEM_ID = 255

_LOGGER = logging.getLogger(__name__)
# Some of these run autopilot firmware, so their heartbeats have a valid `autopilot` field.
_NON_AIRCRAFT_TYPES = {
    mavlink.MAV_TYPE_ADSB,
    mavlink.MAV_TYPE_ANTENNA_TRACKER,
    mavlink.MAV_TYPE_CAMERA,
    mavlink.MAV_TYPE_GCS,
    mavlink.MAV_TYPE_GIMBAL,
    mavlink.MAV_TYPE_ONBOARD_CONTROLLER,
}
_RTK_ACCURACIES_M = {mavlink.GPS_FIX_TYPE_RTK_FLOAT: 0.5, mavlink.GPS_FIX_TYPE_RTK_FIXED: 0.05}
_REBOOT_THRESHOLD_S = 2  # a larger backward step of `time_boot_ms` indicates a reboot
_MESSAGE_TIMEOUT_S = 3
_MIN_UNIX_TIME_S = 1.1e9  # an earlier time comes from a clock that GPS has not set
_MAX_UNIX_TIME_S = 1.1e10


class AutopilotMessageParser:
    """Updates `telemetry` from the messages of one vehicle's autopilot, and ignores all others.

    Attributes:
        system_id: The vehicle's system ID. If None, the first aircraft heartbeat sets it.
        is_mavlink1: Whether the autopilot's latest message used MAVLink 1.
        boot_count: The number of detected boots and reconnections. A boot resets the autopilot's
            message rates, so they must be requested again.
    """

    def __init__(self, system_id: int | None, telemetry: Telemetry, notifier: Notifier) -> None:
        self.system_id = system_id
        self.is_mavlink1 = False
        self.boot_count = 0
        self._telemetry = telemetry
        self._notifier = notifier
        self._message_counts: Counter[int] = Counter()
        # One per message ID: some messages are timestamped when sent, and others when measured.
        self._clock_offsets: dict[int, ClockOffsetEstimator] = defaultdict(ClockOffsetEstimator)
        self._max_timestamp_s = -math.inf
        self._last_message_s = -math.inf
        self._last_no_fix_s = -math.inf

    def is_connected(self, now_s: float) -> bool:
        """Return whether the autopilot sent a message within _MESSAGE_TIMEOUT_S of `now_s`."""
        return now_s - self._last_message_s < _MESSAGE_TIMEOUT_S

    def pop_message_counts(self) -> Counter[int]:
        """Return the number of autopilot messages per message ID since the previous call."""
        message_counts = self._message_counts
        self._message_counts = Counter()
        return message_counts

    def handle_message(self, message: Any, arrival_s: float) -> None:
        """Process a pymavlink `message` that arrived at the `time.monotonic` time `arrival_s`."""
        message_id = message.get_msgId()  # negative for bytes that could not be parsed
        if message_id < 0 or message.get_srcComponent() != mavlink.MAV_COMP_ID_AUTOPILOT1:
            return
        if message_id == mavlink.MAVLINK_MSG_ID_HEARTBEAT and _is_aircraft(message):
            self._select_vehicle(message.get_srcSystem())
        if message.get_srcSystem() != self.system_id:
            return

        if not self.is_connected(arrival_s):
            self._record_boot()
        self._last_message_s = arrival_s
        self.is_mavlink1 = message.get_msgbuf()[0] == mavlink.PROTOCOL_MARKER_V1
        self._message_counts[message_id] += 1
        match message_id:
            case mavlink.MAVLINK_MSG_ID_GPS_RAW_INT:
                self._handle_gps_status(message, arrival_s)
            case mavlink.MAVLINK_MSG_ID_GLOBAL_POSITION_INT:
                self._handle_position(message, self._convert_timestamp(message, arrival_s))
            case mavlink.MAVLINK_MSG_ID_ATTITUDE:
                self._handle_attitude(message, self._convert_timestamp(message, arrival_s))
            case mavlink.MAVLINK_MSG_ID_SYSTEM_TIME:
                self._handle_system_time(message, self._convert_timestamp(message, arrival_s))

    def _select_vehicle(self, system_id: int) -> None:
        if self.system_id is None:
            self.system_id = system_id
        elif system_id != self.system_id:
            self._notifier.report_failure(
                "vehicle",
                "Another vehicle is on the link.",
                f"Telemetry is read from system ID {self.system_id}. "
                "To select another, set system_id (--system-id).",
            )

    def _record_boot(self) -> None:
        _LOGGER.debug("Autopilot %s connected or rebooted; resetting clock offsets", self.system_id)
        self._clock_offsets.clear()
        self._max_timestamp_s = -math.inf
        self.boot_count += 1

    def _convert_timestamp(self, message: Any, arrival_s: float) -> float:
        """Return the `time_boot_ms` of `message` as a `time.monotonic` time, and detect reboots."""
        timestamp_s = message.time_boot_ms / 1000
        if not timestamp_s:  # some simulators do not set it
            return arrival_s
        if timestamp_s < self._max_timestamp_s - _REBOOT_THRESHOLD_S:
            self._record_boot()
        self._max_timestamp_s = max(self._max_timestamp_s, timestamp_s)
        return self._clock_offsets[message.get_msgId()].to_local_time(timestamp_s, arrival_s)

    def _handle_gps_status(self, message: Any, arrival_s: float) -> None:
        self._telemetry.accuracy_m = _RTK_ACCURACIES_M.get(message.fix_type, GPS_ACCURACY_M)
        has_fix = message.fix_type >= mavlink.GPS_FIX_TYPE_3D_FIX
        self._last_no_fix_s = -math.inf if has_fix else arrival_s

    def _handle_position(self, message: Any, time_s: float) -> None:
        # Without a GPS fix, an autopilot continues to send positions from dead reckoning.
        has_fix = time_s - self._last_no_fix_s > _MESSAGE_TIMEOUT_S
        position = validate_position(message.lon / 1e7, message.lat / 1e7) if has_fix else None
        lon_deg, lat_deg = position or (math.nan, math.nan)
        self._telemetry.positions.add_sample(time_s, lon_deg, lat_deg, message.relative_alt / 1000)

    def _handle_attitude(self, message: Any, time_s: float) -> None:
        angles_rad = (message.yaw, message.pitch, message.roll)
        if all(map(math.isfinite, angles_rad)):
            self._telemetry.attitudes.add_sample(time_s, *map(math.degrees, angles_rad))

    def _handle_system_time(self, message: Any, time_s: float) -> None:
        unix_time_s = message.time_unix_usec / 1e6
        if _MIN_UNIX_TIME_S < unix_time_s < _MAX_UNIX_TIME_S:
            self._telemetry.unix_offset_s = unix_time_s - time_s


def _is_aircraft(heartbeat: Any) -> bool:
    return (
        heartbeat.autopilot != mavlink.MAV_AUTOPILOT_INVALID
        and heartbeat.type not in _NON_AIRCRAFT_TYPES
        and 0 < heartbeat.get_srcSystem() < GROUND_STATION_SYSTEM_ID
    )
