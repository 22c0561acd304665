"""A procedural 3D renderer of maize and of the vegetation around it, with exact tassel boxes.

It runs on the CPU, and requires numba but not torch. Lengths are in meters, z is up, and colors are
linear RGB until `sensor` converts them to 8-bit BGR.
"""

from tassel_export.rendering.camera import Camera
from tassel_export.rendering.field import MaizeField
from tassel_export.rendering.scene import SCENE_KINDS, RenderedScene, SceneKind, render_scene

__all__ = ["SCENE_KINDS", "Camera", "MaizeField", "RenderedScene", "SceneKind", "render_scene"]
