"""Finding the copies of images: identical files, and resized, re-encoded or rotated ones."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from tassel_edge.array_types import Float32Array
from tassel_edge.errors import MediaError
from tassel_edge.io.files import compute_sha256
from tassel_edge.media.image_reader import open_image
from tassel_edge.system import get_available_cpu_count

_FINGERPRINT_SIDE_PX = 32
_MIN_LEVEL_SIDE_PX = 256  # at a smaller size, the rounding of a level's size shifts its content
_MIN_DETAIL_LEVEL = 0.5  # in gray levels; less is compression noise
_MIN_TEXTURED_FRACTION = 0.25
_MIN_CORRELATION = 0.9
# Locality-sensitive hashing: two fingerprints are compared only if they are on the same side of
# all the random hyperplanes of one table.
_HASH_TABLE_COUNT = 48
_HYPERPLANES_PER_TABLE = 18
_MAX_THREAD_COUNT = 8  # each can hold a decoded image


def find_duplicate_images(paths: set[Path], reference_paths: set[Path]) -> set[Path]:
    """Return the `paths` that are in `reference_paths`, or are a copy of one of them.

    A copy can be resized, stretched, re-encoded, mirrored or rotated by a multiple of 90 degrees.
    """
    duplicates = paths & reference_paths
    duplicates |= _find_identical_files(paths - duplicates, reference_paths)
    return duplicates | _find_similar_images(paths - duplicates, reference_paths)


def _find_identical_files(paths: set[Path], reference_paths: set[Path]) -> set[Path]:
    """This covers images without a fingerprint. Only files with matching sizes are hashed."""
    sizes = _get_file_sizes(paths)
    reference_sizes = _get_file_sizes(reference_paths)
    common_sizes = set(sizes.values()) & set(reference_sizes.values())
    reference_hashes = {
        compute_sha256(path) for path, size in reference_sizes.items() if size in common_sizes
    }
    return {
        path
        for path, size in sizes.items()
        if size in common_sizes and compute_sha256(path) in reference_hashes
    }


def _get_file_sizes(paths: Iterable[Path]) -> dict[Path, int]:
    return {path: path.stat().st_size for path in paths if path.is_file()}


def _find_similar_images(paths: set[Path], reference_paths: set[Path]) -> set[Path]:
    if not paths:
        return set()
    references = [fingerprint for _, fingerprint in _read_fingerprints(reference_paths)]
    if not references:
        return set()
    indices_by_key: defaultdict[int, list[int]] = defaultdict(list)
    for index, reference in enumerate(references):
        for key in _compute_hash_keys(reference[None]):
            indices_by_key[key].append(index)

    similar_paths = set()
    for path, fingerprint in _read_fingerprints(paths):
        variants = np.array(
            [np.rot90(image, turns) for image in (fingerprint, fingerprint.T) for turns in range(4)]
        )
        keys = _compute_hash_keys(variants)
        indices = {index for key in keys for index in indices_by_key.get(key, ())}
        if any(
            np.tensordot(variants, references[index]).max() > _MIN_CORRELATION for index in indices
        ):
            similar_paths.add(path)
    return similar_paths


def _read_fingerprints(paths: Collection[Path]) -> Iterator[tuple[Path, Float32Array]]:
    """Yield each of `paths` that has a fingerprint, with that fingerprint."""
    with ThreadPoolExecutor(min(get_available_cpu_count(), _MAX_THREAD_COUNT)) as executor:
        for path, fingerprint in zip(paths, executor.map(_read_fingerprint, paths), strict=True):
            if fingerprint is not None:
                yield path, fingerprint


def _read_fingerprint(path: Path) -> Float32Array | None:
    """Return the detail of a thumbnail with a norm of 1, or None if it is unreadable or uniform."""
    try:
        image = open_image(path)
        level_index = int(math.log2(max(1, min(image.size_hw) / _MIN_LEVEL_SIDE_PX)))
        level_bgr = image.read_level(2**level_index)
    except MediaError:  # the reader of the dataset reports it
        return None
    luma = cv2.cvtColor(level_bgr, cv2.COLOR_BGR2GRAY).astype(np.float32)
    thumbnail = cv2.resize(luma, (_FINGERPRINT_SIDE_PX,) * 2, interpolation=cv2.INTER_AREA)
    detail = np.subtract(thumbnail, cv2.blur(thumbnail, (3, 3)))
    magnitudes = np.abs(detail)
    is_textured = magnitudes > _MIN_DETAIL_LEVEL
    if is_textured.mean() < _MIN_TEXTURED_FRACTION:
        return None
    # Clipping keeps an edge that many images share, such as that of padding, from dominating.
    limit = np.median(magnitudes[is_textured])
    detail = detail.clip(-limit, limit)
    return np.asarray(detail / np.linalg.norm(detail), np.float32)


def _compute_hash_keys(fingerprints: Float32Array) -> list[int]:
    """Return one key for each fingerprint and hash table. Keys of different tables differ."""
    sides = fingerprints.reshape(len(fingerprints), -1) @ _create_hyperplanes() > 0
    bits = sides.reshape(-1, _HASH_TABLE_COUNT, _HYPERPLANES_PER_TABLE)
    codes = bits @ (1 << np.arange(_HYPERPLANES_PER_TABLE))
    return list((codes * _HASH_TABLE_COUNT + np.arange(_HASH_TABLE_COUNT)).ravel().tolist())


@functools.cache
def _create_hyperplanes() -> Float32Array:
    shape = (_FINGERPRINT_SIDE_PX**2, _HASH_TABLE_COUNT * _HYPERPLANES_PER_TABLE)
    return np.random.default_rng(0).standard_normal(shape, np.float32)
