"""Power measurement on a Jetson, with fake sysfs files."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import run_cli
from tassel_bench import power
from tassel_bench.cli import app

BENCH_ARGUMENTS = "--runs", 2, "--warm-up", 0, "--size", 128, "--json"


def write_sensor_files(driver_directory, rails):
    """Write the INA3221 driver's files, in which channel n reads 5 V and n A."""
    sensor_directory = driver_directory / "1-0040/hwmon/hwmon3"
    sensor_directory.mkdir(parents=True, exist_ok=True)
    for channel, rail in enumerate(rails, 1):
        (sensor_directory / f"in{channel}_label").write_text(f"{rail}\n")
        (sensor_directory / f"in{channel}_input").write_text("5000\n")
        (sensor_directory / f"curr{channel}_input").write_text(f"{1000 * channel}\n")
    return sensor_directory


@pytest.mark.parametrize(
    ("rails", "watts"),
    [
        pytest.param(["VDD_IN", "VDD_CPU_GPU_CV", "VDD_SOC"], 5, id="orin-nano"),
        pytest.param(["VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"], 30, id="agx-orin"),
    ],
)
def test_bench_reports_power_mode_and_energy_per_frame(rails, watts, tmp_path, monkeypatch):
    write_sensor_files(tmp_path, rails)
    (tmp_path / "nvpmodel").write_text("#!/bin/sh\necho 'NV Power Mode: MAXN_SUPER'; echo 2")
    (tmp_path / "nvpmodel").chmod(0o755)
    monkeypatch.setattr(power, "INA3221_DIRECTORY", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))

    report = json.loads(run_cli(app, *BENCH_ARGUMENTS).stdout)

    assert (report["power_mode"], report["power"]["watts"]) == ("MAXN_SUPER", watts)
    assert report["joules_per_frame"] == pytest.approx(watts / report["stream_fps"])


def test_sensor_error_omits_power_and_keeps_timing(tmp_path, monkeypatch):
    (write_sensor_files(tmp_path, ["VDD_IN"]) / "curr1_input").unlink()
    monkeypatch.setattr(power, "INA3221_DIRECTORY", tmp_path)

    result = run_cli(app, *BENCH_ARGUMENTS)

    report = json.loads(result.stdout)
    assert (report["power"], report["joules_per_frame"], report["runs"]) == (None, None, 2)
    assert "curr1_input: No such file" in result.stderr


@given(
    st.sampled_from(["in1_label", "in1_input", "curr1_input", "in2_label"]),
    st.binary() | st.integers().map(lambda number: b"%d\n" % number) | st.just(b"9" * 5000),
)
def test_fuzzed_sensor_file_yields_power_or_error_with_path(tmp_path_factory, name, content):
    driver_directory = tmp_path_factory.getbasetemp() / "sensors"
    (write_sensor_files(driver_directory, ["VDD_IN", "VDD_SOC"]) / name).write_bytes(content)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(power, "INA3221_DIRECTORY", driver_directory)
        with power.measure_power() as measurement:
            pass

    if name == "in1_label":  # no known rail remains
        assert measurement == power.PowerMeasurement()
    elif name == "in2_label":
        assert measurement == power.PowerMeasurement(power.Power(("VDD_IN",), 5))
    elif measurement.power:
        watts_per_unit = 1 / 1000 if name == "in1_input" else 5 / 1000  # per mV at 1 A; mA at 5 V
        assert measurement.power.watts == pytest.approx(int(content) * watts_per_unit)
    else:
        assert name in measurement.error
