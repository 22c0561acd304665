"""Unique file names for outputs whose inputs share a name."""

import itertools
import os
from collections.abc import Iterable, Iterator

_MAX_STEM_BYTES = 200  # leaves space for a counter and a suffix within NAME_MAX, 255 bytes


def generate_numbered_stems(stem: str) -> Iterator[str]:
    """Yield `DJI`, `DJI-2`, `DJI-3`, ... for the stem `DJI`."""
    stem = os.fsencode(stem)[:_MAX_STEM_BYTES].decode(errors="ignore")
    yield stem
    for number in itertools.count(2):
        yield f"{stem}-{number}"


class UniqueNameAllocator:
    """Allocates file stems that are unique on a case-insensitive file system."""

    def __init__(self, reserved_stems: Iterable[str] = ()) -> None:
        self._allocated = {stem.casefold() for stem in reserved_stems}

    def allocate_stem(self, preferred_stem: str, suffix: str = "") -> str:
        """Return `preferred_stem` plus `suffix`, with a counter between them if that is in use."""
        candidates = (stem + suffix for stem in generate_numbered_stems(preferred_stem))
        stem = next(stem for stem in candidates if stem.casefold() not in self._allocated)
        self._allocated.add(stem.casefold())
        return stem
