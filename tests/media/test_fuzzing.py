"""For arbitrary file content, each reader returns valid values or raises `MediaError`."""

import io
import math
from contextlib import suppress

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, TiffTags
from PIL.TiffImagePlugin import IFDRational, ImageFileDirectory_v2

from simulators.media import to_pillow_image
from support import EDGE_CASE_NUMBERS, corrupt_bytes
from tassel_edge import MediaError
from tassel_edge.media.dji_srt import read_srt_telemetry
from tassel_edge.media.image_reader import read_photo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")

Tag = ExifTags.Base
GpsTag = ExifTags.GPS
PIXEL_SCALE_TAG = 33550
TRANSFORMATION_TAG = 34264
GEO_KEY_DIRECTORY_TAG = 34735

IMAGE = np.arange(16 * 24 * 3, dtype=np.uint8).reshape(16, 24, 3)
XMP_NAMES = """RelativeAltitude AboveGroundAltitude CalibratedFocalLength DewarpData DewarpFlag
    PerspectiveDistortion RtkFlag RtkStdLon RtkStdLat GPSXYAccuracy GimbalPitchDegree Pitch Roll
    GimbalRollDegree GimbalYawDegree FlightYawDegree Yaw ImageSource LRFTargetDistance
    CalibratedOpticalCenterX CalibratedOpticalCenterY PerspectiveFocalLength PrincipalPoint
    GpsLatitude GpsLongitude""".split()  # noqa: SIM905
XMP_NUMBERS = EDGE_CASE_NUMBERS | st.just("50")
XMP_VALUES = st.sampled_from([1, 1, 2, 5, 9]).flatmap(
    lambda count: st.lists(XMP_NUMBERS, min_size=count, max_size=count).map(",".join)
)
RATIONAL_TAGS = st.sampled_from([Tag.FocalLength, Tag.FocalPlaneXResolution, Tag.DigitalZoomRatio])
SHORT_TAGS = st.sampled_from(
    [
        Tag.ExifImageWidth,
        Tag.ExifImageHeight,
        Tag.FocalPlaneResolutionUnit,
        Tag.FocalLengthIn35mmFilm,
    ]
)
COORDINATE_TAGS = st.sampled_from([GpsTag.GPSLatitude, GpsTag.GPSLongitude])
SHORTS = st.integers(0, 2**16 - 1)
RATIONALS = st.builds(IFDRational, SHORTS, SHORTS)
SRT_TEMPLATE = """1
00:00:01,000 --> 00:00:02,000
HOME(10.0,40.0) 2027.7.5 14:11:51 GPS({},{},16) G.PRY ({}°, {}°, {}°)
[focal_len: {}] [rel_alt: {}]

2
00:00:01,500 --> 00:00:03,000
[latitude: {}] [longitude: {}] [gb_pitch: {}]
"""
VALID_SRT_VALUES = (10.5, 45.25, -90, 0, 12, 240, 12.5, 45.3, 10.6, -89)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzing") / "file"


def encode_photo(format_name, camera_tags=None, gps_tags=None, xmp_fields=None):
    """Return `IMAGE` encoded with valid metadata, in which the arguments override values."""
    exif = Image.Exif()
    exif[Tag.Orientation] = 6
    exif[ExifTags.IFD.Exif] = {
        Tag.ExifImageWidth: 24,
        Tag.ExifImageHeight: 16,
        Tag.FocalLengthIn35mmFilm: 24,
        **(camera_tags or {}),
    }
    exif[ExifTags.IFD.GPSInfo] = {
        GpsTag.GPSLatitudeRef: "N",
        GpsTag.GPSLatitude: (45, 1, 2),
        GpsTag.GPSLongitudeRef: "E",
        GpsTag.GPSLongitude: (10, 1, 2),
        **(gps_tags or {}),
    }
    fields = {"RelativeAltitude": 12.5, "GimbalPitchDegree": -90, **(xmp_fields or {})}
    packet = " ".join(
        f'drone-dji:{name}="{value}" Camera:{name}="{value}"' for name, value in fields.items()
    )
    file = io.BytesIO()
    to_pillow_image(IMAGE).save(file, format_name, exif=exif.tobytes(), xmp=packet.encode())
    return file.getvalue()


def assert_pose_is_valid(pose):
    lon_deg, lat_deg = pose.lon_lat_deg or (0, 0)
    assert abs(lon_deg) <= 181
    assert abs(lat_deg) <= 91  # a position can be extrapolated slightly beyond a cue
    assert 0 < pose.accuracy_m < math.inf
    assert abs(pose.height_m or 0) < 1e4
    if pose.attitude:
        assert math.hypot(*pose.attitude.down) == pytest.approx(1)
        assert math.isfinite(pose.attitude.heading_deg or 0)
    if pose.lens:
        assert np.isfinite(pose.lens.undistort_points(np.zeros((1, 2)), (16, 24))).all()


def assert_photo_is_valid(path, content):
    path.write_bytes(content)
    image, pose, _ = read_photo(path)
    if math.prod(image.size_hw) < 1e6:
        assert image.read_level().shape == (*image.size_hw, 3)
    assert 0 < (image.gsd_m or 1) < math.inf
    assert_pose_is_valid(pose)


ENCODED_IMAGES = {name: encode_photo(name) for name in ("JPEG", "TIFF", "PNG", "WEBP", "BMP")}
ENCODED_IMAGES["PNG-uint16"] = cv2.imencode(".png", IMAGE * np.uint16(9))[1].tobytes()
ENCODED_IMAGES["TIFF-uint16"] = cv2.imencode(".tif", IMAGE * np.uint16(9))[1].tobytes()
# Built once, because Hypothesis validates each new strategy object.
CORRUPT_IMAGES = {name: corrupt_bytes(content) for name, content in ENCODED_IMAGES.items()}


@pytest.mark.parametrize("encoding", CORRUPT_IMAGES)
@given(st.data())
def test_corrupt_image_is_decoded_or_raises_media_error(path, encoding, data):
    with suppress(MediaError):
        assert_photo_is_valid(path, data.draw(CORRUPT_IMAGES[encoding]))


@given(
    st.dictionaries(RATIONAL_TAGS, RATIONALS) | st.dictionaries(SHORT_TAGS, SHORTS),
    st.dictionaries(COORDINATE_TAGS, st.tuples(RATIONALS, RATIONALS, RATIONALS)),
    st.dictionaries(st.sampled_from(XMP_NAMES), XMP_VALUES),
)
def test_read_photo_accepts_arbitrary_camera_metadata(path, camera_tags, gps_tags, xmp_fields):
    assert_photo_is_valid(path, encode_photo("JPEG", camera_tags, gps_tags, xmp_fields))


@given(
    st.lists(st.sampled_from([0, 1, 2, 1024, 3072, 3076, 3857, 9002]), min_size=1, max_size=12),
    st.sampled_from([PIXEL_SCALE_TAG, TRANSFORMATION_TAG]),
    st.lists(st.floats(), min_size=1, max_size=9).map(tuple) | st.text("0.e", min_size=1),
)
def test_read_photo_accepts_arbitrary_geotiff_tags(path, geo_keys, transform_tag, values):
    tags = ImageFileDirectory_v2()
    tags.tagtype[transform_tag] = TiffTags.ASCII if isinstance(values, str) else TiffTags.DOUBLE
    tags[transform_tag] = values
    tags[GEO_KEY_DIRECTORY_TAG] = tuple(geo_keys)
    file = io.BytesIO()
    to_pillow_image(IMAGE).save(file, "TIFF", tiffinfo=tags)

    assert_photo_is_valid(path, file.getvalue())


@given(
    corrupt_bytes(SRT_TEMPLATE.format(*VALID_SRT_VALUES).encode())
    | st.tuples(*(st.just(value) | EDGE_CASE_NUMBERS for value in VALID_SRT_VALUES)).map(
        lambda values: SRT_TEMPLATE.format(*values).encode()
    ),
    st.floats(0, 5),
)
def test_arbitrary_srt_is_parsed_or_raises_media_error(path, content, time_s):
    path.write_bytes(content)

    with suppress(MediaError):
        assert_pose_is_valid(read_srt_telemetry(path).interpolate_pose(time_s, (1080, 1920)))
