import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from simulators.media import to_pillow_image
from support import write_video
from tassel_edge import MediaError, ModelError, TooCoarseError
from tassel_edge.batch_detection import FileFailure, ImageResult, detect_files
from tassel_edge.inference.predictor import NativePredictor
from tassel_edge.media import photo_tags
from tassel_edge.media.input_selection import SkippedFile


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    frames = [np.zeros((64, 64, 3), np.uint8)] * 2
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", frames)


@pytest.fixture
def stub_error(monkeypatch):
    def set_error(error):
        def raise_error(*_):
            raise error

        monkeypatch.setattr(NativePredictor, "_finish_detection", raise_error)

    return set_error


def test_detect_files_continues_after_failures(detector, video_path, tmp_path):
    (tmp_path / "empty").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    failing_paths = [tmp_path / "missing.jpg", tmp_path / "empty"]

    results = list(detect_files(detector, [*failing_paths, tmp_path / "a.png", video_path]))

    assert list(map(type, results)) == [FileFailure] * 2 + [ImageResult] * 3
    assert [result.error.path for result in results[:2]] == failing_paths
    assert all(isinstance(result.error, MediaError) for result in results[:2])
    assert [result.frame_index for result in results[2:]] == [None, 0, 1]


def write_camera_photo(path, image_bgr):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2027:07:15 10:00:00"
    to_pillow_image(image_bgr).save(path, exif=exif)


def test_non_rgb_files_in_directory_are_skipped_before_detection(
    detector, field, stub_error, tmp_path
):
    crop_bgr = field.image_bgr[:128, :128]
    gray = crop_bgr[..., 1]
    write_camera_photo(tmp_path / "palette.jpg", cv2.applyColorMap(gray, cv2.COLORMAP_INFERNO))
    write_camera_photo(tmp_path / "white-hot.jpg", np.dstack([gray] * 3))
    cv2.imwrite(str(tmp_path / "field_hillshade.png"), gray)
    band_metadata = '<Item name="DESCRIPTION" sample="0" role="description">NIR</Item>'
    to_pillow_image(crop_bgr).save(tmp_path / "composite.tif", tiffinfo={42112: band_metadata})
    stub_error(AssertionError("a skipped file reached the detector"))

    results = list(detect_files(detector, [tmp_path]))

    assert list(map(type, results)) == [SkippedFile] * 4


def test_directory_photos_are_parsed_once_and_match_explicit_results(
    detector, field, monkeypatch, tmp_path
):
    crop_bgr = field.image_bgr[:256, :256]
    write_camera_photo(tmp_path / "a.jpg", crop_bgr)
    cv2.imwrite(str(tmp_path / "grayscale.png"), crop_bgr[..., 1])
    expected_scores = [detector.detect(path).scores.tolist() for path in sorted(tmp_path.iterdir())]
    parsed_packets = []
    monkeypatch.setattr(photo_tags, "parse_xmp", lambda packet: parsed_packets.append(packet) or {})

    results = list(detect_files(detector, [tmp_path]))

    assert [result.detections.scores.tolist() for result in results] == expected_scores
    assert len(parsed_packets) == 2


@pytest.mark.parametrize("display_name", [None, "image"])
def test_failure_without_file_path_gets_input_path(detector, video_path, stub_error, display_name):
    stub_error(TooCoarseError("reason.", path=display_name))

    (failure,) = detect_files(detector, [video_path])

    assert isinstance(failure.error, TooCoarseError)
    assert str(failure.error) == f"{video_path}: reason."


def test_failure_with_input_path_names_it_once(detector, video_path, stub_error):
    stub_error(MediaError("reason.", path=video_path))

    (failure,) = detect_files(detector, [video_path])

    assert str(failure.error) == f"{video_path}: reason."


def test_failure_in_second_file_names_both_paths(detector, video_path, stub_error):
    stub_error(ModelError("reason.", path=detector.model_path))

    (failure,) = detect_files(detector, [video_path])

    assert isinstance(failure.error, ModelError)
    assert str(failure.error) == f"{video_path}: {detector.model_path}: reason."
