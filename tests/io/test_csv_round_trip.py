import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tassel_edge.io.csv_table import read_csv

CELL_TEXTS = st.text("019-.,;e \t\n\"'=é", max_size=4)


@pytest.fixture(scope="module")
def csv_path(tmp_path_factory):
    return tmp_path_factory.mktemp("round-trip") / "table.csv"


@given(
    rows=st.lists(st.tuples(CELL_TEXTS, st.integers(0, 999)), min_size=1),
    delimiter=st.sampled_from(",;\t"),
    preamble=st.sampled_from(["", "Trial 7\n\n", "sep={}\n"]),
)
def test_read_csv_round_trips_csv_writer_output(csv_path, rows, delimiter, preamble):
    with csv_path.open("w", newline="", encoding="utf-8-sig") as file:
        file.write(preamble.format(delimiter))
        csv.writer(file, delimiter=delimiter).writerows([("Plot ID", "Count"), *rows])

    actual = [(row.get_text("plot_id"), row.get_count("count")) for row in read_csv(csv_path)]

    assert actual == [(name.strip(), count) for name, count in rows]
