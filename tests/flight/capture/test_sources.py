"""Errors for invalid sources, which must not disclose a password."""

from pathlib import Path

import pytest

from support import run_cli
from tassel_edge import MediaError
from tassel_edge.cli.fly import app
from tassel_edge.flight import Flight


@pytest.mark.parametrize(
    "source",
    [
        "rtsp:/me:hunter2@127.0.0.1/a",
        "http://127.0.0.1/?pwd=hunter2",
        "rtspsrc user-pw=hunter2 ! x",
    ],
)
def test_invalid_source_error_omits_password(source, tmp_path):
    result = run_cli(app, source, "--log", tmp_path)

    assert result.exit_code == 1
    assert len(result.stderr.splitlines()) == 1
    assert "hunter2" not in result.output


def test_extra_argument_error_omits_password(tmp_path):
    result = run_cli(app, "--log", tmp_path, "logs", "rtsp://me:hunter2@127.0.0.1/a")

    assert result.exit_code == 2
    assert "hunter2" not in result.output


def test_missing_file_error_includes_path():
    with pytest.raises(MediaError, match=r"my flight!\.mp4: no such file") as error:
        Flight("my flight!.mp4")

    assert error.value.path == Path("my flight!.mp4")
