"""Functions that send input to a flight and wait until it is processed."""

from simulators.power_loss import read_logged_views
from simulators.vehicle import wait_until

IMAGE_SIZE_WH = (640, 480)
FLIGHT_UNIX_TIME_S = 1_815_652_800  # 2027-07-15T12:00:00Z


def process_frame(flight, image_bgr, **options):
    """Push a frame and wait until it is processed, so that the next frame cannot replace it."""
    frame_count = flight.status.frames
    flight.push(image_bgr, **options)
    wait_until(lambda: flight.status.frames > frame_count)


def process_frames(flight, clock, images, poses):
    """Process all `images`, captured 0.1 s apart on `clock`."""
    for image, pose in zip(images, poses, strict=True):
        clock.advance(0.1)
        process_frame(flight, image, pose=pose)


def deliver_state(flight, autopilot, *position_m, **options):
    """Send a position and attitude, and wait until `flight` has received them."""
    # `flight.status` cannot confirm receipt, because it extrapolates the previous samples.
    positions = flight._telemetry.positions
    previous_time_s = positions.latest_time_s
    autopilot.send_state(*position_m, **options)
    wait_until(lambda: positions.latest_time_s > previous_time_s)


def wait_for_notice(notices, text):
    """Wait until the message of one of `notices` contains `text`, and return that notice."""
    return wait_until(lambda: next((notice for notice in notices if text in notice.message), None))


def wait_for_logged_view(flight):
    wait_until(lambda: read_logged_views(flight.log_path))
