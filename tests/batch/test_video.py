"""Video tests. Inputs are encoded and outputs decoded directly with PyAV, in real codecs."""

import sys
import tracemalloc
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import cenn
from cenn.batch import Outcome, make_plan, run_plan
from cenn.batch.temporal_denoising import TemporalDenoiser
from cenn.images import Pictures
from cenn.images.video import open_video
from tests.batch.operations import Invert

av = pytest.importorskip("av")

SAMPLES = Path(__file__).parents[2] / "datasets" / "samples"
VARIABLE_RATE_TIMES = [0, 40, 80, 200, 240, 700, 720, 1500, 1600, 1640]  # In milliseconds.
CONSTANT_RATE_TIMES = list(range(0, 400, 40))


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def encode_video(
    name, frames, times=None, codec="libx264", rotation=None, format="yuv420p", **options
):
    container_options = {"movflags": "faststart"} if name.endswith("mp4") else {}
    with av.open(name, "w", options=container_options) as file:
        stream = file.add_stream(codec, 25, options)
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt, encoder.thread_count = format, 1
        if times == VARIABLE_RATE_TIMES:
            encoder.time_base = stream.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(*rotation)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(
                pixels, {3: "rgb24", 4: "rgba"}[pixels.shape[2]] if pixels.ndim == 3 else format
            )
            frame.pts, frame.time_base = times[index] if times else 40 * index, Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def decode_video(name):
    with av.open(name) as file:
        frames = list(file.decode(video=0))
    pixels = [frame.to_ndarray(format="rgb24")[..., 1] for frame in frames]
    return np.array(pixels, int), [round(1000 * frame.time) for frame in frames]


def read_frames(name):
    with open_video(Path(name), 2) as video:
        return [frame.pixels for frame in video.frames]


def make_moving_box(frame_count=10, shape=(48, 96)):
    frames = np.full((frame_count, *shape, 3), 30, np.uint8)
    for index, frame in enumerate(frames):
        frame[8:24, 6 * index : 6 * index + 16] = 230
    return frames


def make_noisy_static_scene(rng, noise_std, frame_count=14):
    image = np.asarray(Image.open(SAMPLES / "coffee.jpg").resize((240, 160)))
    noise = rng.normal(0, noise_std, (frame_count, *image.shape))
    return np.clip(image + noise, 0, 255).astype(np.uint8)


def convert_video(source, output="out.mp4", operation=None, **options):
    plan = make_plan(operation or Invert(), [Path(source)], Path(output), **options)
    (report,) = run_plan(plan, workers=2)
    return report


@pytest.mark.parametrize(
    ("source", "codec", "times", "shape", "output"),
    [
        ("a.mp4", "libx264", VARIABLE_RATE_TIMES, (48, 96), "out.mp4"),
        ("a.mov", "libx264", CONSTANT_RATE_TIMES, (48, 96), "out.webm"),
        ("a.mkv", "libx264", VARIABLE_RATE_TIMES, (48, 96), "out.mov"),
        ("a.webm", "libvpx-vp9", VARIABLE_RATE_TIMES, (47, 95), "out.mp4"),
        ("a.avi", "libx264", CONSTANT_RATE_TIMES, (48, 96), "out.mkv"),
        ("a.mts", "libx264", CONSTANT_RATE_TIMES, (48, 96), "out.mp4"),
    ],
)
def test_frames_keep_order_size_and_timestamps(source, codec, times, shape, output):
    frames = make_moving_box(shape=shape)
    encode_video(source, frames, times, codec)
    assert convert_video(source, output).error is None
    pixels, actual_times = decode_video(output)
    assert actual_times == times
    assert np.abs(pixels - (255 - frames[..., 1])).mean(axis=(1, 2)).max() < 3


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_display_rotation_and_mirroring_are_applied(degrees, mirrored):
    frames = make_moving_box(2)
    encode_video("a.mov", frames, rotation=(degrees, mirrored))
    convert_video("a.mov")
    upright = np.rot90(frames[0, ..., 1], degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.abs(decode_video("out.mp4")[0][0] - (255 - upright)).mean() < 3


def test_sample_aspect_ratio_and_bt709_colours_are_preserved():
    with av.open("a.mp4", "w") as file:
        stream = file.add_stream("libx264", 25, width=32, height=16, colorspace=1)  # BT.709
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        green = np.repeat(np.uint8([173, 42, 26]), [512, 128, 128]).reshape(24, 32)
        file.mux([*stream.encode(av.VideoFrame.from_ndarray(green, "yuv420p")), *stream.encode()])
    convert_video("a.mp4")
    assert decode_video("out.mp4")[0].max() < 4
    with av.open("out.mp4") as file:
        assert file.streams.video[0].sample_aspect_ratio == Fraction(4, 3)


@pytest.mark.parametrize(("format", "white"), [("gray", 255), ("gray16le", 4095)])
def test_frames_equal_pages_of_same_stack(rng, format, white):
    frames = rng.integers(0, white, (4, 48, 96), np.min_scalar_type(white))
    frames[:2] //= 8
    encode_video("a.mkv", frames, codec="ffv1", format=format)
    tifffile.imwrite("a.tif", frames, photometric="minisblack")
    inputs = []

    class RecordInputs(Invert):
        def __call__(self, page, output_type):
            inputs.append(page.pixels)
            return Outcome(np.zeros(page.pixels.shape, np.uint8))

    list(run_plan(make_plan(RecordInputs(), [Path("a.mkv")], Path("out.mp4")), workers=1))
    assert np.array_equal(inputs, list(Pictures("a.tif")))


CODECS_BY_NAME = {
    "a.mp4": "libx264",
    "a.mkv": "libx264",
    "b.mkv": "ffv1",
    "a.avi": "mpeg4",
    "b.avi": "ffv1",
    "a.wmv": "wmv2",
    "a.mts": "libx264",
    "a.mpg": "mpeg2video",
}


@pytest.mark.parametrize("name", CODECS_BY_NAME)
@pytest.mark.parametrize("damage", ["truncated", "zeroed", "excised"])
def test_damaged_video_is_reported_and_writes_no_output(name, damage, rng):
    encode_video(name, rng.integers(0, 256, (30, 48, 96, 3), np.uint8), codec=CODECS_BY_NAME[name])
    data = Path(name).read_bytes()
    head, tail = data[: len(data) // 2 + 1], data[len(data) * 3 // 4 :]
    zeros = bytes(len(data) - len(head) - len(tail))
    damaged = {"truncated": head, "zeroed": head + zeros + tail, "excised": head + tail}
    Path(name).write_bytes(damaged[damage])
    assert "damaged" in convert_video(name).error
    assert [path.name for path in Path().iterdir()] == [name]


@pytest.mark.parametrize("replacement", [b"", bytes(192)], ids=["excised", "zeroed"])
def test_transport_stream_that_lost_complete_frames_is_damaged(replacement):
    encode_video("a.mts", [*make_moving_box()] * 3, codec="mpeg2video")
    with av.open("a.mts") as file:
        offsets = [packet.pos for packet in file.demux(video=0)]
    data, start, stop = Path("a.mts").read_bytes(), offsets[14], offsets[16]
    Path("a.mts").write_bytes(data[:start] + replacement * ((stop - start) // 192) + data[stop:])
    assert "damaged" in convert_video("a.mts").error


@pytest.mark.parametrize("name", CODECS_BY_NAME)
def test_video_with_long_pauses_is_not_damaged(name):
    times = [0, 40, 80, 2000, 2040, 2400, 2440, 2480, 6000, 6040]
    encode_video(name, make_moving_box(), times, CODECS_BY_NAME[name])
    assert len(read_frames(name)) == len(times)


def test_matroska_stream_of_unknown_size_is_not_damaged():
    with av.open("a.mkv", "w", options={"live": "1"}) as file:
        stream = file.add_stream("ffv1", 25, width=96, height=48)
        for pixels in make_moving_box():
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())
    assert len(read_frames("a.mkv")) == 10


def test_faint_moving_square_is_not_frozen(cli):
    frames = np.where(make_moving_box()[..., 0] > 30, 75, 79).astype(np.uint8)
    encode_video("a.mkv", frames, codec="ffv1", format="gray")
    assert cli("run", "threshold", "a.mkv", "-o", "out.mkv").status == 0
    assert np.array_equal(decode_video("out.mkv")[0] > 127, frames > 77)


def test_auto_range_stretches_8_bit_video(cli):
    is_box = make_moving_box()[..., 0] > 30
    encode_video("a.mkv", (20 + 5 * is_box).astype(np.uint8), codec="ffv1", format="gray")
    assert cli("run", "threshold", "a.mkv", "-o", "out.mkv", "--range", "auto").status == 0
    assert np.array_equal(decode_video("out.mkv")[0] > 127, is_box)


@pytest.mark.parametrize("field_order", ["tff", "bff"])
def test_interlaced_video_shows_first_field(field_order):
    fields = make_moving_box(12, (48, 128))
    woven, second_rows = fields[::2].copy(), np.s_[:, field_order == "tff" :: 2]
    woven[second_rows] = fields[1::2][second_rows]
    graph = av.filter.Graph()
    source = graph.add_buffer(width=128, height=48, format="rgb24", time_base=Fraction(1, 25))
    graph.link_nodes(source, graph.add("setfield", field_order), graph.add("buffersink"))
    with av.open("a.mts", "w") as file:
        stream = file.add_stream(
            "libx264", 25, {"flags": "+ildct", "qp": "1"}, width=128, height=48
        )
        for pixels in woven:
            graph.vpush(av.VideoFrame.from_ndarray(pixels, "rgb24"))
            file.mux(stream.encode(graph.vpull()))
        file.mux(stream.encode())
    assert convert_video("a.mts").error is None
    pixels, times = decode_video("out.mp4")
    assert times == CONSTANT_RATE_TIMES[:6]
    assert np.abs(pixels - (255 - fields[::2, ..., 1]))[:, 12:20].max() < 60


@pytest.mark.parametrize(
    ("name", "codec", "format"), [("a.mov", "qtrle", "argb"), ("a.webm", "libvpx-vp9", "yuva420p")]
)
def test_alpha_is_composited_as_in_png(name, codec, format):
    frames = np.zeros((2, 48, 96, 4), np.uint8)
    frames[..., 3] = 255 * (make_moving_box(2)[..., 0] > 30)
    encode_video(name, frames, codec=codec, format=format)
    assert convert_video(name).error is None
    assert np.abs(decode_video("out.mp4")[0] - frames[..., 3]).mean() < 3


@pytest.mark.parametrize(
    ("transfer", "signals"),
    # The levels of 18% grey and of reference white in ITU-R BT.2408, between black and a highlight.
    [("smpte2084", [0, 0.38, 0.58, 0.75]), ("arib-std-b67", [0, 0.38, 0.75, 1])],
)
def test_hdr_video_is_converted_to_sdr(transfer, signals):
    frames = np.tile(np.uint8(np.rint(255 * np.repeat(signals, 16)))[:, None], (2, 16, 1, 3))
    encode_video("a.mp4", frames, qp="1", x264opts=f"transfer={transfer}:colorprim=bt2020")
    black, grey, white, highlight = read_frames("a.mp4")[1][8, 8::16, 1].astype(int)
    assert black == 0
    assert grey == pytest.approx(255 * (1.055 * (26 / 203) ** (1 / 2.4) - 0.055), abs=4)
    assert 215 < white < highlight - 15


def test_non_utf8_metadata_is_accepted():
    encode_video("a.avi", make_moving_box())
    Path("a.avi").write_bytes(Path("a.avi").read_bytes().replace(b"Lavf", b"Caf\xe9"))
    assert convert_video("a.avi").error is None


def test_playlist_is_rejected():
    encode_video("other.mp4", make_moving_box())
    Path("a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    assert "unsupported format" in convert_video("a.mp4").error


def test_peak_memory_is_independent_of_video_length():
    peaks = []
    for frame_count in 20, 20, 200:
        encode_video(
            "a.mp4", [np.full((96, 128, 3), 9 * n % 256, np.uint8) for n in range(frame_count)]
        )
        tracemalloc.start()
        convert_video("a.mp4", operation=TileHorizontally(), overwrite=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 2 * peaks[1]


class TileHorizontally(Invert):
    def __call__(self, page, output_type):
        image = page.pixels
        return Outcome(np.tile(image[..., 0], 4))


@pytest.mark.parametrize("options", [[], ["--binary"]])
@pytest.mark.parametrize(("noise_std", "quality"), [(3, "23"), (10, "18")])
def test_denoised_static_scene_does_not_flicker(cli, rng, options, noise_std, quality):
    encode_video("a.mp4", make_noisy_static_scene(rng, noise_std), crf=quality, g="5")
    assert cli("edges", "a.mp4", "-o", "out", "--temporal-denoise", *options).status == 0
    with av.open("a.mp4") as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    per_frame_maps = [cenn.detect_edges(frame, binary=bool(options)) for frame in frames]
    result = decode_video("out/a.mp4")[0]
    flicker, baseline_flicker = (
        np.sum(np.abs(np.diff(maps, axis=0)) > 40)
        for maps in (result, 255 * np.array(per_frame_maps))
    )
    assert flicker < baseline_flicker / 20
    assert np.abs(result[0] - 255 * per_frame_maps[0]).mean() < 2


@pytest.mark.parametrize(("contrast", "speed"), [(120, 9), (25, 1), (12, 3)])
def test_denoiser_tracks_motion_without_lag_or_ghosting(rng, contrast, speed):
    for index in range(24):
        scene = np.full((101, 333, 3), 100.0)
        scene[20:50, 10 + speed * index : 50 + speed * index] += contrast
        frame = (scene + rng.normal(0, 1, scene.shape)).round().astype(np.uint8)
        if index == 0:
            denoise_frame, corner = TemporalDenoiser(frame), frame[80:].copy()
        denoised = denoise_frame(frame)
        if index > 4:
            assert np.abs(denoised - scene).max() < 8
    assert np.array_equal(denoised[80:], corner)


def test_image_and_video_share_stem_and_video_requires_extra(cli, monkeypatch):
    Path("in").mkdir()
    Image.fromarray(make_moving_box()[0]).save("in/a.jpg")
    encode_video("in/a.mov", make_moving_box())
    assert "1 image and 1 video done" in cli("run", "edge_grey", "in", "-o", "out").err
    assert sorted(path.name for path in Path("out").glob("a*")) == ["a.mp4", "a.png"]
    assert "2 already done" in cli("run", "edge_grey", "in", "-o", "out", "--resume").err

    monkeypatch.setitem(sys.modules, "av", None)
    for source, status in ("in", 0), ("in/a.mov", 1):
        result = cli("run", "edge_grey", source, "-o", "plain")
        assert result.status == status
        assert "pip install 'cenn[video]'" in result.err
    assert Path("plain/a.png").exists()
