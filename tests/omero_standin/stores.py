"""Pixel and file stores, modelled on RawPixelsBean, RawFileBean and omero-romio's buffers."""

import hashlib
import threading
import time

import Ice
import numpy as np
import omero
import omero.api
from omero.rtypes import rint, rlong, rstring

from tests.omero_standin.dispatch import build_server_error
from tests.omero_standin.loading import Loader
from tests.omero_standin.saving import get_enumeration

_MAX_REPLY_BYTES = 64 * 2**20


def get_visible_row(call, kind, row_id):
    row = call.db.get(kind, row_id)
    if row is None:
        raise build_server_error(
            omero.ValidationException, f"No row with the given identifier exists: {kind}#{row_id}"
        )
    if not call.access.can_see(row):
        raise build_server_error(omero.SecurityViolation, f"Cannot read {kind}:{row_id}")
    return row


class ArrayPixels:
    """Levels held in memory, largest first, each as (rows, columns, channels)."""

    open_error = None  # raised by setPixelsId, such as a MissingPyramidException
    damaged_point = None  # (x, y) in any level at which decoding fails

    def __init__(self, *levels):
        self.levels = levels
        self.sizes = [(level.shape[1], level.shape[0]) for level in levels]
        self.channels, self.dtype = levels[0].shape[2], levels[0].dtype

    def read(self, level, x, y, width, height):
        return self.levels[level][y : y + height, x : x + width]


class SlidePixels:
    """Pixels from an open `Slide`, as a substitute for Bio-Formats."""

    open_error = damaged_point = None
    channels, dtype = 3, np.dtype(np.uint8)

    def __init__(self, slide):
        self.read = slide.read
        self.sizes = [(level.width_px, level.height_px) for level in slide.levels]


def insert_image(db, owner, group, name, source, **pixel_fields):
    image = db.insert("Image", owner, group, name=rstring(name))
    sizes = zip("XYZCT", (*source.sizes[0], 1, source.channels, 1), strict=True)
    pixels = db.insert(
        "Pixels",
        owner,
        group,
        image=image,
        pixelsType=get_enumeration(db, "PixelsType", source.dtype.name),
        significantBits=rint(source.dtype.itemsize * 8),
        sha1=rstring("Pending..."),
        **{f"size{axis}": rint(size) for axis, size in sizes},
    )
    db.write(pixels, pixel_fields)
    db.pixels[pixels.id] = source
    return image


class PixelsService:
    def createImage(self, call, width, height, size_z, size_t, channels, pixels_type, name, description):
        dtype = call.db.get("PixelsType", pixels_type.id.val).value("value")
        source = ArrayPixels(np.zeros((height, width, len(channels)), dtype))
        return rlong(insert_image(call.db, call.access.user, call.access.group, name, source).id)


class Stateful:
    def close(self, call):
        call.server.release(call.current.id)


class PixelStore(Stateful):
    def __init__(self):
        self._source = self._decoded_region = None
        self._level = 0
        self._buffer_lock = threading.Lock()

    def setPixelsId(self, call, pixels_id, bypass_original_file):
        self._pixels = get_visible_row(call, "Pixels", pixels_id)
        source = call.db.pixels[pixels_id]
        if source.open_error:
            raise source.open_error
        self._source, self._level, self._decoded_region = source, 0, None

    def getResolutionLevels(self, call):
        return len(self._source.sizes)

    def getResolutionDescriptions(self, call):
        return [omero.api.ResolutionDescription(*size) for size in self._source.sizes]

    def setResolutionLevel(self, call, number):
        if len(self._source.sizes) == 1:
            raise build_server_error(
                omero.InternalException, "Cannot set resolution levels on a ROMIO pixel buffer."
            )
        self._level = abs(number - (len(self._source.sizes) - 1))

    def getTileSize(self, call):
        return [256, 256]

    def getTile(self, call, z, channel, t, x, y, width, height):
        # The server serves all calls from one buffer, which a concurrent call would overwrite.
        if not self._buffer_lock.acquire(blocking=False):
            raise build_server_error(omero.InternalException, "Hibernate session is not re-entrant.")
        try:
            time.sleep(0)
            tile = self._decode(call, x, y, width, height)[..., channel]
            return tile.astype(tile.dtype.newbyteorder(">"), copy=False).tobytes()
        finally:
            self._buffer_lock.release()

    def _decode(self, call, x, y, width, height):
        """Return a region. Like Bio-Formats' ChannelSeparator, cache the last one for its other channels."""
        source, request = self._source, (self._level, x, y, width, height)
        if source is None or not call.access.can_see(self._pixels):
            raise build_server_error(
                omero.ApiUsageException, "This RawPixelsStore has not been properly initialized."
            )
        limit_x, limit_y = source.sizes[self._level]
        if min(x, y) < 0 or min(width, height) < 1 or x + width > limit_x or y + height > limit_y:
            raise build_server_error(
                omero.InternalException, "loci.formats.FormatException: Invalid tile size"
            )
        if width * height * source.dtype.itemsize > _MAX_REPLY_BYTES:
            raise Ice.MemoryLimitException()
        if (
            source.damaged_point
            and 0 <= source.damaged_point[0] - x < width
            and 0 <= source.damaged_point[1] - y < height
        ):
            raise build_server_error(
                omero.InternalException, "loci.formats.FormatException: Could not decompress"
            )
        if self._decoded_region is None or self._decoded_region[0] != request:
            self._decoded_region = request, source.read(*request)
        return self._decoded_region[1]

    def setPlane(self, call, content, z, channel, t):
        plane = self._source.levels[0][..., channel]
        plane[:] = np.frombuffer(content, plane.dtype.newbyteorder(">")).reshape(plane.shape)

    def save(self, call):
        digest = hashlib.sha1(self._source.levels[0].tobytes()).hexdigest()
        call.db.write(self._pixels, {"sha1": rstring(digest)})
        return Loader(call.access).load(self._pixels)


class FileStore(Stateful):
    _is_modified = False

    def setFileId(self, call, file_id):
        self._file = get_visible_row(call, "OriginalFile", file_id)
        self._content = call.db.files.setdefault(file_id, bytearray())
        self._is_writable = call.access.group is not None and call.access.can_edit(self._file)

    def size(self, call):
        return len(self._content)

    def read(self, call, position, count):
        return bytes(self._content[position : position + count])

    def truncate(self, call, length):
        del self._content[length:]
        return True

    def write(self, call, content, position, count):
        if not self._is_writable:
            raise build_server_error(omero.SecurityViolation, "File not writeable!")
        self._content[position : position + count] = content[:count]
        self._is_modified = True

    def save(self, call):
        if not self._is_modified:
            return None
        get_visible_row(call, "OriginalFile", self._file.id)
        fields = {"size": rlong(len(self._content))}
        if self._file.fields.get("hasher"):
            fields["hash"] = rstring(hashlib.sha1(self._content).hexdigest())
        call.db.write(self._file, fields)
        self._is_modified = False
        return Loader(call.access).load(self._file)

    def close(self, call):
        try:
            self.save(call)
        finally:
            super().close(call)
