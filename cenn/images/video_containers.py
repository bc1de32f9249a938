"""Validation of a video file's structure, since FFmpeg skips damaged parts without an error."""

import os
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO
from uuid import UUID

import numpy as np

from cenn.errors import CennError

# Matroska IDs, without their length marker. A Segment contains Clusters, which contain the frames.
SEGMENT_ID, CLUSTER_ID = 0x08538067, 0x0F43B675

ASF_FILE_PROPERTIES_GUID = UUID("8CABDCA1-A947-11CF-8EE4-00C00C205365").bytes_le
ASF_DATA_HEADER_SIZE = 50
ASF_BROADCAST_FLAG = 1  # The header's counts are invalid.
ASF_ERROR_CORRECTION_FLAG = 0x80  # Set in the first byte of every packet of a file, or of none.

AVI_UNKNOWN_SIZE = 0xFFFFFFFF
TRANSPORT_HEADER_OFFSETS = {188: 0, 192: 4, 204: 0}  # By packet size.
TRANSPORT_SYNC_BYTE = 0x47
TRANSPORT_PAYLOAD_FLAG, TRANSPORT_ADAPTATION_FLAG, TRANSPORT_DISCONTINUITY_FLAG = 0x10, 0x20, 0x80


def validate_container(path: Path, format: str, stream_id: int) -> None:
    """Raise `CennError` if `path`, in the FFmpeg `format`, lacks data of the video `stream_id`."""
    finders: dict[str, Callable[[BinaryIO, int], int | None]] = {
        "matroska,webm": _find_matroska_damage,
        "asf": _find_asf_damage,
        "avi": _find_avi_damage,
        "mpegts": partial(_find_transport_stream_damage, stream_id=stream_id),
    }
    if find_damage := finders.get(format):
        with path.open("rb") as file:
            offset = find_damage(file, path.stat().st_size)
        if offset is not None:
            raise CennError(f"The file is damaged or truncated at byte {offset:,}.")


def _find_matroska_damage(file: BinaryIO, file_size: int) -> int | None:
    """Return the offset of the first element that is invalid or exceeds the segment, or None."""
    end = file_size
    while (offset := file.tell()) < end:
        element_id, size = _read_ebml_integer(file), _read_ebml_integer(file)
        if element_id is None or size is None or file.tell() + size > end:
            return offset if element_id != SEGMENT_ID else file_size
        if element_id == SEGMENT_ID and size:
            end = file.tell() + size
        if element_id not in (SEGMENT_ID, CLUSTER_ID):
            file.seek(size, os.SEEK_CUR)
    return None


def _read_ebml_integer(file: BinaryIO) -> int | None:
    """Read a variable-length integer. Return None if it is invalid, or 0 if it means "unknown"."""
    first_byte = int.from_bytes(file.read(1))
    if not first_byte:
        return None
    length = 9 - first_byte.bit_length()
    mask = 2 ** (7 * length) - 1
    value = int.from_bytes(bytes([first_byte]) + file.read(length - 1)) & mask
    return 0 if value == mask else value


def _find_asf_damage(file: BinaryIO, file_size: int) -> int | None:
    """Return the offset of the first data packet that is absent or overwritten, or None."""
    (header_size,) = struct.unpack("<16xQ", file.read(24))
    header = file.read(min(header_size, file_size))
    packet_count, flags, packet_size = struct.unpack_from(
        "<56xQ24xII", header, header.index(ASF_FILE_PROPERTIES_GUID)
    )
    if flags & ASF_BROADCAST_FLAG:
        return None
    start = header_size + ASF_DATA_HEADER_SIZE
    first_flag = None
    for offset in range(start, start + packet_count * packet_size, packet_size):
        file.seek(offset)
        flag = int.from_bytes(file.read(1)) & ASF_ERROR_CORRECTION_FLAG
        if offset + packet_size > file_size or first_flag not in (None, flag):
            return offset
        first_flag = flag
    return None


def _find_avi_damage(file: BinaryIO, file_size: int) -> int | None:
    """Return `file_size` if it is less than the header declares, else None."""
    (size,) = struct.unpack("<4xI", file.read(8))
    return file_size if size != AVI_UNKNOWN_SIZE and 8 + size > file_size else None


def _find_transport_stream_damage(file: BinaryIO, file_size: int, stream_id: int) -> int | None:
    """Return the offset of a packet that is incomplete, invalid or follows a lost one, or None."""
    data = np.memmap(file, mode="r")
    layouts = [
        data.reshape(-1, size)[:, offset : offset + 6]
        for size, offset in TRANSPORT_HEADER_OFFSETS.items()
        if file_size % size == 0
    ]
    if not layouts:
        return file_size
    headers = max(layouts, key=lambda layout: np.mean(layout[:, 0] == TRANSPORT_SYNC_BYTE))
    sync, id_high, id_low, control, adaptation_size, adaptation_flags = np.array(headers).T
    is_damaged = sync != TRANSPORT_SYNC_BYTE
    # A 4-bit counter increases with each packet of a stream, unless it is repeated or reset.
    is_video = (id_high & 0x1F == stream_id >> 8) & (id_low == stream_id & 0xFF)
    indices = np.flatnonzero(is_video & (control & TRANSPORT_PAYLOAD_FLAG > 0))
    has_flags = (control & TRANSPORT_ADAPTATION_FLAG > 0) & (adaptation_size > 0)
    is_reset = has_flags & (adaptation_flags & TRANSPORT_DISCONTINUITY_FLAG > 0)
    is_damaged[indices[1:]] |= (np.diff(control[indices]) % 16 > 1) & ~is_reset[indices[1:]]
    return int(is_damaged.argmax()) * file_size // len(headers) if is_damaged.any() else None
