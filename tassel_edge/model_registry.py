"""Resolving model names to bundled files."""

from pathlib import Path
from typing import Literal

from tassel_edge.errors import ModelError

DEFAULT_MODEL = "swift"
_BUNDLE_DIRECTORY = Path(__file__).parent / "models"


def resolve_model_path(
    name_or_path: str | Path | None, suffix: Literal[".onnx", ".safetensors"]
) -> Path:
    """Return the file for a path or a bundled name. An existing file takes precedence.

    Args:
        name_or_path: A file, a bundled name such as `swift` or `swift-fp16`, or None for the
            default model. A name without a precision selects the INT8 ONNX file.
        suffix: The type of bundled file to select.

    Raises:
        ModelError: `name_or_path` is neither a file nor a bundled name.
    """
    name = str(name_or_path or DEFAULT_MODEL)
    path = Path(name)
    if path.is_file():
        return path
    bundled_paths = _index_bundled_files(suffix)
    if name in bundled_paths:
        return bundled_paths[name]
    if name in _index_bundled_files(".safetensors"):
        raise ModelError(
            f"{name} is bundled only as a checkpoint. Run `tassel-export {name} --fp16`, "
            f"and pass {name}-fp16.onnx as the model."
        )
    if path.is_dir():
        file_names = ", ".join(sorted(file.name for file in path.glob(f"*{suffix}")))
        raise ModelError(
            f"expected a file, got a directory. Its {suffix} files are: {file_names or 'none'}.",
            path=path,
        )
    bundled_names = ", ".join(sorted(bundled_paths))
    raise ModelError(f"no such file or bundled model. Bundled models: {bundled_names}.", path=path)


def list_gpu_model_paths(name_or_path: str | Path | None) -> list[Path]:
    """Return the ONNX files that a GPU can run for a model, in order of preference.

    A bundled name without a precision gives its FP16 file, and then its TensorRT INT8 file.
    """
    name = str(name_or_path or DEFAULT_MODEL)
    path = resolve_model_path(name_or_path, ".onnx")
    if Path(name).is_file() or not path.stem.endswith("-int8"):
        return [path]
    int8_path = path.with_stem(f"{path.stem}-tensorrt")
    if name == path.stem:
        return [int8_path]
    return [path.with_stem(f"{name}-fp16"), int8_path]


def is_bundled(path: Path) -> bool:
    """Return whether `path` is a model file that is distributed with this package."""
    return path.parent == _BUNDLE_DIRECTORY


def _index_bundled_files(suffix: str) -> dict[str, Path]:
    """Return the bundled files by stem. An INT8 file is also listed without its `-int8`."""
    paths = {path.stem: path for path in _BUNDLE_DIRECTORY.glob(f"*{suffix}")}
    return paths | {stem.removesuffix("-int8"): path for stem, path in paths.items()}
