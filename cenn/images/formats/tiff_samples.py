"""Conversion of TIFF samples to grey or RGB. Pillow does not preserve float or 16-bit colour."""

import re
from dataclasses import dataclass

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffPage

from cenn.errors import CennError
from cenn.images.formats.exif import ORIENTATION_TAG
from cenn.images.formats.page import (
    Page,
    get_bit_depth,
    make_band_error,
    orient_page,
    rescale_to_dtype,
)
from cenn.images.formats.tiff_metadata import read_metadata
from cenn.images.metadata import Metadata
from cenn.images.pixels import (
    Pixels,
    convert_depth,
    from_unit_range,
    get_white_value,
    map_row_bands,
    to_unit_range,
    unpremultiply_alpha,
)
from cenn.typing import Array, Image, IntArray

COLOUR_SAMPLE_COUNTS: dict[int, int] = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.MASK: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.ICCLAB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
JPEG_COMPRESSIONS = (
    COMPRESSION.JPEG,
    COMPRESSION.OJPEG,
    COMPRESSION.JPEG_LOSSY,
    COMPRESSION.ALT_JPEG,
)
DEFAULT_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Encoding:
    """The tags needed to convert a page's samples, or any block of them, to grey or RGB."""

    photometric: PHOTOMETRIC
    bits_per_sample: int
    alpha: EXTRASAMPLE | None
    palette: IntArray | None
    luma_weights: tuple[float, ...]
    reference_black_white: tuple[float, ...]  # The zero and full-scale codes of Y, Cb and Cr.
    orientation: int
    bit_depth: int | None
    nodata: float | None
    metadata: Metadata
    icc_profile: bytes | None
    keeps_bands: bool  # Whether every extra sample is kept as a band of data, alpha included.

    @classmethod
    def from_page(cls, page: TiffPage, keeps_bands: bool) -> Encoding:
        """Read the tags of `page`, and raise `CennError` if its encoding is unsupported."""
        alpha_types = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
        alpha = next(
            (EXTRASAMPLE(value) for value in page.extrasamples[:1] if value in alpha_types), None
        )
        _validate_encoding(page)
        is_grey = COLOUR_SAMPLE_COUNTS[page.photometric] == 1
        if is_grey and page.samplesperpixel > 1 + (alpha is not None) and not keeps_bands:
            raise make_band_error(page.samplesperpixel)
        photometric = PHOTOMETRIC(page.photometric)
        is_interleaved_jpeg = page.compression in JPEG_COMPRESSIONS and page.shaped[0] == 1
        if photometric == PHOTOMETRIC.YCBCR and is_interleaved_jpeg:
            photometric = PHOTOMETRIC.RGB  # The JPEG decoder converts interleaved YCbCr to RGB.
        max_code = 2**page.bitspersample - 1
        default_references = (0, max_code, *((max_code + 1) / 2, max_code) * 2)
        return cls(
            photometric,
            page.bitspersample,
            alpha,
            page.colormap,
            _read_ycbcr_rationals(page, "YCbCrCoefficients") or DEFAULT_LUMA_WEIGHTS,
            _read_ycbcr_rationals(page, "ReferenceBlackWhite") or default_references,
            int(page.tags.valueof(ORIENTATION_TAG, 1)),
            _read_bit_depth(page),
            page.nodata if "GDAL_NODATA" in page.tags else None,
            read_metadata(page),
            page.iccprofile,
            keeps_bands,
        )

    def make_page[T: Pixels](self, pixels: T, indices: IntArray | None = None) -> Page[T]:
        """Apply the orientation and metadata to `pixels`, the decoded NumPy or Dask page."""
        page = Page(pixels, indices, self.bit_depth, self.nodata, self.metadata)
        return orient_page(page._replace(icc_profile=self.icc_profile), self.orientation)

    def decode(self, samples: Array) -> Image:
        """Convert `samples` of shape (H, W, S) to grey or RGB, keeping any alpha."""
        count = COLOUR_SAMPLE_COUNTS[self.photometric]
        colour = self._decode_colour(samples[..., :count])
        if self.keeps_bands and samples.shape[2] > count:
            return np.dstack([colour, self._expand_range(samples[..., count:])])
        if self.alpha is None:
            return colour[..., 0] if colour.shape[2] == 1 else colour
        alpha = self._expand_range(samples[..., count : count + 1])
        pixels = np.concatenate([colour, convert_depth(alpha, colour.dtype)], axis=2)
        return unpremultiply_alpha(pixels) if self.alpha == EXTRASAMPLE.ASSOCALPHA else pixels

    def _decode_colour(self, samples: Array) -> Image:
        if self.photometric == PHOTOMETRIC.PALETTE:
            return self._decode_palette()[samples[..., 0].astype(np.uint16)]
        if self.photometric == PHOTOMETRIC.YCBCR:
            return map_row_bands(self._decode_ycbcr, samples)
        samples = self._expand_range(samples)
        if self.photometric == PHOTOMETRIC.MINISWHITE:
            return get_white_value(samples.dtype) - samples
        if self.photometric == PHOTOMETRIC.SEPARATED:
            return map_row_bands(_decode_cmyk, samples)
        if self.photometric in (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB):
            return self._decode_lab(samples)
        return samples

    def _expand_range(self, samples: Array) -> Array:
        if samples.dtype == bool:
            return samples * np.uint8(255)
        if samples.dtype.kind == "u" and self.bits_per_sample < 8 * samples.dtype.itemsize:
            return rescale_to_dtype(samples, 2**self.bits_per_sample - 1, samples.dtype)
        return samples

    def _decode_palette(self) -> NDArray[np.uint8]:
        if self.palette is None:
            raise CennError("The file is damaged or truncated: its ColorMap tag is missing.")
        # Writers scale 8-bit colours by 256, by 257 or not at all.
        shift = 8 if self.palette.max() > 255 else 0
        return (self.palette.T >> shift).astype(np.uint8)

    def _decode_ycbcr(self, samples: Array) -> Image:
        zero, full_scale = np.array(self.reference_black_white, np.float32).reshape(3, 2).T
        luma, cb, cr = np.moveaxis((samples - zero) / (full_scale - zero), 2, 0)
        red_weight, green_weight, blue_weight = self.luma_weights
        red, blue = luma + (1 - red_weight) * cr, luma + (1 - blue_weight) * cb
        green = (luma - red_weight * red - blue_weight * blue) / green_weight
        return from_unit_range(np.dstack([red, green, blue]).clip(0, 1), samples.dtype)

    def _decode_lab(self, samples: Array) -> NDArray[np.uint8]:
        lab = (samples >> (8 * samples.itemsize - 8)).astype(np.uint8, order="C")
        if self.photometric == PHOTOMETRIC.ICCLAB:
            lab[..., 1:] ^= 128  # Converts offset binary to signed bytes.
        image = PIL.Image.frombytes("LAB", lab.shape[1::-1], lab.tobytes())
        return np.asarray(image.convert("RGB"))


def _decode_cmyk(samples: Array) -> Image:
    complement = 1 - to_unit_range(samples)
    return from_unit_range(complement[..., :3] * complement[..., 3:], samples.dtype)


def _validate_encoding(page: TiffPage) -> None:
    def make_error(property_name: str, value: object, remedy: str) -> CennError:
        name = getattr(value, "name", value)
        return CennError(f"The TIFF {property_name} ({name}) is unsupported. Save it {remedy}.")

    count = COLOUR_SAMPLE_COUNTS.get(page.photometric)
    if count is None or page.samplesperpixel < count:
        raise make_error("colour space", page.photometric, "as grey or RGB")
    if page.compression not in TIFF.DECOMPRESSORS:
        raise make_error("compression", page.compression, "with LZW, ZIP or no compression")
    if isinstance(page.bitspersample, tuple):
        name = "RGB" + "".join(map(str, page.bitspersample))
        raise make_error("sample type", name, "with 8 or 16 bits")
    grey_or_rgb = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
    dtype_kinds = "buif" if page.photometric in grey_or_rgb else "bu"
    if page.dtype is None or page.dtype.kind not in dtype_kinds:
        raise make_error("sample type", page.dtype or page.bitspersample, "with 8 or 16 bits")
    if page.imagedepth > 1:
        layout = f"a volume of {page.imagedepth} slices in one page"
        raise make_error("layout", layout, "with one page for each slice")


def _read_ycbcr_rationals(page: TiffPage, tag: str) -> tuple[float, ...]:
    values = page.tags.valueof(tag, ()) if page.photometric == PHOTOMETRIC.YCBCR else ()
    rationals = zip(values[::2], values[1::2], strict=True)
    return tuple(numerator / denominator for numerator, denominator in rationals)


def _read_bit_depth(page: TiffPage) -> int | None:
    """Return the significant bits of `page`, or None if it declares only the default, all bits."""
    if page.dtype is None or page.dtype.kind not in "ui":
        return None
    if page.bitspersample != 8 * page.dtype.itemsize:
        return 8 * page.dtype.itemsize  # `Encoding.decode` expands the samples to the full range.
    first_page = page.parent.pages.first
    pattern = r'SignificantBits="(\d+)"'
    if first_page.is_ome and (match := re.search(pattern, first_page.description)):
        bit_depth = int(match[1])
    elif isinstance(settings := page.tags.valueof("MicroManagerMetadata"), dict):
        bit_depth = int(settings.get("BitDepth", 0))
    else:
        bit_depth = get_bit_depth(int(np.max(page.tags.valueof("MaxSampleValue", 0))))
    return bit_depth if 8 <= bit_depth < page.bitspersample else None
