"""Train Ultralytics' YOLOv8n with early stopping. This runs in the peers' virtual environment.

usage: train.py DATA OUTPUT_DIRECTORY SIZE_PX EPOCHS
"""

import shutil
import sys
from pathlib import Path

import torch
from ultralytics import YOLO


def enable_mixed_precision(trainer):
    """Enable bfloat16 autocast if the CPU supports it. Ultralytics uses AMP only on GPUs."""
    if not torch.cpu._is_avx512_bf16_supported():
        return
    network = trainer.model.to(memory_format=torch.channels_last)
    predict = torch.autocast("cpu", torch.bfloat16)(network.predict)
    network.predict = lambda images: torch.utils._pytree.tree_map(
        torch.Tensor.float, predict(images.contiguous(memory_format=torch.channels_last))
    )


def main(data, output_directory, size_px, epochs):
    # Ultralytics writes cache files into the dataset, so it gets a copy.
    dataset_copy = Path(output_directory, "data").resolve()
    for split in ("train", "val"):
        shutil.copytree(Path(data, split), dataset_copy / split, dirs_exist_ok=True)
    model = YOLO("yolov8n.yaml")
    model.add_callback("on_train_start", enable_mixed_precision)
    model.train(
        data=shutil.copy(Path(data, "data.yaml"), dataset_copy),
        project=dataset_copy.parent,
        name="yolov8n",
        exist_ok=True,
        imgsz=int(size_px),
        epochs=int(epochs),
        patience=int(epochs) // 4,
        batch=8,
        nbs=16,
        flipud=0.5,
        cache="ram",
        device="cpu",
        plots=False,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
