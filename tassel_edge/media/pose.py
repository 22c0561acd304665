"""The position, attitude and lens of a camera. Unknown values are None."""

import math
from dataclasses import dataclass
from typing import cast

import cv2
import numpy as np

from tassel_edge.array_types import Float64Array

GPS_ACCURACY_M = 2.0  # without RTK
DEFAULT_CANOPY_HEIGHT_M = 2.5  # of maize at tasseling
METERS_PER_DEGREE = 111_000  # of latitude, within 0.7% everywhere
FULL_FRAME_DIAGONAL_MM = math.hypot(36, 24)
_MAX_HEIGHT_M = 10_000
# Camera axes are right, down and forward. Body axes are forward, right and down.
_BODY_FROM_FORWARD_CAMERA = np.array([[0.0, 0, 1], [1, 0, 0], [0, 1, 0]])
_BODY_FROM_NADIR_CAMERA = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])


@dataclass(frozen=True, slots=True)
class Lens:
    """Pinhole camera intrinsics with Brown-Conrady distortion.

    Lengths are in units of the image diagonal, so that they remain valid after a resize that does
    not update the EXIF pixel dimensions.

    Attributes:
        focal: The focal length.
        center_xy: The offset of the principal point from the image center.
        distortion: OpenCV's coefficients (k1, k2, p1, p2, k3), or () for no distortion.
        focal_sigma: The relative standard deviation of `focal`.
    """

    focal: float
    center_xy: tuple[float, float] = (0, 0)
    distortion: tuple[float, ...] = ()
    focal_sigma: float = 0.02

    @classmethod
    def of_view(cls, diagonal_deg: float) -> "Lens":
        """Return a distortion-free lens with the given field of view.

        Args:
            diagonal_deg: The diagonal field of view.
        """
        return cls(0.5 / math.tan(math.radians(diagonal_deg) / 2))

    @property
    def is_plausible(self) -> bool:
        """Whether the values lie between those of a fisheye and a telephoto lens.

        Corrupt tags would otherwise produce an unbounded ground footprint.
        """
        return (
            0.1 < self.focal < 100
            and math.hypot(*self.center_xy) < 0.25
            and all(abs(coefficient) < 100 for coefficient in self.distortion)
        )

    def compute_gsd(self, height_m: float, size_hw: tuple[int, int]) -> float:
        """Return the ground sample distance of a nadir image in m/px.

        Args:
            height_m: The height of the camera above the imaged surface.
            size_hw: The image height and width in pixels.
        """
        return height_m / self.focal / math.hypot(*size_hw)

    def get_camera_matrix(self, size_hw: tuple[int, int]) -> Float64Array:
        """Return the 3 x 3 intrinsic matrix in pixels.

        Args:
            size_hw: The image height and width in pixels.
        """
        diagonal_px = math.hypot(*size_hw)
        center_x, center_y = np.divide(size_hw[::-1], 2) + np.multiply(self.center_xy, diagonal_px)
        focal_px = self.focal * diagonal_px
        return np.array([[focal_px, 0, center_x], [0, focal_px, center_y], [0, 0, 1]])

    def undistort_points(self, points_px: Float64Array, size_hw: tuple[int, int]) -> Float64Array:
        """Return `points_px` with the lens distortion removed.

        Args:
            points_px: Image points (x, y), with shape (n, 2).
            size_hw: The image height and width in pixels.
        """
        if not any(self.distortion) or len(points_px) == 0:
            return points_px
        matrix = self.get_camera_matrix(size_hw)
        coefficients = np.array(self.distortion)
        undistorted_px = cv2.undistortPoints(points_px[:, None], matrix, coefficients, P=matrix)
        return cast(Float64Array, undistorted_px[:, 0])

    def distort_points(self, points_px: Float64Array, size_hw: tuple[int, int]) -> Float64Array:
        """Return `points_px` with the lens distortion applied. This inverts `undistort_points`.

        Args:
            points_px: Undistorted points (x, y), with shape (n, 2).
            size_hw: The image height and width in pixels.
        """
        if not any(self.distortion):
            return points_px
        k1, k2, p1, p2, k3 = self.distortion
        matrix = self.get_camera_matrix(size_hw)
        focal_px = matrix[0, 0]
        center_px = matrix[:2, 2]
        x, y = ((points_px - center_px) / focal_px).T
        # The polynomial is invalid beyond the image corners, where it would map distant points
        # back into the image, so the squared radius is clamped.
        corner = (self.undistort_points(np.zeros((1, 2)), size_hw)[0] - center_px) / focal_px
        r2 = np.minimum(x * x + y * y, 1.05 * corner @ corner)
        radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
        distorted_x = x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x)
        distorted_y = y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)
        return np.asarray(np.column_stack([distorted_x, distorted_y]) * focal_px + center_px)


@dataclass(frozen=True, slots=True)
class Attitude:
    """The orientation of a camera.

    Attributes:
        down: The unit gravity vector in camera axes (right, down, forward).
        heading_deg: The direction of the top of the rectified image, clockwise from north.
    """

    down: tuple[float, float, float]
    heading_deg: float | None

    @classmethod
    def of_gimbal(cls, yaw_deg: float | None, pitch_deg: float, roll_deg: float) -> "Attitude":
        """Return the attitude for Euler angles in DJI's gimbal convention.

        Args:
            yaw_deg: The rotation clockwise from north, or None if unknown.
            pitch_deg: The elevation of the optical axis: 0 is horizontal and -90 is nadir.
            roll_deg: The rotation about the optical axis, positive with the right side down.
        """
        return cls._from_euler_angles(_BODY_FROM_FORWARD_CAMERA, yaw_deg, pitch_deg, roll_deg)

    @classmethod
    def of_body(cls, yaw_deg: float | None, pitch_deg: float, roll_deg: float) -> "Attitude":
        """Return the attitude of a nadir camera fixed to the airframe, as in Sentera's tags.

        Args:
            yaw_deg: The rotation of the airframe clockwise from north, or None if unknown.
            pitch_deg: The pitch of the airframe, positive with the nose up. 0 is nadir.
            roll_deg: The roll of the airframe, positive with the right side down.
        """
        return cls._from_euler_angles(_BODY_FROM_NADIR_CAMERA, yaw_deg, pitch_deg, roll_deg)

    @classmethod
    def _from_euler_angles(
        cls,
        body_from_camera: Float64Array,
        yaw_deg: float | None,
        pitch_deg: float,
        roll_deg: float,
    ) -> "Attitude":
        rotation_vectors = np.diag(np.radians([roll_deg, pitch_deg, yaw_deg or 0]))
        roll, pitch, yaw = (cv2.Rodrigues(vector)[0] for vector in rotation_vectors)
        ned_from_camera = yaw @ pitch @ roll @ body_from_camera
        x, y, z = ned_from_camera[2].tolist()
        down = (x, y, z)
        if yaw_deg is None:
            return cls(down, None)
        rectified_from_camera = cls(down, None).compute_rectifying_rotation()
        north, east, _ = ned_from_camera @ rectified_from_camera.T @ [0, -1, 0]
        return cls(down, math.degrees(math.atan2(east, north)))

    @property
    def tilt_deg(self) -> float:
        """The angle between the optical axis and nadir."""
        return math.degrees(math.acos(max(-1, min(1, self.down[2]))))

    def compute_rectifying_rotation(self) -> Float64Array:
        """Return the 3 x 3 matrix of the smallest rotation that points the camera to nadir."""
        axis = np.cross(self.down, (0, 0, 1))
        unit_axis = axis / max(1e-12, float(np.linalg.norm(axis)))
        return cast(Float64Array, cv2.Rodrigues(unit_axis * math.radians(self.tilt_deg))[0])


@dataclass(frozen=True, slots=True)
class Pose:
    """The state of a camera at the capture time of one image.

    Attributes:
        lon_lat_deg: The WGS 84 longitude and latitude.
        accuracy_m: The horizontal accuracy of `lon_lat_deg`.
        height_m: The height above the ground or the takeoff point, not above sea level.
        attitude: The orientation of the camera.
        lens: The camera intrinsics.
        time: The capture time from the camera's clock, in ISO 8601 format.
        canopy_distance_m: The vertical distance to the canopy, from a laser rangefinder. A field
            count prefers it to `height_m`.
        relative_altitude_m: The height above the takeoff point, if `height_m` comes from the laser.
    """

    lon_lat_deg: tuple[float, float] | None = None
    accuracy_m: float = GPS_ACCURACY_M
    height_m: float | None = None
    attitude: Attitude | None = None
    lens: Lens | None = None
    time: str | None = None
    canopy_distance_m: float | None = None
    relative_altitude_m: float | None = None


def validate_position(lon_deg: float, lat_deg: float) -> tuple[float, float] | None:
    """Return the position, or None if it is out of range or (0, 0), which means no GPS fix."""
    is_valid = abs(lon_deg) <= 180 and abs(lat_deg) <= 90 and (lon_deg, lat_deg) != (0, 0)
    return (lon_deg, lat_deg) if is_valid else None


def validate_height(height_m: float) -> float | None:
    """Return `height_m`, or None if it is NaN or a placeholder of 10 km or more, such as 65535."""
    return height_m if abs(height_m) < _MAX_HEIGHT_M else None


def validate_angle(angle_deg: float) -> float | None:
    """Return `angle_deg`, or None if it is NaN or a placeholder beyond 360, such as 65535."""
    return angle_deg if abs(angle_deg) <= 360 else None
