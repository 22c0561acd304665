from tassel_edge.flight import Camera
from tassel_edge.flight.mavlink.telemetry import Telemetry


def test_position_extrapolated_past_pole_is_unknown():
    telemetry = Telemetry()
    telemetry.positions.add_sample(0.0, 10, 0, 20)
    telemetry.positions.add_sample(0.1, 10, 60, 20)

    assert telemetry.interpolate_pose(0.1, Camera()).lon_lat_deg == (10, 60)
    assert telemetry.interpolate_pose(0.2, Camera()).lon_lat_deg is None
