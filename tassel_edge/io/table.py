"""Reading a user's table, with the user's column names, from a CSV file or a workbook."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tassel_edge.errors import DatasetError
from tassel_edge.formatting import format_name_list
from tassel_edge.io.csv_table import (
    MAX_TABLE_MB,
    SAMPLE_LINE_COUNT,
    WORKBOOK_SIGNATURES,
    CsvRow,
    TableRecord,
    build_rows,
    find_column,
    parse_csv,
)
from tassel_edge.io.date_parsing import TableDate, is_date, parse_dates
from tassel_edge.io.files import read_bytes
from tassel_edge.io.number_parsing import parse_number

_DATE_COLUMNS = "date", "flight date", "count date", "fecha"
# These count only if they contain a date. `Datum` can also be a geodetic datum.
_DATE_NAME_PATTERN = re.compile(r"date|datum|fecha|timestamp|日期|дата|^(data|day|tag|flight)$")
# The dates of other events in a trial.
_OTHER_DATE_PATTERN = re.compile(
    r"plant|sow|seed|saat|semis|siembra|emerg|silk|anthes|flower|tass|harvest|ernte|export|updat"
)
_ColumnNames = Sequence[str]  # the alternative names of one column, in order of priority
_NUMBER_WORDS = {"no", "nr", "n", "num", "number", "numero", "nummer", "nb", "of", "de"}
# Other text in brackets can change the meaning: `Stand (plants/ha)`, `Count (ears)`.
_UNIT_PATTERN = re.compile(
    r"[(\[]([ °#/.,-]|decimal|deg(rees?)?|grad|dms|wgs ?84|px|pixels?|c?m|met(er|re)s|ft|count|no?"
    r"|manual|hand|per|plot|[dy])*[)\]]"
)
_TOTAL_WORDS = (
    "(sub)?totals?|totale|sum|summe|suma|soma|somme|gesamt|mean|average|avg|mittel(wert)?"
    "|durchschnitt|moyenne|promedio|合计|总计|平均|итого"
)
_TOTAL_LABEL_PATTERN = re.compile(rf"(\w+ ){{0,2}}({_TOTAL_WORDS})\W*")
# These can also be data, such as the variety `SD 40` or the instrument `Total station`.
_SUMMARY_LABEL_PATTERN = re.compile(
    rf"(\w+ ){{0,2}}({_TOTAL_WORDS}|m[eé]dian?|min|max|sd|std|stdev|cv|lsd)\b.*"
)
_MAX_LABEL_LENGTH = 60


@dataclass(frozen=True, slots=True)
class Table:
    """The data rows of a table. There is at least one."""

    rows: list[CsvRow]

    @property
    def columns(self) -> list[str]:
        return list(self.rows[0].cells)

    def find_column(self, names: _ColumnNames) -> str | None:
        """Return the column that `match_columns` finds. Raise `DatasetError` for several."""
        return self._select_column(match_columns(self.columns, names), names[0])

    def require_column(self, names: _ColumnNames) -> str:
        """Return the result of `find_column`. Raise `DatasetError` if there is no such column."""
        column = self.find_column(names)
        if column is None:
            raise DatasetError(
                f"there is no column named {names[0]}. The columns are "
                f"{format_name_list([column[:40] for column in self.columns], 20)}. "
                f"Add it, or rename one to {names[0]}.",
                path=self.rows[0].path,
            )
        return column

    def parse_dates(self, rows: Sequence[CsvRow]) -> list[TableDate | None]:
        """Return the date of each of `rows`, or None where it is missing."""
        other_names = [
            column
            for column in self.columns
            if _DATE_NAME_PATTERN.search(column.casefold())
            and not _OTHER_DATE_PATTERN.search(column.casefold())
            and any(is_date(row.cells[column]) for row in rows[:SAMPLE_LINE_COUNT])
        ]
        column = self.find_column(_DATE_COLUMNS) or self._select_column(other_names, "date")
        return parse_dates([(row, row.cells[column] if column else "") for row in rows])

    def _select_column(self, columns: Sequence[str], name: str) -> str | None:
        if len(columns) > 1:
            raise DatasetError(
                f"each of the columns {format_name_list(columns)} could be {name}. "
                f"Rename the correct one to {name}.",
                path=self.rows[0].path,
            )
        return columns[0] if columns else None


def read_table(path: Path, expected_columns: Sequence[_ColumnNames]) -> Table:
    """Read a CSV file, or a workbook (.xlsx, .xlsm, .xlsb, .xls or .ods).

    Args:
        path: The file. Its content determines the format.
        expected_columns: The columns that identify the header row and the worksheet.

    Raises:
        DatasetError: The file is unreadable, malformed, too large, ambiguous or has no data rows.
    """

    def count_matches(cells: Collection[str]) -> int:
        return sum(bool(match_columns(cells, names)) for names in expected_columns)

    content = read_bytes(path, MAX_TABLE_MB)
    if not content.startswith(WORKBOOK_SIGNATURES):
        records, delimiter = parse_csv(content, path)
        return Table(build_rows(path, records, count_matches, delimiter=delimiter))

    try:
        from tassel_edge.io.workbook import read_sheets
    except ImportError as error:
        raise DatasetError(
            "reading a workbook requires the `field` extra on Python 3.11 or later. "
            "Save the worksheet as CSV.",
            path=path,
        ) from error

    sheets = {name: rows for name, rows in read_sheets(content, path).items() if len(rows) > 1}
    match_counts = {
        name: max(count_matches(record.cells) for record in sheet[:SAMPLE_LINE_COUNT])
        for name, sheet in sheets.items()
    }
    return Table(build_rows(path, iter(_select_sheet(sheets, match_counts, path)), count_matches))


def match_columns(columns: Collection[str], names: _ColumnNames) -> list[str]:
    """Return the `columns` that match the first of `names` with any match.

    Unless a column has exactly that name, accents, punctuation, units and words for "number" are
    ignored: `Plot No.` matches `plot`, and `Longitude (deg)` matches `longitude`.
    """
    columns_by_key = defaultdict(list)
    for column in columns:
        columns_by_key[_reduce_column_name(column)].append(column)
    for name in names:
        if matches := columns_by_key.get(_reduce_column_name(name)):
            exact_match = find_column(matches, name)
            return [exact_match] if exact_match else matches
    return []


def is_total_label(text: str) -> bool:
    """Return whether `text` marks a total or a mean, even if the row looks like valid data."""
    return len(text) < _MAX_LABEL_LENGTH and bool(_TOTAL_LABEL_PATTERN.fullmatch(text.casefold()))


def is_annotation(row: CsvRow, key_column: str) -> bool:
    """Return whether a row without valid data is a summary, a row of units or a note.

    A summary has its label in `key_column`, or in its first cell that is not a number.
    """
    cells = [cell for cell in row.cells.values() if cell]
    has_digits = any(re.search(r"(?<!m)\d", cell) for cell in cells)  # `m2` is a unit
    is_sentence = len(cells) == 1 and len(cells[0].split()) > 2
    first_text = next((cell for cell in cells if parse_number(cell) is None), "")
    has_label = any(
        _SUMMARY_LABEL_PATTERN.fullmatch(text[:_MAX_LABEL_LENGTH].casefold())
        for text in (row.cells[key_column], first_text)
    )
    return not has_digits or is_sentence or has_label


@functools.lru_cache(4096)
def _reduce_column_name(column: str) -> str:
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", column[:200]).casefold())
    words = re.findall(r"[^\W_]+|%", _UNIT_PATTERN.sub(" ", text))
    key = "".join(word for word in words if word not in _NUMBER_WORDS) or text
    return re.sub("(?<=plot)(no|number)$", "", key)  # as in `PlotNo`


def _select_sheet(
    sheets: Mapping[str, list[TableRecord]], match_counts: Mapping[str, int], path: Path
) -> list[TableRecord]:
    """Return the worksheet with the most expected columns."""
    max_count = max(match_counts.values(), default=0)
    names = [name for name, count in match_counts.items() if count == max_count]
    if len(names) > 1 and max_count:
        raise DatasetError(
            f"each of the worksheets {format_name_list(names)} could be the table. Combine them, "
            "hide all but one, or save one as CSV.",
            path=path,
        )
    return sheets[names[0]] if names else []
