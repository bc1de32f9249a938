"""Identification of a file's format by its magic bytes."""

import re
from pathlib import Path

from cenn.errors import CennError

HEADER_SIZE = 352  # NIfTI has the last signature, at offset 344.
RAW_MESSAGE = (
    "Raw camera files are unsupported. Convert it to TIFF or JPEG with a raw developer, such as "
    "darktable or RawTherapee."
)
# These raw formats have the signature of TIFF, and some do not tag their sensor data as such.
TIFF_RAW_SUFFIXES = frozenset(
    {".3fr", ".arw", ".cr2", ".dcr", ".dng", ".erf", ".fff", ".iiq", ".kdc", ".mef", ".mos"}
    | {".nef", ".nrw", ".pef", ".sr2", ".srf", ".srw"}
)
RAW_SIGNATURE = (
    rb"II\*\0....(CR\x02|IIII)|II(R[OS]|U\0|\x1a\0\0\0HEAP)|MMOR|....ftypcrx|FUJIFILM|FOVb|\0MRM"
)

# All keys but the last three are the names of Pillow's plugins.
SIGNATURES = {
    "Jpeg": rb"\xff\xd8\xff(?!\xf7)",
    "Png": rb"\x89PNG",
    "Bmp": rb"BM",
    "Gif": rb"GIF8[79]a",
    "WebP": rb"RIFF....WEBP",
    "Avif": rb"....ftyp(avi[fs]|m[is]f1(....){1,6}avi[fs])",
    "Netpbm": rb"P[1-6fF]\s",
    "HEIF": rb"....ftyp(he[iv][cxms]|m[is]f1)",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
}

# The signature of each format that is not read, and what to convert it to.
UNSUPPORTED_FORMATS = {
    "DICOM": (rb".{128}DICM", "PNG or TIFF, for example with dcm2img"),
    "NIfTI": (rb".{344}n[i+]1\0|....n[i+]2\0", "TIFF, for example with Fiji"),
    "NRRD": (rb"NRRD", "TIFF, for example with Fiji"),
    "MRC": (rb".{208}MAP ", "TIFF, for example with Fiji"),
    "FITS": (rb"SIMPLE  =", "TIFF, for example with Fiji"),
    "Zeiss CZI": (rb"ZISRAWFILE", "OME-TIFF, for example with bfconvert"),
    "Nikon ND2": (rb"\xda\xce\xbe\x0a", "OME-TIFF, for example with bfconvert"),
    "Leica LIF": (rb"\x70\0\0\0....\x2a", "OME-TIFF, for example with bfconvert"),
    "HDF5": (rb"\x89HDF", "TIFF or Zarr"),
    "NetCDF": (rb"CDF[\x01\x02\x05]", "GeoTIFF, for example with gdal_translate"),
    "NumPy": (rb"\x93NUMPY", "TIFF, for example with cenn.write_image"),
    "PDF": (rb"%PDF", "PNG, for example with pdftoppm -png"),
    "PostScript": (rb"%!PS|\xc5\xd0\xd3\xc6", "PNG"),
    "SVG": (rb"(\xef\xbb\xbf)?\s*(<\?xml.*)?<(!DOCTYPE )?svg", "PNG, for example with Inkscape"),
    "DjVu": (rb"AT&TFORM", "TIFF, for example with ddjvu"),
    "Photoshop PSD": (rb"8BPS", "PNG or TIFF"),
    "GIMP XCF": (rb"gimp xcf", "PNG or TIFF"),
    "OpenEXR": (rb"\x76\x2f\x31\x01", "TIFF"),
    "Radiance HDR": (rb"#\?(RADIANCE|RGBE)", "TIFF"),
    "JPEG XL": (rb"\xff\x0a|\0\0\0\x0cJXL ", "PNG, for example with djxl"),
    "JPEG 2000": (rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ", "PNG or TIFF"),
    "JPEG XR": (rb"II\xbc", "PNG or TIFF"),
    "JPEG-LS": (rb"\xff\xd8\xff\xf7", "PNG or TIFF"),
    "DDS": (rb"DDS ", "PNG"),
    "QOI": (rb"qoif", "PNG"),
    "PAM": (rb"P7\s", "PNG"),
    "ICO": (rb"\x00\x00\x01\x00[^\0]\0", "PNG"),
}


def detect_format(path: Path) -> str:
    """Return the key of `SIGNATURES` for the file `path`, or raise `CennError` if it has none."""
    if path.is_fifo():  # Opening a pipe would block indefinitely.
        raise CennError("The path must be a regular file, but is a named pipe.")
    with path.open("rb") as file:
        header = file.read(HEADER_SIZE)

    def matches(signature: bytes) -> bool:
        return re.match(signature, header, re.DOTALL) is not None

    has_raw_suffix = path.suffix.lower() in TIFF_RAW_SUFFIXES
    if matches(RAW_SIGNATURE) or (has_raw_suffix and matches(SIGNATURES["TIFF"])):
        raise CennError(RAW_MESSAGE)
    for name, signature in SIGNATURES.items():
        if matches(signature):
            return name
    for name, (signature, target) in UNSUPPORTED_FORMATS.items():
        if matches(signature):
            raise CennError(f"The {name} format is unsupported. Convert the file to {target}.")
    if not header.strip(b"\0"):
        raise CennError("The file is damaged: it is empty, or its header contains only zeros.")
    raise CennError(
        "The file format is unsupported: expected PNG, JPEG, HEIC, TIFF, BMP, GIF, WebP, AVIF or "
        f"PGM/PPM, but the file starts with {header[:8]!r}. Convert it to one of these formats."
    )
