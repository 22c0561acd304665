"""Check what 50 runs of `tassel-count` leave in a used directory, if killed or starved of disk.

usage: interrupted_counts.py [--no-links]

Each trial starts from a complete result with an edited plots.csv, and counts with other settings.
`--no-links` makes link creation fail in the command, as it does on FAT and exFAT.
"""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import shapely

from simulators.flights import FIELD_PROJECTION, CameraState, SimulatedField, write_survey
from tassel_edge.field import count_field
from tassel_edge.field.outputs.writer import COUNT_OUTPUTS
from tassel_edge.io.files import list_files
from tassel_edge.io.manifest import MANIFEST_NAME
from tassel_edge.io.output_transaction import recover_outputs

FAULTS = 5 * ["kill at any time"] + 10 * ["kill in staging"] + 20 * ["kill in commit"]
FAULTS += 15 * ["file size limit"]
BACKEND = "onnxruntime"  # it starts faster than OpenVINO
WORK_DIRECTORY_NAME = ".tassel-count"
POLL_INTERVAL_S = 0.0002
NO_LINKS_SCRIPT = """
import errno, os
from tassel_edge.cli.count import app

def fail_link(*arguments, **options):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))

os.link = os.symlink = fail_link
app()
"""


class Experiment:
    """The inputs, and the earlier and the new result that every trial is compared with."""

    def __init__(self, directory, has_links):
        self.has_links = has_links
        self.output = directory / "output"
        self.used_directory = directory / "used"
        cameras = [CameraState(east_m, 3, size_wh=(480, 360)) for east_m in (3, 3.6)]
        self.source = write_survey(directory / "photos", SimulatedField(11, 7, 6), cameras, gps_m=0)
        self.plots = write_plots(directory / "plots.geojson")

        count_field(self.source, self.used_directory, scout=True, threshold=0.5, backend=BACKEND)
        with (self.used_directory / "plots.csv").open("a") as file:
            file.write("a note of the user's\n")
        self.earlier_files = read_result(self.used_directory)

        process = self.start_count()
        start_s = time.monotonic()
        staging_s = self.wait_for_path(process, "new")
        commit_s = self.wait_for_path(process, "next")
        while (self.output / WORK_DIRECTORY_NAME).exists() and process.poll() is None:
            time.sleep(POLL_INTERVAL_S)
        end_s = time.monotonic()
        _, stderr = process.communicate()
        assert process.returncode == 0, stderr
        self.new_files = read_result(self.output)
        assert self.new_files != self.earlier_files
        # For each fault, the path whose creation starts the phase, and the phase's duration.
        self.phases = {
            "kill at any time": (None, end_s - start_s),
            "kill in staging": ("new", commit_s - staging_s),
            "kill in commit": ("next", end_s - commit_s),
        }
        # Without cached tasks, job.sqlite would reach every limit before any output does.
        self.complete_job = shutil.copy(self.output / "job.sqlite", directory)

    def start_count(self, limit_bytes=None):
        shutil.rmtree(self.output, ignore_errors=True)
        shutil.copytree(self.used_directory, self.output)
        set_limit = None
        if limit_bytes is not None:
            shutil.copy(self.complete_job, self.output)
            set_limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (limit_bytes,) * 2)
        command = [Path(sys.executable).with_name("tassel-count")]
        if not self.has_links:
            command = [sys.executable, "-c", NO_LINKS_SCRIPT]
        command += [self.source, "-o", self.output, "--plots", self.plots]
        return subprocess.Popen(
            [*command, "--scout", "--backend", BACKEND],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
            preexec_fn=set_limit,
        )

    def wait_for_path(self, process, name):
        """Return the time at which `name` appears in the work directory, or `process` exits."""
        path = self.output / WORK_DIRECTORY_NAME / name
        while not os.path.lexists(path) and process.poll() is None:
            time.sleep(POLL_INTERVAL_S)
        return time.monotonic()

    def interrupt_count(self, fault, rng):
        """Run a count with `fault`, and return whether the fault ended it."""
        if fault == "file size limit":
            max_bytes = max(map(len, self.new_files.values()))
            process = self.start_count(int(np.exp(rng.uniform(np.log(2000), np.log(max_bytes)))))
            _, stderr = process.communicate()
            assert len(stderr.splitlines()) == 1, stderr
            assert "disk space" in stderr, stderr
            assert "delete" not in stderr.lower(), stderr
            return process.returncode == 1
        name, duration_s = self.phases[fault]
        process = self.start_count()
        if name:
            self.wait_for_path(process, name)
        time.sleep(rng.uniform(0, duration_s))
        process.kill()
        process.communicate()
        return process.returncode == -signal.SIGKILL

    def classify_result(self):
        """Return what a reader finds in the output directory, and fail if that is a mixture."""
        files = read_result(self.output)
        if files == self.earlier_files:
            return "earlier"
        if files == self.new_files:
            return "new"
        assert not self.has_links, sorted(files)
        assert "summary.json" not in files
        results = self.earlier_files, self.new_files
        assert any(files.items() <= result.items() for result in results)
        work_directory = self.output / WORK_DIRECTORY_NAME
        assert any(read_result(work_directory / name) in results for name in ("old", "new"))
        return "no summary.json"

    def check_recovery(self):
        """Check that the next run restores a complete result first, and then keeps the edit."""
        recover_outputs(self.output, COUNT_OUTPUTS)
        assert self.classify_result() in ("earlier", "new")
        count_field(self.source, self.output, plots=self.plots, scout=True, backend=BACKEND)
        assert self.classify_result() == "new"
        (backup,) = self.output.glob("backup-*")
        assert read_result(backup) == {"plots.csv": self.earlier_files["plots.csv"]}
        assert [path.name for path in self.output.glob(".*")] == [MANIFEST_NAME]
        assert not any(path.is_symlink() for path in self.output.rglob("*"))


def write_plots(path):
    corners_m = shapely.get_coordinates(shapely.box(2.4, 2.4, 4.2, 3.6))
    polygon = shapely.Polygon(np.column_stack(FIELD_PROJECTION(*corners_m.T, inverse=True)))
    feature = {"type": "Feature", "properties": {"id": "A"}, "geometry": polygon.__geo_interface__}
    path.write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    return path


def read_result(directory):
    """Return the content of each output that can be opened in `directory`."""
    return {
        name: (directory / name).read_bytes()
        for name in list_files(directory)
        if not name.startswith((".", "backup-", "job.sqlite")) and (directory / name).exists()
    }


def main():
    rng = np.random.default_rng(0)
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as directory:
        experiment = Experiment(Path(directory), has_links="--no-links" not in sys.argv)
        print(f"Files: {len(experiment.earlier_files)} earlier, {len(experiment.new_files)} new")
        for fault, (_, duration_s) in experiment.phases.items():
            print(f"{fault}: within {duration_s * 1000:.0f} ms")
        for fault in FAULTS:
            while not experiment.interrupt_count(fault, rng):
                pass  # the count finished before the signal
            outcomes[fault, experiment.classify_result()] += 1
            experiment.check_recovery()
    for (fault, outcome), count in sorted(outcomes.items()):
        print(f"{fault}: {count} left {outcome}")
    print(f"{outcomes.total()} runs: no mixture. Every rerun completed, and kept the edit.")


if __name__ == "__main__":
    main()
