"""The schemas of format 1: observation blobs, skipped inputs, task keys and summary.json.

Each attribute's stored key is its `name=`, or else its own name. Flight logs and jobs from earlier
releases contain these keys, so renaming one needs a new format version. No other class is
serialized by its attribute names.
"""

import io
import json
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import UNSET, Struct, UnsetType, field

from tassel_edge.array_types import Float32Array, Float64Array, UInt8Array

SUMMARY_FORMAT_VERSION = 1
_T = TypeVar("_T")
_StructT = TypeVar("_StructT", bound=Struct)


class StoredLens(Struct, kw_only=True, forbid_unknown_fields=True):
    focal_length: float = field(name="focal")
    center_xy: tuple[float, float] = field(name="centre_xy")
    distortion: tuple[float, ...]
    focal_sigma: float = field(name="doubt")


class StoredAttitude(Struct, kw_only=True, forbid_unknown_fields=True):
    down: tuple[float, float, float]
    heading_deg: float | None


class StoredPose(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    lon_lat_deg: tuple[float, float] | None
    accuracy_m: float
    height_m: float | None
    attitude: StoredAttitude | None
    lens: StoredLens | None
    time: str | None
    canopy_distance_m: float | None = None
    relative_altitude_m: float | None = None


class StoredDelay(Struct, kw_only=True, forbid_unknown_fields=True):
    delay_s: float
    sigma_s: float
    gps_accuracy_m: float
    east_m_s: float
    north_m_s: float


class StoredWarning(Struct, kw_only=True, forbid_unknown_fields=True):
    kind: str
    message: str


class StoredObservationHeader(Struct, kw_only=True, forbid_unknown_fields=True):
    """The `json` member of an observation blob.

    An optional array has a null key here if it is absent from the blob, and no key otherwise.
    """

    source: str
    size_hw: tuple[int, int]
    tassel_px: float
    sharpness: float | UnsetType = UNSET
    warnings: tuple[StoredWarning, ...]
    pose: StoredPose
    has_features: bool
    time_s: float | None
    delay: StoredDelay | UnsetType = UNSET
    previous_from_image: UnsetType | None = UNSET
    window: tuple[int, int, int, int] | None
    corners_lon_lat_deg: UnsetType | None = UNSET
    valid_mask: UnsetType | None = field(name="valid", default=UNSET)


class StoredObservation(Struct, kw_only=True):
    """The members of the `.npz` blob in the `sighting` column of jobs and flight logs."""

    header: StoredObservationHeader = field(name="json")
    boxes_px: Float32Array
    scores: Float32Array
    previous_from_image: Float64Array | None = None
    corners_lon_lat_deg: Float64Array | None = None
    valid_mask: UInt8Array | None = field(name="valid", default=None)

    def to_bytes(self) -> bytes:
        members = _get_members(self)
        header = to_builtins(members.pop("json"))
        header |= {key: None for key, array in members.items() if array is None}
        arrays = {key: array for key, array in members.items() if array is not None}
        return _encode_npz({"json": np.array(json.dumps(header)), **arrays})

    @classmethod
    def from_bytes(cls, content: bytes) -> "StoredObservation":
        members = _decode_npz(content)
        members["json"] = decode_json(members["json"].item(), StoredObservationHeader)
        return _create_from_members(cls, members)


class StoredFeatures(Struct, kw_only=True):
    """The members of the `.npz` blob in the `features` column of jobs and flight logs."""

    points_px: Float32Array
    descriptors: UInt8Array

    def to_bytes(self) -> bytes:
        return _encode_npz(_get_members(self))

    @classmethod
    def from_bytes(cls, content: bytes) -> "StoredFeatures":
        return _create_from_members(cls, _decode_npz(content))


class StoredSkippedInput(Struct, array_like=True):
    """An element of a job's `skipped` column. It is a JSON array, so the order is the format."""

    source: str
    reason: str
    is_failure: bool
    is_coarse: bool


class StoredExtractionConfig(Struct, kw_only=True):
    """The settings that change the result of a task. The thread count does not."""

    release: str
    model_sha256: str
    backend: str
    threshold: float | None
    tassel_px: float | None
    window_px: int | None
    altitude_m: float | None
    fov_deg: float | None


class StoredSharedScale(Struct, kw_only=True):
    tassel_px: float
    size_hw: tuple[int, int]
    gsd_m: float | None


class StoredFileStatus(Struct, kw_only=True):
    size_bytes: int
    mtime_ns: int
    ctime_ns: int


class StoredTaskKey(Struct, kw_only=True):
    """Everything that the result of a task depends on. A job stores the SHA-256 of its JSON."""

    config: StoredExtractionConfig
    kind: str
    path: str
    files: list[StoredFileStatus]
    span_s: tuple[float, float] | None = None
    shared_scale: StoredSharedScale | None = None
    window: tuple[int, int, int, int] | None = None
    white_level: float | None = None
    warnings: tuple[StoredWarning, ...] = ()


class SummarySamples(Struct, kw_only=True):
    photo_count: int = field(name="photos")
    mean_per_m2: float
    sd_per_m2: float | None
    interval: tuple[float, float] | None


class SummaryHandCounts(Struct, kw_only=True):
    plot_count: int = field(name="plots")
    bias: float
    corrected_count: int
    interval: tuple[float, float] | None


class SummarySkippedInput(Struct, kw_only=True):
    source: str
    reason: str
    is_failure: bool


class SurveySummary(Struct, kw_only=True):
    """An element of `dates` in summary.json."""

    date: str | None
    kind: str
    count: int
    area_m2: float | None
    tassels_per_m2: float | None
    count_interval: tuple[int, int] | None
    area_m2_interval: tuple[float, float] | None
    tassels_per_m2_interval: tuple[float, float] | None
    density_bounds: list[float] | None = field(name="per_m2_with_half_metre_of_height_error")
    height_above_canopy_m: float | None
    height_correction_m: float | None
    coordinate_system: str = field(name="coordinates")
    position_accuracy_m: float | None
    view_count: int = field(name="views")
    registered_count: int | None = field(name="registered")
    unregistered: list[str]
    median_tie_error_px: float | None
    samples: SummarySamples | None
    hand_counts: SummaryHandCounts | None


class Summary(
    SurveySummary, kw_only=True, tag_field="tassel_edge_summary", tag=SUMMARY_FORMAT_VERSION
):
    """The root of summary.json. The inherited keys describe the latest date."""

    canopy_height_m: float
    altitude_m: float | None
    scouting: bool
    dates: list[SurveySummary]
    warnings: list[str]
    skipped: list[SummarySkippedInput]


def to_builtins(value: object) -> Any:
    """Convert structs and NumPy scalars to the built-in types that `json.dumps` accepts."""
    return msgspec.to_builtins(value, enc_hook=_convert_numpy_scalar)


def encode_json(value: object) -> str:
    """Return `value` as ASCII JSON.

    This uses `json`, because `msgspec.json` supports neither infinity and NaN nor the surrogates
    in file names that are not UTF-8.
    """
    return json.dumps(to_builtins(value))


def decode_json(text: str, schema: type[_T]) -> _T:
    """Parse the output of `encode_json`, and validate it against `schema`."""
    return msgspec.convert(json.loads(text), schema)


def _convert_numpy_scalar(value: object) -> object:
    if not isinstance(value, np.generic):
        raise TypeError(f"Cannot serialize a value of type {type(value).__name__}.")
    return value.item()


def _get_members(struct: Struct) -> dict[str, Any]:
    """Return the attributes of `struct` by their stored keys, without converting arrays."""
    return dict(zip(struct.__struct_encode_fields__, msgspec.structs.astuple(struct), strict=True))


def _create_from_members(schema: type[_StructT], members: dict[str, Any]) -> _StructT:
    names = dict(zip(schema.__struct_encode_fields__, schema.__struct_fields__, strict=True))
    return schema(**{names[key]: value for key, value in members.items()})


def _encode_npz(arrays: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def _decode_npz(content: bytes) -> dict[str, Any]:
    with np.load(io.BytesIO(content)) as archive:
        return dict(archive)
