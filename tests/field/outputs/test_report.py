import json
import os
import shutil
import subprocess

import pytest

from tassel_edge.field import count_field

# Replaces the page with measurements of itself.
PROBE_SCRIPT = """<script>onload = () => document.body.textContent = JSON.stringify({
    images_decoded: [...document.images].map(image => image.naturalWidth > 0),
    request_count: performance.getEntriesByType("resource").length,
    map_height: document.querySelector(".map").getBoundingClientRect().height,
    has_overflow: document.documentElement.scrollWidth > innerWidth,
    texts: [...document.querySelectorAll(".figures b, td")].map(element => element.innerText),
}).replaceAll("<", "(")</script>"""
CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--dump-dom",
)


def measure_page(html, directory):
    """Load `html` in Chromium, and return the result of `PROBE_SCRIPT`."""
    path = directory / "probe.html"
    path.write_text(html.replace('<html lang="en">', f"<html>{PROBE_SCRIPT}", 1))
    command = ["chromium", *CHROMIUM_FLAGS, f"--user-data-dir={directory / 'profile'}"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    dom = subprocess.check_output([*command, path.as_uri()], text=True, timeout=200)
    return json.loads(dom.partition("<body>")[2].partition("</body>")[0].replace("&gt;", ">"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_report_renders_offline_and_escapes_plot_ids(survey_photos, write_plots, tmp_path):
    plot_id = "</title><img src=x onerror=alert(1)>"
    plots = write_plots(((2, 1, 5, 3), {"id": plot_id}))
    result = count_field(survey_photos[:2], tmp_path, plots=plots)

    page = measure_page((tmp_path / "report.html").read_text(), tmp_path)

    assert page["images_decoded"] == [True] * 18
    assert page["request_count"] == 0
    assert page["map_height"] > 200
    assert not page["has_overflow"]
    assert {str(result.count), plot_id.replace("<", "(")} < set(page["texts"])
