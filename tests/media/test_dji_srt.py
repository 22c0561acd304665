import pytest

from tassel_edge.media.dji_srt import read_srt_telemetry

CUE_TEMPLATES = [
    "[latitude: {lat}] [longitude: {lon}] [rel_alt: 12.500 abs_alt: 312.000]",
    "[latitude : {lat}] [longtitude : {lon}] [rel_alt : 12.5]",
    "HOME(10.0,40.0) 2027.7.5 14:11:51\nGPS({lon},{lat},16) BAROMETER:12.5",
    "F/2.8, GPS ({lon}, {lat}, 17), D 2.2m, H 12.50m, H.S 3.00m/s",
    "GPS({lat},{lon},0.0M) BAROMETER:12.5M",
    "GPS({lon},{lat},16) BAROMETER:12.5",
    "F/6.3, RTK ({lon}, {lat}, 28), HOME (10.0, 40.0, 103.55m), D 75.36m, H 12.50m, H.S 0.30m/s",
    "RTK ({lon}, {lat}, 28), H 12.50m",
    "GPS ({lon}, {lat}, n/a), D n/a, H 12.50m",
    "Af Rect(X:0, Y:0, W:0, H:0), AfPos 0, GPS ({lon}, {lat}, 15), D 0.61m, H 12.50m",
]


def write_srt(directory, template, positions=((10.5, 45.25), (10.75, 45.5)), **text_options):
    """Write one cue per second, with one (longitude, latitude) of `positions` in each."""
    cues = [
        f"{second + 1}\n00:00:0{second},000 --> 00:00:0{second + 1},000\n"
        f"{template.format(lon=lon, lat=lat)}\n"
        for second, (lon, lat) in enumerate(positions)
    ]
    path = directory / "a.srt"
    path.write_text("\n".join(cues), **text_options)
    return path


@pytest.mark.parametrize("text_options", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
@pytest.mark.parametrize("template", CUE_TEMPLATES)
def test_pose_is_interpolated_for_each_cue_format(tmp_path, template, text_options):
    telemetry = read_srt_telemetry(write_srt(tmp_path, template, **text_options))

    pose = telemetry.interpolate_pose(0.5, (1080, 1920))

    assert pose.lon_lat_deg == (10.625, 45.375)
    assert pose.height_m == 12.5


def test_truncated_coordinate_is_discarded(tmp_path):
    path = write_srt(tmp_path, CUE_TEMPLATES[0])
    text = path.read_text()
    path.write_text(text[: text.index("10.75") + 1])

    assert [cue.pose.lon_lat_deg for cue in read_srt_telemetry(path).cues] == [(10.5, 45.25), None]


def test_ambiguous_coordinate_order_produces_warning(tmp_path):
    telemetry = read_srt_telemetry(write_srt(tmp_path, "GPS({lat},{lon})", [(10.5, 45.25)]))

    assert telemetry.cues[0].pose.lon_lat_deg is None
    assert "latitude or longitude" in telemetry.warning


def test_longitude_above_90_determines_coordinate_order(tmp_path):
    telemetry = read_srt_telemetry(write_srt(tmp_path, "GPS({lat},{lon})", [(110.5, 45.25)]))

    assert telemetry.cues[0].pose.lon_lat_deg == (110.5, 45.25)
    assert telemetry.warning is None


def test_position_is_none_for_missing_or_stale_fix(tmp_path):
    path = write_srt(tmp_path, CUE_TEMPLATES[0], [(0.0, 0.0), (10.5, 45.25)])
    telemetry = read_srt_telemetry(path)

    positions = [telemetry.interpolate_pose(time_s, (9, 9)).lon_lat_deg for time_s in (0.5, 1.5, 9)]

    assert positions == [None, (10.5, 45.25), None]


@pytest.mark.parametrize(
    ("position_text", "expected"),
    [("W: 93.5, N: 42.25", (-93.5, 42.25)), ("E: 30.5, S: 17.75", (30.5, -17.75))],
)
def test_autel_position_has_sign_of_its_hemisphere(tmp_path, position_text, expected):
    text = f"HOME(W: 10.0, N: 40.0, 300.0m) 2027-07-15 10:00:00\nGPS({position_text}, 312.50m)"

    pose = read_srt_telemetry(write_srt(tmp_path, text)).cues[0].pose

    assert pose.lon_lat_deg == expected
    assert pose.height_m is None  # the third value is above sea level


def test_position_in_radians_is_converted_to_degrees(tmp_path):
    path = write_srt(tmp_path, CUE_TEMPLATES[1], [(-1.633628, 0.733038)])

    pose = read_srt_telemetry(path).cues[0].pose

    assert pose.lon_lat_deg == pytest.approx((-93.6, 42), abs=1e-4)


@pytest.mark.parametrize(
    ("text", "expected_mm"),
    [
        ("[focal_len : 240] [dzoom_ratio: 10000, delta:0]", 24),
        ("[focal_len : 240] [dzoom_ratio: 20000, delta:0]", 48),
        ("[focal_len : 480] [dzoom_ratio: 20000, delta:0]", 48),
        ("[focal_len: 81.20] [dzoom_ratio: 1.16]", 81.2),
        ("[focal_len: 168.00] [dzoom_ratio: 0.00]", 168),
    ],
)
def test_focal_length_includes_digital_zoom_once(tmp_path, text, expected_mm):
    assert read_srt_telemetry(write_srt(tmp_path, text)).cues[0].focal_mm == expected_mm
