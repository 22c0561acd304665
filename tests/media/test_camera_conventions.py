"""The pose and the image kind that each maker's tags give."""

import math
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from tassel_edge.field.settings import Settings
from tassel_edge.media.exif import parse_pose
from tassel_edge.media.image_header import ImageHeader
from tassel_edge.media.image_kind import describe_non_rgb_name, describe_non_rgb_tags
from tassel_edge.media.image_reader import NonRgbImageError, read_photo, read_rgb_photo
from tassel_edge.media.photo_tags import PhotoTags

Tag = ExifTags.Base
SIN_10 = math.sin(math.radians(10))
COS_10 = math.cos(math.radians(10))
DEWARP_DATA = 'drone-dji:DewarpData="2018-09-04;3678.9,3671.8,10.1,27.3,-0.26,0.1,0.01,0.02,-0.03"'


def build_tags(camera="DJI TEST", xmp="", size_wh=(4000, 3000), orientation=1, **exif_tags):
    """Return the tags of a photo. `xmp` holds either attributes or elements."""
    exif = Image.Exif()
    exif[Tag.Make], _, exif[Tag.Model] = camera.partition(" ")
    exif[Tag.Orientation] = orientation
    exif_tags = {"ExifImageWidth": size_wh[0], "ExifImageHeight": size_wh[1]} | exif_tags
    exif.get_ifd(ExifTags.IFD.Exif).update({Tag[name]: value for name, value in exif_tags.items()})
    packet = xmp if xmp.startswith("<") else f"<rdf:Description {xmp}/>"
    return PhotoTags(
        ImageHeader(format="JPEG", size_hw=size_wh[::-1], exif=exif, xmp=packet, is_grayscale=False)
    )


def build_pose(*args, **kwargs):
    return parse_pose(build_tags(*args, **kwargs))[0]


def compute_focal_px(camera, xmp, size_wh, **exif_tags):
    return build_pose(camera, xmp, size_wh, **exif_tags).lens.focal * math.hypot(*size_wh)


def format_angles(name_format, yaw_deg, pitch_deg, roll_deg):
    angles = {"Yaw": yaw_deg, "Pitch": pitch_deg, "Roll": roll_deg}
    return "".join(f'{name_format.format(axis)}="{angle}" ' for axis, angle in angles.items())


def format_dji_angles(*angles_deg):
    return format_angles("drone-dji:Gimbal{}Degree", *angles_deg)


def format_pix4d_angles(*angles_deg):
    return format_angles("Camera:{}", *angles_deg)


def format_skydio_angles(group, *angles_deg):
    return f"<drone-skydio:{group} {format_angles('drone-skydio:{}', *angles_deg)}/>"


@pytest.mark.parametrize(
    ("camera", "xmp"),
    [
        ("DJI FC6310R", format_dji_angles(120, -80, 0) + 'drone-dji:FlightYawDegree="20"'),
        ("DJI M3E", format_dji_angles(-60, -100, 180)),
        ("DJI FC7303", format_dji_angles(0, -80, 0) + 'drone-dji:FlightYawDegree="120"'),
        ("Autel XT705", format_angles("drone:Gimbal{}Degree", 120, -80, 0)),
        ("Autel XT701", format_pix4d_angles(120, 10, 0)),
        ("Autel XT701", format_pix4d_angles(120, -80, 0)),
        ("Camera XL715", format_pix4d_angles(120, -80, 0)),
        ("Parrot Anafi", format_angles("drone-parrot:Camera{}Degree", 120, -80, 0)),
        ("Parrot Anafi", format_pix4d_angles(120, 10, 0)),
        (
            "Skydio 2",
            format_skydio_angles("VehicleOrientationNED", 5, -1, 0)
            + format_skydio_angles("CameraOrientationNED", 120, -80, 0)
            + format_skydio_angles("CameraOrientationFLU", 10, 80, 0),
        ),
        ("senseFly S.O.D.A.", format_pix4d_angles(120, 10, 0)),
        ("SONY DSC-RX1RM2", format_pix4d_angles(120, 10, 0)),
        ("Sentera 21023-02", format_pix4d_angles(120, 10, 0) + 'DLS:Pitch="50"'),
    ],
)
def test_each_maker_describes_the_same_attitude(camera, xmp):
    """The camera heads 120 degrees from north and tilts 10 degrees forward of nadir."""
    pose, reason = parse_pose(build_tags(camera, xmp))

    assert pose.attitude.down == pytest.approx((0, SIN_10, COS_10))
    assert pose.attitude.heading_deg == pytest.approx(120)
    assert reason is None


@pytest.mark.parametrize(
    ("camera", "expected_x"),
    [("Sentera 21023-02", SIN_10), ("SONY ILCE-6100", SIN_10), ("senseFly S.O.D.A.", -SIN_10)],
)
def test_roll_sign_depends_on_maker(camera, expected_x):
    attitude = build_pose(camera, format_pix4d_angles(0, 0, 10)).attitude

    assert attitude.down == pytest.approx((expected_x, 0, COS_10))


def test_skydio_flu_frame_gives_tilt_but_no_heading():
    xmp = format_skydio_angles("CameraOrientationFLU", 10, 80, 0)

    attitude = build_pose("Skydio 2", xmp).attitude

    assert attitude.down == pytest.approx((0, SIN_10, COS_10))
    assert attitude.heading_deg is None


@pytest.mark.parametrize(
    ("xmp", "options"),
    [
        (format_angles("other:{}", 0, -90, 0), {}),
        (format_skydio_angles("VehicleOrientationNED", 5, -1, 0), {}),
        (format_pix4d_angles(0, -90, 0), {}),
        (format_dji_angles(0, 65535, 0), {}),
        (format_dji_angles(0, -90, "n/a"), {}),
        (format_dji_angles(0, -90, 0), {"orientation": 2}),
        (format_dji_angles(0, -90, 0), {"size_wh": (300, 400), "ExifImageWidth": 533}),
    ],
)
def test_uninterpretable_orientation_is_unknown_with_reason(xmp, options):
    pose, reason = parse_pose(build_tags("Other camera", xmp, **options))

    assert pose.attitude is None
    assert reason


def test_mirrored_horizon_photo_keeps_its_tilt():
    attitude = build_pose(xmp=format_dji_angles(9, -5, 0), orientation=2).attitude

    assert attitude.tilt_deg == pytest.approx(85)


@pytest.mark.parametrize(("xmp", "expects_warning"), [(format_dji_angles(0, 0, 0), 1), ("", 0)])
def test_read_photo_warns_of_placeholder_but_not_absent_angles(tmp_path, xmp, expects_warning):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg", xmp=xmp.encode())

    assert bool(read_photo(tmp_path / "a.jpg").orientation_warning) == expects_warning


@pytest.mark.parametrize(
    ("camera", "focal_35mm", "sensor_wh", "crop_wh"),
    [
        ("DJI FC300S", 20, (4000, 3000), (4000, 2250)),
        ("DJI FC7303", 24, (4000, 3000), (3000, 3000)),
        ("Hasselblad L2D-20c", 24, (5280, 3960), (5280, 3520)),
        ("DJI FC6310R", 24, (5472, 3648), (5472, 3078)),
        ("DJI FC6310R", 24, (5472, 3648), (4864, 3648)),
        ("DJI ZenmuseP1", 35, (8192, 5460), (8192, 5460)),
        ("SONY ILCE-6100", 30, (6000, 4000), (6000, 3376)),
        ("Other camera", 24, (4000, 3000), (2250, 4000)),
    ],
)
def test_sensor_crop_keeps_focal_length_in_pixels(camera, focal_35mm, sensor_wh, crop_wh):
    focal_px = compute_focal_px(camera, "", crop_wh, FocalLengthIn35mmFilm=focal_35mm)

    expected_px = focal_35mm / math.hypot(36, 24) * math.hypot(*sensor_wh)
    assert focal_px == pytest.approx(expected_px, rel=1e-3)


@pytest.mark.parametrize(
    ("size_wh", "recorded_wh", "zoom", "expected_px"),
    [
        ((5472, 3648), (5472, 3648), 0, 3666),
        ((5472, 3078), (5472, 3078), 1, 3666),
        ((4864, 3648), (4864, 3648), 1, 3666),
        ((2736, 1824), (5472, 3648), 1, 1833),
        ((2736, 1824), (2736, 1824), 1, 1833),
        ((5472, 3648), (5472, 3648), 2, 7332),
    ],
)
def test_calibration_follows_crop_resize_and_zoom(size_wh, recorded_wh, zoom, expected_px):
    xmp = 'drone-dji:CalibratedFocalLength="3666" drone-dji:CalibratedOpticalCenterX="2736" '
    xmp += f'drone-dji:CalibratedOpticalCenterY="1824" {DEWARP_DATA} drone-dji:DewarpFlag="1"'
    size_tags = {"ExifImageWidth": recorded_wh[0], "ExifImageHeight": recorded_wh[1]}

    focal_px = compute_focal_px("DJI FC6310R", xmp, size_wh, DigitalZoomRatio=zoom, **size_tags)

    assert focal_px == pytest.approx(expected_px)


@pytest.mark.parametrize(
    ("camera", "focal_mm", "focal_35mm", "expected_35mm"),
    [
        ("DJI FC7303", 4.49, 24, 48),
        ("DJI FC7303", 4.49, 48, 48),
        ("DJI M3E", 12.29, 48, 48),
        ("DJI M3E", 29.9, 162, 324),
        ("DJI M3E", 29.9, 324, 324),
        ("DJI FC2204", 8.6, 48, 96),
        ("Apple iPhone", 9, 52, 52),
    ],
)
def test_digital_zoom_is_applied_once(camera, focal_mm, focal_35mm, expected_35mm):
    exif_tags = {"FocalLength": focal_mm, "FocalLengthIn35mmFilm": focal_35mm}

    lens = build_pose(camera, DigitalZoomRatio=2, **exif_tags).lens

    assert lens.focal * math.hypot(36, 24) == pytest.approx(expected_35mm)


def test_skydio_calibration_is_read():
    xmp = '<drone-skydio:CalibratedFocalLength drone-skydio:X="2376" drone-skydio:Y="2378"/>'
    xmp += '<drone-skydio:CalibratedOpticalCenter drone-skydio:X="2030.5" drone-skydio:Y="1519.5"/>'
    xmp += "<drone-skydio:DewarpData>0.13, -0.24, 0.104</drone-skydio:DewarpData>"

    lens = build_pose("Skydio 2", xmp, (4056, 3040), FocalLengthIn35mmFilm=21).lens

    expected_matrix = np.array([[2377, 0, 2031], [0, 2377, 1520], [0, 0, 1]])
    assert lens.get_camera_matrix((3040, 4056)) == pytest.approx(expected_matrix)
    assert lens.distortion == (0.13, -0.24, 0, 0, 0.104)


@pytest.mark.parametrize(
    "exif_tags", [{}, {"FocalPlaneXResolution": 6451.6129, "FocalPlaneResolutionUnit": 3}]
)
@pytest.mark.parametrize("width", [4000, 2000])
def test_pix4d_calibration_is_read(exif_tags, width):
    xmp = 'Camera:PerspectiveFocalLength="27/5" Camera:PrincipalPoint="3.100, 2.325"'

    focal_px = compute_focal_px("Sentera 21023-02", xmp, (width, width * 3 // 4), **exif_tags)

    assert focal_px == pytest.approx(5.4 / 6.2 * width)


@pytest.mark.parametrize("principal_point", ["0, 0", "1e-320, 1e-320", "3.1"])
def test_invalid_principal_point_is_ignored(principal_point):
    xmp = f'Camera:PerspectiveFocalLength="5" Camera:PrincipalPoint="{principal_point}"'

    assert build_pose(xmp=xmp, FocalPlaneXResolution=1e-8).lens is None


def test_exif_orientation_rotates_lens_with_image():
    stored_lens, upright_lens = (
        build_pose(xmp=DEWARP_DATA, size_wh=(5472, 3648), orientation=orientation).lens
        for orientation in (1, 6)
    )

    ((x, y),) = stored_lens.undistort_points(np.array([[900.0, 700]]), (3648, 5472))
    (actual,) = upright_lens.undistort_points(np.array([[3648.0 - 700, 900]]), (5472, 3648))

    assert actual == pytest.approx((3648 - y, x))


@pytest.mark.parametrize(
    ("status", "range_m", "pitch_deg", "expected_m"),
    [
        ("Normal", 12, -90, 12),
        ("Normal", 12, -80, 12 * COS_10),
        ("Normal", 0, -90, 27.5),
        ("TooFar", 12, -90, 27.5),
        ("Normal", 12, -20, 27.5),
        ("Normal", 12, 0, 27.5),
    ],
)
def test_valid_laser_range_gives_height_above_canopy(status, range_m, pitch_deg, expected_m):
    xmp = format_dji_angles(0, pitch_deg, 0) + 'drone-dji:RelativeAltitude="+30" '
    xmp += f'drone-dji:LRFStatus="{status}" drone-dji:LRFTargetDistance="{range_m}"'

    pose = Settings().resolve_pose(build_pose("DJI M4E", xmp))

    assert pose.height_m == pytest.approx(expected_m)


@pytest.mark.parametrize(
    ("options", "expected_m"), [({"canopy_height_m": 1}, 12), ({"altitude_m": 20}, 17.5)]
)
def test_laser_height_ignores_canopy_height_but_not_altitude_override(options, expected_m):
    xmp = format_dji_angles(0, -90, 0) + 'drone-dji:LRFTargetDistance="12"'

    pose = Settings(**options).resolve_pose(build_pose("DJI M4E", xmp))

    assert pose.height_m == pytest.approx(expected_m)


@pytest.mark.parametrize(
    ("xmp", "expected_m"),
    [
        ('drone:RelativeAltitude="12.5"', 12.5),
        ('drone-skydio:RelativeAltitude="12.5"', 12.5),
        ('Camera:AboveGroundAltitude="25/2"', 12.5),
        ('Sentera:AltimeterCalcuatedAGL="12.5"', 12.5),
        ('drone-dji:AbsoluteAltitude="312" other:RelativeAltitude="12.5"', None),
    ],
)
def test_height_is_read_by_namespace(xmp, expected_m):
    assert build_pose(xmp=xmp).height_m == expected_m


@pytest.mark.parametrize(
    ("xmp", "expected_m"),
    [
        ('drone-dji:RtkFlag="50" drone-dji:RtkStdLon="0.03" drone-dji:RtkStdLat="0.04"', 0.05),
        ('drone-dji:RtkFlag="32"', 0.5),
        ('drone-dji:RtkFlag="49"', 0.5),
        ('drone-dji:RtkFlag="16" drone-dji:RtkStdLon="0.03" drone-dji:RtkStdLat="0.04"', 2),
        ('Camera:GPSXYAccuracy="4/100"', 0.04),
        ('Camera:GPSXYAccuracy="0.4"', 2),
    ],
)
def test_position_accuracy_follows_rtk_tags(xmp, expected_m):
    assert build_pose(xmp=xmp).accuracy_m == pytest.approx(expected_m)


def test_position_falls_back_to_xmp():
    pose = build_pose(xmp='drone-dji:GpsLatitude="+42.5" drone-dji:GpsLongtitude="-93.5"')

    assert pose.lon_lat_deg == (-93.5, 42.5)


@pytest.mark.parametrize(
    ("camera", "xmp", "expected_term"),
    [
        ("DJI M3T", 'drone-dji:ImageSource="InfraredCamera"', "thermal"),
        ("DJI M3M", 'drone-dji:ImageSource="MS_NIR_CAMERA"', "band"),
        ("DJI FC6360", 'drone-dji:BandName="RedEdge"', "band"),
        ("DJI XT2", 'FLIR:BandName="LWIR"', "thermal"),
        ("DJI FC7303", 'GPano:ProjectionType="equirectangular"', "panorama"),
        ("Skydio X10", 'drone-skydio:CameraSource="INFRARED"', "thermal"),
        ("Parrot Anafi", 'drone-parrot:CameraSpectrum="thermal"', "thermal"),
        ("Parrot Anafi", 'drone-parrot:PanoramaType="super-wide"', "panorama"),
        ("Parrot Sequoia", 'Camera:BandName="Green"', "band"),
        ("MicaSense Altum", 'Camera:CentralWavelength="842"', "band"),
        ("MicaSense Altum", 'Camera:CalibrationPicture="2"', "calibration"),
        ("Sentera 21021", 'Camera:BandName="Red Edge, Green, Blue"', "composite"),
        ("MAPIR Survey3W_RGN", "", "composite"),
        ("Sentera 21023", 'Camera:BandName="Red, Green, Blue"', None),
        ("Parrot AnafiThermal", 'drone-parrot:CameraSpectrum="visible"', None),
        ("DJI M3T", 'drone-dji:ImageSource="WideCamera" GPano:PoseHeadingDegrees="5"', None),
        ("Google Pixel", 'GDepth:Format="RangeInverse"', None),
    ],
)
def test_image_kind_is_recognized_from_tags(camera, xmp, expected_term):
    kind = describe_non_rgb_tags(build_tags(camera, xmp))

    assert expected_term in kind if expected_term else kind is None


@pytest.mark.parametrize(
    ("camera", "expected_kind"),
    [("Autel XT709", "a thermal frame"), ("DJI ZH20T", "a thermal frame"), ("DJI M3E", None)],
)
def test_thermal_size_counts_only_for_thermal_cameras(camera, expected_kind):
    assert describe_non_rgb_tags(build_tags(camera, size_wh=(640, 512))) == expected_kind


def test_radiometric_jpeg_is_thermal(tmp_path):
    payload = b"FLIR\0\x01\0\0FFF\0"
    segment = struct.pack(">HH", 0xFFE1, len(payload) + 2) + payload
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg", extra=segment)

    with pytest.raises(NonRgbImageError, match="a thermal frame"):
        read_rgb_photo(tmp_path / "a.jpg")


def test_malformed_gps_directory_keeps_other_tags(tmp_path):
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHIiI", 8, 1, ExifTags.IFD.GPSInfo, 9, 1, -1, 0)
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg", exif=exif, xmp=b'drone:RelativeAltitude="9"')

    assert read_photo(tmp_path / "a.jpg").pose.height_m == 9


@pytest.mark.parametrize(
    ("expected_term", "stems"),
    [
        ("thermal", "DJI_20270715100000_0001_T IRX_0001 20270715_100000_R IMG_1_thermal"),
        ("band", "DJI_20270715100000_0001_MS_RE IMG_270715_100000_0015_GRE IMG_0001_NIR"),
        ("composite", "DJI_20270715100000_0001_F ndvi field_NDVI NDRE_0001"),
        ("screen", "DJI_20270715100000_0001_S"),
        ("depth", "DJI_0001_depth DJI_0001.JPG.depth scene_depthmap"),
        ("elevation", "dsm field_dtm"),
        ("panorama", "PANO0001 DJI_0001_pano"),
    ],
)
def test_image_kind_is_recognized_from_name(expected_term, stems):
    for stem in stems.split():
        assert expected_term in describe_non_rgb_name(Path(f"{stem}.jpg"))


def test_rgb_and_trial_names_imply_no_image_kind():
    stems = "DJI_0001_D DJI_0001_W DJI_0001_V MAX_0001 IMG_270715_100000_0015_RGB plot_T plot7_R "
    stems += "sowing_depth depth_trial_01 ndvi_trial_rgb_01 thermal_stress_3 plot7.heat plot_3_red"

    assert not [stem for stem in stems.split() if describe_non_rgb_name(Path(f"{stem}.jpg"))]
