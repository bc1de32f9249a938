"""Assignment of a unique output name to each page of each input."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from cenn.batch.sources import Source
from cenn.images.video import is_video_file


def make_output_stems(sources: Sequence[Source], page_counts: Sequence[int]) -> list[list[str]]:
    """Return the relative output path, without its suffix, of each page of each of `sources`.

    All sources whose names collide get a longer name, so the result is independent of their order.
    A video never collides with an image, because their outputs have different suffixes.
    """
    candidates = [
        _iter_candidate_stems(source, page_count, number)
        for number, (source, page_count) in enumerate(zip(sources, page_counts, strict=True), 1)
    ]
    stems = [next(source_candidates) for source_candidates in candidates]
    while indices := _find_collisions(stems, [is_video_file(source.path) for source in sources]):
        for index in indices:
            stems[index] = next(candidates[index], stems[index])
    return stems


def _iter_candidate_stems(
    source: Source, page_count: int, source_number: int
) -> Iterator[list[str]]:
    """Yield stems for `source` in order of preference: `a`, `a.jpg`, `parent/a.jpg`, `a.jpg~7`."""
    path = source.relative_path
    numbered_path = Path(f"{path}~{source_number}")
    for stem in (path.with_suffix(""), path, source.qualified_path, numbered_path):
        if page_count == 1:
            yield [str(stem)]
        else:
            digit_count = len(str(page_count))
            yield [f"{stem}-page{page:0{digit_count}}" for page in range(1, page_count + 1)]


def _find_collisions(stems: list[list[str]], are_videos: list[bool]) -> list[int]:
    # File systems on Windows, macOS and memory cards ignore case or Unicode normalization.
    keys = [
        [(unicodedata.normalize("NFC", stem).casefold(), is_video) for stem in page_stems]
        for page_stems, is_video in zip(stems, are_videos, strict=True)
    ]
    counts = Counter(key for page_keys in keys for key in page_keys)
    return [i for i, page_keys in enumerate(keys) if any(counts[key] > 1 for key in page_keys)]
