"""Compatibility with the files that release 0.1.0 wrote, from rendered imagery.

summary.json has three dates: two overlapping photos, two sample photos, and a mosaic with hand
counts. job.sqlite was interrupted after five of ten tasks: a partly masked mosaic, a video with
telemetry and a blank frame, a photo with lens distortion, a truncated photo and a coarse photo.
"""

import io
import json
import math
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from simulators.flights import CameraState, write_photo
from tassel_edge.field import count_field
from tassel_edge.field.ingest.task_cache import decode_skipped_inputs, encode_skipped_inputs
from tassel_edge.field.observation import Features, ImageObservation, SkippedInput
from tassel_edge.media.pose import Attitude, Lens, Pose

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format-1"


def read_table_rows(path, table):
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
        return database.execute(f"SELECT * FROM {table} ORDER BY rowid").fetchall()


def decode_blob(blob):
    """Return the members of an .npz blob as comparable values, using only NumPy and json."""
    with np.load(io.BytesIO(blob)) as archive:
        return {
            name: json.loads(array.item()) if name == "json" else (array.dtype, array.tolist())
            for name, array in archive.items()
        }


def collect_json_types(value, path=""):
    """Return the (path, type name) of every value. The elements of an array share one path."""
    # The lower bound of an interval is the integer 0 if it is clipped, and a float otherwise.
    types = {(path, "float" if path.endswith("interval[]") else type(value).__name__)}
    if isinstance(value, dict):
        for key, child in value.items():
            types |= collect_json_types(child, f"{path}.{key}")
    elif isinstance(value, list):
        for child in value:
            types |= collect_json_types(child, f"{path}[]")
    return types


def test_summary_keeps_released_keys_and_types(maize, write_mosaic, write_plots, tmp_path):
    for day, easts_m in ((10, (5, 5.5)), (15, (2, 8))):
        for index, east_m in enumerate(easts_m):
            camera = CameraState(east_m, 3.5, size_wh=(320, 240))
            path = tmp_path / f"{day}-{index}.jpg"
            write_photo(path, maize.render_image(camera), camera, time=f"2027:07:{day} 10:00:00")
    image_bgr = maize.render_image(CameraState(5, 3.5, size_wh=(320, 240)))
    write_mosaic(image_bgr[..., ::-1], "2027-07-20.tif")
    (tmp_path / "raw.dng").touch()
    plots = write_plots(((0.1, 0.1, 0.85, 1.2), {"id": "A"}), ((0.9, 0.1, 1.65, 1.2), {"id": "B"}))
    hand_counts = tmp_path / "counts.csv"
    hand_counts.write_text("plot,count\nA,5\nB,6\n")

    count_field(
        tmp_path,
        tmp_path / "out",
        plots=plots,
        hand_counts=hand_counts,
        altitude_m=12.5,
        tassel_px=31,
    )

    expected = json.loads((FIXTURE_DIRECTORY / "summary.json").read_text())
    actual = json.loads((tmp_path / "out/summary.json").read_text())
    assert collect_json_types(expected) <= collect_json_types(actual)
    assert next(iter(actual.items())) == ("tassel_edge_summary", 1)


def test_released_job_round_trips_without_loss():
    observation_rows = read_table_rows(FIXTURE_DIRECTORY / "job.sqlite", "sightings")
    task_rows = read_table_rows(FIXTURE_DIRECTORY / "job.sqlite", "parts")

    assert (len(task_rows), len(observation_rows)) == (5, 5)
    for _, _, observation_blob, features_blob in observation_rows:
        observation = ImageObservation.from_bytes(observation_blob)
        assert decode_blob(observation.to_bytes()) == decode_blob(observation_blob)
        assert observation.has_features == (features_blob is not None)
        if features_blob:
            features = Features.from_bytes(features_blob)
            assert decode_blob(features.to_bytes()) == decode_blob(features_blob)
            assert features.descriptors.shape == (len(features.points_px), 128)
    for _, skipped_json, _ in task_rows:
        assert encode_skipped_inputs(decode_skipped_inputs(skipped_json)) == skipped_json


def test_released_job_keys_map_to_matching_attributes():
    rows = read_table_rows(FIXTURE_DIRECTORY / "job.sqlite", "sightings")
    window, _, frame, photo, coarse_photo = (ImageObservation.from_bytes(row[2]) for row in rows)
    task_rows = read_table_rows(FIXTURE_DIRECTORY / "job.sqlite", "parts")

    assert (window.window, window.size_hw, window.pose) == ((0, 0, 320, 240), (240, 320), Pose())
    assert (window.boxes_px.shape, window.scores.shape) == ((12, 4), (12,))
    assert (window.corners_lon_lat_deg.shape, window.valid_mask.dtype) == ((4, 2), np.uint8)
    assert (frame.name, frame.previous_from_image.shape) == ("b.mp4 at 0.10 s", (3, 3))
    assert photo.pose == Pose(
        lon_lat_deg=(-93.59993965, 42.00003151111111),
        accuracy_m=0.03,
        height_m=12.5,
        attitude=Attitude((0, 0.08715574274765814, 0.9961946980917455), pytest.approx(30)),
        lens=Lens(11.396875, (0.01875, -0.0125), (-0.01, 0.002, 0.0001, 0.0002, -0.003), 0.02),
        time="2027-07-20T10:00:00",
    )
    assert [warning.kind for warning in coarse_photo.warnings] == ["coarse"]
    (failure,) = decode_skipped_inputs(task_rows[3][1])
    assert (Path(failure.source).name, failure.is_failure, failure.is_coarse) == (
        "d.jpg",
        True,
        False,
    )


def test_count_with_released_job_reruns_tasks_and_keeps_its_rows(
    survey_photos, expected_tassels_csv, executed_tasks, tmp_path
):
    job_path = Path(shutil.copy(FIXTURE_DIRECTORY / "job.sqlite", tmp_path))

    count_field(survey_photos[0].parent, tmp_path, backend="onnxruntime")

    assert (tmp_path / "tassels.csv").read_text() == expected_tassels_csv
    assert len(executed_tasks) == len(survey_photos)
    for table in ("parts", "sightings"):
        released_rows = read_table_rows(FIXTURE_DIRECTORY / "job.sqlite", table)
        assert set(released_rows) < set(read_table_rows(job_path, table))


def test_observation_round_trips_numpy_scalars_infinity_and_surrogates():
    observation = ImageObservation(
        source="Ma\udcefs.jpg",
        size_hw=(np.int64(3), np.int64(4)),
        boxes_px=np.empty((0, 4), np.float32),
        scores=np.empty(0, np.float32),
        tassel_px=np.float32(31),
        pose=Pose(accuracy_m=math.inf, height_m=np.float64(12.5)),
    )
    skipped = [SkippedInput(observation.source, "reason", is_coarse=True)]

    decoded = ImageObservation.from_bytes(observation.to_bytes())

    assert (decoded.source, decoded.size_hw, decoded.tassel_px) == ("Ma\udcefs.jpg", (3, 4), 31)
    assert decoded.pose == observation.pose
    assert decode_skipped_inputs(encode_skipped_inputs(skipped)) == skipped
