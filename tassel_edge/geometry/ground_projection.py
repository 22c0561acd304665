"""Georeferencing one image: the projection between its pixels and the ground plane.

Ground points are complex numbers, east + north * 1j.
"""

import cmath
import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from tassel_edge.array_types import Float64Array
from tassel_edge.geometry.plane_projection import PlaneProjection
from tassel_edge.geometry.similarity import ComplexPoints, Similarity2D, to_complex_points, to_xy
from tassel_edge.media.pose import Lens, Pose

# The corners and edge midpoints of an image, as fractions of its width and height.
_BORDER_XY = [(0, 0), (0.5, 0), (1, 0), (1, 0.5), (1, 1), (0.5, 1), (0, 1), (0, 0.5)]


@dataclass(frozen=True, slots=True, eq=False)
class Placement:
    """The projection of one image onto the ground plane.

    Attributes:
        size_hw: The height and width of the image, in pixels.
        ground_from_image: The 3 x 3 homography from undistorted pixels to (east, north).
        nadir: The ground point below the camera, as east + north * 1j.
        lens: The lens whose distortion is removed before the homography is applied.
    """

    size_hw: tuple[int, int]
    ground_from_image: Float64Array
    nadir: complex
    lens: Lens | None = None

    @classmethod
    def from_pose(cls, size_hw: tuple[int, int], pose: Pose) -> "Placement":
        """Return the rectified view: its nadir is the origin, and the top of the image is north.

        The unit of length is the camera height, or the image diagonal if `pose.lens` is None.
        """
        rays_from_image = np.linalg.inv((pose.lens or Lens(1)).get_camera_matrix(size_hw))
        rectification = np.eye(3)
        if pose.attitude and pose.lens:
            rectification = pose.attitude.compute_rectifying_rotation()
        ground_from_image = np.diag([1.0, -1, 1]) @ rectification @ rays_from_image
        return cls(size_hw, ground_from_image, 0, pose.lens)

    @property
    def area(self) -> float:
        """The area of the footprint, in ground units squared."""
        footprint = self.compute_footprint() - self.nadir
        return abs(float((footprint.conj() * np.roll(footprint, 1)).imag.sum())) / 2

    @property
    def gsd(self) -> float:
        """The mean ground sample distance, in ground units per pixel."""
        return math.sqrt(self.area / math.prod(self.size_hw))

    def apply_transform(self, transform: Similarity2D | PlaneProjection) -> "Placement":
        """Return this placement with `transform` applied to its ground coordinates."""
        return replace(
            self,
            ground_from_image=transform.to_matrix() @ self.ground_from_image,
            nadir=transform.transform_points(self.nadir),
        )

    def to_ground(self, points_px: ArrayLike) -> ComplexPoints:
        """Project (n, 2) pixel coordinates onto the ground."""
        undistorted_px = np.asarray(points_px, float).reshape(-1, 2)
        if self.lens:
            undistorted_px = self.lens.undistort_points(undistorted_px, self.size_hw)
        return to_complex_points(_apply_homography(self.ground_from_image, undistorted_px))

    def to_image(self, points: ComplexPoints) -> Float64Array:
        """Project ground points to (n, 2) pixel coordinates."""
        image_from_ground = np.linalg.inv(self.ground_from_image).astype(float)
        undistorted_px = _apply_homography(image_from_ground, to_xy(points))
        if self.lens:
            return self.lens.distort_points(undistorted_px, self.size_hw)
        return undistorted_px

    def compute_border_distance_px(self, points: ComplexPoints) -> Float64Array:
        """Return each ground point's signed distance to the image border, positive inside."""
        x, y = self.to_image(points).T
        height, width = self.size_hw
        return np.asarray(np.minimum(np.minimum(x, width - x), np.minimum(y, height - y)))

    def compute_footprint(self) -> ComplexPoints:
        """Return the image's four corners and four edge midpoints on the ground, in order."""
        return self.to_ground(np.multiply(_BORDER_XY, self.size_hw[::-1]))


def compute_heading_rotation(pose: Pose) -> complex | None:
    """Return the unit rotation from a rectified view to east-north axes; None without a heading."""
    if pose.attitude is None or pose.attitude.heading_deg is None:
        return None
    return cmath.rect(1, -math.radians(pose.attitude.heading_deg))


def compute_pose_scaled_rotation(pose: Pose) -> complex | None:
    """Return the scaled rotation from a rectified view to east-north metres.

    Returns None unless `pose` has a heading, a height and a lens.
    """
    rotation = compute_heading_rotation(pose)
    if rotation and pose.height_m and pose.lens:
        return rotation * pose.height_m
    return None


def get_image_corners(width: int, height: int) -> Float64Array:
    """Return the (x, y) corners of an image, clockwise from the top left."""
    return np.array([(0, 0), (width, 0), (width, height), (0, height)], float)


def _apply_homography(matrix: Float64Array, xy: Float64Array) -> Float64Array:
    homogeneous = xy @ matrix[:, :2].T + matrix[:, 2]
    return np.asarray(homogeneous[:, :2] / homogeneous[:, 2:])
