"""The FFmpeg filters that make decoded video frames progressive and SDR."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby, tee
from typing import NamedTuple

import av
import av.filter
from av.video.reformatter import ColorPrimaries, ColorTrc

type Filter = tuple[str, str]  # A name and its arguments.

# FFmpeg expressions from the signal `x` to linear light, where 1 is the reference white of
# 203 cd/m² (ITU-R BT.2100 and BT.2408). HLG assumes a display of 1000 cd/m², with gamma 1.2.
TO_LINEAR_LIGHT: dict[int, str] = {
    ColorTrc.SMPTE2084: "10000/203 * pow("
    "max(pow({x}, 32/2523) - 107/128, 0) / (2413/128 - 2392/128 * pow({x}, 32/2523)), 8192/1305)",
    ColorTrc.ARIB_STD_B67: "1000/203 * pow("
    "if(lte({x}, 0.5), pow({x}, 2) / 3, (exp(({x} - 0.55991073) / 0.17883277) + 0.28466892) / 12), "
    "1.2)",
}
# Light is unchanged up to 0.5 and then approaches 1 smoothly, so that highlights keep their edges.
COMPRESS_HIGHLIGHTS = "if(lte({x}, 0.5), {x}, 1 - 0.25 / ({x}))"
TO_SRGB = "if(lte({x}, 0.0031308), 12.92 * {x}, 1.055 * pow({x}, 1/2.4) - 0.055)"
# ITU-R BT.2407.
BT2020_TO_BT709 = (
    "rr=1.6605:rg=-0.5876:rb=-0.0728:gr=-0.1246:gg=1.1329:gb=-0.0083:"
    "br=-0.0182:bg=-0.1006:bb=1.1187"
)


class _GraphSpec(NamedTuple):
    """The arguments of a filter graph's source, and the filters that follow it."""

    source_arguments: str
    filters: list[Filter]


def filter_frames(frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Yield each of `frames`, deinterlaced if it is flagged so, and in sRGB if it is PQ or HLG."""
    for spec, run in groupby(frames, _make_graph_spec):
        if not spec.filters:
            yield from run
            continue
        originals, inputs = tee(run)
        for original, frame in zip(originals, _run_graph(spec, inputs), strict=True):
            frame.pts, frame.duration = original.pts, original.duration  # bwdif doubles both.
            yield frame


def _make_graph_spec(frame: av.VideoFrame) -> _GraphSpec:
    filters = [("bwdif", "mode=send_frame")] if frame.interlaced_frame else []
    # FFmpeg's `tonemap` needs `zscale`, which PyAV lacks. Its `scale` takes seconds to start, and
    # either clips highlights or dims the whole frame.
    if to_linear_light := TO_LINEAR_LIGHT.get(frame.color_trc):
        filters += [
            ("format", "rgb48le|rgba64le"),
            _make_lookup_filter(COMPRESS_HIGHLIGHTS.format(x=to_linear_light)),
        ]
        if frame.color_primaries == ColorPrimaries.BT2020:
            filters.append(("colorchannelmixer", BT2020_TO_BT709))
        filters.append(_make_lookup_filter(TO_SRGB))
    source_arguments = (
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1:"
        f"colorspace={frame.colorspace}:range={frame.color_range}"
    )
    return _GraphSpec(source_arguments, filters)


def _make_lookup_filter(expression: str) -> Filter:
    """Return a filter that applies `expression`, from `{x}` in 0..1 to 0..1, to R, G and B."""
    scaled = f"maxval * {expression.format(x='(val / maxval)')}"
    return "lutrgb", ":".join(f"{channel}={scaled}" for channel in "rgb")


def _run_graph(spec: _GraphSpec, frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    graph = av.filter.Graph()
    graph.threads = 1
    filters = [("buffer", spec.source_arguments), *spec.filters, ("buffersink", None)]
    graph.link_nodes(*(graph.add(name, arguments) for name, arguments in filters)).configure()
    for frame in chain(frames, [None]):  # None flushes the graph.
        graph.vpush(frame)
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                yield graph.vpull()
