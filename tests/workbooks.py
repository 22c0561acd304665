"""Writing minimal .xlsx files."""

import zipfile
from datetime import date
from xml.sax.saxutils import escape

import pytest

_SCHEMAS = "http://schemas.openxmlformats.org"
_MAIN = f"{_SCHEMAS}/spreadsheetml/2006/main"
_LINKS = f"{_SCHEMAS}/officeDocument/2006/relationships"


def write_workbook(path, *sheets, merged_range=None, hidden_indices=()):
    """Write each list of rows as a worksheet, named S0, S1, ... A None value is an empty cell."""
    pytest.importorskip("python_calamine", reason="it has no recent release for Python 3.10")
    indices = range(len(sheets))
    states = ["hidden" if index in hidden_indices else "visible" for index in indices]
    entries = "".join(
        f'<sheet name="S{i}" sheetId="{i + 1}" state="{states[i]}" r:id="r{i}"/>' for i in indices
    )
    parts = {
        "_rels/.rels": _format_relationships("officeDocument", ["xl/workbook.xml"]),
        "xl/_rels/workbook.xml.rels": _format_relationships(
            "worksheet", [f"worksheets/sheet{index}.xml" for index in indices]
        ),
        "xl/workbook.xml": f'<workbook xmlns="{_MAIN}" xmlns:r="{_LINKS}">'
        f"<sheets>{entries}</sheets></workbook>",
        "xl/styles.xml": f'<styleSheet xmlns="{_MAIN}">'
        '<cellXfs><xf numFmtId="0"/><xf numFmtId="14"/></cellXfs></styleSheet>',
    }
    merged = f'<mergeCells><mergeCell ref="{merged_range}"/></mergeCells>' if merged_range else ""
    for index, rows in enumerate(sheets):
        data = "".join(_format_row(number, row) for number, row in enumerate(rows, 1))
        parts[f"xl/worksheets/sheet{index}.xml"] = (
            f'<worksheet xmlns="{_MAIN}"><sheetData>{data}</sheetData>{merged}</worksheet>'
        )
    return write_archive(path, parts)


def write_archive(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def _format_relationships(kind, targets):
    entries = "".join(
        f'<Relationship Id="r{index}" Type="{_LINKS}/{kind}" Target="{target}"/>'
        for index, target in enumerate(targets)
    )
    return f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">{entries}</Relationships>'


def _format_row(number, values):
    cells = []
    for index, value in enumerate(values):
        start = f'<c r="{chr(ord("A") + index)}{number}"'
        if isinstance(value, date):
            cells.append(f'{start} s="1"><v>{(value - date(1899, 12, 30)).days}</v></c>')
        elif isinstance(value, str):
            cells.append(f'{start} t="inlineStr"><is><t>{escape(value)}</t></is></c>')
        elif value is not None:
            cells.append(f"{start}><v>{value}</v></c>")
    return f'<row r="{number}">{"".join(cells)}</row>'
