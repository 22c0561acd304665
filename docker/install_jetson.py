"""Install the runtime and tassel-fly into a venv, without shadowing JetPack's system packages.

JetPack's OpenCV and TensorRT are compiled against its NumPy, and no wheel can replace them. They
have no pip metadata, so a plain `pip install` would install duplicates. Run this script with the
venv's Python.
"""

import re
import subprocess
import sys
import sysconfig
from importlib import metadata, util

MIN_NUMPY_VERSION = 1, 26


def run_pip_install(*arguments):
    command = sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"
    subprocess.run([*command, *arguments], check=True)


def get_numpy_requirement():
    """Pin the system NumPy version, or if it is too old, allow the newest with the same ABI."""
    version = metadata.version("numpy")
    is_supported = tuple(map(int, version.split(".")[:2])) >= MIN_NUMPY_VERSION
    return f"numpy=={version}" if is_supported else "numpy<2"


def list_requirements():
    """Return the requirements of tassel-edge[gpu,fly], except those that could shadow JetPack."""
    excluded_prefixes = ["opencv", "openvino", "tensorrt"]
    if util.find_spec("onnxruntime"):  # it can be a GPU build
        excluded_prefixes.append("onnxruntime")
    (distribution,) = metadata.distributions(
        name="tassel-edge", path=[sysconfig.get_path("purelib")]
    )
    requirements = []
    for requirement in distribution.requires:
        # Enable the two extras by substituting a marker that is always true.
        requirement = re.sub(r"""extra == ['"](gpu|fly)['"]""", "os_name == 'posix'", requirement)
        if "extra ==" not in requirement and not requirement.startswith(tuple(excluded_prefixes)):
            requirements.append(requirement)
    return requirements


def main():
    missing_modules = [name for name in ("cv2", "numpy", "tensorrt") if not util.find_spec(name)]
    if missing_modules:
        sys.exit(
            f"{', '.join(missing_modules)} not found. Run `sudo apt install nvidia-jetpack` first."
        )
    run_pip_install("pip>=24")  # JetPack 6's pip leaks system packages into isolated builds
    run_pip_install("--no-deps", "--editable", ".")
    run_pip_install(get_numpy_requirement(), *list_requirements())
    # This fails if the system OpenCV is incompatible with the resulting NumPy.
    subprocess.run([sys.executable, "-c", "import cv2"], check=True)


if __name__ == "__main__":
    main()
