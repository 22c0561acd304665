"""Surveys of a 3D field as projected boxes and keypoints, which need neither pixels nor a model."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely

from simulators.flights import (
    CANOPY_HEIGHT_M,
    ORIGIN_LAT_DEG,
    ORIGIN_LON_DEG,
    CameraState,
    build_pose,
)
from tassel_edge.field.ingest.tasks import PhotoTask
from tassel_edge.field.observation import Features, ImageObservation
from tassel_edge.field.settings import Settings
from tassel_edge.field.survey import ObservationRef, build_survey
from tassel_edge.geometry.local_projection import LocalProjection

TASSEL_SIZE_M = 0.175
LEAF_DEPTH_M = 1.2
SIZE_WH = 1200, 900  # 6.6 x 4.9 m


def plan_cameras(pass_count, photos_per_pass, spacing_m=(2, 1.5)):
    """Return eastward and westward passes from the origin, by default with 70% overlap."""
    return [
        CameraState(spacing_m[0] * column, spacing_m[1] * row, 180 * (row % 2), size_wh=SIZE_WH)
        for row in range(pass_count)
        for column in range(photos_per_pass)[:: (-1) ** row]
    ]


@dataclass(frozen=True)
class ProjectedView:
    observation: ImageObservation
    features: Features


class ProjectedField:
    """Rows of tassels above a layer of leaves, on ground that rises by `gradient` (east, north)."""

    def __init__(self, seed, cameras, gradient=(0, 0), row_spacing_m=0.76):
        self._rng = rng = np.random.default_rng(seed)
        self.cameras = cameras
        self.gradient = np.array(gradient, float)
        positions_m = np.array([(camera.east_m, camera.north_m) for camera in cameras])
        low_m, high_m = positions_m.min(axis=0) - 6, positions_m.max(axis=0) + 6
        axes_m = map(np.arange, low_m, high_m, (0.2, row_spacing_m))
        plants_m = np.stack(np.meshgrid(*axes_m), -1).reshape(-1, 2)
        plants_m = plants_m[rng.random(len(plants_m)) < 0.8]
        self.tassels_m = self._add_heights(plants_m + rng.normal(0, 0.05, plants_m.shape), 0)
        leaves_m = rng.uniform(low_m, high_m, (round(3 * np.prod(high_m - low_m)), 2))
        self._leaves_m = self._add_heights(leaves_m, LEAF_DEPTH_M)
        self._descriptors = rng.integers(0, 256, (len(leaves_m), 128), np.uint8)

    def _add_heights(self, points_m, depth_m):
        heights_m = CANOPY_HEIGHT_M - depth_m + points_m @ self.gradient
        return np.c_[points_m, heights_m + self._rng.normal(0, 0.08, len(points_m))]

    def create_observations(self, *, sway_m=0.03, takeoff_offset_m=0, gps_sigma_m=0.02):
        """Return the view of each camera. Its altitude tag is too high by `takeoff_offset_m`."""
        views = []
        for index, camera in enumerate(self.cameras):
            swayed_m = self.tassels_m.copy()
            phases = swayed_m[:, :2] @ (0.9, 0.5) + self._rng.uniform(0, math.tau)
            swayed_m[:, :2] += sway_m * np.outer(np.sin(phases), (0.8, 0.6))
            centers_px, is_visible = _project_points(camera, swayed_m)
            centers_px = centers_px[is_visible] + self._rng.normal(0, 2, (is_visible.sum(), 2))
            size_px = TASSEL_SIZE_M * camera.focal_px / self.get_height_m(camera)
            pose = build_pose(
                camera,
                self._rng.normal(0, gps_sigma_m, 2),
                altitude_m=camera.altitude_m + takeoff_offset_m,
                accuracy_m=0.03 if gps_sigma_m < 0.1 else 2,
            )
            observation = ImageObservation(
                source=f"{index}.jpg",
                size_hw=camera.size_wh[::-1],
                boxes_px=np.float32(np.c_[centers_px - size_px / 2, centers_px + size_px / 2]),
                scores=np.ones(len(centers_px), np.float32),
                tassel_px=size_px,
                pose=pose,
                has_features=True,
            )
            points_px, is_visible = _project_points(camera, self._leaves_m)
            features = Features(np.float32(points_px[is_visible]), self._descriptors[is_visible])
            views.append(ProjectedView(observation, features))
        return views

    def get_height_m(self, camera):
        """Return the true height of `camera` above the tassels."""
        ground_m = self.gradient @ (camera.east_m, camera.north_m)
        return camera.altitude_m - CANOPY_HEIGHT_M - ground_m

    def list_visible_tassels(self):
        masks = [_project_points(camera, self.tassels_m)[1] for camera in self.cameras]
        return self.tassels_m[np.any(masks, axis=0)]

    def compute_area_m2(self):
        """Return the horizontal area that the cameras cover on the plane of the tassels."""
        offsets_px = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * SIZE_WH / 2
        footprints = []
        for camera in self.cameras:
            rays = np.c_[offsets_px / camera.focal_px, np.ones(4)] @ camera.compute_axes()
            depths_m = self.get_height_m(camera) / (rays[:, :2] @ self.gradient - rays[:, 2])
            corners_m = (camera.east_m, camera.north_m) + depths_m[:, None] * rays[:, :2]
            footprints.append(shapely.Polygon(corners_m))
        return shapely.union_all(footprints).area


def replace_observation(view, **changes):
    return replace(view, observation=replace(view.observation, **changes))


def replace_pose(view, **changes):
    return replace_observation(view, pose=replace(view.observation.pose, **changes))


def remove_features(view):
    """Return `view` with no keypoints, as if they had all changed with the viewpoint."""
    return replace(view, features=Features(*(array[:0] for array in view.features)))


def remove_tassels(view):
    observation = view.observation
    return replace_observation(
        view, boxes_px=observation.boxes_px[:0], scores=observation.scores[:0]
    )


def count_projected_views(views, **options):
    """Return the `Survey` of `views`, whose ground coordinates are those of the field."""
    references = [
        ObservationRef(PhotoTask(Path(view.observation.source)), index, view.observation)
        for index, view in enumerate(views)
    ]
    return build_survey(
        None,
        references,
        LocalProjection(ORIGIN_LON_DEG, ORIGIN_LAT_DEG),
        Settings(**options),
        [],
        lambda _, index: views[index].features,
        lambda _: None,
    )


def _project_points(camera, points_m):
    points_px = camera.project(points_m)
    return points_px, (np.minimum(points_px, camera.size_wh - points_px) > 0).all(axis=1)
