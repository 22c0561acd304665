"""Registration and counting of simulated videos and photo surveys."""

import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

from simulators.flights import (
    FIELD_PROJECTION,
    CameraState,
    SimulatedField,
    plan_lawnmower_route,
    simulate_flight,
    write_flight_video,
    write_photo,
    write_survey,
)
from tassel_edge import TooCoarseError
from tassel_edge.field import count_field

VGA_CAMERA = {"size_wh": (640, 480)}


def get_positions_m(result):
    lon, lat = np.transpose(
        [(r["lon"], r["lat"]) for r in result.iterate_tassel_records(result.surveys[-1])]
    )
    return np.column_stack(FIELD_PROJECTION(lon, lat))


def compute_median_error_m(result, maize):
    distances_m = np.linalg.norm(get_positions_m(result)[:, None] - maize.tassels_m[:, :2], axis=-1)
    return np.median(distances_m.min(axis=1))


@pytest.mark.parametrize(
    ("route", "step_m"),
    [
        ([(2.5, 2), (8.5, 5)], 0.15),
        ([(5, 3.5), (5.01, 3.5)], 0.0003),
        ([(2.5, 3), (8, 3.5), (4, 4)], 0.2),
        (plan_lawnmower_route(2.5, 2, 7, 3.4, 0.66), 0.2),
    ],
    ids=["straight", "hover", "out-and-back", "lawnmower"],
)
def test_video_counts_each_tassel_once(maize, route, step_m, tmp_path):
    shots = simulate_flight(3, route, step_m, period=60, **VGA_CAMERA)
    video = write_flight_video(tmp_path / "a.mp4", map(maize.render_image, shots), shots)

    with_srt = count_field(video)
    video.with_suffix(".SRT").unlink()
    without_srt = count_field(video)

    expected_count = maize.get_expected_count(shots)
    assert (with_srt.count, without_srt.count) == (expected_count, expected_count)
    assert with_srt.count / with_srt.area_m2 == pytest.approx(0.9 / 0.23 / 0.75, rel=0.25)
    assert (without_srt.area_m2, without_srt.surveys[0].coordinate_system) == (None, "pixels")
    assert without_srt.surveys[0].tie_error_px < 3
    assert "no GPS position" in without_srt.warnings[0]


def test_flight_split_into_files_or_segments_counts_each_tassel_once(maize, tmp_path, monkeypatch):
    shots = simulate_flight(
        4, [(2.5, 3), (8.5, 3), (8.5, 4.5), (2.5, 4.5)], 0.2, period=60, **VGA_CAMERA
    )
    frames = list(map(maize.render_image, shots))
    write_flight_video(tmp_path / "a.mp4", frames[:30])
    write_flight_video(tmp_path / "b.mp4", frames[36:])
    single_video = write_flight_video(tmp_path / ".whole.mp4", frames, shots, gps_m=0.03, rate=10)
    monkeypatch.setattr("tassel_edge.field.ingest.tasks._SEGMENT_DURATION_S", 2)

    from_files, from_segments = count_field(tmp_path), count_field(single_video, accuracy_m=0.03)

    assert [from_files.count, from_segments.count] == [maize.get_expected_count(shots)] * 2
    assert len({reference.task for reference, _ in from_segments.surveys[0].views}) == 3
    assert compute_median_error_m(from_segments, maize) < 0.15


def test_blurred_and_blank_frames_are_skipped_and_reported(maize, tmp_path):
    shots = simulate_flight(5, [(2.5, 3), (8.5, 3)], 0.1, period=60, **VGA_CAMERA)
    frames = list(map(maize.render_image, shots))
    frames[20:27] = [cv2.blur(frame, (15, 15)) for frame in frames[20:27]]
    frames[40:44] = [np.zeros_like(frames[0])] * 4

    result = count_field(write_flight_video(tmp_path / "a.mp4", frames))

    assert result.count == pytest.approx(len(maize.list_visible_tassels(shots)), rel=0.03)
    assert {skipped.reason for skipped in result.skipped} == {
        f"The frames are {x}." for x in ("blank", "blurred")
    }


def test_survey_with_gps_noise_counts_each_tassel_once(survey, maize, shots):
    result = count_field(survey)

    assert result.count == pytest.approx(len(maize.list_visible_tassels(shots)), rel=0.03)
    assert result.get_summary()["registered"] == len(shots)
    assert result.get_summary()["median_tie_error_px"] < 5
    assert result.warnings == []


def test_rtk_survey_has_mean_plot_error_below_five_percent(maize, shots, tmp_path, write_plots):
    boxes = [(x, y, x + 3.5, y + 1.5) for x in (2, 5.5) for y in (1.425, 2.925, 4.425)]
    plots = write_plots(*((box, {}) for box in boxes))

    result = count_field(write_survey(tmp_path, maize, shots, gps_m=0.03), plots=plots)

    expected_counts = [
        ((box[:2] < maize.tassels_m[:, :2]) & (maize.tassels_m[:, :2] < box[2:])).all(1).sum()
        for box in boxes
    ]
    records = list(result.iterate_plot_records())
    assert (
        np.abs(np.divide([record["count"] for record in records], expected_counts) - 1).mean()
        < 0.05
    )
    assert not any(record["flags"] for record in records)


def test_photos_without_metadata_register_in_any_order(maize, shots, tmp_path):
    for index, camera in zip(np.random.default_rng(0).permutation(99), shots[::2], strict=False):
        cv2.imwrite(str(tmp_path / f"{index}.jpg"), maize.render_image(camera))

    result = count_field(tmp_path)

    assert result.count == pytest.approx(len(maize.list_visible_tassels(shots[::2])), rel=0.03)
    assert result.area_m2 is None


def test_scale_uses_relative_altitude_and_ignores_absolute_altitude(maize, tmp_path):
    camera = CameraState(5, 3.5)
    relative = write_photo(tmp_path / "a.jpg", maize.render_image(camera), camera)
    absolute = write_photo(
        tmp_path / "b.jpg", maize.render_image(camera), camera, RelativeAltitude=None
    )

    summary, without_height = count_field(relative).get_summary(), count_field(absolute)

    assert summary["area_m2"] == pytest.approx(800 * 600 * (10 / camera.focal_px) ** 2, rel=0.01)
    assert (summary["canopy_height_m"], summary["height_above_canopy_m"]) == (2.5, 10)
    assert summary["per_m2_with_half_metre_of_height_error"] == pytest.approx(
        summary["tassels_per_m2"] / np.array([1.05, 0.95]) ** 2, rel=0.01
    )
    assert (without_height.area_m2, without_height.count) == (None, summary["count"])
    assert "--altitude-m" in without_height.warnings[0]
    assert count_field(absolute, altitude_m=12.5).area_m2 == pytest.approx(
        summary["area_m2"], abs=0.01
    )


@pytest.mark.parametrize(
    ("camera", "tags"),
    [
        (CameraState(5, 3.5, yaw_deg=30), {"FlightYawDegree": 120}),
        (CameraState(5, 3.5, yaw_deg=30), {"GimbalYawDegree": -150, "GimbalRollDegree": 180}),
        (
            CameraState(5, 3.5, yaw_deg=30),
            {f"Gimbal{axis}Degree": 0 for axis in ("Yaw", "Pitch", "Roll")}
            | {"FlightYawDegree": 30},
        ),
        (CameraState(5, 1.5, yaw_deg=359, pitch_deg=-80), {}),
        (
            CameraState(5, 1.5, yaw_deg=9, pitch_deg=-80),
            {"GimbalPitchDegree": None, "Pitch": 10, "Yaw": 9},
        ),
    ],
)
def test_angle_conventions_give_correct_positions(maize, camera, tags, tmp_path):
    result = count_field(
        write_photo(tmp_path / "a.jpg", maize.render_image(camera), camera, **tags)
    )

    assert compute_median_error_m(result, maize) < 0.04


def test_exif_orientation_preserves_positions(maize, tmp_path):
    camera = CameraState(5, 1.5, yaw_deg=9, pitch_deg=-80)
    with Image.open(write_photo(tmp_path / "a.jpg", maize.render_image(camera), camera)) as photo:
        (exif := photo.getexif())[274] = 6
        photo.save(tmp_path / "b.jpg", exif=exif, xmp=photo.info["xmp"], quality=90)

    assert compute_median_error_m(count_field(tmp_path / "b.jpg"), maize) < 0.04


def test_invalid_pose_tags_are_reported_and_do_not_distort_positions(maize, shots, tmp_path):
    shots = [replace(camera, yaw_deg=camera.yaw_deg % 360) for camera in shots[:12]]  # wraps at 360
    write_survey(tmp_path, maize, shots, gps_m=0.03)
    invalid_tags = (
        {"gps": False},
        {"CalibratedFocalLength": "0/0"},
        {"GimbalYawDegree": 65535},
        {"GimbalYawDegree": 180},
    )
    for index, tags in zip((2, 4, 6, 8), invalid_tags, strict=True):
        write_photo(
            tmp_path / f"DJI_{index:04}.JPG", maize.render_image(shots[index]), shots[index], **tags
        )
    write_photo(
        tmp_path / "stray.JPG",
        SimulatedField(1, 4, 3).render_image(CameraState(2, 1.5)),
        shots[0],
        gps=False,
    )

    result = count_field(tmp_path)

    assert result.count == pytest.approx(len(maize.list_visible_tassels(shots)), rel=0.03)
    assert compute_median_error_m(result, maize) < 0.08
    assert [skipped.source for skipped in result.skipped] == ["stray.JPG"]
    for fragment in (
        "GPS position is stated for DJI_0002",
        "for DJI_0004",
        "for DJI_0006",
        "tags of DJI_0008.JPG.",
    ):
        assert fragment in " ".join(result.warnings)


def test_memory_card_with_sidecar_files_counts_each_capture_once(maize, tmp_path):
    camera = CameraState(5, 3.5)
    photo = write_photo(tmp_path / "DJI_0001_D.JPG", maize.render_image(camera), camera)
    expected_count = count_field(photo).count
    cv2.imwrite(
        str(tmp_path / "DJI_0001_MS_G.TIF"),
        maize.render_image(camera)[..., 1].astype(np.uint16) << 8,
    )
    shutil.copy(photo, tmp_path / "DJI_0001_T.JPG")
    write_photo(
        tmp_path / "IRX_0001.JPG", maize.render_image(camera), camera, ImageSource="InfraredCamera"
    )
    write_photo(
        tmp_path / "DJI_0002.JPG", maize.render_image(camera), replace(camera, pitch_deg=-5)
    )
    write_flight_video(tmp_path / "a.mp4", [maize.render_image(camera)]).rename(
        tmp_path / "DJI_0003.LRF"
    )

    result = count_field(tmp_path)

    assert (result.count, len(result.skipped)) == (expected_count, 5)
    assert not any(skipped.is_failure for skipped in result.skipped)


def test_match_offset_by_one_row_is_rejected(maize, tmp_path):
    """The third photo shows the ground one crop row south of its GPS position."""
    shots = [CameraState(5, 2.2 + 0.8 * index) for index in range(3)]
    for index, camera in enumerate(shots):
        rendered_camera = replace(camera, north_m=camera.north_m - 0.75 * (index == 2))
        write_photo(
            tmp_path / f"{index}.jpg", maize.render_image(rendered_camera), camera, RtkFlag=50
        )

    (survey,) = count_field(tmp_path).surveys

    nadirs = [placement.nadir for _, placement in survey.views]
    assert np.diff(nadirs) == pytest.approx([0.8j, 0.8j], abs=0.05)
    assert survey.unregistered == ["2.jpg"]


def test_video_with_excessive_gsd_is_rejected(maize, tmp_path):
    shots = [CameraState(4 + 0.3 * index, 3.5, altitude_m=90) for index in range(5)]

    with pytest.raises(TooCoarseError, match=r"needs 1\.0 cm"):
        count_field(write_flight_video(tmp_path / "a.mp4", map(maize.render_image, shots), shots))


def test_climb_does_not_change_survey_scale(maize, tmp_path):
    cruise = [CameraState(3 + 0.15 * index, 3.5, **VGA_CAMERA) for index in range(25)]
    climb = [
        CameraState(3, 3.5, altitude_m=height, **VGA_CAMERA)
        for height in np.geomspace(4.5, 12.5, 30)
    ]

    cruise_only, with_climb = (
        count_field(
            write_flight_video(tmp_path / "a.mp4", map(maize.render_image, shots), shots, gps_m=0)
        )
        for shots in (cruise, climb + cruise)
    )

    assert with_climb.area_m2 == pytest.approx(cruise_only.area_m2, rel=0.05)
    assert with_climb.surveys[0].height_m == pytest.approx(10, abs=1)
