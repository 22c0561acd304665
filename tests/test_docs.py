"""The manual's examples run, its links resolve, and its generated pages are current."""

import importlib.util
import re
import runpy
import shlex
import textwrap
from importlib.metadata import distribution
from pathlib import Path

import cv2
import pytest

from support import run_cli, write_dataset, write_video

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "benchmarks" / "README.md", *sorted(ROOT.glob("docs/*.md"))]

requires_torch = pytest.mark.skipif(
    not importlib.util.find_spec("torch"), reason="the manual covers training"
)


def find_examples(page):
    blocks = re.findall(r"```(sh|python)\n(.*?) *```", page.read_text(), re.DOTALL)
    return [(language, textwrap.dedent(code)) for language, code in blocks]


def get_relative_name(page):
    return str(page.relative_to(ROOT))


def list_anchors(page):
    """Return the fragment identifiers that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@requires_torch
@pytest.mark.parametrize("page", list(filter(find_examples, PAGES)), ids=get_relative_name)
def test_examples_run(page, field, tmp_path, monkeypatch):
    """The examples run verbatim, except for shorter training, parity checks and benchmarks."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tassel_edge.evaluation.parity.RENDERED_SAMPLE_COUNT", 2)
    # A loaded machine can exceed the timeout for closing a flight log.
    monkeypatch.setattr("tassel_edge.flight.flight._JOIN_TIMEOUT_S", 60)
    if "my-field" in page.read_text():
        write_dataset(tmp_path / "my-field")
    write_video(tmp_path / "flight.mp4", [field.image_bgr] * 2)
    (tmp_path / "photos").mkdir()
    for name in ("photos/a.jpg", "DJI_0042.JPG"):
        cv2.imwrite(name, field.image_bgr)

    for language, code in find_examples(page):
        if language == "python":
            exec(code, {})
            continue
        for line in code.replace("--minutes 10", "--minutes 0.01").splitlines():
            script, *arguments = shlex.split(line, comments=True)
            if script == "make":  # running it would create a venv, and recurse into this test
                assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
                continue
            if script == "tassel-bench":
                arguments += ["--runs", "3", "--warm-up", "1"]
            result = run_cli(distribution("tassel-edge").entry_points[script].load(), *arguments)
            assert result.exit_code == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=get_relative_name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or anchor in list_anchors(path)


@requires_torch
def test_generated_pages_are_current():
    generators = runpy.run_path(ROOT / "docs" / "generate_reference.py")["GENERATORS"]

    for file_name, generate_page in generators.items():
        assert (ROOT / "docs" / file_name).read_text() == generate_page(), "Run `make docs`."
