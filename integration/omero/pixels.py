"""A `Slide` that reads raw tiles from OMERO through a pool of RawPixelsStores."""

import contextlib
import logging
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from queue import LifoQueue
from typing import Any, TypeVar

import cv2
import numpy as np
import omero

from grading.arrays import Pixels
from grading.errors import DamagedRegionError, FailedError, RefusedError, SlidegradeError
from grading.readers.colour import estimate_bit_depth, to_rgb
from grading.readers.pyramid import has_corrections, resolve_levels
from grading.readers.sampling import MAX_READ_PX
from grading.slide import Level, Slide
from integration.omero.connection import OmeroConnection, OmeroSession, build_group_context, run_concurrently
from integration.omero.images import OmeroImage

_SAMPLE_TYPES = {"uint8": "u1", "uint16": ">u2"}
# Only decoder errors mark a region as damaged. Any other error, such as a disk failure, fails the slide.
_DECODER_ERROR_PATTERN = re.compile(r"FormatException|CodecException|IIOException")
# The cache lets the report crop a small slide's images from the graded blocks without further requests.
_CACHE_MAX_BYTES = 48 * 2**20
_CACHE_MAX_BLOCKS = 128

_Box = tuple[int, int, int, int]  # x, y, width, height
_T = TypeVar("_T")
_logger = logging.getLogger(__name__)


class _PixelStore:
    """A RawPixelsStore for one thread at a time. It opens lazily, and reopens after an error or a login."""

    def __init__(self, connection: OmeroConnection, image: OmeroImage) -> None:
        self._connection, self._image = connection, image
        self.context = build_group_context(image.group_id)
        self.level: int | None = None
        self._session_and_proxy: tuple[OmeroSession, Any] | None = None

    def run_call(self, call: Callable[[Any], _T]) -> _T:
        def attempt(session: OmeroSession) -> _T:
            try:
                return call(self._get_proxy(session))
            except BaseException:
                self.close()  # its state is unknown
                raise

        return self._connection.read(attempt)

    def close(self) -> None:
        session_and_proxy, self._session_and_proxy, self.level = self._session_and_proxy, None, None
        if session_and_proxy:
            self._connection.release(*session_and_proxy)

    def _get_proxy(self, session: OmeroSession) -> Any:
        if self._session_and_proxy is None or self._session_and_proxy[0] is not session:
            self.close()
            self._session_and_proxy = session, session.factory.createRawPixelsStore(self.context)
            self._session_and_proxy[1].setPixelsId(self._image.pixels_id, False, self.context)
        return self._session_and_proxy[1]


class _BlockCache:
    """A bounded FIFO cache of the channel planes of recently read blocks."""

    def __init__(self) -> None:
        self._blocks: deque[tuple[int, _Box, list[np.ndarray]]] = deque()
        self._byte_count = 0
        self._lock = threading.Lock()

    def add(self, level: int, box: _Box, planes: list[np.ndarray]) -> None:
        with self._lock:
            self._blocks.append((level, box, planes))
            self._byte_count += 3 * planes[0].nbytes
            while self._byte_count > _CACHE_MAX_BYTES or len(self._blocks) > _CACHE_MAX_BLOCKS:
                self._byte_count -= 3 * self._blocks.popleft()[2][0].nbytes

    def find(self, level: int, box: _Box) -> list[np.ndarray] | None:
        with self._lock:
            for cached_level, (left, top, width, height), planes in self._blocks:
                x, y = box[0] - left, box[1] - top
                if cached_level == level and 0 <= x <= width - box[2] and 0 <= y <= height - box[3]:
                    return [plane[y : y + box[3], x : x + box[2]] for plane in planes]
        return None


class OmeroSlide(Slide):
    """An OMERO image as a thread-safe `Slide`. Raises `RefusedError` unless it is a brightfield RGB scan."""

    def __init__(self, connection: OmeroConnection, image: OmeroImage) -> None:
        _check_gradable(image)
        self._image, self._cache = image, _BlockCache()
        self.spacing, self.read_concurrency = image.spacing, connection.settings.stores
        self._idle_stores: LifoQueue[_PixelStore] = LifoQueue()
        self._close_lock = threading.Lock()
        self._is_closed = False
        first_store, *other_stores = (_PixelStore(connection, image) for _ in range(self.read_concurrency))
        resolutions = first_store.run_call(lambda proxy: proxy.getResolutionDescriptions(first_store.context))
        full_size = (image.width_px, image.height_px)
        sizes = [(size.sizeX, size.sizeY) for size in resolutions] or [full_size]
        self._reported_levels = [Level.from_size(size, full_size) for size in sizes]
        self._idle_stores.put(first_store)
        # Open the rest in the background only now, or each store would request a missing pyramid.
        for store in other_stores:
            threading.Thread(target=self._preopen_store, args=(store,), daemon=True).start()
        try:  # the server reports a padded level with its padding
            levels = resolve_levels(self._reported_levels, self._read_stored)
        except BaseException:
            self.close()
            raise
        self._cache = _BlockCache()  # the sampled blocks would only displace useful ones
        self.has_corrected_levels = has_corrections(self._reported_levels, levels)
        self._stored_indices, self.levels = list(levels), tuple(levels.values())

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        return self._read_stored(self._stored_indices[level], x, y, width, height)

    def _read_stored(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        if max(width, height) <= MAX_READ_PX:
            return self._read_block(level, (x, y, width, height))
        # The server limits the size of a reply.
        pixels = np.empty((height, width, 3), np.uint8)
        for top in range(0, height, MAX_READ_PX):
            for left in range(0, width, MAX_READ_PX):
                block = pixels[top : top + MAX_READ_PX, left : left + MAX_READ_PX]
                block[:] = self._read_block(level, (x + left, y + top, block.shape[1], block.shape[0]))
        return pixels

    def close(self) -> None:
        """Close all stores, after waiting for those in use."""
        with self._close_lock:
            self._is_closed, self._cache = True, _BlockCache()
            stores = [self._idle_stores.get() for _ in range(self.read_concurrency)]
            try:
                run_concurrently(*(store.close for store in stores))
            finally:
                for store in stores:
                    self._idle_stores.put(store)

    def _preopen_store(self, store: _PixelStore) -> None:
        try:
            store.run_call(lambda _: None)
        except SlidegradeError as error:  # a read will try again, and report it
            _logger.debug("Could not open an additional pixel store: %s", error)
        finally:
            self._idle_stores.put(store)

    def _read_block(self, level: int, box: _Box) -> Pixels:
        if (planes := self._cache.find(level, box)) is None:
            planes = self._read_planes(level, box)
            self._cache.add(level, box, planes)
        return to_rgb(cv2.merge(planes), self._bit_depth)

    @cached_property
    def _bit_depth(self) -> int:
        """The measured bit depth. OMERO's significantBits often just repeats the sample size."""
        if self._image.pixel_type == "uint8":
            return 8
        smallest = self._reported_levels[-1]
        width, height = min(smallest.width_px, MAX_READ_PX), min(smallest.height_px, MAX_READ_PX)
        centre_box = (smallest.width_px - width) // 2, (smallest.height_px - height) // 2, width, height
        return estimate_bit_depth([cv2.merge(self._read_planes(len(self._reported_levels) - 1, centre_box))])

    def _read_planes(self, level: int, box: _Box) -> list[np.ndarray]:
        with self._acquire_store() as store:
            buffers = store.run_call(partial(self._fetch_channels, store, level, box))
        sample_type = np.dtype(_SAMPLE_TYPES[self._image.pixel_type])
        planes = (np.frombuffer(buffer, sample_type).reshape(box[3], box[2]) for buffer in buffers)
        return [plane.astype(sample_type.name, copy=False) for plane in planes]  # native byte order

    def _fetch_channels(self, store: _PixelStore, level: int, box: _Box, proxy: Any) -> list[bytes]:
        # The server numbers levels from the smallest, and refuses to set one where there is no pyramid.
        if store.level != level and len(self._reported_levels) > 1:
            proxy.setResolutionLevel(len(self._reported_levels) - 1 - level, store.context)
            store.level = level
        # Read consecutively, so that the region is decoded once. Not concurrently: a store has one buffer.
        z_index = self._image.plane_count // 2
        try:
            return [proxy.getTile(z_index, channel, 0, *box, store.context) for channel in range(3)]
        except omero.InternalException as error:
            if not _DECODER_ERROR_PATTERN.search(f"{error.message} {error.serverStackTrace}"):
                raise
            raise DamagedRegionError(f"OMERO cannot decode the image at {box[:2]} of level {level}") from None

    @contextlib.contextmanager
    def _acquire_store(self) -> Iterator[_PixelStore]:
        store = self._idle_stores.get()
        try:
            if self._is_closed:
                raise FailedError("The slide is closed")
            yield store
        finally:
            self._idle_stores.put(store)


def _check_gradable(image: OmeroImage) -> None:
    if image.is_photograph:
        raise RefusedError("This is the scanner's photograph of the label or the glass, not a scan")
    if image.channel_count != 3 or image.pixel_type not in _SAMPLE_TYPES:
        raise RefusedError(
            f"Not a brightfield RGB image: it has {image.channel_count} channel(s) of {image.pixel_type}"
        )
    if image.time_point_count > 1:
        raise RefusedError(f"Not a slide: it has {image.time_point_count} time points")
