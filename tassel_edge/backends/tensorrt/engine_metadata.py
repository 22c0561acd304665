"""The metadata that tassel-build embeds in an engine, and the compatibility checks based on it.

TensorRT rejects a serialized engine (plan) that has leading or trailing bytes, so the metadata is
stored as the network name.
"""

import json
import platform
import shlex
from pathlib import Path
from typing import Annotated

import msgspec

from tassel_edge.backends.cuda.base import Gpu
from tassel_edge.backends.tensorrt.library import (
    DISPLAY_NAMES,
    LibraryName,
    TensorRtLibrary,
    load_library,
)
from tassel_edge.errors import BackendUnavailableError, ModelError
from tassel_edge.formatting import escape_unprintable
from tassel_edge.model_checksum import CHECKSUM_PLACEHOLDER, has_checksum_mismatch
from tassel_edge.model_metadata import ModelInfo, find_embedded_json, read_model_bytes
from tassel_edge.system import get_cache_directory

FORMAT_VERSION = 1
_VERSION_KEY = "tassel_edge_engine"
_MAX_NETWORK_NAME_BYTES = 4095  # TensorRT discards a longer name without failing the build

_ENGINE_SUFFIXES = {".engine", ".plan", ".trt"}
_TENSORRT_MAGIC = b"ftrt"
_RTX_MAGIC = b"vtrt"
_RTX_PLAN_SIZE_FIELD = slice(16, 24)  # little-endian, in the header of TensorRT-RTX 1.x
_GENERIC_REBUILD_HINT = "Rebuild it from its ONNX file with `tassel-build MODEL --target native`."

# The digest becomes part of a cache file name, so it must not contain path separators.
_Sha256Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class EngineInfo(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The build environment of an engine. Each field's `name` is its stored key in format 1.

    Attributes:
        library_name: The module that built the engine.
        library_version: The exact version of that module.
        platform: The operating system and CPU architecture, as from `get_platform_name`.
        gpu_name: The device name of the target GPU.
        capability: The compute capability of the target GPU.
        source_sha256: The SHA-256 hex digest of the ONNX file.
        build_arguments: The model name and shape options that were passed to tassel-build.
    """

    library_name: LibraryName = msgspec.field(name="builder")
    library_version: str = msgspec.field(name="version")
    platform: str = msgspec.field(name="platform")
    gpu_name: str = msgspec.field(name="gpu")
    capability: str = msgspec.field(name="capability")
    source_sha256: _Sha256Digest = msgspec.field(name="source_sha256")
    build_arguments: list[str] = msgspec.field(name="arguments")

    def __post_init__(self) -> None:
        # These values are read from a file, and appear in one-line error messages.
        for value in (self.library_version, self.platform, self.gpu_name, self.capability):
            if not value.isprintable():
                raise ValueError(f"{value!r} contains unprintable characters")

    def to_network_name(self, model_info: ModelInfo) -> str:
        """Return this metadata and `model_info` as two JSON objects, then a checksum placeholder.

        Raises:
            ModelError: The result exceeds TensorRT's limit for a network name.
        """
        fields = {_VERSION_KEY: FORMAT_VERSION, **msgspec.to_builtins(self)}
        # Unlike msgspec.json, json escapes non-ASCII text, as `find_embedded_json` requires.
        name = json.dumps(fields, separators=(",", ":")) + model_info.to_json()
        name += CHECKSUM_PLACEHOLDER
        if len(name) > _MAX_NETWORK_NAME_BYTES:
            raise ModelError(
                f"The metadata is {len(name)} bytes, but an engine can store at most "
                f"{_MAX_NETWORK_NAME_BYTES}. Shorten the model's class names."
            )
        return name

    def format_rebuild_hint(self, engine_path: Path) -> str:
        """Return a sentence with the command that rebuilds `engine_path` for this machine."""
        command = ["tassel-build", *self.build_arguments, "--target", "native"]
        if not engine_path.is_relative_to(get_cache_directory()):
            command += ["-o", str(engine_path)]
        return f"Rebuild it with `{shlex.join(command)}`."

    def load_compatible_library(self, gpu: Gpu, engine_path: Path) -> TensorRtLibrary:
        """Return the TensorRT library that can run the engine on `gpu`.

        Args:
            gpu: The GPU in this machine.
            engine_path: The engine file, for errors.

        Raises:
            BackendUnavailableError: The engine was built for another platform, compute capability
                or library version, or the library is not installed.
        """
        if self.platform != get_platform_name():
            raise self._create_mismatch_error(self.platform, get_platform_name(), engine_path)
        if self.capability != gpu.capability:
            target_gpu = Gpu(self.gpu_name, self.capability)
            raise self._create_mismatch_error(str(target_gpu), str(gpu), engine_path)
        required_library = f"{DISPLAY_NAMES[self.library_name]} {self.library_version}"
        try:
            library = load_library(self.library_name)
        except BackendUnavailableError as error:
            raise BackendUnavailableError(
                f"the engine was built for {required_library}. {error} "
                f"Alternatively: {self.format_rebuild_hint(engine_path)}",
                path=engine_path,
            ) from error
        if library.version != self.library_version:
            raise self._create_mismatch_error(required_library, str(library), engine_path)
        return library

    def _create_mismatch_error(
        self, required: str, actual: str, engine_path: Path
    ) -> BackendUnavailableError:
        return BackendUnavailableError(
            f"the engine was built for {required}, but this machine has {actual}. "
            f"{self.format_rebuild_hint(engine_path)}",
            path=engine_path,
        )


def get_platform_name() -> str:
    """Return the operating system and CPU architecture, such as "Linux x86_64"."""
    return f"{platform.system()} {platform.machine()}"


def is_engine(path: Path) -> bool:
    """Return whether the file `path` has the suffix or the magic number of a TensorRT engine."""
    with path.open("rb") as file:
        magic = file.read(len(_RTX_MAGIC))
    return path.suffix.lower() in _ENGINE_SUFFIXES or magic in {_RTX_MAGIC, _TENSORRT_MAGIC}


def read_engine_info(path: Path) -> EngineInfo:
    """Read and validate an engine's metadata. This requires neither a GPU nor TensorRT.

    Args:
        path: The engine file.

    Raises:
        ModelError: The file is corrupt, has a newer format, or was not built by tassel-build.
    """
    plan = read_model_bytes(path)
    if _is_ultralytics_engine(plan):
        raise ModelError(
            "only Ultralytics can load an engine that it exported. Run the ONNX file on the "
            "onnxruntime-tensorrt backend, or build a tassel-edge engine with "
            "`tassel-build --target native`.",
            path=path,
        )
    fields = find_embedded_json(plan, _VERSION_KEY, FORMAT_VERSION, path)
    if fields is None:
        raise ModelError(
            f"the engine is truncated, or was not built by tassel-build. {_GENERIC_REBUILD_HINT}",
            path=path,
        )
    try:
        engine_info = msgspec.convert(fields, EngineInfo)
    except (msgspec.ValidationError, UnicodeError) as error:  # a surrogate in a key
        raise ModelError(
            f"the engine metadata is corrupt ({escape_unprintable(error)}). "
            f"{_GENERIC_REBUILD_HINT}",
            path=path,
        ) from error
    if engine_info.library_name == "tensorrt_rtx" and engine_info.library_version.startswith("1."):
        _validate_rtx_plan_size(plan, engine_info, path)
    if has_checksum_mismatch(plan):
        raise ModelError(
            "the engine is truncated or corrupt: it does not match its checksum. "
            f"{engine_info.format_rebuild_hint(path)}",
            path=path,
        )
    return engine_info


def _is_ultralytics_engine(plan: bytes) -> bool:
    """Return whether `plan` starts with Ultralytics' header: a 4-byte length, then JSON."""
    return plan[4:5] == b"{" and b"Ultralytics" in plan[:4096]


def _validate_rtx_plan_size(plan: bytes, engine_info: EngineInfo, path: Path) -> None:
    expected_size = int.from_bytes(plan[_RTX_PLAN_SIZE_FIELD], "little")
    if not plan.startswith(_RTX_MAGIC) or len(plan) > expected_size:
        cause = "the engine has extra leading or trailing bytes"
    elif len(plan) < expected_size:
        cause = f"the engine is truncated to {len(plan):,} of {expected_size:,} bytes"
    else:
        return
    raise ModelError(f"{cause}. {engine_info.format_rebuild_hint(path)}", path=path)
