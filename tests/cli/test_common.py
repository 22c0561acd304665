"""The help text, options, logging and error handling that all commands share."""

import dataclasses
import logging
from importlib.metadata import distribution

import cv2
import pytest
from typer.testing import CliRunner

from support import run_cli, run_python
from tassel_edge.cli import detect
from tassel_edge.cli.common import create_app
from tassel_edge.detector_config import DetectorConfig

ENTRY_POINTS = distribution("tassel-edge").entry_points
LOGGER_NAMES = ["tassel_edge", "tassel_export", "tassel_engines"]


def emit_debug_records() -> None:
    for name in [*LOGGER_NAMES, "other_library"]:
        logging.getLogger(f"{name}.module").debug("value is %s", "a\nb")


@pytest.mark.parametrize("entry_point", ENTRY_POINTS, ids=lambda entry_point: entry_point.name)
def test_help_shows_example(entry_point):
    assert f"Example:\n    {entry_point.name} " in run_cli(entry_point.load(), "--help").stdout


@pytest.mark.parametrize("command", ["tassel-detect", "tassel-eval", "tassel-count", "tassel-fly"])
def test_help_lists_all_detector_options(command):
    options = {f"--{field.name.replace('_', '-')}" for field in dataclasses.fields(DetectorConfig)}

    help_text = run_cli(ENTRY_POINTS[command].load(), "--help").stdout

    listed_options = {line.split()[0] for line in help_text.splitlines() if line.startswith("  --")}
    assert len(options) == 6
    assert listed_options >= {*options, "--verbose"}


def test_verbose_prints_debug_records_of_project_loggers():
    result = run_cli(create_app(emit_debug_records, example="example"), "--verbose")

    assert result.stdout == ""
    assert result.stderr.splitlines() == [
        f"debug: {name}.module: value is a\\nb" for name in LOGGER_NAMES
    ]


def test_verbose_restores_logging_configuration_on_exit():
    app = create_app(emit_debug_records, example="example")
    run_cli(app, "--verbose")

    assert run_cli(app).stderr == ""
    assert logging.getLogger("tassel_edge").level == logging.NOTSET


def test_missing_extra_prints_install_command_in_one_line():
    result = run_python(
        "import sys; sys.modules['torch'] = None; "
        "from tassel_export.cli import export_app; export_app()"
    )

    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "-m pip install 'tassel-edge[train]'" in result.stderr


@pytest.mark.parametrize("option", ["--tassel-px", "--window-px", "--threshold", "--threads"])
def test_setting_error_names_command_line_option(option):
    assert run_cli(detect.app, "a.jpg", option, 0).stderr.startswith(f"error: {option} must be")


def test_stdout_escapes_characters_outside_its_encoding(field, tmp_path):
    cv2.imwrite(str(tmp_path / "a.jpg"), field.image_bgr[:128, :128])
    path = (tmp_path / "a.jpg").rename(tmp_path / "玉米.jpg")

    result = CliRunner(charset="cp1252").invoke(detect.app, [str(path)], catch_exceptions=False)

    assert result.exit_code == 0
    assert "\\u7389\\u7c73.jpg: " in result.stdout
