"""Opens a TIFF file and verifies that it is complete."""

import struct
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path

import numpy as np
import tifffile

from grading.errors import FailedError, RefusedError, SlidegradeError
from grading.readers.read_errors import (
    MAX_METADATA_BYTES,
    MAX_PAGE_COUNT,
    MAX_SEGMENT_COUNT,
    make_truncation_error,
)

Page = tifffile.TiffPage

# BitsPerSample, ColorMap, JPEGTables, and the offsets and byte counts of strips and tiles.
_REQUIRED_TAGS = {258, 320, 347, 273, 279, 324, 325}
_METADATA_TAGS = {270, 282, 283, 330}  # ImageDescription, XResolution, YResolution, SubIFDs
_MAX_ALIGNMENT_BYTES = 16
_MAX_TAG_COUNT = 4096  # tifffile's limit
_LEADING_TAGS = {254, 255, 256}  # NewSubfileType, SubfileType, ImageWidth; tags are sorted by code
_INTEGER_TYPES = {3, 4, 16}  # SHORT, LONG, LONG8
_ZERO_TAIL_BYTES = 65536
_OFFSET_TYPES = {4, 13, 16, 18}  # LONG, IFD, LONG8, IFD8


@contextmanager
def convert_truncation_errors(path: Path) -> Iterator[None]:
    """Convert parse errors to FailedError. tifffile raises many exception types for a truncated IFD."""
    try:
        yield
    except (SlidegradeError, PermissionError, FileNotFoundError):
        raise
    except Exception as error:
        raise make_truncation_error(path, error) from error


@contextmanager
def convert_structure_errors(path: Path) -> Iterator[None]:
    """Convert parse errors to RefusedError. `TiffFile` detects truncation, so these would recur on a retry."""
    try:
        yield
    except (SlidegradeError, OSError, MemoryError):
        raise
    except Exception as error:
        raise RefusedError(f"{path.name} is complete, but its TIFF tags are not valid ({error!r})") from error


class TiffFile:
    """The pages of a TIFF, with thread-safe reads. Raises FailedError if the file is incomplete."""

    def __init__(self, path: Path, resources: ExitStack) -> None:
        self.path = path
        self._lock = threading.Lock()
        with convert_truncation_errors(path):
            self._read_pages(resources)

    def _read_pages(self, resources: ExitStack) -> None:
        path = self.path
        # With these flags set, tifffile would skip or synthesise pages.
        self._tiff = resources.enter_context(tifffile.TiffFile(path, is_lsm=False, is_scanimage=False))
        self.pages: list[Page] = []
        with suppress(tifffile.TiffFileError):  # the last page's offset to the next one is checked below
            self.pages.extend(page.aspage() for page in islice(self._tiff.pages, MAX_PAGE_COUNT + 1))
        if len(self.pages) > MAX_PAGE_COUNT:
            raise RefusedError(f"{path.name} has more than {MAX_PAGE_COUNT:,} pages")
        if not self.pages:
            raise make_truncation_error(path, "a page is missing")
        next_offset = self._read_ifd(self.pages[-1])[1]
        self._subifds = {page.offset: self._read_subifds(page) for page in self.pages}
        ifds = [ifd for page in self.pages for ifd in (page, *self.get_subifds(page))]
        self._check_pixel_data(ifds)
        if next_offset not in (0, *(page.offset for page in self.pages)):
            if self._is_missing(next_offset, ifds):
                raise make_truncation_error(path, "a page is missing")
            raise RefusedError(f"{path.name} has an invalid offset ({next_offset:,}) to its next page")
        # A reduced level is optional, so a SubIFD offset that truncation cannot explain is ignored.
        max_offset = self._tiff.filehandle.size + sum(page.nbytes for page in self.pages)
        offsets = {offset for page in self.pages for offset in self._get_subifd_offsets(page)}
        for offset in offsets - {ifd.offset for ifd in ifds}:
            if offset <= max_offset and self._is_missing(offset, ifds):
                raise make_truncation_error(path, "a level is missing")

    def get_subifds(self, page: Page) -> list[Page]:
        """Return the reduced-resolution SubIFDs of `page`, as OME-TIFF stores them."""
        return self._subifds[page.offset]

    def read_bytes(self, offset: int, byte_count: int) -> bytes:
        """Return exactly `byte_count` bytes from `offset`, or raise FailedError."""
        try:
            with self._lock:
                self._tiff.filehandle.seek(offset)
                data = self._tiff.filehandle.read(byte_count)
        except OSError as error:
            raise FailedError(f"{self.path} cannot be read: {error.strerror}") from error
        if len(data) < byte_count:
            raise make_truncation_error(self.path, f"it ends before byte {offset + byte_count:,}")
        return data

    def _read_subifds(self, page: Page) -> list[Page]:
        reduced_pages = []
        for index, offset in enumerate(self._get_subifd_offsets(page)):
            if self._has_ifd(offset):
                self._tiff.filehandle.seek(offset)
                reduced_pages.append(Page(self._tiff, (page.index, index)))
        return reduced_pages

    @staticmethod
    def _get_subifd_offsets(page: Page) -> tuple[int, ...]:
        has_offsets = 330 in page.tags and page.tags[330].dtype in _OFFSET_TYPES
        return (page.subifds or ())[:MAX_PAGE_COUNT] if has_offsets else ()

    def _has_ifd(self, offset: int) -> bool:
        """Return whether the bytes at `offset` start with a plausible tag count and tag."""
        tiff_format = self._tiff.tiff
        if not 0 < offset <= self._tiff.filehandle.size - tiff_format.tagnosize - tiff_format.tagsize:
            return False
        header_format = f"{tiff_format.tagnoformat}HH"
        tag_count, code, data_type = struct.unpack(
            header_format, self.read_bytes(offset, tiff_format.tagnosize + 4)
        )
        return 0 < tag_count <= _MAX_TAG_COUNT and code in _LEADING_TAGS and data_type in _INTEGER_TYPES

    def _is_missing(self, offset: int, ifds: list[Page]) -> bool:
        """Return whether an incomplete copy explains why the IFD at `offset` is not among `ifds`."""
        file_size = self._tiff.filehandle.size
        ends = [tag.valueoffset + tag.valuebytecount for ifd in ifds for tag in ifd.tags.values()]
        ends += (int(np.add(ifd.dataoffsets, ifd.databytecounts).max()) for ifd in ifds)
        if offset > file_size + _MAX_ALIGNMENT_BYTES and max(ends) == file_size:
            return False
        header_end = offset + self._tiff.tiff.tagnosize + self._tiff.tiff.tagsize
        if offset <= 0 or header_end >= file_size or self._has_ifd(offset):
            return offset > 0 or max(ends) < file_size  # a writer sets 0 until it has written the level
        tail_bytes = min(file_size - header_end, _ZERO_TAIL_BYTES)
        return not any(self.read_bytes(file_size - tail_bytes, tail_bytes))

    def _read_ifd(self, page: Page) -> tuple[bytes, int]:
        """Return the raw tag entries of `page`, and the offset of the next page."""
        tiff_format, start = self._tiff.tiff, page.offset + self._tiff.tiff.tagnosize
        (tag_count,) = struct.unpack(
            tiff_format.tagnoformat, self.read_bytes(page.offset, tiff_format.tagnosize)
        )
        entries = self.read_bytes(start, tag_count * tiff_format.tagsize)
        next_offset_bytes = self.read_bytes(start + len(entries), tiff_format.offsetsize)
        return entries, struct.unpack(tiff_format.offsetformat, next_offset_bytes)[0]

    def _check_tags(self, page: Page) -> None:
        """Detect truncated tag values, such as trailing OME-XML. tifffile silently drops those tags."""
        tiff_format, entries = self._tiff.tiff, self._read_ifd(page)[0]
        missing_codes, is_truncated = set(), False
        for code, data_type, value_count, value in struct.iter_unpack(tiff_format.tagheaderformat, entries):
            if code not in page.tags:
                missing_codes.add(code)
                # Truncation ends the file in or just before a value. Other unreadable tags were written invalid.
                (offset,) = struct.unpack(tiff_format.offsetformat, value)
                is_truncated |= (
                    data_type in tifffile.TIFF.DATA_FORMATS
                    and value_count <= MAX_METADATA_BYTES
                    and page.offset < offset <= self._tiff.filehandle.size + _MAX_ALIGNMENT_BYTES
                )
        for code in sorted(missing_codes & (_REQUIRED_TAGS | (_METADATA_TAGS if is_truncated else set()))):
            raise make_truncation_error(self.path, f"its {tifffile.TIFF.TAGS[code]} is missing")

    def _check_pixel_data(self, pages: list[Page]) -> None:
        last_end = 0
        for page in pages:
            self._check_tags(page)
            if len(page.dataoffsets) > MAX_SEGMENT_COUNT:
                raise RefusedError(f"{self.path.name} has more than {MAX_SEGMENT_COUNT:,} tiles in one level")
            offsets, byte_counts = np.array(page.dataoffsets), np.array(page.databytecounts)
            if byte_counts.shape != offsets.shape or {byte_counts.dtype.kind, offsets.dtype.kind} != {"i"}:
                raise make_truncation_error(self.path, "its tile offsets or byte counts are missing")
            end = int((offsets + byte_counts)[byte_counts > 0].max(initial=0))
            if end > self._tiff.filehandle.size:
                raise make_truncation_error(self.path, "its pixel data is incomplete")
            if page.compression != tifffile.COMPRESSION.NONE:
                last_end = max(last_end, end)
        # Windows and download tools preallocate a copy, so an incomplete one ends in zeros.
        tail_bytes = min(self._tiff.filehandle.size // 4, _ZERO_TAIL_BYTES)
        if last_end == self._tiff.filehandle.size and not any(
            self.read_bytes(last_end - tail_bytes, tail_bytes)
        ):
            raise make_truncation_error(self.path, "it ends in zeros")
