"""Formatting values for one-line messages."""

import unicodedata
from collections.abc import Sequence

# `str.isprintable` rejects these and every space but U+0020, although they are part of names.
_JOINERS = "\N{SOFT HYPHEN}\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"


def escape_unprintable(value: object) -> str:
    """Return `str(value)` with newlines, control characters and surrogates backslash-escaped."""
    return "".join(
        character if _is_printable(character) else ascii(character)[1:-1]
        for character in str(value)
    )


def format_name_list(names: Sequence[str], max_count: int = 10) -> str:
    """Return the first `max_count` names, comma-separated, and the number of omitted names."""
    listed = ", ".join(names[:max_count])
    if len(names) <= max_count:
        return listed
    return f"{listed} and {len(names) - max_count} more"


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, pluralized with an "s" unless `count` is 1."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _is_printable(character: str) -> bool:
    is_space = unicodedata.category(character) == "Zs"
    return character.isprintable() or is_space or character in _JOINERS
