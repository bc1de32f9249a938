"""Time segmentation at several sizes: in full, one cut, and scikit-image's `felzenszwalb`."""

from collections.abc import Iterator
from functools import partial

from inputs import load_sample
from skimage.segmentation import felzenszwalb
from timing import Job, format_duration, print_table, time_jobs

import cenn

SIZES = (481, 321), (1000, 750), (2000, 1500), (4000, 3000)
MAX_PEER_PIXELS = 3_000_000


def iter_rows() -> Iterator[list[str]]:
    for width, height in SIZES:
        image = load_sample(width, height)
        jobs: dict[str, Job] = {
            "segment": partial(cenn.segment_image, image),
            "cut": cenn.regions.build_hierarchy(image).cut_regions,
        }
        if width * height <= MAX_PEER_PIXELS:
            jobs["peer"] = partial(felzenszwalb, image, scale=500, sigma=0.8, min_size=1000)
        seconds = time_jobs(jobs)
        yield [
            f"{width}×{height}",
            format_duration(seconds["segment"]),
            f"{seconds['segment'] / (width * height) * 1e9:.0f} ns",
            format_duration(seconds["cut"]),
            format_duration(seconds["peer"]) if "peer" in seconds else "",
        ]


if __name__ == "__main__":
    print_table(["Image", "segment_image", "Per pixel", "One cut", "felzenszwalb"], iter_rows())
