"""The commands that require torch, which is imported only after the arguments are parsed."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tassel_edge.cli.common import (
    create_app,
    parse_size,
    print_stderr,
    require_extra,
    show_progress,
)
from tassel_export.training.config import PRESET_DESCRIPTIONS, TrainingConfig

_ARCHITECTURE_HELP = (
    "Network architecture: swift, swift-large, ralsd-yolo, tassel-yolo, yolov8n or yolov7; dinov2 "
    "or resnet18 for a teacher; or a baseline with ablation switches and a width multiplier, such "
    "as yolov8n+rsd or yolov7+g+siou@0.25. Default: the architecture of --from, otherwise swift."
)
_PRESET_HELP = (
    "Hyperparameter preset: "
    + "; ".join(f"{name} ({description})" for name, description in PRESET_DESCRIPTIONS.items())
    + ". Default: robust for swift and swift-large, teacher for resnet18, dinov2 for dinov2, "
    "otherwise short."
)
_CHECKPOINT_HELP = "Checkpoint path (.safetensors) or bundled model name. Default: swift."


def train_detector(
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            help="Output directory for the checkpoint, the training curves and the resume file.",
        ),
    ],
    data: Annotated[
        Path | None,
        Argument(
            help="Dataset directory, data.yaml or annotation file with boxes or polygons. "
            "Required unless --renders is set."
        ),
    ] = None,
    arch: Annotated[str | None, Option(help=_ARCHITECTURE_HELP)] = None,
    preset: Annotated[str | None, Option(help=_PRESET_HELP)] = None,
    start_from: Annotated[
        str | None,
        Option(
            "--from",
            help="Checkpoint path or bundled model name to initialize the weights from. "
            "Default: random initialization.",
        ),
    ] = None,
    minutes: Annotated[
        float | None,
        Option(
            help="Training budget in minutes, excluding data loading and calibration. Training "
            "ends when the first of --minutes, --crops and --epochs is exhausted. "
            "Default: the preset's budget."
        ),
    ] = None,
    crops: Annotated[
        int | None, Option(help="Training budget in crops. Default: the preset's budget.")
    ] = None,
    epochs: Annotated[
        int | None,
        Option(
            help="Training budget in epochs of one crop per training image. "
            "Default: the preset's budget."
        ),
    ] = None,
    backgrounds: Annotated[
        Path | None,
        Option(help="Directory of images without objects, used as negative samples."),
    ] = None,
    unlabelled: Annotated[
        list[Path] | None,
        Option(help="Image, or directory of images, for the teachers to pseudo-label. Repeatable."),
    ] = None,
    teacher: Annotated[
        list[str] | None,
        Option(
            help="Checkpoint that generates pseudo-labels for --unlabelled. Repeatable. "
            "Default: the checkpoint of --from."
        ),
    ] = None,
    backbone: Annotated[
        Path | None,
        Option(
            help="Pretrained backbone weights (.safetensors) for --arch dinov2 or resnet18.",
            exists=True,
        ),
    ] = None,
    renders: Annotated[
        int | None,
        Option(
            help="Number of 3D scenes to render and add to the training data. "
            "Requires a dataset with one class, or no dataset. Default: 0."
        ),
    ] = None,
    cache: Annotated[
        Path | None,
        Option(
            help="Directory in which renders and pseudo-labels are cached between runs. "
            "Default: a temporary directory."
        ),
    ] = None,
    empty_ground_weight: Annotated[
        float | None,
        Option(
            help="Loss weight of false positives in mosaic cells without labels. "
            "Default: 4 for the general preset, otherwise 1."
        ),
    ] = None,
    object_m: Annotated[
        float | None,
        Option(
            help="Physical object size in meters, used to derive the inference scale from the "
            "ground sample distance. Default: the value in --from if its classes match, "
            "otherwise 0.17 for classes named tassel."
        ),
    ] = None,
    batch: Annotated[
        int | None, Option(help="Batch size in crops per process. Default: set by the preset.")
    ] = None,
    crop_px: Annotated[
        int | None,
        Option(
            help="Side length of a training crop in pixels: a multiple of 32, at least 64. "
            "Default: set by the preset."
        ),
    ] = None,
    learning_rate: Annotated[
        float | None, Option(help="Peak learning rate. Default: set by the preset.")
    ] = None,
    seed: Annotated[
        int | None,
        Option(help="Random seed for weight initialization and augmentation. Default: 0."),
    ] = None,
) -> None:
    """Train a detector and save its checkpoint. Repeat the command to resume an interrupted run."""
    with require_extra("train"):
        from tassel_export.checkpoint import Checkpoint
        from tassel_export.training.trainer import train_model

    if not arch:
        arch = Checkpoint.load(start_from).info.architecture if start_from else "swift"
    config = TrainingConfig.from_preset(
        arch,
        preset,
        start_from=start_from,
        minutes=minutes,
        crops=crops,
        epochs=epochs,
        backgrounds=backgrounds,
        unlabelled=tuple(unlabelled or ()),
        teachers=tuple(teacher or ()),
        backbone=backbone,
        renders=renders,
        cache=cache,
        empty_ground_weight=empty_ground_weight,
        object_m=object_m,
        batch=batch,
        crop_px=crop_px,
        learning_rate=learning_rate,
        seed=seed,
    )
    with show_progress("Training") as on_progress:
        result = train_model(data, output, config, on_message=print_stderr, on_progress=on_progress)
    if result is None:  # under torchrun, only rank 0 has a result
        return
    metrics = result.held_out_metrics
    print_stderr(
        f"Held-out AP50 {metrics.ap50:.3f}; counts are unbiased at threshold {metrics.threshold}."
    )
    print(result.checkpoint_path)


def export_model(
    checkpoint: Annotated[str | None, Argument(help=_CHECKPOINT_HELP)] = None,
    fp16: Annotated[bool, Option("--fp16", help="Also write an FP16 model, for GPUs.")] = False,
    int8: Annotated[
        bool, Option("--int8", help="Also write two INT8 models, for CPUs and for TensorRT.")
    ] = False,
    data: Annotated[
        Path | None,
        Option(
            help="Dataset whose training images are used for INT8 calibration and the parity "
            "check. Default: the checkpoint's stored calibration and samples."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="Output directory for the ONNX files. Default: the checkpoint's directory, or "
            "the working directory for a bundled or untrained model.",
        ),
    ] = None,
    arch: Annotated[
        str | None,
        Option(
            help="Architecture to export with random weights instead of a checkpoint, "
            "for latency benchmarks."
        ),
    ] = None,
    size: Annotated[
        str | None,
        Option(
            help="Static input size in pixels: 640, or HEIGHTxWIDTH such as 480x640. "
            "Default: dynamic."
        ),
    ] = None,
    batch: Annotated[int | None, Option(help="Static batch size. Default: dynamic.")] = None,
) -> None:
    """Export a checkpoint to ONNX. Each file must pass a parity check against PyTorch."""
    size_hw = parse_size(size) if size else None
    with require_extra("train"):
        from tassel_export.exporter import export_checkpoint

    result = export_checkpoint(
        checkpoint,
        output,
        fp16=fp16,
        int8=int8,
        data=data,
        architecture=arch,
        size_hw=size_hw,
        batch=batch,
    )
    block_counts = ", ".join(
        f"{count} {kind}" for kind, count in result.folded_block_counts.items()
    )
    print(f"Folded {block_counts} blocks.")
    for scheme, layer_names in result.float_layers.items():
        if layer_names:
            print(
                f"Quantization-sensitive layers kept in float for {scheme}:", ", ".join(layer_names)
            )
    for path, parity_reports in result.parity_reports.items():
        print(path, *parity_reports, sep="\n  ")


def draw_heatmap(
    image: Annotated[Path, Argument(help="Input image file.")],
    output: Annotated[Path, Option("--output", "-o", help="Output directory for the heatmap.")],
    checkpoint: Annotated[str | None, Option(help=_CHECKPOINT_HELP)] = None,
) -> None:
    """Write a Grad-CAM heatmap of the image regions that contribute to the detections."""
    with require_extra("train"):
        from tassel_export.grad_cam import write_heatmap

    print(write_heatmap(image, output, checkpoint))


heatmap_app = create_app(
    draw_heatmap, example="tassel-heatmap DJI_0042.JPG -o maps --checkpoint ralsd-yolo"
)
train_app = create_app(
    train_detector, example="tassel-train my-field/data.yaml -o runs/mine --from swift --minutes 10"
)
export_app = create_app(
    export_model, example="tassel-export runs/mine/swift.safetensors --fp16 --int8"
)
