"""2D similarity transforms.

Points are complex numbers, x + y * 1j, so that one multiplication rotates and scales them.
"""

from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tassel_edge.array_types import Float64Array

ComplexPoints = NDArray[np.complex128]
_PointsT = TypeVar("_PointsT", complex, ComplexPoints)


class Similarity2D(NamedTuple):
    """The transform `point * scaled_rotation + translation`. The default is the identity.

    Transforms compose from right to left: `c_from_a = c_from_b @ b_from_a`.
    """

    scaled_rotation: complex = 1
    translation: complex = 0

    @classmethod
    def fit_points(cls, source: ComplexPoints, target: ComplexPoints) -> "Similarity2D":
        """Return the least-squares transform from `source` to the corresponding `target` points."""
        scaled_rotation = fit_scaled_rotation(source - source.mean(), target - target.mean())
        return cls(scaled_rotation, complex(target.mean() - scaled_rotation * source.mean()))

    @property
    def scale(self) -> float:
        return abs(self.scaled_rotation)

    def __matmul__(self, inner: "Similarity2D") -> "Similarity2D":
        return Similarity2D(
            self.scaled_rotation * inner.scaled_rotation, self.transform_points(inner.translation)
        )

    def inverse(self) -> "Similarity2D":
        return Similarity2D(1 / self.scaled_rotation, -self.translation / self.scaled_rotation)

    def transform_points(self, points: _PointsT) -> _PointsT:
        return points * self.scaled_rotation + self.translation

    def to_matrix(self) -> Float64Array:
        """Return the 3 x 3 matrix that applies this transform to homogeneous (x, y, 1) points."""
        rotation, translation = self
        return np.array(
            [
                [rotation.real, -rotation.imag, translation.real],
                [rotation.imag, rotation.real, translation.imag],
                [0, 0, 1],
            ]
        )


def fit_scaled_rotation(source: ComplexPoints, target: ComplexPoints) -> complex:
    """Return the least-squares rotation and scale about the origin, from `source` to `target`."""
    return complex(np.vdot(source, target)) / max(float(np.vdot(source, source).real), 1e-30)


def to_complex_points(xy: ArrayLike) -> ComplexPoints:
    """Convert (n, 2) coordinates to n complex points."""
    return np.asarray(np.asarray(xy, float).reshape(-1, 2) @ [1, 1j])


def to_xy(points: ComplexPoints) -> Float64Array:
    """Convert n complex points to (n, 2) coordinates."""
    return np.column_stack([points.real, points.imag])
