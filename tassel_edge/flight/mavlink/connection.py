"""The MAVLink onboard computer component, which requests telemetry and reports the count."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from pymavlink.dialects.v20 import common as mavlink

from tassel_edge.errors import SettingError
from tassel_edge.flight.events import Notice, Notifier, Status, Topic
from tassel_edge.flight.mavlink.message_parser import (
    GROUND_STATION_SYSTEM_ID,
    MESSAGE_RATES_HZ,
    AutopilotMessageParser,
)
from tassel_edge.flight.mavlink.telemetry import Telemetry
from tassel_edge.flight.mavlink.transports import Transport, create_transport_factory

_LOGGER = logging.getLogger(__name__)
_RECONNECT_INTERVAL_S = 1
_FIRST_MESSAGE_TIMEOUT_S = 5

# These five intervals limit the outgoing traffic to less than 300 bytes per second.
_HEARTBEAT_INTERVAL_S = 1
_REBOOT_REQUEST_INTERVAL_S = 1
_RATE_REQUEST_INTERVAL_S = 5
_STATUSTEXT_INTERVAL_S = 5
_COUNT_STATUSTEXT_INTERVAL_S = 10

STATUSTEXT_PREFIX = "Tassels: "
MAX_STATUSTEXT_BYTES = 50
# A MAVLink 1 autopilot may support only data streams, which are groups of messages.
_DATA_STREAM_RATES_HZ = {
    mavlink.MAV_DATA_STREAM_POSITION: 10,
    mavlink.MAV_DATA_STREAM_EXTRA1: 10,
    mavlink.MAV_DATA_STREAM_EXTRA3: 1,
}


class MavlinkConnection:
    """Receives telemetry from an autopilot, and sends statuses and notices to the ground station.

    Args:
        address: The connection string, in a format that `create_transport_factory` accepts.
        system_id: The vehicle's system ID. If None, it is taken from the first heartbeat.
        telemetry: Receives the autopilot's positions, attitudes and time.
        get_status: Returns the status to send.
        notifier: Receives the notices on the topics "link" and "vehicle".

    Raises:
        SettingError: `address` or `system_id` is invalid.
    """

    def __init__(
        self,
        address: str,
        system_id: int | None,
        telemetry: Telemetry,
        get_status: Callable[[], Status],
        notifier: Notifier,
    ) -> None:
        if system_id is not None and not 0 < system_id < GROUND_STATION_SYSTEM_ID:
            raise SettingError(
                f"system_id must be between 1 and {GROUND_STATION_SYSTEM_ID - 1}, got {system_id}.",
                parameters=["system_id"],
            )
        self._open_transport = create_transport_factory(address)
        self._get_status = get_status
        self._notifier = notifier
        self._parser = AutopilotMessageParser(system_id, telemetry, notifier)
        self._statustext_scheduler = _StatusTextScheduler()
        self._open_attempted = threading.Event()
        self._last_heartbeat_s = -math.inf
        self._last_request_s = -math.inf
        self._last_request_boot_count = 0

    def queue_notice(self, notice: Notice) -> None:
        """Queue `notice` for the ground station, unless its topic is "link". It is thread-safe."""
        if notice.topic != "link":
            self._statustext_scheduler.queue_notice(notice)

    def wait_for_open_attempt(self, timeout_s: float) -> None:
        """Block until the first attempt to open the transport has succeeded or failed."""
        self._open_attempted.wait(timeout_s)

    def run(self, stop_event: threading.Event) -> None:
        """Exchange messages until `stop_event` is set, and reopen the transport after an error."""
        while not stop_event.is_set():
            try:
                with closing(self._open_transport()) as transport:
                    _LOGGER.debug("Opened the MAVLink transport")
                    self._open_attempted.set()
                    self._run_session(transport, stop_event)
            except OSError as error:
                self._open_attempted.set()
                self._notifier.report_failure(
                    "link", f"No MAVLink link: {error.strerror or error}."
                )
                stop_event.wait(_RECONNECT_INTERVAL_S)

    def _run_session(self, transport: Transport, stop_event: threading.Event) -> None:
        codec = mavlink.MAVLink(transport, 0, mavlink.MAV_COMP_ID_ONBOARD_COMPUTER)
        codec.robust_parsing = True
        parser = self._parser
        start_s = time.monotonic()
        while not stop_event.is_set():
            messages = codec.parse_buffer(transport.read()) or ()
            now_s = time.monotonic()
            for message in messages:
                parser.handle_message(message, now_s)
            if parser.is_connected(now_s):
                self._notifier.report_normal_status(
                    "link", f"Linked to vehicle {parser.system_id}."
                )
                self._request_telemetry(codec, now_s)
            elif now_s - start_s > _FIRST_MESSAGE_TIMEOUT_S:
                self._notifier.report_failure("link", "No autopilot messages on the MAVLink link.")
            if parser.system_id and now_s - self._last_heartbeat_s >= _HEARTBEAT_INTERVAL_S:
                self._last_heartbeat_s = now_s
                status = self._get_status()
                self._send_status(codec, status)
                if statustext := self._statustext_scheduler.pop_due_message(status, now_s):
                    self._send_message(codec, statustext)
        if parser.system_id:
            final_status = self._get_status()
            self._send_status(codec, final_status)
            self._send_message(codec, _create_count_statustext(final_status))

    def _request_telemetry(self, codec: Any, now_s: float) -> None:
        """Request all messages after a boot, and periodically those below half of their rate."""
        parser = self._parser
        has_rebooted = parser.boot_count != self._last_request_boot_count
        elapsed_s = now_s - self._last_request_s
        if elapsed_s < (_REBOOT_REQUEST_INTERVAL_S if has_rebooted else _RATE_REQUEST_INTERVAL_S):
            return
        self._last_request_s = now_s
        self._last_request_boot_count = parser.boot_count
        message_counts = parser.pop_message_counts()
        rates_to_request_hz = {
            message_id: rate_hz
            for message_id, rate_hz in MESSAGE_RATES_HZ.items()
            if has_rebooted or message_counts[message_id] < rate_hz * elapsed_s / 2
        }
        if not rates_to_request_hz:
            return
        _LOGGER.debug("Requesting rates in Hz by MAVLink message ID: %s", rates_to_request_hz)
        target = (parser.system_id, mavlink.MAV_COMP_ID_AUTOPILOT1)
        for message_id, rate_hz in rates_to_request_hz.items():
            parameters = (message_id, 1e6 / rate_hz, 0, 0, 0, 0, 0)  # the interval is in µs
            command = codec.command_long_encode(
                *target, mavlink.MAV_CMD_SET_MESSAGE_INTERVAL, 0, *parameters
            )
            self._send_message(codec, command)
        if parser.is_mavlink1:
            for stream_id, rate_hz in _DATA_STREAM_RATES_HZ.items():
                request = codec.request_data_stream_encode(*target, stream_id, rate_hz, 1)
                self._send_message(codec, request)

    def _send_status(self, codec: Any, status: Status) -> None:
        """Send a heartbeat, and the count and frame rate as NAMED_VALUE_FLOAT messages.

        Mission Planner displays named values only if they are floats. QGroundControl needs the
        STATUSTEXT.
        """
        heartbeat = codec.heartbeat_encode(
            type=mavlink.MAV_TYPE_ONBOARD_CONTROLLER,
            autopilot=mavlink.MAV_AUTOPILOT_INVALID,
            base_mode=0,
            custom_mode=0,
            system_status=mavlink.MAV_STATE_ACTIVE,
        )
        self._send_message(codec, heartbeat)
        time_ms = round(status.time_s * 1000) % 2**32
        for name, value in ((b"TASSELS", status.count), (b"TASSEL_FPS", status.fps)):
            self._send_message(codec, codec.named_value_float_encode(time_ms, name, value))

    def _send_message(self, codec: Any, message: Any) -> None:
        codec.srcSystem = self._parser.system_id
        codec.send(message, force_mavlink1=self._parser.is_mavlink1)


class _StatusTextScheduler:
    """Rate-limits the STATUSTEXT messages for the count and for notices."""

    def __init__(self) -> None:
        self._pending_notices: dict[Topic, Notice] = {}  # the latest per topic, oldest topic first
        self._failed_topics: set[Topic] = set()  # those whose last transmitted notice was a failure
        self._last_message_s = -math.inf
        self._last_count_message_s = -math.inf
        self._last_count: int | None = None

    def queue_notice(self, notice: Notice) -> None:
        self._pending_notices[notice.topic] = notice

    def pop_due_message(self, status: Status, now_s: float) -> Any:
        """Return the STATUSTEXT to send at `now_s`, or None. A changed count has priority."""
        if now_s - self._last_message_s < _STATUSTEXT_INTERVAL_S:
            return None
        is_count_due = now_s - self._last_count_message_s >= _COUNT_STATUSTEXT_INTERVAL_S
        if is_count_due and status.count != self._last_count:
            self._last_count = status.count
            self._last_count_message_s = now_s
            self._last_message_s = now_s
            return _create_count_statustext(status)
        notice = self._pop_notice()
        if notice is None:
            return None
        self._last_message_s = now_s
        return _create_statustext(notice.summary, is_warning=notice.is_fault)

    def _pop_notice(self) -> Notice | None:
        """Return the oldest failure, or recovery from a transmitted failure, if there is one."""
        for topic in list(self._pending_notices):
            notice = self._pending_notices.pop(topic)
            if notice.is_fault:
                self._failed_topics.add(topic)
                return notice
            if topic in self._failed_topics:
                self._failed_topics.remove(topic)
                return notice
        return None


def _create_count_statustext(status: Status) -> Any:
    return _create_statustext(f"{status.count} at {status.fps:.0f} FPS", is_warning=False)


def _create_statustext(text: str, *, is_warning: bool) -> Any:
    severity = mavlink.MAV_SEVERITY_WARNING if is_warning else mavlink.MAV_SEVERITY_INFO
    encoded_text = (STATUSTEXT_PREFIX + text).encode("ascii", "replace")
    return mavlink.MAVLink_statustext_message(severity, encoded_text[:MAX_STATUSTEXT_BYTES])
