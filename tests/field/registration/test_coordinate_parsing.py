import pytest

from tassel_edge.field.registration.coordinate_parsing import parse_lon_lat


@pytest.mark.parametrize(
    "texts",
    [
        ("-93.6", "42.01"),
        ("\N{MINUS SIGN}93,600", "42,010"),
        ("-9.36e1", "42.01°"),
        ("42.01", "-93.6"),
        ("42.01 N", "W93.6"),
        ("93°36'00.0\"W", "42°00\N{PRIME}36\N{DOUBLE PRIME}N"),
        ("-93 36", "42 0 36"),
    ],
)
def test_parse_lon_lat_accepts_common_notations(texts):
    assert parse_lon_lat(*texts) == pytest.approx((-93.6, 42.01))


def test_parse_lon_lat_orders_by_hemisphere():
    assert parse_lon_lat("48N", "11E") == (11, 48)


@pytest.mark.parametrize(
    "texts", [("500000", "4650000"), ("11N", "48N"), ("-93W", "42"), ("93 61", "42"), ("", "42")]
)
def test_parse_lon_lat_rejects_other_text(texts):
    assert parse_lon_lat(*texts) is None
