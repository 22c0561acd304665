"""UDP, TCP and serial transports for MAVLink.

pymavlink's connection classes are not used, because they print, set environment variables and
switch a process-wide dialect.
"""

import math
import re
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

import serial

from tassel_edge.errors import SettingError

_READ_TIMEOUT_S = 0.05
_CONNECT_TIMEOUT_S = 1
_SERIAL_WRITE_TIMEOUT_S = 1
_UDP_PROBE_INTERVAL_S = 1
_MAX_UDP_PEERS = 4
_RECEIVE_BUFFER_BYTES = 65535
_DEFAULT_BAUD_RATE = 115200
_NETWORK_ADDRESS_PATTERN = re.compile(
    r"(?P<scheme>udp|udpin|udpout|tcp):(?://)?"
    r"(?P<host>[\w-]{1,63}(?:\.[\w-]{1,63})*):(?P<port>\d{1,5})",
    re.ASCII,
)
_SERIAL_ADDRESS_PATTERN = re.compile(
    r"(?P<device>/[^,]+?|COM\d+)(?:[,:](?P<baud_rate>[1-9]\d{2,6}))?"
)


class Transport(Protocol):
    """A byte stream. A failure raises OSError, after which the caller opens a new transport."""

    def read(self) -> bytes:
        """Return the received bytes, or b"" if none arrive within _READ_TIMEOUT_S."""

    def write(self, packet: bytes, /) -> object: ...
    def close(self) -> None: ...


def create_transport_factory(address: str) -> Callable[[], Transport]:
    """Return a function that opens the transport for a pymavlink-style connection string.

    Raises:
        SettingError: `address` is not in a supported format.
    """
    match = _NETWORK_ADDRESS_PATTERN.fullmatch(address)
    if match and 0 < int(match["port"]) < 65536:
        socket_address = (match["host"], int(match["port"]))
        if match["scheme"] == "tcp":
            return partial(_TcpTransport, socket_address)
        return partial(_UdpTransport, socket_address, is_server=match["scheme"] != "udpout")
    if match := _SERIAL_ADDRESS_PATTERN.fullmatch(address):
        baud_rate = int(match["baud_rate"] or _DEFAULT_BAUD_RATE)
        return partial(_SerialTransport, match["device"], baud_rate)
    # The value is omitted, because it could be a misplaced camera URL with a password.
    raise SettingError(
        "mavlink must be udpin:HOST:PORT, udpout:HOST:PORT, tcp:HOST:PORT, "
        "or a serial port such as /dev/ttyTHS1,921600.",
        parameters=["mavlink"],
    )


class _UdpTransport:
    def __init__(self, address: tuple[str, int], *, is_server: bool) -> None:
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._peers: deque[tuple[str, int]] = deque(maxlen=_MAX_UDP_PEERS)
        self._next_probe_s = math.inf if is_server else 0
        try:
            self._socket.settimeout(_READ_TIMEOUT_S)
            if is_server:
                self._socket.bind(address)
            else:
                self._socket.connect(address)
                self._peers.append(self._socket.getpeername())
        except OSError:
            self.close()
            raise

    def read(self) -> bytes:
        # A server sends only to known clients, and a heartbeat needs the system ID that the server
        # provides. A client therefore registers itself with a one-byte probe.
        if time.monotonic() > self._next_probe_s:
            self._next_probe_s = time.monotonic() + _UDP_PROBE_INTERVAL_S
            self.write(b"\0")
        try:
            data, peer = self._socket.recvfrom(_RECEIVE_BUFFER_BYTES)
        except (TimeoutError, ConnectionError):  # ConnectionError: the server is not listening yet
            return b""
        self._next_probe_s = max(self._next_probe_s, time.monotonic() + _UDP_PROBE_INTERVAL_S)
        if peer not in self._peers:
            self._peers.append(peer)
        return data

    def write(self, packet: bytes) -> None:
        for peer in self._peers:
            with suppress(OSError):  # an unreachable peer must not disconnect the others
                self._socket.sendto(packet, peer)

    def close(self) -> None:
        self._socket.close()


class _TcpTransport:
    def __init__(self, address: tuple[str, int]) -> None:
        self._socket = socket.create_connection(address, _CONNECT_TIMEOUT_S)
        self._socket.settimeout(_READ_TIMEOUT_S)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def read(self) -> bytes:
        try:
            data = self._socket.recv(_RECEIVE_BUFFER_BYTES)
        except TimeoutError:
            return b""
        if not data:
            raise ConnectionError("connection closed by the peer")
        return data

    def write(self, packet: bytes) -> None:
        self._socket.sendall(packet)

    def close(self) -> None:
        self._socket.close()


class _SerialTransport:
    def __init__(self, device: str, baud_rate: int) -> None:
        try:
            self._port = serial.Serial(
                device, baud_rate, timeout=_READ_TIMEOUT_S, write_timeout=_SERIAL_WRITE_TIMEOUT_S
            )
        except OSError:
            raise
        except Exception as error:  # termios.error, or ValueError for an unsupported baud rate
            raise OSError(f"{device}: {error}") from error

    def read(self) -> bytes:
        return bytes(self._port.read(max(1, self._port.in_waiting)))

    def write(self, packet: bytes) -> None:
        self._port.write(packet)

    def close(self) -> None:
        self._port.close()
