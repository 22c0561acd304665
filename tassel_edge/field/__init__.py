"""Field counts: each tassel is counted once across videos, photos, orthomosaics and flight logs."""

from typing import TYPE_CHECKING, Any

from tassel_edge.field.counter import FieldCounter
from tassel_edge.field.settings import Settings
from tassel_edge.geometry.ground_projection import Placement

if TYPE_CHECKING:
    from tassel_edge.field.pipeline import count_field

__all__ = ["FieldCounter", "Placement", "Settings", "count_field"]


def __getattr__(name: str) -> Any:
    """Import `count_field` lazily, because only it needs the `field` extra."""
    if name != "count_field":
        raise AttributeError(name)
    from tassel_edge.field.pipeline import count_field

    return count_field
