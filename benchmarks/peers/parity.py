"""Compare the boxes of tassel-detect and Ultralytics, on ONNX files that Ultralytics exports.

Run with the Python of a separate environment that has ultralytics, onnx, onnxslim and onnxruntime:

    runs/peers/venv/bin/python benchmarks/peers/parity.py .venv/bin/tassel-detect IMAGE...

The weights are random, because a parity check requires boxes but not accuracy.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
os.environ.update(
    YOLO_OFFLINE="true",
    YOLO_AUTOINSTALL="false",
    YOLO_VERBOSE="false",
    YOLO_CONFIG_DIR=TEMPORARY_DIRECTORY.name,
    ORT_DISABLE_TELEMETRY="1",
)

import cv2  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
from ultralytics import YOLO  # noqa: E402
from ultralytics.data.augment import LetterBox  # noqa: E402

EXPORTS = [
    ("yolov8n", {}),
    ("yolov8n", {"dynamic": True}),
    ("yolov8n", {"nms": True}),
    ("yolo11n", {"imgsz": (480, 640)}),
    ("yolo26n", {"nms": False}),
]


@torch.no_grad()
def export_random_model(architecture, export_options, image_paths):
    """Export random weights that are rescaled to give a few dozen boxes on `image_paths`."""
    torch.manual_seed(0)
    model = YOLO(f"{architecture}.yaml")
    letterboxed = np.stack([LetterBox()(image=cv2.imread(path)) for path in image_paths])
    images_bgr = torch.from_numpy(letterboxed).permute(0, 3, 1, 2) / 255
    for module in model.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            # The activations stay nearly linear, so that rounding errors are not amplified.
            module.weight.fill_(0.2)
    head = model.model.model[-1]
    classification_layers = []
    for name in ("cv3", "one2one_cv3"):
        classification_layers += [branch[-1] for branch in getattr(head, name, None) or []]

    def calibrate_logits(layer, inputs, logits):
        """Normalize the logits, and set biases at which 0.5% of the cells detect classes 0 to 2."""
        logits = logits - layer.bias[:, None, None]
        layer.weight /= logits.std()
        logits = logits / logits.std()
        layer.bias[:] = -1.1 - logits.amax((0, 2, 3)) - 1
        layer.bias[:3] = -1.1 - logits[:, :3].flatten(2).quantile(0.995, dim=2).amax(0)

    hooks = [layer.register_forward_hook(calibrate_logits) for layer in classification_layers]
    model.model.train()(images_bgr.flip(1))
    for hook in hooks:
        hook.remove()
    model.model.eval()
    return model.export(format="onnx", **export_options)


def select_threshold(model, image_paths):
    """Return a threshold in a gap between scores, at which no image reaches the 300-box limit."""
    top_scores = [model.predict(path)[0].boxes.conf.numpy()[:80] for path in image_paths]
    densest_scores = max(top_scores, key=lambda scores: (len(scores), scores[-1:].sum()))
    middle_index = len(densest_scores) // 2
    gap_index = middle_index + np.diff(densest_scores[middle_index:]).argmin()
    return float(densest_scores[gap_index : gap_index + 2].mean())


def predict_reference_boxes(model, image_path, threshold):
    """Return Ultralytics' boxes that have a positive area."""
    boxes_px = model.predict(image_path, conf=threshold)[0].boxes.xyxy.numpy()
    return boxes_px[(boxes_px[:, 2:] > boxes_px[:, :2]).all(axis=1)]


def run_tassel_detect(executable_path, image_paths, model_path, backend, threshold):
    """Return the boxes of each image."""
    command = [executable_path, *image_paths, "--model", model_path, "--backend", backend]
    command += ["--json", "--threshold", str(threshold)]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, check=True)
    return [np.reshape(json.loads(line)["boxes"], (-1, 4)) for line in process.stdout.splitlines()]


def compute_max_error_px(actual_px, expected_px):
    """Return the largest coordinate difference between an expected box and its nearest match."""
    distances_px = np.abs(actual_px[:, None] - expected_px).max(axis=2)
    return distances_px.min(axis=0, initial=np.inf).max(initial=0)


def main(executable_path, image_paths):
    os.chdir(TEMPORARY_DIRECTORY.name)
    for architecture, export_options in EXPORTS:
        model_path = export_random_model(architecture, export_options, image_paths)
        model = YOLO(model_path, task="detect")
        threshold = select_threshold(model, image_paths)
        expected = [predict_reference_boxes(model, path, threshold) for path in image_paths]
        for backend in ("onnxruntime", "openvino"):
            actual = run_tassel_detect(executable_path, image_paths, model_path, backend, threshold)
            errors_px = [compute_max_error_px(*pair) for pair in zip(actual, expected, strict=True)]
            print(
                f"{architecture} {export_options} on {backend}: {list(map(len, actual))} boxes, "
                f"expected {list(map(len, expected))}, maximum error {max(errors_px):.2f} px"
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), [str(Path(path).absolute()) for path in sys.argv[2:]])
