"""Hand counts, and the bias that is estimated from them."""

import re
from contextlib import suppress

import numpy as np
import pytest
import shapely
from hypothesis import given

from support import EDGE_CASE_NUMBERS, corrupt_bytes, run_cli
from tassel_edge import DatasetError
from tassel_edge.cli.count import app
from tassel_edge.field import count_field
from tassel_edge.field.plots.reader import Plot
from tassel_edge.field.plots.statistics import read_hand_counts

CSV_TEMPLATE = "plot;count;date\nA;{};2027-07-15\n"


@pytest.fixture(scope="module")
def fuzz_path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "counts.csv"


@given(
    corrupt_bytes(CSV_TEMPLATE.format(12).encode())
    | EDGE_CASE_NUMBERS.map(CSV_TEMPLATE.format).map(str.encode)
)
def test_read_hand_counts_returns_valid_values_or_raises(fuzz_path, content):
    fuzz_path.write_bytes(content)

    with suppress(DatasetError):
        counts = read_hand_counts(fuzz_path, [Plot("A", shapely.box(0, 0, 1, 1), {}, None)])
        assert all(0 <= count < 1e9 and count == int(count) for count in counts.values())


def test_hand_counts_give_bias_and_confidence_interval(
    render_crop_rows, write_mosaic, write_plots, tmp_path
):
    mosaic = write_mosaic(render_crop_rows((1, 8), (3, 6), (5, 4)))
    plots = write_plots(*(((x - 0.9, 0.1, x + 0.9, 3.2), {"id": f"0{x}"}) for x in (1, 3, 5)))
    hand_counts = tmp_path / "counts.csv"
    hand_counts.write_text(
        "\ufeffCounted by hand\r\n\r\nPlot ID;Count\r\n01;10\r\n03;7\r\n05;5,0\r\n"
    )

    estimate = count_field(mosaic, plots=plots, hand_counts=hand_counts).get_summary()[
        "hand_counts"
    ]

    assert (estimate["bias"], estimate["corrected_count"]) == (pytest.approx(18 / 22 - 1), 22)
    # The residuals are 2/9, -3/9 and 1/9, and Student's t is 4.303.
    margin = 4.303 * np.std([2, -3, 1], ddof=1) / 9 * 3**0.5
    assert estimate["interval"] == pytest.approx((22 - margin, 22 + margin), abs=0.01)


def test_hand_count_with_thousands_separator_is_rejected(write_plots, tmp_path):
    plots = write_plots(((0, 0, 1, 1), {"id": "01"}))
    hand_counts = tmp_path / "counts.csv"
    hand_counts.write_text('plot,count\n01,"1,000"')

    with pytest.raises(DatasetError, match=r"line 2.*thousands"):
        count_field(tmp_path, plots=plots, hand_counts=hand_counts)


def test_cli_warns_of_missing_plot_ids_and_unused_hand_counts(
    render_crop_rows, write_mosaic, write_plots, tmp_path
):
    mosaic = write_mosaic(render_crop_rows((1, 8)))
    plots = write_plots(
        ((0.1, 0.1, 1.9, 3.2), {"Entry": "007"}), ((50, 0, 52, 3), {"Entry": "008"})
    )
    hand_counts = tmp_path / "counts.csv"
    hand_counts.write_text("plot,count\n007,10\n008,7\n")
    arguments = mosaic, "-o", tmp_path / "out", "--plots", plots

    without_ids = run_cli(app, *arguments)
    with_ids = run_cli(app, *arguments, "--plot-id", "entry", "--hand-counts", hand_counts)

    assert "(--plot-id) to one of Entry" in without_ids.stderr
    assert re.search(r"-20\.0%.* 1 plot", with_ids.stdout)
    assert "Hand counts of 008 are unused" in with_ids.stderr


def test_hand_counts_match_by_plot_id_column_and_date(
    render_crop_rows, write_mosaic, write_plots, tmp_path
):
    plots = write_plots(
        ((0.2, 0.2, 2, 3), {"id": 1, "plot": 2}), ((3.2, 0.2, 5, 3), {"id": 2, "plot": 1})
    )
    hand_counts = tmp_path / "counts.csv"
    hand_counts.write_text("id,plot,date,count\n1,2,,6\n2,1,2027-07-26,9\n")
    mosaic = write_mosaic(render_crop_rows((1, 6), (4, 3)), "2027-07-25.tif")

    result = count_field(mosaic, plots=plots, plot_id="id", hand_counts=hand_counts)

    assert [(bias.plot_count, bias.bias) for bias in result.biases.values()] == [(1, 0)]
    assert "dated 2027-07-26 are unused" in result.warnings[-1]
    assert result.warnings[-1].kind == "hand-counts-unused"
