import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tassel_edge.backends.base import ShapeRange
from tassel_edge.backends.registry import open_backend
from tassel_edge.datasets.render import render_field
from tassel_edge.inference.decoding import decode_boxes
from tassel_edge.inference.tiled_inference import TiledInference
from tassel_edge.inference.tiling import Tile, TileSpan, plan_tiles
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.model_metadata import read_model_info
from tassel_edge.model_registry import resolve_model_path

MODEL_PATH = resolve_model_path("swift", ".onnx")
INFO = read_model_info(MODEL_PATH)
FIXED_SHAPES = ShapeRange((320, 320), (320, 320))


@pytest.fixture(scope="module")
def fixed_shape_inference():
    backend = open_backend("auto", MODEL_PATH, INFO)
    backend.shapes = FIXED_SHAPES
    yield TiledInference(backend, INFO)
    backend.close()


@functools.cache
def render_multi_tile_image():
    """Return a 1200 x 1900 image whose period is not a multiple of the network's stride."""
    patch = render_field(size_hw=(300, 475), tassel_px=31).image_bgr
    return ImagePyramid.from_array(np.tile(patch, (4, 4, 1)))


@given(st.integers(1, 9000), st.integers(1, 64), st.booleans())
def test_plan_tiles_partitions_pixels_into_supported_shapes(length_px, multiple_count, is_fixed):
    max_size_px = 32 * multiple_count
    min_size_px = max_size_px if is_fixed else 32
    shapes = ShapeRange((min_size_px, min_size_px), (max_size_px, max_size_px))

    spans = [tile.columns for tile in plan_tiles((1, length_px), shapes, INFO)]

    owned_pixels = [x for span in spans for x in range(span.owned_start, span.owned_stop)]
    assert owned_pixels == list(range(length_px))
    (size_px,) = {span.size for span in spans}
    assert min_size_px <= size_px <= max_size_px
    for span in spans:
        assert span.start % 32 == size_px % 32 == span.owned_start % 32 == 0
        assert 0 <= span.start <= span.owned_start <= span.owned_stop <= span.start + size_px


def test_tiled_pass_with_exact_halo_equals_untiled_pass(backend):
    image = render_multi_tile_image()
    inference = TiledInference(open_backend(backend, MODEL_PATH, INFO), INFO)
    side_px = 8 * INFO.halo_px

    inference.backend.shapes = ShapeRange.from_input_shape(INFO)
    untiled = inference.run_pass(image, 1, 0.05)
    inference.backend.shapes = ShapeRange((32, 32), (side_px, side_px), batch=4)
    tiled = inference.run_pass(image, 1, 0.05)

    assert len(untiled.scores) > 300
    assert sorted(untiled.ltrb.tolist()) == sorted(tiled.ltrb.tolist())


@pytest.mark.parametrize("offset_px", range(-36, 37, 9))
def test_adjacent_tassels_at_tile_corner_give_two_boxes(fixed_shape_inference, offset_px):
    center_px = plan_tiles((512, 512), FIXED_SHAPES, INFO)[0].rows.owned_stop + offset_px
    positions_px = [(center_px - 16, center_px), (center_px + 16, center_px)]
    field = render_field(7, size_hw=(512, 512), tassel_px=31, tassels_at_px=positions_px)

    image = ImagePyramid.from_array(field.image_bgr)
    boxes = fixed_shape_inference.run_pass(image, 1, INFO.threshold)

    assert len(boxes.scores) == 2


def test_decode_boxes_preserves_fp16_precision_at_large_coordinates():
    output = np.float16([18.75, 18.75, 18.765625, 18.75, 0.9]).reshape(5, 1, 1)
    tile = Tile(TileSpan(0, 8, 0, 8), TileSpan(8000, 8, 8000, 8008))

    boxes = decode_boxes(output, 8, 1, tile, 0.5)

    assert boxes.ltrb.tolist() == [[7854, -146, 8154.125, 154]]  # the FP16 step at 8000 is 4


def test_failed_pass_does_not_affect_next_pass(fixed_shape_inference, field, monkeypatch):
    image = ImagePyramid.from_array(field.image_bgr)
    expected = fixed_shape_inference.run_pass(image, 0.65, INFO.threshold)

    with monkeypatch.context() as patch:
        patch.setattr("tassel_edge.inference.tiled_inference.decode_boxes", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fixed_shape_inference.run_pass(image, 1, INFO.threshold)

    actual = fixed_shape_inference.run_pass(image, 0.65, INFO.threshold)
    assert np.array_equal(actual.ltrb, expected.ltrb)
