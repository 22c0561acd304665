"""Launching the jobs of tassel-edge and of its peers (Ultralytics and SAHI) in subprocesses."""

import json
import os
import subprocess
import sys
from pathlib import Path

# The Makefile creates the peers' virtual environment and weights here.
PEERS_DIRECTORY = Path("runs/peers").resolve()
_SCRIPT_DIRECTORY = Path(__file__).parent
_ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(_SCRIPT_DIRECTORY),
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_CONFIG_DIR": str(PEERS_DIRECTORY),
    "NNCF_CI": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}
# Ultralytics reallocates its large arrays for each frame. With KEPT_HEAP=1, glibc retains the
# freed memory, which avoids the page faults.
_MALLOC_TUNING = {"MALLOC_TRIM_THRESHOLD_": str(2 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 30)}
_PEER_ENVIRONMENT = _ENVIRONMENT | _MALLOC_TUNING if os.environ.get("KEPT_HEAP") else _ENVIRONMENT


def run_command(*command, environment=_ENVIRONMENT):
    """Return the stdout of `command`, or exit with its stderr if it fails."""
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{command} exited with status {process.returncode}:\n{process.stderr[-3000:]}")
    return process.stdout


def _run_job(python_path, script_path, job_name, arguments, environment):
    arguments_json = json.dumps(arguments, default=str)
    stdout = run_command(
        python_path, script_path, job_name, arguments_json, environment=environment
    )
    return json.loads(stdout.splitlines()[-1])


def run_tassel_edge_job(job_name, *arguments):
    """Run a function of tassel_edge_jobs.py, and return its "result" and "peak_mb"."""
    script_path = _SCRIPT_DIRECTORY / "tassel_edge_jobs.py"
    return _run_job(sys.executable, script_path, job_name, arguments, _ENVIRONMENT)


def run_peer_job(job_name, *arguments):
    """Run a function of peers/ultralytics_jobs.py, and return its "result" and "peak_mb"."""
    python_path = PEERS_DIRECTORY / "venv/bin/python"
    script_path = _SCRIPT_DIRECTORY / "peers/ultralytics_jobs.py"
    return _run_job(python_path, script_path, job_name, arguments, _PEER_ENVIRONMENT)


def get_peer_weights_path(dataset_name):
    return PEERS_DIRECTORY / dataset_name / "yolov8n/weights/best.pt"


def get_peer_data_yaml(dataset_name):
    return PEERS_DIRECTORY / dataset_name / "data/data.yaml"


def export_peer_model(architecture, runtime, int8, size_hw):
    """Export an Ultralytics model, and return its path.

    Only yolov8n is trained. The other architectures detect nothing, so their postprocessing time
    is a lower bound.
    """
    weights = get_peer_weights_path("uav-tassels") if architecture == "yolov8n" else architecture
    data_yaml = get_peer_data_yaml("uav-tassels")
    output_directory = PEERS_DIRECTORY / "exports"
    job = run_peer_job("export_model", weights, runtime, int8, size_hw, data_yaml, output_directory)
    return job["result"]
