"""The readers for Olympus VSI and Philips iSyntax, whose libraries are optional extras."""

from pathlib import Path

from grading.errors import MissingExtraError, RefusedError, has_extra
from grading.readers.plugin import Reader, Request
from grading.slide import Slide


def _require_extra(path: Path, format_name: str, extra: str) -> None:
    """Raise RefusedError for this slide if `extra` is missing. A MissingExtraError would abort the batch."""
    if not has_extra(extra):
        raise RefusedError(f"{path.name} is in the {format_name} format. {MissingExtraError(extra)}")


def _open_vsi(path: Path, request: Request) -> Slide | None:
    if path.suffix.lower() != ".vsi":  # the signature is that of any TIFF, so only the suffix identifies it
        return None
    _require_extra(path, "Olympus VSI", "vsi")
    from grading.readers.vsi_slide import open_vsi

    return open_vsi(path, request.series)


def _open_isyntax(path: Path, request: Request) -> Slide | None:
    if path.suffix.lower() != ".isyntax":
        return None
    _require_extra(path, "Philips iSyntax", "isyntax")
    from grading.readers.isyntax_slide import ISyntaxSlide

    return ISyntaxSlide(path, request.series)


vsi_reader = Reader((".vsi",), _open_vsi, lambda path: [path.with_name(f"_{path.stem}_")], priority=-4)
isyntax_reader = Reader((".isyntax",), _open_isyntax, priority=-4)
