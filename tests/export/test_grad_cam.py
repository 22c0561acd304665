from pathlib import Path

import cv2
import numpy as np
import pytest

from support import run_cli
from tassel_edge.datasets.render import render_field
from tassel_export import cli
from tassel_export.checkpoint import Checkpoint
from tassel_export.grad_cam import compute_grad_cam

pytestmark = pytest.mark.usefixtures("single_torch_thread")


@pytest.mark.parametrize("name", ["swift", "ralsd-yolo"])
def test_grad_cam_is_higher_inside_tassel_boxes(name):
    field = render_field(size_hw=(300, 420), tassel_px=31, tasselled=0.4)
    tassel_mask = np.zeros((300, 420), bool)
    for left, top, right, bottom in field.boxes_px.astype(int):
        tassel_mask[top:bottom, left:right] = True

    heatmap = compute_grad_cam(Checkpoint.load(name), field.image_bgr)

    assert heatmap[tassel_mask].mean() > 2 * heatmap[~tassel_mask].mean()


def test_heatmap_command_writes_image_without_overwriting_input(tmp_path, field):
    input_path = tmp_path / "a.png"
    cv2.imwrite(str(input_path), field.image_bgr[:400, :400])

    first_path = Path(run_cli(cli.heatmap_app, input_path, "-o", tmp_path).stdout.strip())
    first_content = first_path.read_bytes()
    second_path = Path(run_cli(cli.heatmap_app, first_path, "-o", tmp_path).stdout.strip())

    assert cv2.imread(str(first_path)).std() > 10
    assert first_path.read_bytes() == first_content
    assert set(tmp_path.iterdir()) == {input_path, first_path, second_path}
