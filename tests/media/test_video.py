import av
import numpy as np
import pytest

from support import write_video
from tassel_edge import MediaError
from tassel_edge.media.video import open_video_writer, probe_video, read_frames

TS_PACKET_BYTES = 188


def create_panning_frames(field, frame_count, size_hw=(128, 192)):
    height, width = size_hw
    return [field.image_bgr[:height, 8 * index :][:, :width] for index in range(frame_count)]


def to_av_frame(image_bgr):
    return av.VideoFrame.from_ndarray(image_bgr.copy(), format="bgr24")


def test_video_writer_preserves_timestamps_and_colors(tmp_path):
    red_image = np.full((33, 65, 3), (0, 0, 255), np.uint8)
    with open_video_writer(tmp_path / "a.mp4", (33, 65)) as write_frame:
        for time_s in (0, 0.04, 0.5):
            write_frame(red_image, time_s)

    frames = list(read_frames(tmp_path / "a.mp4"))

    assert [frame.time_s for frame in frames] == pytest.approx([0, 0.04, 0.5])
    assert frames[0].image_bgr[9, 9].tolist() == pytest.approx([0, 0, 255], abs=6)


def test_read_frames_applies_display_rotation(field, tmp_path):
    (expected,) = create_panning_frames(field, 1)
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("h264", 30, {"crf": "10"})
        stream.codec_context.width, stream.codec_context.height = expected.shape[:2]
        stream.set_display_rotation(90)  # counterclockwise, the inverse of np.rot90 below
        container.mux([*stream.encode(to_av_frame(np.rot90(expected, -1))), *stream.encode()])

    (frame,) = read_frames(tmp_path / "a.mp4")

    assert np.abs(frame.image_bgr.astype(int) - expected).mean() < 5


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.mts"])
def test_read_frames_raises_after_last_frame_of_truncated_video(field, tmp_path, name):
    options = {"movflags": "faststart"} if name == "a.mp4" else None
    path = write_video(tmp_path / name, create_panning_frames(field, 90, (64, 96)), options=options)
    assert len(list(read_frames(path))) == 90
    truncated_size = path.stat().st_size * 7 // 10 | 1  # odd, so never at a TS packet boundary
    path.write_bytes(path.read_bytes()[:truncated_size])
    frames = []

    with pytest.raises(MediaError, match="truncated"):
        frames.extend(read_frames(path))

    assert 10 < len(frames) < 90


@pytest.mark.parametrize("is_live", [False, True])
def test_complete_mkv_is_read_with_or_without_declared_size(field, tmp_path, is_live):
    frames = create_panning_frames(field, 10, (48, 64))
    path = write_video(tmp_path / "a.mkv", frames, options={"live": str(int(is_live))})

    assert len(list(read_frames(path))) == 10


def test_mkv_without_its_last_frames_is_reported(field, tmp_path):
    path = write_video(tmp_path / "a.mkv", create_panning_frames(field, 30, (48, 64)))
    with av.open(str(path)) as container:
        offsets = [packet.pos for packet in container.demux() if packet.size]
    path.write_bytes(path.read_bytes()[: offsets[-3]])

    with pytest.raises(MediaError, match="only 27 frames"):
        list(read_frames(path))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.h264"])
def test_read_frames_seeks_exactly_with_long_keyframe_interval(field, tmp_path, name):
    path = write_video(tmp_path / name, create_panning_frames(field, 90, (48, 64)))
    times_s = [frame.time_s for frame in read_frames(path)]

    for from_s in (times_s[5], times_s[75]):
        expected_times_s = [time_s for time_s in times_s if time_s >= from_s]
        assert [frame.time_s for frame in read_frames(path, from_s)] == expected_times_s


def test_read_frames_skips_and_reports_frames_corrupted_by_packet_loss(field, tmp_path):
    path = tmp_path / "a.ts"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", 30, {"crf": "10", "g": "10", "bf": "0"})
        stream.codec_context.height = 128
        stream.codec_context.width = 192
        for image in create_panning_frames(field, 30):
            container.mux(stream.encode(to_av_frame(image)))
        container.mux(stream.encode())
    expected_images = {frame.time_s: frame.image_bgr for frame in read_frames(path)}
    times_s = sorted(expected_images)
    with av.open(str(path)) as container:
        keyframe_offsets = [packet.pos for packet in container.demux() if packet.is_keyframe]
    gap_start = keyframe_offsets[1] + 20 * TS_PACKET_BYTES
    content = path.read_bytes()
    path.write_bytes(content[:gap_start] + content[gap_start + 10 * TS_PACKET_BYTES :])
    frames = []

    with pytest.raises(MediaError, match="corrupt; only 20 frames"):
        frames.extend(read_frames(path))
    with pytest.raises(MediaError, match="corrupt"):
        list(read_frames(path, to_s=times_s[25]))

    assert len(list(read_frames(path, to_s=times_s[5]))) == 6
    assert all(np.array_equal(frame.image_bgr, expected_images[frame.time_s]) for frame in frames)


@pytest.mark.parametrize(
    ("pixel_format", "size_hw"), [("yuv420p10le", (128, 192)), ("yuv444p", (127, 191))]
)
def test_read_frames_preserves_colors_at_10_bits_and_odd_sizes(
    field, tmp_path, pixel_format, size_hw
):
    (image,) = create_panning_frames(field, 1, size_hw)

    (frame,) = read_frames(write_video(tmp_path / "a.mp4", [image], pixels=pixel_format))

    assert frame.image.size_hw == size_hw
    assert frame.image_bgr.mean(axis=(0, 1)) == pytest.approx(image.mean(axis=(0, 1)), abs=2)


def test_read_frames_ignores_zero_display_matrix(field, tmp_path):
    path = write_video(tmp_path / "a.mp4", create_panning_frames(field, 1))
    content = path.read_bytes()
    matrix_offset = content.index(b"tkhd") + 44
    path.write_bytes(content[:matrix_offset] + bytes(32) + content[matrix_offset + 32 :])

    assert next(read_frames(path)).image.size_hw == (128, 192)


def test_probe_video_rejects_playlist_with_video_suffix(field, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.mp4", create_panning_frames(field, 2))
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")

    with pytest.raises(MediaError, match="not a readable video"):
        probe_video(tmp_path / "a.mp4")


@pytest.fixture
def avi_with_dropped_frames(tmp_path):
    path = tmp_path / "a.avi"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", 30)
        for pts in (0, 1, 2, 5, 6, 7):
            frame = to_av_frame(np.zeros((48, 64, 3), np.uint8))
            frame.pts = pts
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def test_read_frames_accepts_dropped_frames(avi_with_dropped_frames):
    assert len(list(read_frames(avi_with_dropped_frames))) == 6


def test_read_frames_rejects_unknown_codec(avi_with_dropped_frames):
    path = avi_with_dropped_frames
    path.write_bytes(path.read_bytes().replace(b"FMP4", b"QQQQ"))

    with pytest.raises(MediaError, match=r"a\.avi"):
        list(read_frames(path))


@pytest.mark.parametrize(("color_space", "color_range"), [(1, 1), (1, 2), (2, 1), (6, 2)])
def test_frame_colors_match_at_full_and_half_resolution(tmp_path, color_space, color_range):
    colors_bgr = np.uint8([(40, 60, 200), (50, 190, 60), (200, 90, 40), (235, 235, 235)])
    image = np.tile(colors_bgr.repeat(32, axis=0), (64, 1, 1))
    yuv_frame = to_av_frame(image).reformat(
        format="yuv420p", dst_colorspace=1 if color_space == 1 else 5, dst_color_range=color_range
    )
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("h264", 30, {"crf": "5"})
        encoder = stream.codec_context
        encoder.height, encoder.width = image.shape[:2]
        encoder.colorspace = color_space
        encoder.color_range = color_range
        container.mux([*stream.encode(yuv_frame), *stream.encode()])

    for downsample_factor in (1, 2):
        (frame,) = read_frames(tmp_path / "a.mp4")
        stripe_px = 32 // downsample_factor
        stripe_centers = frame.image.read_level(downsample_factor)[8, stripe_px // 2 :: stripe_px]
        assert stripe_centers.astype(int) == pytest.approx(colors_bgr, abs=4)
