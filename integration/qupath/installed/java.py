"""Calls into QuPath 0.3 to 0.7. Only the worker imports this module, and it writes no file."""

import itertools
import json
from typing import Any

from paquo._config import settings, to_kwargs
from paquo.jpype_backend import JClass, find_qupath, start_jvm

from integration.qupath.installed.pipe import Fields, Operations

_SERVERS = "qupath.lib.images.servers."


class QuPath:
    """Starts the JVM. `operations` holds the requests that the worker serves."""

    def __init__(self) -> None:
        try:
            installation = find_qupath(**to_kwargs(settings))
        except (ValueError, FileNotFoundError) as error:
            raise LookupError(f"paquo says: {error}") from error
        installation.jvm_options.append("-Djava.awt.headless=true")
        # `paquo.java` would do this too, but also loads classes of the desktop program.
        self._version = start_jvm(finder=lambda **_: installation)
        JClass(_SERVERS + "ImageServers")  # registers the builder types with Gson
        self._gson = JClass("qupath.lib.io.GsonTools").getInstance()
        self._servers: dict[int, Any] = {}
        self._handles = itertools.count()
        self.operations: Operations = {
            "version": self._get_version,
            "open": self._open_server,
            "tile": self._read_tile,
            "close": self._close_server,
            "objects": self._read_objects,
        }

    def _get_version(self) -> tuple[Fields, bytes]:
        return {"version": str(self._version)}, b""

    def _open_server(self, builder: Fields) -> tuple[Fields, bytes]:
        builder_class = JClass(_SERVERS + "ImageServerBuilder$ServerBuilder")
        server = self._gson.fromJson(json.dumps(builder), builder_class.class_).build()
        metadata = json.loads(str(self._gson.toJson(server.getMetadata())))
        self._servers[handle := next(self._handles)] = server
        return {"handle": handle, "metadata": metadata}, b""

    def _read_tile(self, handle: int, level: int, box: list[int]) -> tuple[Fields, bytes]:
        """Return ARGB pixels as native-endian integers. `box` is in the pixels of `level`."""
        server = self._servers[handle]
        downsample, (x, y, width, height) = float(server.getDownsampleForResolution(level)), box
        # Halves round up, as in Java, so that the request is exactly one of QuPath's tiles.
        left, top, right, bottom = (int(side * downsample + 0.5) for side in (x, y, x + width, y + height))
        request = JClass("qupath.lib.regions.RegionRequest").createInstance(
            server.getPath(), downsample, left, top, right - left, bottom - top
        )
        read = server.readRegion if hasattr(server, "readRegion") else server.readBufferedImage  # 0.3
        if (image := read(request)) is None:
            return {}, b""
        width, height = int(image.getWidth()), int(image.getHeight())
        pixels = image.getRGB(0, 0, width, height, None, 0, width)
        return {"width": width, "height": height}, memoryview(pixels).tobytes()

    def _close_server(self, handle: int) -> tuple[Fields, bytes]:
        self._servers.pop(handle).close()
        return {}, b""

    def _read_objects(self, path: str) -> tuple[Fields, bytes]:
        """Summarise the hierarchy of the data file at `path`, opened as in QuPath but with a blank image server."""
        image = JClass("java.awt.image.BufferedImage")
        blank = JClass(_SERVERS + "WrappedBufferedImageServer")("blank", image(1, 1, image.TYPE_INT_RGB))
        file = JClass("java.io.File")(path)
        data = JClass("qupath.lib.io.PathIO").readImageData(file, None, blank, image.class_)
        if data is None:
            raise OSError("PathIO.readImageData returned no image data")
        hierarchy = data.getHierarchy()
        return {
            "objects": int(hierarchy.nObjects()),
            "cells": int(hierarchy.getCellObjects().size()),
            "tiles": int(hierarchy.getTileObjects().size()),
            "annotations": [_describe_annotation(item) for item in hierarchy.getAnnotationObjects()],
            "properties": [str(key) for key in data.getProperties().keySet()],
        }, b""


def _describe_annotation(item: Any) -> Fields:
    geometry = item.getROI().getGeometry()
    box = geometry.getEnvelopeInternal()
    name, path_class = item.getName(), item.getPathClass()
    return {
        "name": None if name is None else str(name),
        "class": None if path_class is None else str(path_class.toString()),
        "children": int(item.nChildObjects()),
        "bounds": [float(side) for side in (box.getMinX(), box.getMinY(), box.getMaxX(), box.getMaxY())],
        "area": float(geometry.getArea()),
    }
