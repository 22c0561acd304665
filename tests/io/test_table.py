"""Tables as users save them: encodings, workbooks, column names and number formats."""

from datetime import date

import pytest

from tassel_edge import DatasetError
from tassel_edge.io.csv_table import read_csv
from tassel_edge.io.table import match_columns, read_table
from workbooks import write_archive, write_workbook

COLUMNS = [["plot"], ["count"]]


@pytest.fixture
def path(tmp_path):
    """The content, and not the suffix, determines the format."""
    return tmp_path / "table"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_read_table_decodes_excel_encodings(path, encoding):
    path.write_bytes("plot\tcount\r\nGröße \N{EN DASH} 1\t3\r\n".encode(encoding))

    assert read_table(path, COLUMNS).rows[0].get_text("plot") == "Größe \N{EN DASH} 1"


@pytest.mark.parametrize(("text", "encoding"), [("玉米", "gbk"), ("Делянка", "cp1251")])
def test_read_table_rejects_undeclared_encoding_of_other_script(path, text, encoding):
    path.write_bytes(f"plot,count\n{text},3".encode(encoding))

    with pytest.raises(DatasetError, match="CSV UTF-8"):
        read_table(path, COLUMNS)


def test_read_table_selects_worksheet_and_formats_cells(path):
    layout = [("Plot", "Range"), (101, 1)]
    counts = [
        ("Trial 7",),
        (),
        ("Plot", "Count", "Date"),
        (101, 1.125, date(2027, 7, 5)),
        ("07", 2),
    ]
    write_workbook(path, layout, counts, counts, merged_range="C4:C5", hidden_indices=[2])

    first, second = read_table(path, COLUMNS).rows

    assert (first.line, first.cells) == (4, {"Plot": "101", "Count": "1.125", "Date": "2027-07-05"})
    assert second.cells == {"Plot": "07", "Count": "2", "Date": "2027-07-05"}
    with pytest.raises(DatasetError, match="integer"):
        first.get_count("count")


def test_read_table_names_ambiguous_worksheets(path):
    write_workbook(path, *[[("Plot", "Count"), (1, 2)]] * 2)

    with pytest.raises(DatasetError, match="worksheets S0, S1"):
        read_table(path, COLUMNS)


def test_read_table_rejects_sparse_worksheet_before_loading_it(path):
    pytest.importorskip("python_calamine")
    write_archive(path, {"xl/worksheets/sheet1.xml": '<c r="CA1048576"><v>1</v></c>'})

    with pytest.raises(DatasetError, match="20,000,000 cells"):
        read_table(path, COLUMNS)


def test_read_table_rejects_other_archives(path):
    pytest.importorskip("python_calamine")
    with pytest.raises(DatasetError, match="not a readable workbook"):
        read_table(write_archive(path, {"a.xml": "<a/>"}), COLUMNS)


def test_read_csv_advises_saving_workbook_as_csv(path):
    with pytest.raises(DatasetError, match=r"workbook.*as CSV"):
        read_csv(write_workbook(path, [("image", "count"), ("a.jpg", 2)]))


@pytest.mark.parametrize(
    ("column", "name", "is_match"),
    [
        ("Plot No.", "plot", True),
        ("Plot #", "plot", True),
        ("No. of tassels", "tassels", True),
        ("Longitude (deg)", "longitude", True),
        ("Längengrad [°]", "langengrad", True),
        ("Stand (plants/ha)", "stand", False),
        ("Stand %", "stand", False),
        ("Count (ears)", "count", False),
        ("Stand count", "count", False),
    ],
)
def test_match_columns_ignores_only_notation(column, name, is_match):
    assert match_columns([column], [name]) == [column] * is_match


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.200", "950"], [1200, 950]),
        (["1,000", "950"], [1000, 950]),
        (["1.200", "2.000"], [1200, 2000]),
        (["1\N{NO-BREAK SPACE}200", "1'200", "1.200,0"], [1200] * 3),
        (["12.000", "7.0"], [12, 7]),
    ],
)
def test_get_count_infers_thousands_separator_from_column(path, cells, expected):
    path.write_text("plot;count\n" + "".join(f"A;{cell}\n" for cell in cells), "utf-8")

    assert [row.get_count("count") for row in read_csv(path)] == expected


@pytest.mark.parametrize("cells", [["12.333", "12"], ["12.000", "14.000"], ["1.2.3", "4"]])
def test_get_count_rejects_averages_and_ambiguous_separators(path, cells):
    path.write_text("plot;count\n" + "".join(f"A;{cell}\n" for cell in cells))

    with pytest.raises(DatasetError, match=f"line 2.*'{cells[0]}'"):
        read_csv(path)[0].get_count("count")


@pytest.mark.parametrize(
    ("row", "expected"),
    [("1.200;-93,6", 1200), ("1,200;-93,6", 1.2), ("1,200;-93.6", 1200), ("1.200;7", 1.2)],
)
def test_get_number_infers_decimal_separator_from_table(path, row, expected):
    path.write_text(f"x;lon\n{row}")

    assert read_csv(path)[0].get_number("x") == expected
