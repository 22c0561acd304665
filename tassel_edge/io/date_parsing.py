"""Parsing dates in local formats, and resolving their day and month order."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, timedelta
from typing import NamedTuple

from tassel_edge.errors import DatasetError
from tassel_edge.io.csv_table import CsvRow
from tassel_edge.io.number_parsing import is_missing_value

# English, German, French, Spanish, Portuguese, Italian and Dutch, without accents.
_MONTH_NAMES = (
    "january januar janvier enero janeiro gennaio januari",
    "february februar fevrier febrero fevereiro febbraio februari",
    "march marz mrz mars marzo marco maart mrt",
    "april avril abril aprile",
    "may mai mayo maio maggio mei",
    "june juni juin junio junho giugno",
    "july juli juillet julio julho luglio",
    "august aout agosto augustus",
    "september septembre septiembre setembro settembre",
    "october oktober octobre octubre outubro ottobre",
    "november novembre noviembre novembro",
    "december dezember decembre diciembre dezembro dicembre",
)
_ORDERS = "dmy", "mdy", "ymd"
_SERIAL_EPOCH = date(1899, 12, 30)  # day 0 of a spreadsheet's serial dates
_LEAP_YEAR = 2000
_MAX_DATE_LENGTH = 60


class _DateFields(NamedTuple):
    year: int | None
    month: int
    day: int


@dataclass(frozen=True, slots=True)
class TableDate:
    """A date cell. It can lack a year, and its day and month order can be unknown.

    Attributes:
        candidates: Its fields in each of `_ORDERS`, or None where that order is impossible.
        text: The text of the cell.
        row: The row, for error messages.
    """

    candidates: tuple[_DateFields | None, ...]
    text: str = field(compare=False)
    row: CsvRow = field(compare=False)

    def can_equal(self, other: date | None) -> bool:
        """Return whether the cell denotes `other` in any possible order."""
        return any(_is_match(fields, other) for fields in self.candidates)

    def create_ambiguity_error(self, matches: Collection[date]) -> DatasetError:
        alternatives = " or ".join(sorted(map(str, matches)))
        return self.row.create_error(
            f"the date '{self.text}' can be {alternatives}, and each has a flight. "
            "Write the dates as YYYY-MM-DD."
        )


def parse_dates(cells: Sequence[tuple[CsvRow, str]]) -> list[TableDate | None]:
    """Parse the (row, text) cells of one column. A missing value gives None.

    An order that is impossible for one cell is excluded for the others.

    Raises:
        DatasetError: A cell is not a date.
    """
    candidates_by_text = {}
    for row, text in cells:
        if not is_missing_value(text) and text not in candidates_by_text:
            candidates_by_text[text] = _list_candidates(text)
            if not any(candidates_by_text[text]):
                raise row.create_error(
                    f"'{text[:_MAX_DATE_LENGTH]}' is not a date. Write it as YYYY-MM-DD."
                )
    is_possible = [all(column) for column in zip(*candidates_by_text.values(), strict=True)]
    if any(is_possible):
        for text, candidates in candidates_by_text.items():
            candidates_by_text[text] = tuple(
                fields if is_possible[index] else None for index, fields in enumerate(candidates)
            )
    return [
        TableDate(candidates_by_text[text], text, row) if text in candidates_by_text else None
        for row, text in cells
    ]


def match_flight_dates(
    cells: Collection[TableDate], flight_dates: Collection[date]
) -> dict[TableDate, date]:
    """Return the flight date of each cell that has one, in the order that matches most cells.

    Raises:
        DatasetError: A cell denotes several of `flight_dates` equally well.
    """
    matches_by_order = [
        {
            (cell, flight_date)
            for cell in cells
            for flight_date in flight_dates
            if _is_match(cell.candidates[order_index] or _get_only_candidate(cell), flight_date)
        }
        for order_index in range(len(_ORDERS))
    ]
    max_count = max(map(len, matches_by_order))
    best_matches = {
        match for matches in matches_by_order if len(matches) == max_count for match in matches
    }
    matched_dates: dict[TableDate, date] = {}
    for cell, flight_date in sorted(best_matches, key=lambda match: match[0].row.line):
        if matched_dates.setdefault(cell, flight_date) != flight_date:
            raise cell.create_ambiguity_error([matched_dates[cell], flight_date])
    return matched_dates


def is_date(text: str) -> bool:
    return any(_list_candidates(text))


def _get_only_candidate(cell: TableDate) -> _DateFields | None:
    candidates = set(filter(None, cell.candidates))
    return candidates.pop() if len(candidates) == 1 else None


def _is_match(fields: _DateFields | None, other: date | None) -> bool:
    if fields is None or other is None:
        return False
    return (fields.year or other.year, fields.month, fields.day) == other.timetuple()[:3]


def _list_candidates(text: str) -> tuple[_DateFields | None, ...]:
    """Return the fields of `text` in each of `_ORDERS`, or None where it is not a valid date."""
    if len(text) > _MAX_DATE_LENGTH:
        return (None,) * len(_ORDERS)
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    text = re.sub(r"[t\s]\d\d?:\d\d.*", "", text).strip()  # the time of day
    if re.fullmatch(r"[3-6]\d{4}([.,]\d+)?", text):
        text = str(_SERIAL_EPOCH + timedelta(int(text[:5])))
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text)
    numbers = re.findall(r"\d+", text)
    months = {
        month
        for word in re.findall("[a-z]{3,}", text)
        for month, names in enumerate(_MONTH_NAMES, 1)
        if f" {word}" in f" {names}"
    }

    orders: Sequence[str] = _ORDERS
    if numbers and len(numbers[0]) == 4:
        orders = ["ymd"] * len(_ORDERS)
    elif months:
        orders = ["dmy"] * len(_ORDERS)
    return tuple(_assign_fields(numbers, months, order) for order in orders)


def _assign_fields(numbers: list[str], months: set[int], order: str) -> _DateFields | None:
    """Assign `numbers` to the fields in `order`. `months` are those that the text names."""
    if months:
        order = order.replace("m", "")
    if len(numbers) < len(order) and numbers and len(numbers[0]) <= 2:
        order = order.replace("y", "")
    if len(numbers) != len(order) or len(months) > 1:
        return None
    values = dict(zip(order, map(int, numbers), strict=True))
    year = values.get("y")
    if year is not None and year < 100:
        year += 2000
    fields = _DateFields(year, min(months) if months else values["m"], values["d"])
    with suppress(ValueError, OverflowError):
        date(year or _LEAP_YEAR, fields.month, fields.day)
        return fields
    return None
