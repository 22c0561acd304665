"""Reading Excel and OpenDocument workbooks as text cells. This needs the `field` extra."""

import io
import re
from datetime import datetime, time
from pathlib import Path

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from tassel_edge.errors import DatasetError
from tassel_edge.io.archive import read_archive
from tassel_edge.io.csv_table import ZIP_SIGNATURE, TableRecord, validate_cell_count
from tassel_edge.io.number_parsing import NumericText

_ODS_MEDIA_TYPE = b"application/vnd.oasis.opendocument"
_CELL_REFERENCE_PATTERN = re.compile(rb' r="([A-Z]{1,3})(\d{1,10})"[^<>/]{0,100}>')


def read_sheets(content: bytes, path: Path) -> dict[str, list[TableRecord]]:
    """Return the non-empty rows of each visible worksheet, by the worksheet's name.

    Raises:
        DatasetError: The workbook is corrupt, encrypted or over a limit.
    """
    has_merged_cells = True
    if content.startswith(ZIP_SIGNATURE):
        members = read_archive(content, path, {"", ".xml", ".rels", ".bin"})
        # Calamine allocates every cell up to the last one before it reports a size.
        validate_cell_count(sum(map(_measure_cell_range, members.values())), path)
        has_merged_cells = not any(part.startswith(_ODS_MEDIA_TYPE) for part in members.values())
    sheets = {}
    cell_count = 0
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for entry in workbook.sheets_metadata:
            if entry.typ != SheetTypeEnum.WorkSheet or entry.visible != SheetVisibleEnum.Visible:
                continue
            sheet = workbook.get_sheet_by_name(entry.name, load_merged_cells=has_merged_cells)
            last_row, last_column = sheet.end or (0, 0)
            cell_count += (last_row + 1) * (last_column + 1)
            validate_cell_count(cell_count, path)
            sheets[entry.name] = _read_records(sheet, has_merged_cells=has_merged_cells)
    except PasswordError as error:
        raise DatasetError(
            "the workbook has a password. Save it without one.", path=path
        ) from error
    except CalamineError as error:
        raise DatasetError(
            f"not a readable workbook ({str(error)[:120]}). Save it as .xlsx or CSV.", path=path
        ) from error
    return sheets


def _measure_cell_range(part: bytes) -> int:
    """Return the number of cells from A1 to the last non-empty one in an .xlsx worksheet."""
    row_count = 0
    columns = set()
    for match in _CELL_REFERENCE_PATTERN.finditer(part):
        columns.add(match[1])
        row_count = max(row_count, int(match[2]))
    column_numbers = [
        sum(26**power * (letter - ord("A") + 1) for power, letter in enumerate(reversed(column)))
        for column in columns
    ]
    return row_count * max(column_numbers, default=0)


def _read_records(sheet: CalamineSheet, *, has_merged_cells: bool) -> list[TableRecord]:
    values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    rows = [list(map(_format_cell, row_values)) for row_values in values]
    # A value that is merged over several rows, such as a date, applies to each of them.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merged_cells else ():
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row) and any(row):
                row[left] = rows[top][left]
    return [TableRecord(line, row) for line, row in enumerate(rows, 1) if any(row)]


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return NumericText(f"{value:.15g}")  # the precision that a spreadsheet displays
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    if isinstance(value, CellError):
        return value.value
    return str(value).strip()
