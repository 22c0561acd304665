import numpy as np
import pytest

from tassel_edge import SettingError
from tassel_edge.flight import Camera
from tassel_edge.media.pose import Pose


@pytest.mark.parametrize(
    ("camera", "expected_nadir_deg", "expected_heading_deg"),
    [
        (Camera(mount="gimbal"), (0, 0), 30),
        (Camera(mount="gimbal", tilt_deg=10, turn_deg=90), (0, 10), 120),
        (Camera(mount="fixed"), (0, -15), 30),
        (Camera(mount="fixed", tilt_deg=15), (0, 0), 30),
        (Camera(mount="fixed", turn_deg=90), (-15, 0), 120),
    ],
)
def test_compute_attitude_applies_aircraft_pitch_by_mount(
    camera, expected_nadir_deg, expected_heading_deg
):
    """`expected_nadir_deg` is the nadir's angle to the right of and below the optical axis."""
    attitude = camera.compute_attitude((30, -15, 0))

    assert np.degrees(np.arcsin(attitude.down[:2])) == pytest.approx(expected_nadir_deg, abs=1e-6)
    assert attitude.heading_deg == pytest.approx(expected_heading_deg)


@pytest.mark.parametrize(
    ("parameter", "value"),
    [("mount", "rigid"), ("fov_deg", 131), ("tilt_deg", -36), ("turn_deg", 361), ("delay_s", -1)],
)
def test_camera_rejects_invalid_parameter(parameter, value):
    with pytest.raises(SettingError, match=f"{parameter}.*{value}") as error:
        Camera(**{parameter: value})

    assert error.value.parameters == (parameter,)


def test_normalize_pose_rejects_non_iso_time():
    with pytest.raises(SettingError, match=r"pose\.time.*15/07/2027"):
        Camera().normalize_pose(Pose(time="15/07/2027"))
