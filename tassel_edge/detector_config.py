"""The detector options that the Python API and every command share."""

from dataclasses import dataclass
from pathlib import Path

from tassel_edge.errors import SettingError
from tassel_edge.media.image_pyramid import MAX_SIDE_PX

_MIN_TASSEL_PX = 3
_MIN_WINDOW_PX = 64


@dataclass(frozen=True, slots=True, kw_only=True)
class DetectorConfig:
    """The validated arguments of `Detector`, as a value that can be hashed and pickled."""

    model: str | Path | None = None
    backend: str = "auto"
    threshold: float | None = None
    tassel_px: float | None = None
    threads: int | None = None
    window_px: int | None = None

    def __post_init__(self) -> None:
        validate_threshold(self.threshold)
        if self.tassel_px is not None and not _MIN_TASSEL_PX <= self.tassel_px <= MAX_SIDE_PX:
            raise SettingError(
                f"tassel_px must be between {_MIN_TASSEL_PX} and {MAX_SIDE_PX:,}, "
                f"got {self.tassel_px}.",
                parameters=["tassel_px"],
            )
        if self.threads is not None and self.threads < 1:
            raise SettingError(
                f"threads must be at least 1, got {self.threads}.", parameters=["threads"]
            )
        if self.window_px is not None and self.window_px < _MIN_WINDOW_PX:
            raise SettingError(
                f"window_px must be at least {_MIN_WINDOW_PX}, got {self.window_px}.",
                parameters=["window_px"],
            )


def validate_threshold(threshold: float | None) -> None:
    """Raise `SettingError` unless `threshold` is None or in (0, 1]."""
    if threshold is not None and not 0 < threshold <= 1:
        raise SettingError(
            f"threshold must be above 0 and at most 1, got {threshold}.", parameters=["threshold"]
        )
