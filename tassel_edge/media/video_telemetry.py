"""Selection of the telemetry of a video, from its SRT sidecar file and its embedded tracks."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from tassel_edge.errors import MediaError
from tassel_edge.media.dji_djmd import parse_djmd_packets
from tassel_edge.media.dji_srt import parse_subtitles, read_srt_telemetry
from tassel_edge.media.pose import Pose
from tassel_edge.media.telemetry import Telemetry
from tassel_edge.media.video_tracks import Track, list_tracks, read_packets, read_subtitles

# A later source is read only to supply one of these fields of `Pose`.
_REQUIRED_FIELDS = frozenset({"lon_lat_deg", "height_m", "attitude"})


@dataclass(frozen=True, slots=True)
class VideoTelemetry:
    """The telemetry of one video.

    Attributes:
        sources: The sources in order of precedence. It is empty if the video has no telemetry.
        warnings: The reasons that telemetry was ignored.
    """

    sources: tuple[Telemetry, ...]
    warnings: tuple[str, ...]

    def interpolate_pose(self, time_s: float, size_hw: tuple[int, int]) -> Pose:
        """Return the pose at `time_s`, with each field from the first source that has it.

        For example, the subtitles of a Mini 4 Pro have the focal length, and only its `djmd`
        track has the gimbal attitude.

        Args:
            time_s: The time relative to the start of the video.
            size_hw: The frame height and width, which determine the lens.
        """
        pose = Pose()
        for source in self.sources:
            fallback = source.interpolate_pose(time_s, size_hw)
            pose = replace(
                pose if pose.lon_lat_deg else fallback,  # the position and its accuracy
                height_m=fallback.height_m if pose.height_m is None else pose.height_m,
                attitude=pose.attitude or fallback.attitude,
                lens=pose.lens or fallback.lens,
                time=pose.time or fallback.time,
            )
        return pose


def read_video_telemetry(video_path: Path) -> VideoTelemetry:
    """Read a video's SRT sidecar file, then its subtitle tracks, then its DJI `djmd` track.

    An unreadable source produces a warning instead of an error.

    Args:
        video_path: The video file.
    """
    sources = []
    warnings = []
    missing_fields = set(_REQUIRED_FIELDS)
    for source in _read_sources(video_path):
        # An embedded track that the user cannot repair is irrelevant once there are positions.
        if source.warning and "lon_lat_deg" in missing_fields:
            warnings.append(source.warning)
        if source.cues:
            sources.append(source)
        missing_fields -= {name for name in missing_fields if _has_field(source, name)}
        if not missing_fields:
            break
    return VideoTelemetry(tuple(sources), tuple(dict.fromkeys(warnings)))


def find_srt_sidecar(video_path: Path) -> Path | None:
    """Return the SRT file with the name of `video_path`, in any letter case, if there is one."""
    try:
        siblings = sorted(video_path.parent.iterdir())
    except OSError:  # a directory can permit opening its files but not listing them
        siblings = [video_path.with_suffix(".SRT"), video_path.with_suffix(".srt")]
    expected_name = f"{video_path.stem}.srt".casefold()
    other_paths = set(siblings) - {video_path}
    candidates = [
        path
        for path in siblings
        if path.name.casefold() == expected_name
        # A.srt belongs to A.mp4, if that exists in addition to a.mp4.
        and not (video_path in siblings and path.with_suffix(video_path.suffix) in other_paths)
    ]
    candidates.sort(key=lambda path: path.stem != video_path.stem)
    return next(filter(Path.is_file, candidates), None)


def _read_sources(video_path: Path) -> Iterator[Telemetry]:
    """Yield the sources lazily. An unreadable one has a warning and no cues."""
    sidecar_path = find_srt_sidecar(video_path)
    if sidecar_path:
        try:
            yield read_srt_telemetry(sidecar_path)
        except MediaError as error:
            yield Telemetry([], str(error))
    try:
        for track in list_tracks(video_path):
            yield _read_track(video_path, track)
    except MediaError as error:
        yield Telemetry([], str(error))


def _read_track(video_path: Path, track: Track) -> Telemetry:
    try:
        if track.subtitle_codec:
            with closing(read_subtitles(video_path, track)) as subtitles:
                return parse_subtitles(subtitles, video_path)
        with closing(read_packets(video_path, track)) as packets:
            return parse_djmd_packets(packets, video_path)
    except MediaError as error:
        return Telemetry([], str(error))


def _has_field(source: Telemetry, name: str) -> bool:
    return any(getattr(cue.pose, name) is not None for cue in source.cues)
