"""Projecting a rectified view onto a plane that need not be level."""

from typing import NamedTuple, TypeVar

import numpy as np

from tassel_edge.array_types import Float64Array
from tassel_edge.geometry.similarity import ComplexPoints, Similarity2D

_PointsT = TypeVar("_PointsT", complex, ComplexPoints)


class PlaneProjection(NamedTuple):
    """The homography from a rectified view to the horizontal coordinates of a sloping plane.

    Attributes:
        scaled_rotation: The rotation of the view, times its distance to the plane at the nadir.
        nadir: The position below the camera.
        slope: The downhill gradient of the plane, in the axes of the view.
    """

    scaled_rotation: complex = 1
    nadir: complex = 0
    slope: complex = 0

    @property
    def scale(self) -> float:
        return abs(self.scaled_rotation)

    def transform_points(self, points: _PointsT) -> _PointsT:
        """Project points of the view onto the plane."""
        inverse_depths = 1 - (points * self.slope.conjugate()).real
        return self.nadir + points * self.scaled_rotation / inverse_depths

    def back_project_points(self, points: _PointsT) -> _PointsT:
        """Project points of the plane into the view. This inverts `transform_points`."""
        offsets = (points - self.nadir) / self.scaled_rotation
        return offsets / (1 + (offsets * self.slope.conjugate()).real)

    def to_matrix(self) -> Float64Array:
        """Return the 3 x 3 matrix that applies this projection to homogeneous (x, y, 1) points."""
        perspective = np.array([[1, 0, 0], [0, 1, 0], [-self.slope.real, -self.slope.imag, 1]])
        return np.asarray(Similarity2D(self.scaled_rotation, self.nadir).to_matrix() @ perspective)
