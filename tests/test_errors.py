import json
import pickle
from pathlib import Path

import pytest

from tassel_edge import DatasetError, SettingError, TasselError, WarningMessage


def format_flag(parameter):
    return "--" + parameter.replace("_", "-")


@pytest.mark.parametrize(
    ("path", "line", "expected"),
    [
        (None, None, "reason."),
        ("a.csv", None, "a.csv: reason."),
        ("a.csv", 3, "a.csv, line 3: reason."),
    ],
)
def test_error_message_starts_with_location(path, line, expected):
    error = TasselError("reason.", path=path, line=line)

    assert str(error) == expected
    assert (error.reason, error.path, error.line) == ("reason.", path and Path(path), line)


@pytest.mark.parametrize(
    "error",
    [
        DatasetError("reason.", path="a.csv", line=3),
        SettingError("fov_deg is invalid.", parameters=["fov_deg"], path="a.csv"),
    ],
)
def test_error_attributes_round_trip_through_pickle(error):
    restored = pickle.loads(pickle.dumps(error))

    assert type(restored) is type(error)
    assert vars(restored) == vars(error)
    assert str(restored) == str(error)


def test_setting_error_is_value_error():
    assert isinstance(SettingError("reason."), ValueError)


def test_format_message_replaces_first_exact_mention_outside_path():
    error = SettingError(
        "max_threads, --threads, threads, threads and fov_deg.",
        parameters=["threads", "fov_deg"],
        path="threads",
    )

    expected = "threads: max_threads, --threads, --threads, threads and --fov-deg."
    assert error.format_message(format_flag) == expected
    assert str(error) == f"threads: {error.reason}"


def test_warning_message_is_string_with_picklable_kind():
    warning = pickle.loads(pickle.dumps(WarningMessage("coarse", "Text.")))

    assert (type(warning), warning.kind, warning) == (WarningMessage, "coarse", "Text.")
    assert json.dumps([warning]) == '["Text."]'
