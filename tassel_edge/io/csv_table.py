"""Reading CSV files that spreadsheets export, and writing CSV files that are safe to open."""

import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tassel_edge.errors import DatasetError
from tassel_edge.formatting import escape_unprintable
from tassel_edge.io.files import read_bytes, write_atomically
from tassel_edge.io.number_parsing import (
    find_ambiguous_separator,
    infer_decimal_separator,
    parse_number,
)
from tassel_edge.io.text_encoding import decode_text

MAX_TABLE_MB = 50
_MAX_CELL_COUNT = 20_000_000
ZIP_SIGNATURE = b"PK\x03\x04"
WORKBOOK_SIGNATURES = ZIP_SIGNATURE, b"\xd0\xcf\x11\xe0"  # the second is that of .xls
_MAX_LINE_COUNT = 2_000_000
# A count of 12.333 beside a count of 12 is an average, not 12,333.
_MAX_GROUPED_COUNT_RATIO = 200
_DELIMITERS = "\t;,"  # in order of precedence
# The delimiter and the header are detected from a sample at the start of the file.
SAMPLE_LINE_COUNT = 50
_SAMPLE_CHARACTER_COUNT = 1 << 16
_NUMBER_PATTERN = re.compile(r"\d+([.,]\d+)?")
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def escape_csv_formula(value: object) -> object:
    """Return `value` as a cell, with a leading `'` if a spreadsheet would evaluate it."""
    if value is None or isinstance(value, int | float):
        return value
    text = escape_unprintable(value)
    if not text.lstrip().startswith(_FORMULA_PREFIXES):
        return text
    is_signed_number = text.lstrip("+-").replace(".", "", 1).isdigit()
    return text if is_signed_number else f"'{text}"


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Write a UTF-8 CSV file atomically, with formulas escaped.

    Args:
        path: The destination.
        columns: The header, and the keys to read from each row.
        rows: The values by column name. A missing key or None gives an empty cell.
    """
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(escape_csv_formula, columns))
        for row in rows:
            writer.writerow([escape_csv_formula(row.get(column)) for column in columns])


class _NumberFormat:
    """Infers whether the separator in a cell such as `1.200` groups thousands, from other cells."""

    def __init__(self, rows: Sequence["CsvRow"], delimiter: str) -> None:
        self._rows = rows
        self._delimiter = delimiter
        self._get_decimal_separator = functools.cache(self._infer_decimal_separator)
        self.are_counts_grouped = functools.cache(self._infer_count_grouping)

    def is_grouped(self, column: str, separator: str) -> bool | None:
        """Return whether `separator` groups thousands in `column`, or None if that is unknown."""
        decimal = self._get_decimal_separator(column) or self._get_decimal_separator(None)
        if decimal:
            return separator != decimal
        # Spreadsheets that write decimal commas use a semicolon as the delimiter.
        return False if separator == "." or self._delimiter == ";" else None

    def _infer_decimal_separator(self, column: str | None) -> str | None:
        """Return the decimal separator of `column`, or of the entire table for None."""
        if column is not None:
            return infer_decimal_separator(row.cells[column] for row in self._rows)
        sample = self._rows[:SAMPLE_LINE_COUNT]
        decimal = infer_decimal_separator(cell for row in sample for cell in row.cells.values())
        return None if decimal == self._delimiter else decimal

    def _infer_count_grouping(self, column: str, separator: str) -> bool | None:
        """Like `is_grouped`, for a column in which every number should be an integer."""
        if decimal := self._get_decimal_separator(column):
            return separator != decimal
        grouped_counts: list[float] = []
        plain_counts: list[float] = []
        for row in self._rows:
            text = row.cells[column]
            if count := parse_number(text, is_grouped=True):
                (grouped_counts if find_ambiguous_separator(text) else plain_counts).append(count)
        if plain_counts:
            return min(grouped_counts) <= _MAX_GROUPED_COUNT_RATIO * max(plain_counts) or None
        return any(count % 1000 for count in grouped_counts) or None


@dataclass(frozen=True, slots=True)
class CsvRow:
    """One data row of a CSV file or a worksheet.

    Each accessor takes alternative column `names`, and reads the first that exists. Names are
    compared by `normalize_column_name`.

    Attributes:
        path: The file.
        line: The 1-based number of the line on which the row starts.
        cells: The stripped text of each cell, by column name.
        number_format: The number format, which the rows of a table share.
    """

    path: Path
    line: int
    cells: dict[str, str]
    number_format: _NumberFormat = field(compare=False, repr=False)

    @property
    def location(self) -> str:
        """The path and line number, formatted as in an error message."""
        return f"{self.path}, line {self.line}"

    def create_error(self, reason: str) -> DatasetError:
        """Return a `DatasetError` with this row's `path` and `line`."""
        return DatasetError(reason, path=self.path, line=self.line)

    def has_column(self, *names: str) -> bool:
        return find_column(self.cells, *names) is not None

    def get_text(self, *names: str) -> str:
        """Return the text of a cell, or an empty string if none of the columns exists."""
        column = find_column(self.cells, *names)
        return "" if column is None else self.cells[column]

    def get_number(self, *names: str) -> float:
        """Return a cell as a finite number, with any unambiguous decimal or thousands separator."""
        return self._parse_cell(names, self.number_format.is_grouped)

    def get_count(self, *names: str) -> int:
        """Return a cell as a non-negative integer below 1e9."""
        number = self._parse_cell(names, self.number_format.are_counts_grouped)
        if not (number.is_integer() and 0 <= number < 1e9):
            raise self.create_error(
                f"{names[0]} must be a non-negative integer of at most 9 digits, "
                f"got '{self.get_text(*names)[:60]}'."
            )
        return int(number)

    def _parse_cell(
        self, names: Sequence[str], infer_grouping: Callable[[str, str], bool | None]
    ) -> float:
        column = find_column(self.cells, *names)
        if column is None:
            raise self.create_error(f"there is no column named {names[0]}.")
        text = self.cells[column]
        separator = find_ambiguous_separator(text)
        is_grouped = infer_grouping(column, separator) if separator else False
        if is_grouped is None:
            raise self.create_error(
                f"{names[0]} is '{text}', in which '{separator}' could be a thousands separator or "
                "a decimal separator. Write the value without it."
            )
        number = parse_number(text, is_grouped=is_grouped)
        if number is None:
            raise self.create_error(f"{names[0]} must be a number, got '{text[:60]}'.")
        return number


class TableRecord(NamedTuple):
    """The stripped cells of a header, title or data row, and its 1-based line number."""

    line: int
    cells: list[str]


@functools.lru_cache(4096)
def normalize_column_name(column: str) -> str:
    """Return `column` without case, whitespace, `_` or `-`, so that `Plot ID` equals `plot_id`."""
    return re.sub(r"[\s_-]", "", column).casefold()


def find_column(columns: Iterable[str], *names: str) -> str | None:
    """Return the element of `columns` for the first of `names` that matches once normalized."""
    columns_by_key = {normalize_column_name(column): column for column in columns}
    for key in map(normalize_column_name, names):
        if key in columns_by_key:
            return columns_by_key[key]
    return None


def read_csv(
    path: Path, *, expected_columns: Collection[str] = (), default_columns: Sequence[str] = ()
) -> list[CsvRow]:
    """Return the data rows of a text file that is delimited by commas, semicolons or tabs.

    Title rows above the header, blank rows and repeated headers are skipped.

    Args:
        path: The file.
        expected_columns: Possible column names, which distinguish the header from title rows.
        default_columns: The column names of a file that has no header, which is detected by a
            number in the last cell of its first row. A file with fewer columns uses the last names.

    Raises:
        DatasetError: The file is unreadable, malformed, too large or has no data rows.
    """
    content = read_bytes(path, MAX_TABLE_MB)
    if content.startswith(WORKBOOK_SIGNATURES):
        raise DatasetError("the file is a workbook. Save its worksheet as CSV.", path=path)
    expected_keys = set(map(normalize_column_name, expected_columns))

    def count_matches(cells: Collection[str]) -> int:
        return len(expected_keys.intersection(map(normalize_column_name, cells)))

    records, delimiter = parse_csv(content, path)
    return build_rows(
        path, records, count_matches, delimiter=delimiter, default_columns=default_columns
    )


def parse_csv(content: bytes, path: Path) -> tuple[Iterator[TableRecord], str]:
    """Return the non-empty records in `content`, and their delimiter."""
    text = decode_text(content, path, advice="Save the file as CSV UTF-8.")
    if text.count("\n") > _MAX_LINE_COUNT:
        raise DatasetError(f"the file is over the limit of {_MAX_LINE_COUNT:,} lines.", path=path)
    text, delimiter = _detect_delimiter(text)
    sample_lines = text[:_SAMPLE_CHARACTER_COUNT].split("\n")[:SAMPLE_LINE_COUNT]
    validate_cell_count(
        max(line.count(delimiter) for line in sample_lines) * text.count("\n"), path
    )
    return _parse_records(path, text, delimiter), delimiter


def build_rows(
    path: Path,
    records: Iterator[TableRecord],
    count_matches: Callable[[Collection[str]], int],
    *,
    delimiter: str = "",
    default_columns: Sequence[str] = (),
) -> list[CsvRow]:
    """Find the header among `records`, and return the data rows below it.

    Args:
        path: The file.
        records: Its non-empty records.
        count_matches: Returns the number of expected column names among the cells of a record.
        delimiter: The delimiter of a CSV file.
        default_columns: As for `read_csv`.
    """
    header, records = _split_header(records, count_matches, default_columns)
    columns = {index: name for index, name in enumerate(header.cells) if name}
    _require_unique_columns(columns.values(), path, header.line)

    rows: list[CsvRow] = []
    number_format = _NumberFormat(rows, delimiter)
    for line, cells in records:
        validate_cell_count(len(columns) * len(rows), path)
        if any(cells[len(header.cells) :]):
            raise DatasetError(
                f"the row has more cells ({len(cells)}) than the header ({len(header.cells)}).",
                path=path,
                line=line,
            )
        if cells == header.cells:  # concatenated files repeat the header
            continue
        cells_by_column = {
            name: cells[index] if index < len(cells) else "" for index, name in columns.items()
        }
        rows.append(CsvRow(path, line, cells_by_column, number_format))
    if not rows:
        raise DatasetError("expected a header and at least one data row.", path=path)
    return rows


def validate_cell_count(cell_count: int, path: Path) -> None:
    if cell_count > _MAX_CELL_COUNT:
        raise DatasetError(f"the table is over the limit of {_MAX_CELL_COUNT:,} cells.", path=path)


def _detect_delimiter(text: str) -> tuple[str, str]:
    """Return `text` without any Excel `sep=` directive, and its delimiter."""
    directive = re.match(r'"?sep=(.)"?.*', text, re.IGNORECASE)
    if directive:
        return text[directive.end() :], directive[1]
    return text, max(_DELIMITERS, key=lambda delimiter: _count_consistent_lines(text, delimiter))


def _count_consistent_lines(text: str, delimiter: str) -> int:
    """Return the largest number of sampled lines that contain `delimiter` equally often.

    The count per line is less consistent for decimal commas and punctuation in titles.
    """
    unquoted = re.sub(r'"[^"]*"', "", text[:_SAMPLE_CHARACTER_COUNT])
    lines = unquoted.split("\n")[:SAMPLE_LINE_COUNT]
    histogram = Counter(line.count(delimiter) for line in lines if delimiter in line)
    return max(histogram.values(), default=0)


def _parse_records(path: Path, text: str, delimiter: str) -> Iterator[TableRecord]:
    """Yield the records that have a non-empty cell, with every cell stripped."""
    line = 1
    try:
        # Without `strict`, an unterminated quote would consume all the following rows.
        reader = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells):
                yield TableRecord(line, cells)
            line = reader.line_num + 1
    except (csv.Error, ValueError) as error:
        raise DatasetError(f"not valid CSV: {error}.", path=path, line=line) from error


def _split_header(
    records: Iterator[TableRecord],
    count_matches: Callable[[Collection[str]], int],
    default_columns: Sequence[str],
) -> tuple[TableRecord, Iterator[TableRecord]]:
    """Return the header and the data records. `default_columns` replaces a missing header."""
    sample = list(itertools.islice(records, SAMPLE_LINE_COUNT))
    if not sample:
        return TableRecord(1, []), records
    # In a tie, the first record with several non-empty cells is the header.
    scores = [(count_matches(cells), sum(map(bool, cells)) > 1) for _, cells in sample]
    header_index = scores.index(max(scores))
    header = sample[header_index]
    column_count = len(header.cells)
    if column_count <= len(default_columns) and _NUMBER_PATTERN.fullmatch(header.cells[-1]):
        default_header = TableRecord(0, list(default_columns[-column_count:]))
        return default_header, itertools.chain(sample[header_index:], records)
    return header, itertools.chain(sample[header_index + 1 :], records)


def _require_unique_columns(columns: Iterable[str], path: Path, line: int) -> None:
    keys = set()
    for column in columns:
        key = normalize_column_name(column)
        if key in keys:
            raise DatasetError(
                f"the header contains the column '{escape_unprintable(column[:60])}' twice.",
                path=path,
                line=line,
            )
        keys.add(key)
