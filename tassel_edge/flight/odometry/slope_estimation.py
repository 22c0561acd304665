"""The slope of the canopy below the camera, as a Kalman filter over consecutive keyframes.

On a slope, two views differ by more than a similarity: the overlap is stretched by the slope times
the baseline. A chain of similarities would turn that into a steady drift of the scale, of 15% for
every camera height flown along a slope of 10%.
"""

import cmath
from dataclasses import replace

import numpy as np

from tassel_edge.field.registration.pairwise import PoseGraphEdge, RectifiedView
from tassel_edge.geometry.plane_projection import PlaneProjection

_PRIOR_VARIANCE = 0.1**2
_VARIANCE_PER_HEIGHT = 0.03**2  # its increase for every camera height flown
_VARIANCE_PER_RAD = 0.02**2  # an unreported tilt looks like a slope, but turns with the camera
_CORRELATION_FACTOR = 2  # the variance of a fit, over that for independent errors
_MIN_CONSTRAINT_COUNT = 6
_RIDGE = 1e-3
_MAX_DEPTH_CHANGE = 0.4  # within one view, which keeps its corners away from the horizon


class SlopedView(RectifiedView):
    """A view that is projected onto a sloping plane, so that similarities relate such views.

    Attributes:
        slope: The downhill gradient of the plane, in the axes of the view.
    """

    def __init__(self, view: RectifiedView, slope: complex) -> None:
        super().__init__(view.observation, view.pose)
        depth_change = abs(slope) * float(abs(self.placement.compute_footprint()).max())
        self.slope = complex(slope / max(1, depth_change / _MAX_DEPTH_CHANGE))
        homography = (
            PlaneProjection(slope=self.slope).to_matrix() @ self.placement.ground_from_image
        )
        self.placement = replace(self.placement, ground_from_image=homography)


class SlopeEstimator:
    """Estimates the slope in the axes of the latest view."""

    def __init__(self) -> None:
        self._slope = 0j
        self._variance = _PRIOR_VARIANCE

    def project_view(self, view: RectifiedView) -> SlopedView:
        """Return the next `view`, projected onto the estimated slope."""
        motion = view.observation.previous_from_image
        if motion is None:
            self._slope = 0j
            self._variance = _PRIOR_VARIANCE
        else:
            # Image rows increase downward, so this is minus the rotation between rectified views.
            angle_rad = cmath.phase(complex(motion[0, 0], motion[1, 0]))
            self._slope *= cmath.rect(1, angle_rad)
            self._variance += _VARIANCE_PER_RAD * abs(angle_rad)
        return SlopedView(view, self._slope)

    def add_edge(self, previous: SlopedView, view: SlopedView, edge: PoseGraphEdge) -> None:
        """Update the estimate with the `edge` from `previous` to the latest `view`."""
        scaled_rotation, translation = edge.first_from_second
        baseline = translation / scaled_rotation
        self._variance += _VARIANCE_PER_HEIGHT * abs(baseline)
        self._variance = min(self._variance, _PRIOR_VARIANCE)
        (targets, sources), sigmas = edge.constraints
        if not edge.is_on_tassels or len(sigmas) < _MIN_CONSTRAINT_COUNT:
            return

        # To first order, the slope that the projections missed adds this multiple of itself.
        stretch = -baseline / 2 * sources.conj()
        design = np.column_stack([stretch, sources, np.ones(len(sources))]) / sigmas[:, None]
        # The ridge leaves the slope undetermined without a baseline, or with collinear points.
        covariance = np.linalg.inv(design.conj().T @ design + _RIDGE * np.eye(3))
        residual_slope = covariance[0] @ design.conj().T @ (targets / scaled_rotation / sigmas)
        previous_slope = previous.slope * abs(scaled_rotation) / scaled_rotation
        measurement = complex((previous_slope + view.slope) / 2 + residual_slope)
        variance = _CORRELATION_FACTOR * abs(covariance[0, 0])
        gain = float(self._variance / (self._variance + variance))
        self._slope += gain * (measurement - self._slope)
        self._variance *= 1 - gain
