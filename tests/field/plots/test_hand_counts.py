"""Hand counts as breeders record them."""

from datetime import date

import pytest
import shapely

from tassel_edge import DatasetError
from tassel_edge.field.plots.hand_counts import group_hand_counts, read_hand_counts
from tassel_edge.field.plots.reader import Plot
from workbooks import write_workbook

OUTLINE = shapely.box(0, 0, 3e-5, 3e-5)  # 11 m2
PLOTS = [Plot(plot_id, OUTLINE, {}, None) for plot_id in ("001", "002", "003", "B\u00a0é")]
JULY_8, JULY_15, AUGUST_7 = date(2027, 7, 8), date(2027, 7, 15), date(2027, 8, 7)


@pytest.fixture
def read_counts(tmp_path):
    def read_by_date(text, flight_dates=(JULY_8, JULY_15)):
        (tmp_path / "counts.csv").write_text(text, "utf-8")
        return group_hand_counts(read_hand_counts(tmp_path / "counts.csv", PLOTS), flight_dates)[0]

    return read_by_date


@pytest.mark.parametrize(
    "text",
    [
        "Plot No.,Stand count,Tassel count\n1,50,40\n2,50,NA\n3,50,\nb e\u0301,50,7\nTotal,200,47",
        "Parzelle;Rispen\n;(Anzahl)\n001;40,0\n002;-\nB é;7\nMittelwert;23,5\nSD;23,3",
        "Rep,Plot,Tassels\n1,1,40\n1,B é,7\nTotal,3,47",
        "plot,count\n1,40\nB é,7\nCounted on 15 July\n,47",
        "plot,count,Planting date\n1,40,2027-05-01\nB é,7,2027-05-01",
    ],
    ids=["english", "german", "summed-ids", "unlabeled-total", "planting-date"],
)
def test_hand_counts_skip_missing_values_and_summaries(read_counts, text):
    assert read_counts(text) == {JULY_8: {}, JULY_15: {"001": 40, "B\u00a0é": 7}}


@pytest.mark.parametrize(
    "text",
    [
        *("2027-07-08", "2027/7/8", "20270708", "2027年7月8日", "2027-07-08T10:30:00", "46576"),
        *("08/07/2027", "7/8/27", "08.07.2027", "8.7.", "27-07-08", "7/8/2027 10:30 AM"),
        *("8-Jul", "08-Jul-27", "Thursday, July 8th, 2027", "8. Juli 2027", "8 juil. 2027"),
    ],
)
def test_local_date_matches_flight(read_counts, text):
    assert read_counts(f"plot;count;Scoring date\n1;40;{text}") == {
        JULY_8: {"001": 40},
        JULY_15: {},
    }


def test_date_order_is_resolved_from_column_or_rejected(read_counts):
    text, flight_dates = "plot,count,date\n1,40,07/08/2027\n", [JULY_8, AUGUST_7]

    assert read_counts(text + "2,9,07/20/2027", flight_dates)[JULY_8] == {"001": 40}
    assert read_counts(text + "2,9,20/07/2027", flight_dates)[AUGUST_7] == {"001": 40}
    with pytest.raises(DatasetError, match=r"line 2.*2027-07-08 or 2027-08-07"):
        read_counts(text, flight_dates)


def test_workbook_can_have_one_column_per_date(tmp_path):
    rows = [("Plot", JULY_8, JULY_15), (1, 4, 40), (2, None, 30), ("Mean", 4, 35)]

    hand_counts = read_hand_counts(write_workbook(tmp_path / "a.xlsx", rows), PLOTS)

    expected = {JULY_8: {"001": 4}, JULY_15: {"001": 40, "002": 30}}
    assert group_hand_counts(hand_counts, [JULY_8, JULY_15]) == (expected, [])


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("plot,count,vigor\nX9,40,average", "line 2: no plot has the plot_id 'X9'"),
        ("plot,count\n1,40\n,12", "line 3: no plot has"),
        ("plot,count\n1,12.333\n2,11.667", "line 2.*too many"),
        ("plot,count\n1,#DIV/0!", "line 2.*must be a number"),
        ("plot,count\n1,NA", "no plot has a value"),
        ("plot,ears\n1,40", "no column named count. The columns are plot, ears"),
        ("plot,count,date\n1,40,31/02/2027", "line 2.*not a date"),
        ("plot,count,date\n1,40,2027-07-08\n1,41,8/7/2027", "line 3.*two counts"),
    ],
)
def test_invalid_hand_counts_error_names_cause(read_counts, text, pattern):
    with pytest.raises(DatasetError, match=pattern):
        read_counts(text)
