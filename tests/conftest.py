import importlib.util
from pathlib import Path

import pytest
from hypothesis import settings

from tassel_edge import Detector
from tassel_edge.datasets.render import render_field

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# The runtime's tests also run where only the runtime is installed.
_REQUIRED_MODULE_BY_DIRECTORY = {"export": "torch", "field": "rasterio", "flight": "pymavlink"}
collect_ignore = [
    directory
    for directory, module in _REQUIRED_MODULE_BY_DIRECTORY.items()
    if not importlib.util.find_spec(module)
]


@pytest.fixture(scope="session")
def detector():
    with Detector() as detector:
        yield detector


@pytest.fixture(scope="session", params=["openvino", "onnxruntime"])
def backend(request):
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"{request.param} has no wheel for this machine")
    return request.param


@pytest.fixture(scope="session")
def field():
    field = render_field(seed=1)
    field.image_bgr.flags.writeable = False
    return field


@pytest.fixture(scope="session")
def real_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("real photos are not part of the project, and ../shared/data is absent")
    return directory
