"""Measuring a Jetson's power consumption with the INA3221 monitors on Orin modules."""

import re
import shutil
import statistics
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

INA3221_DIRECTORY = Path("/sys/bus/i2c/drivers/ina3221")
# The rails whose sum is the module's total power.
_MODULE_RAILS = (
    ("VDD_IN",),  # Orin Nano and Orin NX
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),  # AGX Orin
)
_SAMPLE_INTERVAL_S = 0.05


@dataclass(frozen=True, slots=True)
class Power:
    """A module's power consumption. The field names are keys of `tassel-bench --json`.

    Attributes:
        rails: The names of the measured power rails.
        watts: The mean of their summed power.
    """

    rails: tuple[str, ...]
    watts: float


@dataclass(slots=True)
class PowerMeasurement:
    """The result of `measure_power`. Both fields are None on a machine without a known monitor.

    Attributes:
        power: The measured power.
        error: The error message, if a sensor cannot be read.
    """

    power: Power | None = None
    error: str | None = None


class _SensorError(Exception):
    pass


@contextmanager
def measure_power() -> Iterator[PowerMeasurement]:
    """Sample the power on a background thread, and set the yielded measurement on exit.

    A sensor error is stored rather than raised, so that the benchmark keeps its timings.
    """
    measurement = PowerMeasurement()
    stop_event = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(_sample_mean_power, stop_event)
        try:
            yield measurement
        finally:
            stop_event.set()
    try:
        measurement.power = future.result()
    except _SensorError as error:
        measurement.error = f"Power was not measured: {error}."


def read_power_mode() -> str | None:
    """Return the Jetson power mode that nvpmodel reports, or None on other machines."""
    executable = shutil.which("nvpmodel")
    if executable is None:
        return None
    output = subprocess.run([executable, "-q"], capture_output=True).stdout.decode(errors="replace")
    return output.partition("Power Mode:")[2].partition("\n")[0].strip() or None


def _sample_mean_power(stop_event: threading.Event) -> Power | None:
    """Return the mean power until `stop_event` is set, from at least one sample."""
    label_paths = {
        _read_sensor_text(path): path for path in INA3221_DIRECTORY.glob("*/hwmon/*/in?_label")
    }
    rails = next((rails for rails in _MODULE_RAILS if label_paths.keys() >= set(rails)), None)
    if rails is None:
        return None
    samples_w: list[float] = []
    while not stop_event.wait(_SAMPLE_INTERVAL_S) or not samples_w:
        samples_w.append(sum(_read_rail_watts(label_paths[rail]) for rail in rails))
    return Power(rails, statistics.fmean(samples_w))


def _read_rail_watts(label_path: Path) -> float:
    channel = label_path.name.removeprefix("in").removesuffix("_label")
    millivolts = _read_sensor_integer(label_path.with_name(f"in{channel}_input"))
    milliamps = _read_sensor_integer(label_path.with_name(f"curr{channel}_input"))
    return millivolts * milliamps / 1e6


def _read_sensor_integer(path: Path) -> int:
    text = _read_sensor_text(path)
    if not re.fullmatch(r"-?\d{1,9}", text):
        raise _SensorError(f"{path}: expected an integer of at most 9 digits, got {text[:20]!r}")
    return int(text)


def _read_sensor_text(path: Path) -> str:
    try:
        return path.read_text("ascii", "replace").strip()
    except OSError as error:
        raise _SensorError(f"{path}: {error.strerror}") from error
