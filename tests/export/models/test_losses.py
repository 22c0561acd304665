import pytest
import torch

from tassel_export.models import build_network
from tassel_export.models.base import Targets, compute_cell_centers
from tassel_export.models.losses.anchor_based import DEFAULT_ANCHORS_PX, fit_anchors_to_boxes
from tassel_export.models.losses.iou import compute_ciou, compute_iou, compute_siou
from tassel_export.models.losses.task_aligned import compute_task_aligned_loss

pytestmark = pytest.mark.usefixtures("single_torch_thread")


@pytest.mark.parametrize(
    ("box_pair", "expected"),
    [
        ([[0, 0, 4, 4], [1, 2, 7, 5]], [0.214286, 0.127699, 0.124487]),
        ([[1, 1, 3, 3], [0, 0, 4, 4]], [0.25, 0.25, 0.226031]),
    ],
)
def test_iou_variants_have_expected_values_and_finite_gradients(box_pair, expected):
    boxes = torch.tensor(box_pair).float().requires_grad_()

    values = torch.stack([compute_iou(*boxes), compute_ciou(*boxes), compute_siou(*boxes)])
    values.sum().backward()

    assert values.tolist() == pytest.approx(expected, abs=1e-6)
    assert boxes.grad.isfinite().all()


def test_fit_anchors_replaces_only_mismatched_anchors():
    anchors_px = torch.tensor(DEFAULT_ANCHORS_PX).float()
    relative_sizes = 1 + torch.rand(200, 2)

    assert fit_anchors_to_boxes(anchors_px, 30 * relative_sizes).equal(anchors_px)
    fitted_anchors_px = fit_anchors_to_boxes(anchors_px, 1.5 * relative_sizes).view(9, 2)
    assert 1.5 <= fitted_anchors_px.min() < fitted_anchors_px.max() <= 3
    assert (fitted_anchors_px.prod(dim=1).diff() >= 0).all()


@torch.no_grad()
def decode_predictions(network, raw_outputs):
    """Return one row per anchor and cell: the box in pixels, then the scores of two classes."""
    rows = []
    for output, stride in zip(network.decode_outputs(raw_outputs), network.strides, strict=True):
        centers_px = compute_cell_centers(output, stride).repeat(1, 2)
        for anchor_output in output[0].flatten(1).T.split(6, dim=1):
            boxes_px = centers_px + anchor_output[:, :4] * stride * torch.tensor([-1, -1, 1, 1])
            rows.append(torch.cat([boxes_px, anchor_output[:, 4:]], dim=1))
    return torch.cat(rows)


@pytest.mark.parametrize("name", ["swift", "yolov8n@0.5", "yolov7@0.125", "tassel-yolo@0.125"])
def test_loss_minimum_decodes_to_target(name):
    """`compute_loss` and `decode_outputs` must use the same box and class encoding."""
    torch.manual_seed(0)
    network = build_network(name, 2).eval()
    box_px = torch.tensor([21.0, 37, 59, 62])
    targets = Targets(box_px[None, None], torch.ones(1, 1).long(), torch.ones(1, 12, 12))
    raw_outputs = [output.detach().requires_grad_() for output in network(torch.rand(1, 3, 96, 96))]

    optimizer = torch.optim.Adam(raw_outputs, eps=1e-12)
    for learning_rate in torch.linspace(0.3, 0, 200).tolist():
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.zero_grad()
        network.compute_loss(raw_outputs, targets).backward()
        optimizer.step()

    predictions = decode_predictions(network, raw_outputs)
    top_prediction = predictions[predictions[:, 5].argmax()]
    assert top_prediction[:4].tolist() == pytest.approx(box_px.tolist(), abs=1)
    assert top_prediction[4] < 0.1
    assert top_prediction[5] > 0.8


@pytest.mark.parametrize("iou_exponent", [1, 0.3])
def test_best_cell_target_score_is_power_of_its_iou(iou_exponent):
    """The prediction is concentric with the label and equally square, so CIoU equals IoU."""
    box_px = torch.tensor([[[4.0, 4, 36, 36]]])
    targets = Targets(box_px, torch.zeros(1, 1).long(), torch.ones(1, 5, 5))
    centers_px = compute_cell_centers(torch.empty(5, 5), stride=8)
    distances_px = torch.full((1, 25, 4), 8.0)

    terms = compute_task_aligned_loss(
        distances_px, torch.zeros(1, 25, 1), centers_px, targets, 3, iou_exponent
    )

    assert float(terms.positives.target_scores.max()) == pytest.approx(0.25**iou_exponent)
