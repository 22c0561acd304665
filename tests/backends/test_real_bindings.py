"""API compatibility with each release of the TensorRT, cuda-bindings and PyCUDA bindings.

The Makefile downloads the releases. Each is loaded in its own process, on stub shared libraries.
"""

import ast
import collections
import contextlib
import ctypes
import io
import json
import logging
import operator
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fakes.api_names import CUDA_BINDINGS_NAMES, PYCUDA_NAMES, TENSORRT_NAMES, TENSORRT_RTX_NAMES
from tassel_edge.model_metadata import ModelInfo

ROOT = Path(__file__).parents[2]
BINDINGS_DIRECTORY = Path(sys.prefix, "bindings")
CUDA_SOURCE_DIRECTORY = ROOT / "tassel_edge/backends/cuda"
SOURCE_PATHS = [*ROOT.glob("tassel_edge/backends/**/*.py"), *ROOT.glob("engines/**/*.py")]
TENSORRT_SOURCE_PATHS = [path for path in SOURCE_PATHS if re.search(r"\btrt\.", path.read_text())]
# The other types whose attributes the sources access.
NON_BINDING_TYPES = (
    str,
    bytes,
    list,
    dict,
    type,
    collections.deque,
    contextlib.ExitStack,
    type(ctypes.Array),
    io.BufferedWriter,
    logging.Logger,
    Path,
    re.Pattern,
    np.ndarray,
    ModelInfo,
)
NVIDIA_SYMBOL_PATTERN = re.compile("cu|create|initLib|get(Infer|Logger|Builder|Plugin|Nv)")
CUDA_ERROR_NOT_SUPPORTED = 801
FIND_MISSING_NAMES_SCRIPT = """if True:
    import importlib, json, operator, sys
    module = importlib.import_module(sys.argv[1])
    missing_names = []
    for name in json.loads(sys.argv[2]):
        try:
            operator.attrgetter(name)(module)
        except AttributeError:
            missing_names.append(name)
    print(json.dumps(missing_names))
"""

requires_compiler = pytest.mark.skipif(
    not shutil.which("cc"), reason="the stub libraries require a C compiler"
)
parametrize_apis = pytest.mark.parametrize(
    ("source_paths", "api_names"),
    [
        pytest.param(TENSORRT_SOURCE_PATHS, TENSORRT_NAMES | TENSORRT_RTX_NAMES, id="tensorrt"),
        pytest.param(
            [CUDA_SOURCE_DIRECTORY / "cuda_bindings.py"], CUDA_BINDINGS_NAMES, id="cuda-bindings"
        ),
        pytest.param([CUDA_SOURCE_DIRECTORY / "pycuda.py"], PYCUDA_NAMES, id="pycuda"),
    ],
)


def find_nodes(paths, node_type):
    trees = (ast.parse(path.read_text()) for path in paths)
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, node_type)]


def find_defined_names():
    """Return the names of the methods, fields and attributes that `SOURCE_PATHS` define."""
    names = set()
    for node in find_nodes(SOURCE_PATHS, ast.FunctionDef | ast.AnnAssign | ast.Attribute):
        match node:
            case ast.FunctionDef(name) | ast.AnnAssign(ast.Name(name)):
                names.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                names.add(name)
    return names


def find_binding_attribute_names(paths):
    """Return the attribute names in `paths` that can only belong to a binding's object.

    The search is by elimination, so it does not depend on variable names. It cannot find a name
    that another type also has, such as `shape`.
    """
    imported_names = {alias.asname or alias.name for alias in find_nodes(paths, ast.alias)}
    imported_names.discard("driver")  # the module name of both CUDA bindings
    names = {
        node.attr
        for node in find_nodes(paths, ast.Attribute)
        if ast.unparse(node).partition(".")[0] not in imported_names
    }
    return names.difference(find_defined_names(), *map(dir, NON_BINDING_TYPES))


def find_missing_names(module_name, api_names, environment):
    """Return the `api_names` that the module lacks, importing it in a subprocess."""
    arguments = module_name, json.dumps(sorted(api_names))
    command = sys.executable, "-c", FIND_MISSING_NAMES_SCRIPT, *arguments
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def create_stub_environment(release, build_directory, c_source=""):
    """Return environment variables with which Python imports the bindings of `release`.

    Every NVIDIA library that the bindings link to is compiled from `c_source`, plus a failing
    stub for each other symbol that they import.
    """
    prefix = BINDINGS_DIRECTORY / release
    if not prefix.is_dir():
        pytest.skip(f"{release} is not downloaded for this Python version: see the Makefile")
    site_directory = next(prefix.glob("lib/python3.*/site-packages"), prefix)
    elf_report = "".join(
        subprocess.check_output(["readelf", "-dW", "--dyn-syms", path], text=True)
        for path in site_directory.glob("*/*.so")
    )
    stubs = [
        f"int {symbol}() {{ return {CUDA_ERROR_NOT_SUPPORTED}; }}\n"
        for symbol in set(re.findall(r" UND (\w+)", elf_report))
        if NVIDIA_SYMBOL_PATTERN.match(symbol) and f" {symbol}(" not in c_source
    ]
    source_path = build_directory / "stub.c"
    source_path.write_text(c_source + "".join(stubs))
    for soname in {"libcuda.so.1", *re.findall(r"\[(lib(?:nv|cu).*?)\]", elf_report)}:
        flags = "-shared", "-fPIC", f"-Wl,-soname,{soname},--default-symver"
        subprocess.run(["cc", *flags, "-o", build_directory / soname, source_path], check=True)
    return os.environ | {
        "PYTHONPATH": str(site_directory),
        "LD_LIBRARY_PATH": f"{build_directory}:{prefix}/lib",
    }


@parametrize_apis
def test_api_names_include_every_binding_attribute_in_source(source_paths, api_names):
    listed_names = {component for name in api_names for component in name.split(".")}

    attribute_names = find_binding_attribute_names(source_paths)

    assert len(attribute_names) > 10
    assert attribute_names - listed_names == set(), "add these to fakes/api_names.py"


@parametrize_apis
def test_api_names_contain_no_unused_entries(source_paths, api_names):
    used_names = {node.attr for node in find_nodes(source_paths, ast.Attribute)}
    used_names |= {node.name for node in find_nodes(source_paths, ast.FunctionDef)}

    assert [name for name in api_names if name.rpartition(".")[2] not in used_names] == []


def test_attribute_search_finds_unlisted_call_on_any_variable(tmp_path):
    source_path = tmp_path / "module.py"
    source_path.write_text("import math\nvalue.infer_shapes(math.prod(value.shape)).strip()")

    assert find_binding_attribute_names([source_path]) == {"infer_shapes"}


@requires_compiler
@pytest.mark.parametrize("release", ["tensorrt-10.3", "tensorrt-10.16", "tensorrt-11.4"])
def test_tensorrt_release_provides_api_names(release, tmp_path):
    environment = create_stub_environment(release, tmp_path)
    api_names = {*TENSORRT_NAMES, "Nonexistent"}

    assert {"IExecutionContext.execute_async_v3", "MemoryPoolType.WORKSPACE"} < TENSORRT_NAMES
    assert find_missing_names("tensorrt_bindings", api_names, environment) == ["Nonexistent"]


def test_tensorrt_rtx_provides_api_names():
    pytest.importorskip("tensorrt_rtx")

    assert "IRuntimeCache.deserialize" in TENSORRT_RTX_NAMES
    assert find_missing_names("tensorrt_rtx", TENSORRT_NAMES | TENSORRT_RTX_NAMES, None) == []


def test_installed_cuda_bindings_provide_api_names():
    driver = pytest.importorskip("cuda.bindings.driver")

    assert None not in operator.attrgetter(*CUDA_BINDINGS_NAMES)(driver)


@requires_compiler
@pytest.mark.parametrize("release", ["cuda-12.9", "cuda-13.5", "pycuda"])
def test_cuda_release_passes_device_tests_on_fake_driver(release, tmp_path):
    """The device tests use every CUDA name except PyCUDA's `Context.get_device` and `Error`."""
    driver_source = (ROOT / "tests/fakes/libcuda.c").read_text()
    environment = create_stub_environment(release, tmp_path, driver_source)
    cuda_library = "pycuda" if release == "pycuda" else "cuda_bindings"
    test_path = Path(__file__).with_name("test_on_hardware.py")
    command = sys.executable, "-m", "pytest", test_path, "-k", f"test_device and {cuda_library}"

    result = subprocess.run(command, env=environment, capture_output=True, text=True)

    assert "2 passed" in result.stdout, result.stdout + result.stderr
    assert not result.stderr
    if release == "pycuda":
        assert find_missing_names("pycuda.driver", PYCUDA_NAMES, environment) == []
