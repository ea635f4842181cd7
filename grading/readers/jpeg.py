"""Decodes the JPEG tiles of a TIFF, at full size or at 1/2, 1/4 or 1/8 scale."""

import simplejpeg

from grading.arrays import Pixels

_START_OF_IMAGE = b"\xff\xd8"
# Aperio stores RGB without declaring the colour space. This Adobe APP14 segment declares it.
_ADOBE_RGB_SEGMENT = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


def decode_tile(
    data: bytes, tables: bytes | None, is_rgb: bool, reduction: int, max_size_px: tuple[int, int]
) -> Pixels:
    """Decode the tile `data`, downscaled by `reduction`. `tables` is the JPEGTables tag of the TIFF.

    Raises ValueError if the image exceeds `max_size_px` or is corrupt. libjpeg alone would fill it with grey.
    """
    if not data.startswith(_START_OF_IMAGE):
        raise ValueError("the JPEG start-of-image marker is missing")
    body = (tables[2:-2] if tables else b"") + data[2:]
    height, width, _, subsampling = simplejpeg.decode_jpeg_header(_START_OF_IMAGE + body)
    if width > max_size_px[0] or height > max_size_px[1]:
        raise ValueError(f"the JPEG size {(width, height)} exceeds the tile size {max_size_px}")
    # Chroma subsampling implies YCbCr, regardless of the TIFF's photometric tag.
    prefix = _START_OF_IMAGE + _ADOBE_RGB_SEGMENT if is_rgb and subsampling == "444" else _START_OF_IMAGE
    pixels: Pixels = simplejpeg.decode_jpeg(
        prefix + body, min_width=-(-width // reduction), min_height=-(-height // reduction)
    )
    return pixels
