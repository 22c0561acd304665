import pytest

from tassel_edge import DatasetError
from tassel_edge.io.csv_table import read_csv


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.csv"


def test_csv_row_has_path_and_starting_line(path):
    path.write_text('Title\n\nplot,count\n"a\nb",1\nplot,count\nc,2\n')

    rows = read_csv(path)

    assert [(row.path, row.line) for row in rows] == [(path, 4), (path, 7)]
    assert rows[1].location == f"{path}, line 7"
    assert str(rows[1].create_error("reason.")) == f"{path}, line 7: reason."


def test_read_csv_uses_default_columns_without_header(path):
    path.write_text("3\n4\n")

    rows = read_csv(path, default_columns=("image", "count"))

    assert [row.cells for row in rows] == [{"count": "3"}, {"count": "4"}]


@pytest.mark.parametrize(
    ("text", "pattern", "expected_line"),
    [
        ("Plot ID,plot_id\n1,2", "'plot_id' twice", 1),
        ("plot,count\na,1\nb,2,3", "more cells", 3),
        ('plot,count\n"a,1\nb,2', "not valid CSV", 2),
        ("plot,count\n", "data row", None),
        ("", "data row", None),
    ],
)
def test_read_csv_reports_location_of_malformed_table(path, text, pattern, expected_line):
    path.write_text(text)

    with pytest.raises(DatasetError, match=pattern) as raised:
        read_csv(path)

    assert (raised.value.path, raised.value.line) == (path, expected_line)


@pytest.mark.parametrize("cell", ["many", "nan", "-1", "1.5", "1.000", '"1,000"', "1e9"])
def test_get_count_reports_location_of_invalid_cell(path, cell):
    path.write_text(f"plot,count\na,{cell}")
    (row,) = read_csv(path)

    with pytest.raises(DatasetError) as raised:
        row.get_count("count")

    assert raised.value.reason.startswith("count ")
    assert (raised.value.path, raised.value.line) == (path, 2)
