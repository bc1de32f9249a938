"""Selection of channels, which are either the bands of each page or separate pages of a stack."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cenn.errors import CennError, UsageError, validate_integer
from cenn.images.formats.page import Page, PageEntry
from cenn.images.pixels import Pixels

type Channels = tuple[int, ...]


class Selection(NamedTuple):
    """The stored data from which one page is assembled."""

    entries: list[PageEntry]  # One stored page, or one for each of red, green and blue.
    bands: Channels | None  # The bands to take from a single stored page. None keeps it whole.
    channel: int


def validate_channels(channels: Iterable[int] | None) -> Channels | None:
    """Return `channels` as a tuple, or raise `UsageError` unless it is None or lists indices."""
    if channels is None:
        return None
    if not isinstance(channels, Iterable) or not (indices := tuple(channels)):
        raise UsageError(
            f"channels must list indices, such as [3] or [0, 1, 2], but got {channels!r}."
        )
    return tuple(validate_integer("Each of channels", index, minimum=0) for index in indices)


def select_channels(entries: list[PageEntry], channels: Channels | None) -> list[Selection]:
    """List the pages that `channels` gives: RGB for three indices, else one grey page for each."""
    if channels is None:
        return [Selection([entry], None, entry.channel) for entry in entries]
    groups = [channels] if len(channels) == 3 else [(index,) for index in channels]
    entries_by_channel = defaultdict(list)
    for entry in entries:
        entries_by_channel[entry.channel].append(entry)
    if len(entries_by_channel) == 1:
        return [Selection([entry], group, group[0]) for entry in entries for group in groups]
    _validate_indices(channels, len(entries_by_channel))
    if len({len(entries_by_channel[index]) for index in channels}) > 1:
        raise CennError(f"channels {list(channels)} must have equal page counts, but they differ.")
    return [
        Selection([entries_by_channel[index][plane] for index in group], None, group[0])
        for plane in range(len(entries_by_channel[channels[0]]))
        for group in groups
    ]


def assemble_page(pages: Sequence[Page[Pixels]], selection: Selection) -> Page[Pixels]:
    """Combine `pages`, which were read from `selection.entries`, into the selected page."""
    page = pages[0]._replace(channel=selection.channel)
    if selection.bands is not None:
        pixels = np.atleast_3d(page.pixels)
        _validate_indices(selection.bands, pixels.shape[2])
        planes = [pixels[..., band] for band in selection.bands]
    elif len(pages) > 1:
        planes = [np.atleast_3d(page.pixels)[..., 0] for page in pages]
    else:
        return page
    pixels = planes[0] if len(planes) == 1 else np.stack(planes, axis=2)
    return page._replace(pixels=pixels, indices=None, icc_profile=None)


def _validate_indices(channels: Channels, channel_count: int) -> None:
    validate_integer(
        "For this file, each of channels (--channels)", max(channels), 0, channel_count - 1
    )
