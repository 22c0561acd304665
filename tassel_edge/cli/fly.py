"""The `tassel-fly` command."""

import json
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from tassel_edge.cli.common import (
    JsonOption,
    create_app,
    open_detector,
    print_stderr,
    require_extra,
)
from tassel_edge.detector_config import DetectorConfig
from tassel_edge.errors import SettingError
from tassel_edge.field import Settings

if TYPE_CHECKING:
    from tassel_edge.flight import Flight, Notice, Status

_POLL_INTERVAL_S = 0.1
_POLLS_PER_STATUS_LINE = 10


def run_flight(
    context: typer.Context,
    source: Annotated[
        str,
        Argument(
            help="Video source: an rtsp:// URL, /dev/video0, csi:0, a GStreamer pipeline, "
            "or a video file to replay.",
            envvar="TASSEL_FLY_SOURCE",
        ),
    ],
    log: Annotated[Path, Option(help="Directory in which the flight log is created.")],
    mavlink: Annotated[
        str | None,
        Option(
            help="MAVLink connection, such as /dev/ttyTHS1,921600 or udpin:127.0.0.1:14550. "
            "Default: no telemetry."
        ),
    ] = None,
    system_id: Annotated[
        int | None,
        Option(help="MAVLink system ID of the vehicle, if the connection has several vehicles."),
    ] = None,
    fov_deg: Annotated[
        float | None,
        Option(
            help="Diagonal field of view, in degrees. "
            "Default: the scale is estimated from the GPS track, and tilt is not corrected."
        ),
    ] = None,
    mount: Annotated[
        Literal["gimbal", "fixed"],
        Option(
            help="Camera mount: gimbal (stabilized in pitch and roll) or fixed to the airframe."
        ),
    ] = "gimbal",
    tilt_deg: Annotated[
        float, Option(help="Camera tilt from nadir toward the top of the image, in degrees.")
    ] = 0,
    turn_deg: Annotated[
        float,
        Option(help="Rotation of the top of the image, in degrees clockwise from the nose."),
    ] = 0,
    delay_s: Annotated[
        float | None,
        Option(
            help="Latency from exposure to the arrival of a frame, in seconds. "
            "Default: estimated from the motion of the video and of the aircraft."
        ),
    ] = None,
    canopy_height_m: Annotated[
        float, Option(help="Height of the tassels above the ground, in meters.")
    ] = Settings().canopy_height_m,
    as_json: JsonOption = False,
    *,
    detector_config: DetectorConfig,
) -> None:
    """Count unique tassels in live video until stopped. Map the flight log with tassel-count."""
    if context.args:  # Typer's error would print the extra arguments, which can contain a password
        raise SettingError(
            f"Expected 1 SOURCE argument, got {1 + len(context.args)}. "
            "Quote a GStreamer pipeline or a path that contains spaces."
        )
    with require_extra("fly"):
        from tassel_edge.flight import Camera, Flight, Notice

    camera = Camera(
        fov_deg=fov_deg, mount=mount, tilt_deg=tilt_deg, turn_deg=turn_deg, delay_s=delay_s
    )
    with (
        _handle_stop_signals() as stop_event,
        open_detector(detector_config) as detector,
        Flight(
            source,
            log=log,
            mavlink=mavlink,
            system_id=system_id,
            camera=camera,
            canopy_height_m=canopy_height_m,
            detector=detector,
            on_notice=_print_notice,
        ) as flight,
    ):
        if flight.log_path:
            _print_notice(
                Notice("log", f"Writing the flight log to {flight.log_path}.", is_fault=False)
            )
        while not _wait_for_stop(flight, stop_event):
            _print_status(flight.status, as_json)
    _print_status(flight.status, as_json)
    if not flight.status.is_logging:
        raise typer.Exit(1)


@contextmanager
def _handle_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGINT and SIGTERM set. Ctrl-C and `systemctl stop` are normal exits."""
    stop_event = threading.Event()
    previous_handlers = {
        signal_number: signal.signal(signal_number, lambda *_: stop_event.set())
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stop_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _wait_for_stop(flight: "Flight", stop_event: threading.Event) -> bool:
    """Wait for one status interval. Return True early if `flight` ends or `stop_event` is set."""
    for _ in range(_POLLS_PER_STATUS_LINE):
        if stop_event.is_set() or flight.wait(_POLL_INTERVAL_S):
            return True
    return False


def _print_notice(notice: "Notice") -> None:
    with suppress(OSError):  # a closed stderr must not stop the flight
        print_stderr(f"warning: {notice.message}" if notice.is_fault else notice.message)


def _print_status(status: "Status", as_json: bool) -> None:
    with suppress(OSError):  # a closed stdout must not stop the flight
        print(json.dumps(asdict(status)) if as_json else _format_status(status), flush=True)


def _format_status(status: "Status") -> str:
    position = "position unknown"
    if status.lon_lat_deg:
        lon_deg, lat_deg = status.lon_lat_deg
        position = f"lon {lon_deg:.7f}, lat {lat_deg:.7f}"
    return (
        f"{status.time_s:.0f} s: {status.count} tassels; {status.fps:.1f} FPS, "
        f"{status.frames} frames, {status.dropped} dropped; {position}"
    )


app = create_app(
    run_flight,
    example="tassel-fly csi:0 --log flights --mavlink /dev/ttyTHS1,921600 --fov-deg 77",
    allow_extra_args=True,
)
