import pytest

from tassel_edge.formatting import escape_unprintable, format_count, format_name_list


@pytest.mark.parametrize(
    ("value", "expected"),
    [("玉米 é", "玉米 é"), ("a\nb\x1b", r"a\nb\x1b"), ("Ma\udcefs", r"Ma\udcefs"), (1.5, "1.5")],
    ids=["unicode", "control-characters", "surrogate", "number"],
)
def test_escape_unprintable_escapes_only_unprintable_characters(value, expected):
    assert escape_unprintable(value) == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [([], ""), (["a", "b"], "a, b"), (["a", "b", "c", "d"], "a, b and 2 more")],
)
def test_format_name_list_truncates_after_max_count(names, expected):
    assert format_name_list(names, max_count=2) == expected


@pytest.mark.parametrize(("count", "expected"), [(0, "0 plots"), (1, "1 plot"), (2, "2 plots")])
def test_format_count_pluralizes_noun(count, expected):
    assert format_count(count, "plot") == expected


def test_escape_unprintable_keeps_no_break_spaces_and_joiners():
    assert escape_unprintable("A\u00a01\u202f2\u200c3\u2028") == "A\u00a01\u202f2\u200c3\\u2028"
