"""Image conversion and C compilation, for the simulators."""

import subprocess

import numpy as np
from PIL import Image


def to_pillow_image(image_bgr):
    return Image.fromarray(np.ascontiguousarray(image_bgr[..., ::-1]))


def compile_library(source, directory):
    library = directory / f"{source.stem}.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library
