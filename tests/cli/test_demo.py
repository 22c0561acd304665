import re
import runpy
import sys

import pytest


def test_demo_count_is_close_to_rendered_ground_truth(tmp_path, monkeypatch, capsys):
    pytest.importorskip("numba")
    monkeypatch.setattr(sys, "argv", ["demo", "-o", str(tmp_path)])
    monkeypatch.setattr("timeit.repeat", lambda *args, **kwargs: [1.0])  # skips the FPS benchmark

    with pytest.raises(SystemExit) as exit_info:
        runpy.run_module("tassel_export.demo", run_name="__main__")

    stdout = capsys.readouterr().out
    count, true_count = map(int, re.search(r"Counted (\d+).*true count is (\d+)", stdout).groups())
    assert exit_info.value.code == 0
    assert count == pytest.approx(true_count, rel=0.1)  # the 3D scene has overlapping tassels
    assert "rendered" in stdout
    assert (tmp_path / "rendered-field.boxes.jpg").exists()
