"""The metadata conventions of each camera maker. Keys are those of `xmp.parse_xmp`.

The namespace of a tag determines its meaning, except in Pix4D's `camera` namespace, which several
makers interpret differently. The sources are the documentation of DJI, Parrot and Skydio, and
the source code of ExifTool, OpenDroneMap, OpenAthena and Sentera's metadata parser.
"""

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class AngleTags:
    """The keys and the convention of one set of Euler angles, in degrees and Z-Y-X order.

    Attributes:
        key_format: The key of an angle, with "{}" in place of "Yaw", "Pitch" or "Roll".
        is_gimbal: Whether nadir is a pitch of -90 (`Attitude.of_gimbal`) and not 0 (`of_body`).
        is_north_east_down: False for a forward-left-up frame, in which the pitch has the opposite
            sign and the yaw is not measured from north.
    """

    key_format: str
    is_gimbal: bool
    is_north_east_down: bool = True


# In order of precedence. Parrot and Autel write Pix4D's tags in addition to gimbal angles.
ANGLE_TAGS = (
    AngleTags("dji:Gimbal{}Degree", is_gimbal=True),  # DJI and Autel
    AngleTags("parrot:Camera{}Degree", is_gimbal=True),
    AngleTags("skydio:CameraOrientationNED/{}", is_gimbal=True),
    AngleTags("skydio:CameraOrientationFLU/{}", is_gimbal=True, is_north_east_down=False),
    AngleTags("camera:{}", is_gimbal=False),  # Sentera, senseFly, Wingtra and early Autel
    AngleTags("dji:{}", is_gimbal=False),  # Pix4D's names, written into DJI's namespace
)
AIRCRAFT_YAW_KEY = "dji:FlightYawDegree"
# Heights above the ground or the takeoff point, in order of precedence.
HEIGHT_KEYS = (
    "dji:RelativeAltitude",
    "skydio:RelativeAltitude",
    "camera:AboveGroundAltitude",
    "sentera:AltimeterCalculatedAGL",
    "sentera:AltimeterCalcuatedAGL",  # misspelled by the first firmware of the Quad sensor
)
LONGITUDE_KEYS = ("dji:GpsLongitude", "dji:GpsLongtitude", "dji:Longitude", "skydio:Longitude")
LATITUDE_KEYS = ("dji:GpsLatitude", "dji:Latitude", "skydio:Latitude")
POSITION_ERROR_KEYS = ("camera:GPSXYAccuracy", "skydio:GPSXYAccuracy", "dji:GPSXYAccuracy")


@dataclass(frozen=True, slots=True, kw_only=True)
class CameraConvention:
    """The properties of a camera model that its tags do not state.

    Attributes:
        sensor_aspect_ratio: The aspect ratio of the whole sensor, to which the 35 mm equivalent
            focal length refers, or None if it is unknown.
        has_gimbal: Whether the camera is on a gimbal that cannot point backward.
        writes_gimbal_pitch: Whether `camera:Pitch` is -90 at nadir, contrary to Pix4D's definition.
        roll_sign: The factor that converts `camera:Roll` to Pix4D's definition.
        omits_gimbal_yaw: Whether some firmware writes 0 as the yaw of a gimbal that does not pan.
        has_optical_zoom: Whether the physical focal length varies.
        includes_digital_zoom: Whether the 35 mm equivalent focal length always includes
            `DigitalZoomRatio`.
        has_thermal_sensor: Whether a thermal sensor can write the same make and model.
    """

    sensor_aspect_ratio: float | None = None
    has_gimbal: bool = False
    writes_gimbal_pitch: bool = False
    roll_sign: int = 1
    omits_gimbal_yaw: bool = False
    has_optical_zoom: bool = False
    includes_digital_zoom: bool = False
    has_thermal_sensor: bool = False


_DJI = CameraConvention(sensor_aspect_ratio=4 / 3, has_gimbal=True)
_DUAL_SENSOR_GIMBAL = replace(_DJI, has_thermal_sensor=True)
# The patterns are matched against "<make> <model>". The first match applies.
_CONVENTIONS = {
    # DJI Phantom 4 Pro and RTK, Zenmuse X4S, X7, P1 and L1, and Mavic 2 Pro
    r"dji.* (fc6310|fc6510|fc6540|zenmuse ?p1|p1$|ep800)|l1d-20c": replace(
        _DJI, sensor_aspect_ratio=3 / 2
    ),
    r"dji.* fc3411": replace(_DJI, sensor_aspect_ratio=3 / 2, omits_gimbal_yaw=True),  # Air 2S
    # DJI Mini series and Mavic Air 2
    r"dji.* (fc7\d03|fc3[56]82|fc8482|fc3170|mini)": replace(_DJI, omits_gimbal_yaw=True),
    r"dji.* fc2204": replace(_DJI, has_optical_zoom=True),  # Mavic 2 Zoom
    r"dji.* (z?xt|z?h[23]0[tn]|m\d+t|fc2403|flir|mavic2-enterprise)": _DUAL_SENSOR_GIMBAL,
    r"dji|hasselblad l2d": _DJI,  # including the Mavic 3E and 3M, and the Matrice 4E
    # Autel EVO Lite 640T, whose EXIF make is "Camera"
    r" xl715": replace(_DUAL_SENSOR_GIMBAL, writes_gimbal_pitch=True),
    r"autel.* (xt705|xl705|xl720)": replace(_DJI, sensor_aspect_ratio=3 / 2),  # 1-inch sensors
    r"autel|skydio|anafi": _DUAL_SENSOR_GIMBAL,
    r"sensefly": CameraConvention(sensor_aspect_ratio=3 / 2, roll_sign=-1, has_thermal_sensor=True),
    r"sony (ilce|ilx|dsc-rx|umc|nex)|wingtra": CameraConvention(sensor_aspect_ratio=3 / 2),
    r"sentera|parrot": CameraConvention(sensor_aspect_ratio=4 / 3),
    r"flir": CameraConvention(has_thermal_sensor=True),
    r"apple|google": CameraConvention(sensor_aspect_ratio=4 / 3, includes_digital_zoom=True),
}


def get_convention(camera_name: str) -> CameraConvention:
    """Return the convention of a camera. An unlisted camera follows Pix4D's definitions.

    Args:
        camera_name: The make and the model, separated by a space.
    """
    for pattern, convention in _CONVENTIONS.items():
        if re.search(pattern, camera_name, re.IGNORECASE):
            return convention
    return CameraConvention()
