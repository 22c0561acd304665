"""Parsing numbers with either decimal separator, and with thousands separators."""

import math
import re
import unicodedata
from collections.abc import Iterable

_MISSING_VALUES = frozenset(
    ["", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "?", "na", "n/a", "n.a.", "#n/a", "#nv"]
) | {"nan", "null", "none", "missing", "nd", "n.d.", "k.a."}
_MAX_NUMBER_LENGTH = 400
_AMBIGUOUS_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[+-]?([1-9]\d{{0,2}}([{thousands} '])\d{{3}}(\2\d{{3}})*|\d*)([{decimal}]\d*)?"
        r"([eE][+-]?\d+)?"
    )
    for decimal, thousands in (".,", ",.")
}


class NumericText(str):
    """The text of a number that a workbook stores as a number, so its point is a decimal point."""


def is_missing_value(text: str) -> bool:
    """Return whether `text` is blank, or a placeholder such as `NA`."""
    return text.strip().casefold() in _MISSING_VALUES


def normalize_number(text: str) -> str:
    """Replace full-width digits, no-break spaces and typographic signs with ASCII."""
    text = unicodedata.normalize("NFKC", text).strip()
    return text.replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def find_ambiguous_separator(text: str) -> str | None:
    """Return the separator in a number such as `1.200`, which can mean 1.2 or 1200."""
    match = _AMBIGUOUS_PATTERN.fullmatch(normalize_number(text))
    return match[1] if match and not isinstance(text, NumericText) else None


def parse_number(text: str, *, is_grouped: bool = False) -> float | None:
    """Return `text` as a finite number, or None if it is not one.

    Args:
        text: A number, with a decimal point or comma and optional thousands separators.
        is_grouped: Whether an ambiguous separator is a thousands separator.
    """
    if separator := find_ambiguous_separator(text):
        return float(normalize_number(text).replace(separator, "" if is_grouped else "."))
    return next(iter(_parse_by_decimal_separator(text).values()), None)


def infer_decimal_separator(texts: Iterable[str]) -> str | None:
    """Return the decimal separator that `texts` imply, or None if they imply neither or both."""
    separators: set[str] = set()
    for text in texts:
        if not isinstance(text, NumericText):
            numbers = _parse_by_decimal_separator(text)
            if len(numbers) == 1:
                separators.update(numbers)
    return separators.pop() if len(separators) == 1 else None


def _parse_by_decimal_separator(text: str) -> dict[str, float]:
    """Return the value of `text` for each decimal separator with which it is a finite number."""
    text = normalize_number(text)
    numbers = {}
    for decimal, pattern in _NUMBER_PATTERNS.items():
        match = pattern.fullmatch(text) if len(text) <= _MAX_NUMBER_LENGTH else None
        if match and re.search(r"\d", match[1] + (match[4] or "")):
            number = float(text.replace(match[2] or " ", "").replace(decimal, "."))
            if math.isfinite(number):
                numbers[decimal] = number
    return numbers
