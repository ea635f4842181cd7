"""Decides whether two results are of the same scan, although the file's bytes may differ."""

import cv2
import numpy as np

from grading.arrays import Booleans, Pixels
from integration.record import RunRecord, pack_bytes, unpack_bytes
from integration.repository import get_pixel_hash

_THUMBNAIL_PX = 32
# In 8-bit levels. They allow for recompression, and for an overview from another pyramid level.
_MAX_DIFFERENCE, _MAX_MEAN_DIFFERENCE = 16, 2
_MIN_MASK_IOU = 0.8


def encode_thumbnail(overview: Pixels) -> str:
    return pack_bytes(cv2.resize(overview, (_THUMBNAIL_PX,) * 2, interpolation=cv2.INTER_AREA).tobytes())


def are_thumbnails_similar(first: str, second: str) -> bool:
    levels = [np.frombuffer(unpack_bytes(thumbnail), np.uint8) for thumbnail in (first, second)]
    difference = np.abs(levels[0].astype(int) - levels[1])
    return bool(difference.max() <= _MAX_DIFFERENCE and difference.mean() <= _MAX_MEAN_DIFFERENCE)


def is_same_scan(first: RunRecord, second: RunRecord) -> bool:
    """Return True also after a header edit, a recompression or a corrected pixel size."""
    old, new = first.origin, second.origin
    if get_pixel_hash(old.fingerprint) == get_pixel_hash(new.fingerprint):
        return True
    if (old.grid.width_px, old.grid.height_px) != (new.grid.width_px, new.grid.height_px):
        return False
    if old.thumbnail and new.thumbnail:
        return are_thumbnails_similar(old.thumbnail, new.thumbnail)
    # A version 1 record has no thumbnail, so its tile masks are compared.
    old_classification, new_classification = first.decode_classification(), second.decode_classification()
    is_comparable = (old.checksum, old.settings, old.grid) == (new.checksum, new.settings, new.grid)
    return _are_masks_similar(old_classification.area_mm2 > 0, new_classification.area_mm2 > 0) and (
        not is_comparable or _are_masks_similar(old_classification.positive, new_classification.positive)
    )


def _are_masks_similar(first: Booleans, second: Booleans) -> bool:
    resized = (
        cv2.resize(second.astype(np.uint8), first.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT) > 0
    )
    return bool((first & resized).sum() >= _MIN_MASK_IOU * (first | resized).sum())
