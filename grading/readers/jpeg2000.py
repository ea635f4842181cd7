"""Decodes the JPEG 2000 tiles of a TIFF, skipping the finest wavelet levels for a reduced resolution.

imagecodecs has no such option, so the header is rewritten to describe the smaller image that the first
packets of the codestream encode. The markers are defined in ITU-T T.800, annex A.
"""

import struct

import cv2
import imagecodecs
import numpy as np

from grading.arrays import Pixels
from grading.readers.colour import convert_ycbcr_to_rgb
from grading.readers.sampling import resize

_START_OF_CODESTREAM = b"\xff\x4f"
_SIZE, _CODING, _QUANTISATION, _FIRST_TILE = b"\xff\x51", b"\xff\x52", b"\xff\x5c", b"\xff\x90"
_COMMENT, _BIO_FORMATS_ENCODER = b"\xff\x64", b"JJ2000"
_SUPPORTED_MARKERS = {_SIZE, _CODING, _QUANTISATION, _COMMENT, b"\xff\x55"}  # the last is TLM
_LOSSLESS_WAVELET = 1
# The low-pass band of that wavelet is sharper than the area average that networks are trained on.
_SMOOTHING_KERNEL = np.array([-0.07, 0.85, 0.22], np.float32)
_YCBCR_COLOUR_BOX = b"colr\x01\x00\x00\x00\x00\x00\x12"


def decode_tile(data: bytes, is_ycbcr: bool, reduction: int, max_size_px: tuple[int, int]) -> Pixels:
    """Decode the tile `data`, downscaled by `reduction`. Raises ValueError if it exceeds `max_size_px`."""
    start = data.index(_START_OF_CODESTREAM + _SIZE)  # some writers wrap each tile in JP2 boxes
    segments, packets = _split_header(data[start:])
    header = dict(segments)
    width, height = struct.unpack_from(">II", header[_SIZE], 2)
    if width > max_size_px[0] or height > max_size_px[1]:
        raise ValueError(f"the JPEG 2000 size {(width, height)} exceeds the tile size {max_size_px}")
    if is_reduced := reduction > 1 and _can_reduce(header, reduction):
        segments = [(marker, _reduce_segment(marker, body, reduction)) for marker, body in segments]
    header_bytes = b"".join(marker + struct.pack(">H", len(body) + 2) + body for marker, body in segments)
    pixels = np.asarray(imagecodecs.jpeg2k_decode(_START_OF_CODESTREAM + header_bytes + packets), np.uint8)
    if is_reduced and header[_CODING][9] == _LOSSLESS_WAVELET:
        pixels = np.asarray(cv2.sepFilter2D(pixels, -1, _SMOOTHING_KERNEL, _SMOOTHING_KERNEL), np.uint8)
    # The decoder has already converted to RGB if the stream has chroma subsampling or a component transform.
    is_rgb = header[_SIZE][40:42] != b"\x01\x01" or header[_CODING][4]
    # Bio-Formats uses Aperio's YCbCr compression code for RGB samples.
    is_ycbcr = is_ycbcr and _BIO_FORMATS_ENCODER not in header.get(_COMMENT, b"")
    if not is_rgb and (is_ycbcr or _YCBCR_COLOUR_BOX in data[:start]):
        pixels = convert_ycbcr_to_rgb(pixels)
    return resize(pixels, (-(-width // reduction), -(-height // reduction)))


def _split_header(stream: bytes) -> tuple[list[tuple[bytes, bytes]], bytes]:
    """Return the (marker, body) segments of the main header, and the rest of `stream`."""
    segments, position = [], len(_START_OF_CODESTREAM)
    while (marker := stream[position : position + 2]) != _FIRST_TILE:
        end = position + 2 + struct.unpack_from(">H", stream, position + 2)[0]
        segments.append((marker, stream[position + 4 : end]))
        position = end
    return segments, stream[position:]


def _can_reduce(header: dict[bytes, bytes], reduction: int) -> bool:
    """Return whether the first packets of the codestream encode the image at 1/`reduction` scale."""
    width, height, left, top, tile_width, tile_height = struct.unpack_from(">6I", header[_SIZE], 2)
    progression_order, layer_count, _, level_count = struct.unpack_from(">BHBB", header[_CODING], 1)
    is_resolution_progressive = progression_order in (1, 2) or (progression_order == 0 and layer_count == 1)
    is_one_tile = left == top == 0 and tile_width >= width and tile_height >= height
    return (
        header.keys() <= _SUPPORTED_MARKERS
        and is_resolution_progressive
        and is_one_tile
        and 2**level_count >= reduction
    )


def _reduce_segment(marker: bytes, body: bytes, reduction: int) -> bytes:
    """Return the segment `body`, rewritten for the image at 1/`reduction` scale."""
    dropped_level_count = reduction.bit_length() - 1
    if marker == _SIZE:
        sizes = (-(-size // reduction) for size in struct.unpack_from(">6I", body, 2))
        return body[:2] + struct.pack(">6I", *sizes) + body[26:]
    if marker == _CODING:
        precinct_bytes = dropped_level_count if body[0] & 1 else 0
        return body[:5] + bytes([body[5] - dropped_level_count]) + body[6 : len(body) - precinct_bytes]
    if marker == _QUANTISATION:
        bytes_per_band = (1, 0, 2)[body[0] & 3]
        return body[: len(body) - 3 * dropped_level_count * bytes_per_band]
    return body
