"""A PNG, JPEG or JPEG 2000 image as a slide."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import simplejpeg
from imagecodecs import jpeg2k_decode, png_decode
from PIL.ImageFile import ImageFile
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from grading.arrays import Pixels
from grading.errors import RefusedError
from grading.readers.colour import estimate_bit_depth, to_rgb
from grading.readers.plugin import Request
from grading.readers.read_errors import (
    check_size,
    make_channel_count_error,
    make_series_error,
    make_truncation_error,
)
from grading.readers.units import convert_resolution
from grading.slide import Level, Slide

_PNG_DEPTH_OFFSET = 24
_CODECS: dict[str, tuple[type[ImageFile], Callable[[bytes], np.ndarray]]] = {
    "png": (PngImageFile, png_decode),
    "jpeg": (JpegImageFile, simplejpeg.decode_jpeg),
    "jp2": (Jpeg2KImageFile, jpeg2k_decode),
}


class ImageSlide(Slide):
    """A slide with one level, which is decoded into memory when it is opened."""

    def __init__(self, path: Path, request: Request, image_format: str) -> None:
        read_header, decode = _CODECS[image_format]
        if request.series:
            raise make_series_error(path, request.series)
        with path.open("rb") as file:
            try:
                header = read_header(file)
                if header.mode == "CMYK":
                    raise RefusedError(f"{path.name} is not stored as RGB but as CMYK. Save it as RGB.")
                if header.mode not in ("RGB", "RGBA", "P"):
                    raise make_channel_count_error(path, 1)
                file.seek(_PNG_DEPTH_OFFSET)
                sample_bytes = 2 if image_format == "png" and file.read(1) == b"\x10" else 1
                channel_count = 4 if header.has_transparency_data else 3
                check_size(path, *header.size, header.width * header.height * channel_count * sample_bytes)
                file.seek(0)
                self._samples: np.ndarray = decode(file.read())
            except (OSError, SyntaxError, ValueError, RuntimeError) as error:
                raise make_truncation_error(path, error) from error
        self._bits = estimate_bit_depth([self._samples]) if self._samples.itemsize == 2 else 8
        self.levels = (Level(*header.size),)
        x_dpi, y_dpi = header.info.get("dpi", (0, 0))
        self.spacing = convert_resolution(float(x_dpi), float(y_dpi), "in")

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        return to_rgb(self._samples[y : y + height, x : x + width].copy(), self._bits)

    def close(self) -> None:
        self._samples = self._samples[:0].copy()
