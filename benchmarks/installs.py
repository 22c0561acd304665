"""Install the last commit from a wheel and from a git URL into clean venvs, and run its commands.

usage: installs.py WORK_DIRECTORY [REQUIREMENT...]

Each REQUIREMENT, such as torch's CPU build, is installed before the extras. The script requires
only the standard library, git and a package index, and exits at the first failed check.
"""

import json
import re
import shlex
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = (
    "tassel_edge",
    "export/tassel_export",
    "engines/tassel_engines",
    "benchmarks/tassel_bench",
)
MAX_VENV_MB = 800
# For each extra, a command that requires it.
COMMANDS_BY_EXTRA = {
    "plots": "tassel-eval counts.csv -o plots",
    "fly": "tassel-fly flight.mp4 --log logs",
    "gpu": "tassel-build --target rtx3090",
    "field": "tassel-count field.jpg -o results",
    "train": "tassel-export --fp16",
}
WRITE_INPUTS_SCRIPT = """if True:
    import cv2
    from tassel_edge.datasets.render import render_field
    field = render_field(size_hw=(480, 640))
    cv2.imwrite("field.jpg", field.image_bgr)
    with open("counts.csv", "w") as file:
        print("image,count", f"field.jpg,{len(field.boxes_px)}", sep="\\n", file=file)
    video = cv2.VideoWriter("flight.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 10, (640, 480))
    for _ in range(10):
        video.write(field.image_bgr)
    video.release()
"""


def require_condition(condition, message):
    if not condition:
        sys.exit(message)


def run_process(*command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def run_command(*command, cwd):
    """Return the stdout of `command`, or exit if it fails."""
    result = run_process(*command, cwd=cwd)
    require_condition(result.returncode == 0, f"{command} failed:\n{result.stderr[-3000:]}")
    return result.stdout


def create_venv(path, requirement):
    """Create a venv with `requirement` installed, and return its bin directory."""
    run_command(sys.executable, "-m", "venv", path, cwd=path.parent)
    run_command(path / "bin/pip", "install", requirement, cwd=path.parent)
    return path / "bin"


def measure_size_mb(directory):
    return int(run_command("du", "-sk", directory, cwd=directory).split()[0]) * 1024 / 1e6


def require_same_files(archive_path, actual_paths, expected_paths):
    differences = sorted(map(str, actual_paths ^ expected_paths))
    require_condition(
        not differences, f"{archive_path.name} has missing or unexpected files: {differences}"
    )


def build_wheel(clone_directory, work_directory):
    """Build an sdist and a wheel from it, check their file lists, and return the wheel's path.

    The sdist must contain exactly the tracked files, and the wheel exactly those of `PACKAGES`.
    """
    bin_directory = create_venv(work_directory / "builder", "build")
    dist_directory = work_directory / "dist"
    run_command(
        bin_directory / "python", "-m", "build", "--outdir", dist_directory, cwd=clone_directory
    )
    (sdist_path,) = dist_directory.glob("*.tar.gz")
    (wheel_path,) = dist_directory.glob("*.whl")
    tracked_names = run_command("git", "ls-files", cwd=clone_directory).splitlines()
    tracked_paths = set(map(Path, tracked_names))

    with tarfile.open(sdist_path) as archive:
        sdist_files = {Path(*Path(name).parts[1:]) for name in archive.getnames()}
    require_same_files(sdist_path, sdist_files, {*tracked_paths, Path("PKG-INFO")})

    with zipfile.ZipFile(wheel_path) as archive:
        wheel_files = {Path(name) for name in archive.namelist() if ".dist-info/" not in name}
    package_files = {
        path.relative_to(package.parent)
        for package in map(Path, PACKAGES)
        for path in tracked_paths
        if path.is_relative_to(package)
    }
    require_same_files(wheel_path, wheel_files, package_files)

    for path in (sdist_path, wheel_path):
        print(f"{path.name}: {path.stat().st_size / 1e6:.1f} MB")
    return wheel_path


def check_installation(requirement, work_directory, preinstalled_requirements):
    """Install `requirement`, then each extra by the pip command in its error message.

    Returns:
        The venv's size in MB without and with the extras.
    """
    cwd = work_directory / "cwd"
    cwd.mkdir(parents=True)
    bin_directory = create_venv(work_directory / "venv", requirement)
    run_command(bin_directory / "python", "-c", WRITE_INPUTS_SCRIPT, cwd=cwd)

    def resolve_command(command_line):
        """Split `command_line`, resolving a relative program name in the venv."""
        program, *arguments = shlex.split(command_line)
        return bin_directory / program, *arguments

    def require_detections(command_line):
        report = json.loads(run_command(*resolve_command(command_line), "--json", cwd=cwd))
        require_condition(report["count"] > 0, f"`{command_line}` reported no detections.")

    base_size_mb = measure_size_mb(bin_directory.parent)
    require_condition(
        base_size_mb < MAX_VENV_MB,
        f"{bin_directory.parent} is {base_size_mb:.0f} MB; the limit is {MAX_VENV_MB} MB.",
    )
    require_detections("tassel-detect field.jpg")
    require_detections("tassel-bench --runs 5")

    install_commands = {}
    for extra, command_line in COMMANDS_BY_EXTRA.items():
        stderr = run_process(*resolve_command(command_line), cwd=cwd).stderr
        match = re.fullmatch(r".*`(.*pip install .*)`.*\n", stderr)
        require_condition(
            match,
            f"Without [{extra}], `{command_line}` must print one line with a pip command. "
            f"Got:\n{stderr}",
        )
        install_commands[extra] = match[1]
    if preinstalled_requirements:
        run_command(bin_directory / "pip", "install", *preinstalled_requirements, cwd=cwd)
    for extra, command_line in COMMANDS_BY_EXTRA.items():
        run_command(*resolve_command(install_commands[extra]), cwd=cwd)
        run_command(*resolve_command(command_line), cwd=cwd)
    require_detections("tassel-detect field.jpg --model swift-fp16.onnx")
    return base_size_mb, measure_size_mb(bin_directory.parent)


def main(work_directory, *preinstalled_requirements):
    work_directory = Path(work_directory).resolve()
    require_condition(
        not work_directory.is_relative_to(ROOT),
        f"WORK_DIRECTORY ({work_directory}) must be outside the checkout.",
    )
    require_condition(
        not work_directory.exists(), f"WORK_DIRECTORY ({work_directory}) must not exist."
    )
    clone_directory = work_directory / "clone"
    run_command("git", "clone", ROOT, clone_directory, cwd=ROOT)
    requirements = {
        "wheel": build_wheel(clone_directory, work_directory),
        "git": f"git+{clone_directory.as_uri()}",
    }

    print(f"\n| Installed from | Venv, MB | With {', '.join(COMMANDS_BY_EXTRA)} |\n|---|---|---|")
    for source, requirement in requirements.items():
        base_size_mb, full_size_mb = check_installation(
            requirement, work_directory / source, preinstalled_requirements
        )
        print(f"| {source} | {base_size_mb:.0f} | {full_size_mb:.0f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
