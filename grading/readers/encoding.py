"""Thumbnails and image encoding for the HTML reports."""

import base64

import cv2

from grading.arrays import Pixels
from grading.readers.sampling import resize


def make_thumbnail(pixels: Pixels, max_side_px: int) -> Pixels:
    """Return `pixels` downscaled so that no side exceeds `max_side_px`."""
    scale = min(1.0, max_side_px / max(pixels.shape[:2]))
    return resize(pixels, (max(1, round(pixels.shape[1] * scale)), max(1, round(pixels.shape[0] * scale))))


def encode_jpeg(pixels: Pixels, max_side_px: int) -> bytes:
    """Return a JPEG of `pixels`, downscaled so that no side exceeds `max_side_px`."""
    bgr = cv2.cvtColor(make_thumbnail(pixels, max_side_px), cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()


def encode_data_uri(content: bytes, image_format: str) -> str:
    """Return a base64 data URI of the media type `image/{image_format}`."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
