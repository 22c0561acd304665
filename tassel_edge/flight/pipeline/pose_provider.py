"""The camera's pose at the capture time of a frame."""

import math
from dataclasses import replace
from functools import partial

from tassel_edge.field.observation import DelayRecord
from tassel_edge.field.registration.frame_tracker import TrackPoint
from tassel_edge.flight.camera import Camera
from tassel_edge.flight.events import Notifier
from tassel_edge.flight.mavlink.telemetry import Telemetry
from tassel_edge.flight.odometry.delay_estimation import DelayEstimator
from tassel_edge.flight.pipeline.frames import CapturedFrame
from tassel_edge.media.pose import GPS_ACCURACY_M, Pose

_MIN_REPORTED_CHANGE_S = 0.05


class PoseProvider:
    """Provides the pose of each frame, and estimates the video's delay if it is unknown.

    The counting thread calls `add_track_point`. The other methods are thread-safe.
    """

    def __init__(self, telemetry: Telemetry, camera: Camera, notifier: Notifier) -> None:
        self._telemetry = telemetry
        self._camera = camera
        self._notifier = notifier
        self._delay_estimator = DelayEstimator(partial(telemetry.interpolate_pose, camera=camera))
        self._reported_delay_s = -math.inf

    def add_track_point(self, point: TrackPoint, *, starts_track: bool) -> None:
        """Update the delay with the visual odometry of a frame that `has_unknown_delay`."""
        self._delay_estimator.add_point(point, starts_track=starts_track)
        estimate = self._delay_estimator.estimate
        change_s = abs(estimate.delay_s - self._reported_delay_s)
        if estimate.is_measured and change_s >= _MIN_REPORTED_CHANGE_S:
            self._reported_delay_s = estimate.delay_s
            summary = f"The video delay is {estimate.delay_s:.2f} s."
            self._notifier.report_normal_status("delay", summary)

    def get_capture_time(self, frame: CapturedFrame) -> float:
        """Return the time of the exposure, on the `time.monotonic` clock."""
        if frame.has_unknown_delay:
            return frame.time_s - self._delay_estimator.estimate.delay_s
        return frame.time_s

    def get_pose(self, frame: CapturedFrame) -> Pose:
        """Return `frame.pose` if it is set, or else the estimate from the telemetry so far."""
        if frame.pose:
            return frame.pose
        pose = self._telemetry.interpolate_pose(self.get_capture_time(frame), self._camera)
        if delay := self.get_delay_record(frame):
            return replace(pose, accuracy_m=delay.accuracy_m)
        if frame.has_unknown_delay:  # the velocity is unknown too
            return replace(pose, accuracy_m=max(pose.accuracy_m, GPS_ACCURACY_M))
        return pose

    def get_delay_record(self, frame: CapturedFrame) -> DelayRecord | None:
        """Return the estimate that `get_pose` applies, or None without a delay or a velocity."""
        if not frame.has_unknown_delay:
            return None
        estimate = self._delay_estimator.estimate
        velocity = self._telemetry.estimate_velocity(frame.time_s - estimate.delay_s)
        if velocity is None:
            return None
        return DelayRecord(*estimate, self._telemetry.accuracy_m, velocity.real, velocity.imag)

    def is_pose_pending(self, frame: CapturedFrame) -> bool:
        """Return whether telemetry that would improve the pose of `frame` is still expected."""
        return not frame.pose and self._telemetry.is_sample_pending(self.get_capture_time(frame))
