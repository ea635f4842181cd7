"""The reader for PNG, JPEG and JPEG 2000."""

from pathlib import Path

from grading.readers.plugin import Reader, Request
from grading.slide import Slide

_SIGNATURES = {
    b"\x89PN": "png",
    b"\xff\xd8\xff": "jpeg",
    b"\0\0\0\x0cjP  ": "jp2",
    b"\xff\x4f\xff\x51": "jp2",
}


def _open_image(path: Path, request: Request) -> Slide | None:
    with path.open("rb") as file:
        prefix = file.read(8)
    formats = (
        name for signature, name in _SIGNATURES.items() if signature.startswith(prefix[: len(signature)])
    )
    if (image_format := next(formats, None)) is None:
        return None
    from grading.readers.image_slide import ImageSlide

    return ImageSlide(path, request, image_format)


reader = Reader((".jp2", ".jpeg", ".jpg", ".png"), _open_image, priority=-3)
