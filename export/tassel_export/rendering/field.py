"""A persistent maize field on a slope and in wind, which any number of views can show."""

import math
from dataclasses import replace
from typing import NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import ArrayLike

from tassel_edge.array_types import Float32Array, Float64Array, Int32Array, UInt8Array
from tassel_edge.geometry.ground_projection import get_image_corners
from tassel_export.rendering.baking import GROUND_TEXEL_M, bake_lighting, resolve_radiance
from tassel_export.rendering.camera import Camera
from tassel_export.rendering.geometry import NO_TASSEL, Blades, Mesh, Tubes, get_mesh_points
from tassel_export.rendering.planting import Stand, plant_field
from tassel_export.rendering.stalks import build_leaves, build_stems
from tassel_export.rendering.tassels import build_tassels
from tassel_export.rendering.variety import sample_leaf_traits, sample_tassel_traits
from tassel_export.rendering.visibility import VisibilityBuffer
from tassel_export.rendering.wind import Wind

_TASSEL_RISE_M = 0.2  # about the height of a tassel's center above the flag leaf
_LEAVES_PER_PLANT = 9
_LEAF_MESH_GSD_M = 0.012  # the resolution of the leaves' outlines; their texture is finer
_CULLING_MARGIN_M = 0.7
_MEAN_EXPOSURE = 0.2
_GAMMA = 2.2
_DEFOCUS_PX = 0.6
_NOISE_LEVELS = 2  # in 8-bit levels


class _PlantPart(NamedTuple):
    mesh: Mesh
    plant_indices: Int32Array  # of each primitive


class MaizeField:
    """A field from the origin to `size_m`, with x east, y north and z up.

    The ground is a plane through z = 0 at the field's center. Light is baked, so shadows and
    highlights move with the leaves and do not depend on the view.

    Args:
        seed: The random seed of the variety, planting, light and wind.
        size_m: The extent to the east and to the north.
        slope: The rise of the ground per meter to the east and to the north.
        sway_m: The amplitude of the tassels in the wind. See `Wind`.
        canopy_height_m: The approximate height of the tassels above the ground.
        tasselled_fraction: The fraction of the plants that have a tassel. The plants and leaves
            do not depend on it, so two values give two dates of one field.
        row_azimuth_deg: The direction of the rows, counterclockwise from east. Random by default.
        light_seed: Selects another sky over the same plants.

    Attributes:
        tassels_m: The (n, 3) centers of the tassels at rest.
    """

    def __init__(
        self,
        seed: int,
        size_m: tuple[float, float],
        *,
        slope: tuple[float, float] = (0, 0),
        sway_m: float = 0,
        canopy_height_m: float = 2.5,
        tasselled_fraction: float = 0.95,
        row_azimuth_deg: float | None = None,
        light_seed: int = 0,
    ) -> None:
        rng = np.random.default_rng(seed)
        self._size_m = size_m
        self._slope = slope
        random_azimuth_deg = rng.uniform(0, 180)
        row_spacing_m = rng.uniform(0.6, 0.9)
        self._stand = plant_field(
            rng,
            size_m,
            height_m=canopy_height_m - _TASSEL_RISE_M,
            row_spacing_m=row_spacing_m,
            plant_spacing_m=1 / rng.uniform(6, 9) / row_spacing_m,
            row_azimuth_rad=math.radians(
                random_azimuth_deg if row_azimuth_deg is None else row_azimuth_deg
            ),
        )
        self._wind = Wind.from_rng(rng, self._stand.tops_m[:, :2], sway_m)
        has_tassel = rng.random(len(self._stand.tops_m)) < tasselled_fraction
        self._tasselled_indices = np.flatnonzero(has_tassel).astype(np.int32)
        self._parts = _build_plant_parts(rng, self._stand, self._tasselled_indices)

        light_rng = np.random.default_rng([seed, light_seed, 1])
        meshes = [part.mesh for part in self._parts]
        self._lighting = bake_lighting(light_rng, meshes, size_m, canopy_height_m - _TASSEL_RISE_M)
        self._noise_seed = int(light_rng.integers(2**31))

        self._ground_heights_m = self.compute_ground_height(self._stand.tops_m[:, :2])
        self.tassels_m = _compute_tassel_centers(cast(Tubes, meshes[0]), int(has_tassel.sum()))
        self.tassels_m[:, 2] += self._ground_heights_m[has_tassel]

    def compute_ground_height(self, points_xy_m: ArrayLike) -> Float64Array:
        """Return the z of the ground at (..., 2) points."""
        return np.asarray((np.asarray(points_xy_m) - np.divide(self._size_m, 2)) @ self._slope)

    def locate_tassels(self, time_s: float) -> Float64Array:
        """Return `tassels_m`, displaced by the wind at `time_s`."""
        return self.tassels_m + self._wind.compute_sway(time_s)[self._tasselled_indices]

    def render_image(self, camera: Camera, time_s: float = 0) -> UInt8Array:
        """Return the BGR image at `time_s`. It is deterministic for the same arguments."""
        height_px, width_px = camera.size_hw
        supersampled = replace(
            camera, focal_px=2 * camera.focal_px, size_hw=(2 * height_px, 2 * width_px)
        )
        is_visible = camera.find_visible_plants(
            self._stand.tops_m, _CULLING_MARGIN_M + 2 * self._wind.sway_m, self._ground_heights_m
        )
        sway_m = self._wind.compute_sway(time_s).astype(np.float32)
        buffer = VisibilityBuffer.allocate(supersampled.size_hw)
        drawn_indices = []
        for part in self._parts:
            indices = np.flatnonzero(is_visible[part.plant_indices]).astype(np.int32)
            buffer.draw_mesh(self._deform_primitives(part, indices, sway_m, time_s), supersampled)
            drawn_indices.append(indices)
        radiance = resolve_radiance(
            buffer, self._lighting.textures_rgb, drawn_indices, self._render_ground(camera)
        )
        pose_bits = np.array([time_s, *camera.position_m], np.float32).view(np.uint32)
        return _expose_image(np.random.default_rng([self._noise_seed, *pose_bits]), radiance)

    def _deform_primitives(
        self, part: _PlantPart, indices: Int32Array, sway_m: Float32Array, time_s: float
    ) -> Mesh:
        """Return the primitives `indices` of `part`, bent by the wind and raised to the ground."""
        mesh = part.mesh
        plant_indices = part.plant_indices[indices]
        points_m = get_mesh_points(mesh)[indices]
        per_primitive = np.s_[:, None, None] if isinstance(mesh, Blades) else np.s_[:, None]
        top_heights_m = self._stand.tops_m[plant_indices, 2].astype(np.float32)[per_primitive]
        # A stem bends like a cantilever, and its tassel moves rigidly with its top.
        deflections = (points_m[..., 2] / top_heights_m).clip(0, 1) ** 2
        for axis in range(2):
            points_m[..., axis] += deflections * sway_m[plant_indices, axis][per_primitive]
        points_m[..., 2] += self._ground_heights_m[plant_indices].astype(np.float32)[per_primitive]
        if isinstance(mesh, Tubes):
            return Tubes(
                points_m, mesh.radii_m[indices], mesh.albedo_rgb[indices], mesh.tassel_ids[indices]
            )
        flutter_m = self._wind.compute_flutter(indices, time_s).astype(np.float32)
        tip_weights = np.linspace(0, 1, points_m.shape[1], dtype=np.float32) ** 2
        points_m += (flutter_m[:, None] * tip_weights[:, None])[:, :, None]
        return Blades(points_m, mesh.albedo_rgb[indices])

    def _render_ground(self, camera: Camera) -> Float32Array:
        """Return the radiance of the ground alone. Its texture is mirrored outside the field."""
        corners_xy_m = camera.position_m[:2] + get_image_corners(1, 1)
        texels_xy = (corners_xy_m / GROUND_TEXEL_M).astype(np.float32)
        corners_m = np.column_stack([corners_xy_m, self.compute_ground_height(corners_xy_m)])
        pixels_xy = camera.project_points(corners_m)[:, :2] - np.float32(0.5)
        radiance = cv2.warpPerspective(
            self._lighting.ground_rgb,
            cv2.getPerspectiveTransform(texels_xy, pixels_xy),
            camera.size_hw[::-1],
            borderMode=cv2.BORDER_REFLECT,
        )
        return cast(Float32Array, radiance)


def _build_plant_parts(
    rng: np.random.Generator, stand: Stand, tasselled_indices: Int32Array
) -> list[_PlantPart]:
    """Return the meshes of mature plants on level ground. The first is the tassels' branches."""
    plant_indices = np.arange(len(stand.tops_m), dtype=np.int32)
    maturity = rng.normal(1.1, 0.15, len(plant_indices)).clip(0.5, 1)
    tassel_traits = sample_tassel_traits(rng)
    leaf_traits = sample_leaf_traits(rng)
    leaves = build_leaves(
        rng,
        stand,
        leaf_traits,
        maturity=maturity,
        leaves_per_plant=_LEAVES_PER_PLANT,
        gsd_m=_LEAF_MESH_GSD_M,
    )
    stems = build_stems(stand.tops_m - [0, 0, 0.04], leaf_traits.albedo_rgb, 0.005)
    tassels = build_tassels(
        rng, stand.tops_m[tasselled_indices], maturity[tasselled_indices], tassel_traits
    )
    parts = []
    for tubes in tassels:
        # Tubes without a tassel ID are the peduncles: one for each tassel.
        is_peduncle = (tubes.tassel_ids == NO_TASSEL).all()
        indices = tasselled_indices if is_peduncle else tasselled_indices[tubes.tassel_ids]
        parts.append(_PlantPart(tubes, indices))
    return [
        *parts,
        _PlantPart(leaves, np.tile(plant_indices, _LEAVES_PER_PLANT)),
        _PlantPart(stems, plant_indices),
    ]


def _compute_tassel_centers(branches: Tubes, tassel_count: int) -> Float64Array:
    """Return the center of each tassel's 3D bounding box."""
    lows_m = np.full((tassel_count, 3), np.inf)
    highs_m = -lows_m
    np.minimum.at(lows_m, branches.tassel_ids, branches.points_m.min(axis=1))
    np.maximum.at(highs_m, branches.tassel_ids, branches.points_m.max(axis=1))
    return np.asarray((lows_m + highs_m) / 2)


def _expose_image(rng: np.random.Generator, radiance_rgb: Float32Array) -> UInt8Array:
    """Return the BGR image of a camera whose settings, except its exposure, are constant.

    `sensor.develop_image` samples another camera for each image.
    """
    exposed = cast(Float32Array, cv2.GaussianBlur(radiance_rgb, (3, 3), _DEFOCUS_PX))
    exposed *= np.float32(_MEAN_EXPOSURE / max(1e-6, cv2.mean(exposed)[1]))
    levels = 255 * (exposed / np.sqrt(1 + exposed * exposed)) ** np.float32(1 / _GAMMA)
    levels += _NOISE_LEVELS * rng.standard_normal((*levels.shape[:2], 1), np.float32)
    return cast(UInt8Array, cv2.cvtColor(cv2.convertScaleAbs(levels.clip(0)), cv2.COLOR_RGB2BGR))
