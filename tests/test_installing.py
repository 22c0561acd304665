"""The wheel, and `make install-jetson`. benchmarks/installs.py tests complete clean venvs."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import cv2
import pytest

ROOT = Path(__file__).parents[1]
PIP_INSTALL = sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"
PACKAGES = (
    "tassel_edge",
    "export/tassel_export",
    "engines/tassel_engines",
    "benchmarks/tassel_bench",
)
# Large dependencies that the JetPack test does not import. With only their metadata present, pip
# resolves their requirements but does not download them.
PREINSTALLED_DISTRIBUTIONS = "av", "lxml", "pillow", "pymavlink", "pyproj", "scipy", "shapely"
RUN_SCRIPTS_WITH_HELP = """if True:
    import runpy, sys
    for script in sys.argv[1:]:
        sys.argv = [script, "--help"]
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as error:
            assert not error.code, script
"""


def list_files(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {path for path in paths if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """Return a directory into which pip has built and installed the wheel."""
    directory = tmp_path_factory.mktemp("site")
    subprocess.run([*PIP_INSTALL, "--no-deps", "--target", directory, ROOT], check=True)
    return directory


def test_wheel_contains_exactly_the_package_files(site_directory):
    (distribution,) = metadata.distributions(path=[str(site_directory)])
    source_directories = {Path(package).name: ROOT / package for package in PACKAGES}

    assert {path.name for path in site_directory.iterdir()} == {
        *source_directories,
        "bin",
        f"tassel_edge-{distribution.version}.dist-info",
    }
    for name, source_directory in source_directories.items():
        assert list_files(site_directory / name) == list_files(source_directory)
    suffixes = {path.suffix for path in list_files(site_directory)}
    assert {".onnx", ".safetensors", ".j2", ".typed"} < suffixes


def test_wheel_commands_run_outside_checkout(site_directory, field, tmp_path):
    # With -S, Python ignores .pth files, so it finds the dependencies but not the checkout.
    import_paths = site_directory, *(path for path in sys.path if path.endswith("-packages"))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, import_paths))}
    scripts = {path.name: path for path in (site_directory / "bin").iterdir()}

    def run_isolated(*arguments):
        command = sys.executable, "-S", *arguments
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert {"tassel-count", "tassel-export", "tassel-build"} < set(scripts)
    help_text = run_isolated("-c", RUN_SCRIPTS_WITH_HELP, *scripts.values())
    for name in scripts:
        assert f"Usage: {name}" in help_text
    cv2.imwrite(str(tmp_path / "a.png"), field.image_bgr)
    for name, *arguments in (
        ("tassel-detect", "a.png"),
        ("tassel-bench", "--image", "a.png", "--runs", "1", "--warm-up", "0"),
    ):
        report = json.loads(run_isolated(scripts[name], *arguments, "--json"))
        assert report["count"] == pytest.approx(len(field.boxes_px), rel=0.05)


def create_fake_jetpack_packages(directory):
    """Populate `directory` like JetPack's system site-packages."""
    # JetPack 6's NumPy; or, where that has no wheel, another version that is not the newest.
    numpy = "numpy==1.26.4" if sys.version_info < (3, 13) else f"numpy<{metadata.version('numpy')}"
    subprocess.run(
        [*PIP_INSTALL, "--target", directory, "--only-binary", ":all:", numpy], check=True
    )
    for name in ("cv2", "tensorrt", "onnxruntime"):  # apt installs these without pip metadata
        (directory / f"{name}.py").touch()
    for distribution in metadata.distributions():
        if distribution.name.lower() in PREINSTALLED_DISTRIBUTIONS:
            info_directory = directory / f"{distribution.name}-{distribution.version}.dist-info"
            info_directory.mkdir(exist_ok=True)
            (info_directory / "METADATA").write_text(distribution.read_text("METADATA"), "utf-8")


@pytest.mark.skipif(not shutil.which("make"), reason="requires make")
def test_install_jetson_does_not_shadow_system_packages(tmp_path):
    system_directory = tmp_path / "system"
    venv = tmp_path / "venv"
    create_fake_jetpack_packages(system_directory)
    venv_site_directory = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    venv_site_directory.mkdir(parents=True)
    # Like system packages, a .pth entry follows the venv's site-packages on sys.path.
    (venv_site_directory / "system.pth").write_text(str(system_directory))

    environment = os.environ | {"PIP_NO_COMPILE": "0"}  # pip inverts this: 0 skips compilation
    command = "make", "install-jetson", f"VENV={venv}", f"PYTHON={sys.executable}"
    subprocess.run(command, cwd=ROOT, env=environment, check=True)

    script = """if True:
        import cv2, numpy, onnxruntime, tensorrt, cuda.bindings, simplejpeg, typer
        for module in (cv2, numpy, onnxruntime, tensorrt):
            print(module.__file__)
    """
    module_paths = subprocess.check_output([venv / "bin/python", "-c", script], text=True)
    is_system = [Path(path).is_relative_to(system_directory) for path in module_paths.splitlines()]
    assert is_system == [True] * 4
    assert (venv / "bin/tassel-build").exists()
    assert not [*venv_site_directory.glob("openvino*"), *venv_site_directory.glob("tensorrt*")]
