"""`make demo`: count the tassels in a rendered field, and compare with the ground truth."""

import statistics
import timeit
from pathlib import Path
from typing import Annotated

from typer import Option

from tassel_edge.cli.common import create_app, open_detector, print_stderr, require_extra
from tassel_edge.detector_config import DetectorConfig
from tassel_edge.media.drawing import draw_detections, save_jpeg

_TIMED_RUN_COUNT = 20
_DEFAULT_OUTPUT_DIRECTORY = Path("runs/demo")


def run_demo(
    output: Annotated[
        Path, Option("--output", "-o", help="Output directory for the annotated image.")
    ] = _DEFAULT_OUTPUT_DIRECTORY,
    seed: Annotated[int, Option(min=0, help="Random seed of the rendered field.")] = 5,
) -> None:
    """Render a maize field, count its tassels, and compare with the ground truth."""
    with require_extra("render"):
        from tassel_export.rendering import render_scene

    print_stderr("Rendering a maize canopy in 3D.")
    field = render_scene(
        seed, size_hw=(1080, 1920), tassel_px=62, tilt_deg=0, tasselled_fraction=0.97, is_sharp=True
    )
    with open_detector(DetectorConfig()) as detector:
        detections = detector.detect(field.image_bgr)
        latencies_s = timeit.repeat(
            lambda: detector.detect(field.image_bgr), number=1, repeat=_TIMED_RUN_COUNT
        )
    fps = 1 / statistics.median(latencies_s)
    path = output / "rendered-field.boxes.jpg"
    save_jpeg(path, draw_detections(field.image_bgr, detections))

    print("This field is rendered, not photographed. For real photos: make demo SOURCE=path")
    print(f"Counted {len(detections)} tassels; the true count is {len(field.boxes_px)}.")
    print(
        f"{fps:.0f} FPS at 1920x1080 on {detector.backend} ({detector.precision}), "
        "including the scale search."
    )
    print(f"Annotated image: {path}")


if __name__ == "__main__":
    create_app(run_demo, example="python -m tassel_export.demo --seed 3")()
