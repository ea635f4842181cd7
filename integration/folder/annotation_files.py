"""Assigns annotation files to the slides in their directory, and reads them."""

import gzip
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from grading.readers import is_slide
from integration.folder.xml_formats import SlideProperties, read_xml
from integration.formats.geojson import FormatError, NotAnnotationsError, read_geojson
from integration.repository import Annotation

MAX_FILE_BYTES = 256 * 2**20

_XML_SUFFIXES = (".xml", ".ndpa", ".annotations", ".annotation")
_SHARED_SUFFIXES = (".json", ".json.gz", ".xml")  # also used by scanners for other content
# Annotation formats of other programs. They are listed so that training can report them.
_UNSUPPORTED_SUFFIXES = (
    ".ano", ".anno", ".annot", ".csv", ".cz", ".czann", ".gpkg", ".itn", ".jsonl", ".kml", ".mat", ".mld",
    ".parquet", ".qpdata", ".roi", ".shp", ".svg", ".tsv", ".wkt", ".xml.gz", ".zip",
)  # fmt: skip
_SUFFIXES = (
    ".geojson",
    ".geojson.gz",
    ".geojson.zip",
    *_SHARED_SUFFIXES,
    *_XML_SUFFIXES,
    *_UNSUPPORTED_SUFFIXES,
)


@dataclass(frozen=True)
class AnnotationFile:
    """An annotation file, by its path relative to the slide's directory. Its repr is hashed into `Entry.revision`."""

    name: str
    author: str | None
    slides: tuple[str, ...]  # several if `name` is ambiguous


def group_files_by_slide(
    directory: Path, names: Iterable[str], assumed_slide: str | None = None
) -> dict[str, list[AnnotationFile]]:
    """Return the annotation files among the file `names` of `directory`, by slide name.

    `a.b.xml` belongs to the slide `a.b` if that exists, and otherwise to the slide `a` with author `b`.
    `assumed_slide` is treated as a slide even if it does not exist.
    """
    base_names = {name: _strip_suffix(name) for name in sorted(names)}
    # A reader plugin may accept one of these suffixes as a slide format.
    base_names |= {name: None for name in base_names if _is_unsupported(name) and is_slide(directory / name)}
    annotated_prefixes = {
        _normalise_file_name(name.partition(".")[0]) for name, base_name in base_names.items() if base_name
    }
    slides: dict[tuple[int, str], list[str]] = defaultdict(list)
    for name, base_name in base_names.items():
        if (
            not base_name
            and _normalise_file_name(name.partition(".")[0]) in annotated_prefixes
            and (name == assumed_slide or is_slide(directory / name))
        ):
            stem = name.rpartition(".")[0] or name
            for rank, variant in enumerate(
                (name, stem, stem[:-4] if stem.lower().endswith(".ome") else stem)
            ):
                slides[rank, variant].append(name)
                slides[rank + 3, _normalise_file_name(variant)].append(name)
    files_by_slide = defaultdict(list)
    for name, base_name in base_names.items():
        parts = base_name.split(".") if base_name else []
        for end in range(len(parts), 0, -1):
            prefix = ".".join(parts[:end])
            keys = ((rank, prefix if rank < 3 else _normalise_file_name(prefix)) for rank in range(6))
            if owners := next((slides[key] for key in keys if key in slides), None):
                for slide in owners:
                    files_by_slide[slide].append(
                        AnnotationFile(name, ".".join(parts[end:]) or None, tuple(owners))
                    )
                break
    return dict(files_by_slide)


def list_files_inside(slide: Path) -> list[AnnotationFile]:
    """Return the annotation files inside `slide`, a directory that is a single slide, as with DICOM."""
    names = sorted(
        path.name for path in slide.iterdir() if not path.name.startswith(".") and path.name != "zarr.json"
    )
    return [
        AnnotationFile(f"{slide.name}/{name}", None, (slide.name,)) for name in names if _strip_suffix(name)
    ]


def read_annotation_file(slide: Path, file: AnnotationFile) -> list[Annotation] | None:
    """Return the annotations in `file`, or None if its format is unsupported. Raises FormatError or OSError."""
    if _is_unsupported(file.name):
        return None
    path = slide.parent / file.name
    content = read_decompressed(path)
    if not content.strip():
        raise FormatError("it is empty")
    try:
        if file.name.lower().endswith(_XML_SUFFIXES):
            annotations = read_xml(content, file.name, lambda: _read_slide_properties(slide))
        else:
            annotations = read_geojson(content, file.name)
    except NotAnnotationsError:
        if file.name.lower().endswith(_SHARED_SUFFIXES):
            return None
        raise
    if len(file.slides) > 1:
        suffix = "".join(path.suffixes[-1:])
        raise FormatError(
            f"it could belong to {' or '.join(file.slides)}. Give it the slide's whole name, "
            f"as in {slide.name}{suffix}"
        )
    modified = datetime.fromtimestamp(path.stat().st_mtime, UTC)
    return [
        replace(annotation, author=file.author, modified=modified, removable=False)
        for annotation in annotations
    ]


def read_decompressed(path: Path) -> bytes:
    """Return the content of `path`, decompressing `.gz` and `.zip`. Raises FormatError above MAX_FILE_BYTES."""
    size_error = FormatError(
        f"it is over the limit of {MAX_FILE_BYTES // 2**20} MiB. Export only the annotations, without cells"
    )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise size_error
    try:
        match path.suffix.lower():
            case ".gz":
                with gzip.open(path) as gzip_file:
                    content = gzip_file.read(MAX_FILE_BYTES + 1)
            case ".zip":
                with zipfile.ZipFile(path) as archive:
                    members = archive.infolist()
                    if len(members) != 1 or members[0].compress_type > zipfile.ZIP_DEFLATED:
                        raise FormatError("it is not a plain zip of one GeoJSON file")
                    with archive.open(members[0]) as member:
                        content = member.read(MAX_FILE_BYTES + 1)
            case _:
                content = path.read_bytes()
    except (EOFError, RuntimeError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise FormatError(f"it cannot be decompressed ({error})") from error
    if len(content) > MAX_FILE_BYTES:
        raise size_error
    return content


def _is_unsupported(name: str) -> bool:
    return name.lower().endswith(_UNSUPPORTED_SUFFIXES) and not name.lower().endswith(".geojson.zip")


def _strip_suffix(name: str) -> str | None:
    """Return `name` without its annotation suffix, or None if it has no such suffix."""
    lowercase_name = name.lower()
    if not lowercase_name.endswith(_SUFFIXES):
        return None
    return next(name[: -len(suffix)] for suffix in _SUFFIXES if lowercase_name.endswith(suffix))


def _normalise_file_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _read_slide_properties(slide: Path) -> SlideProperties:
    import openslide

    try:
        with openslide.OpenSlide(slide) as handle:
            return dict(handle.properties)
    except openslide.OpenSlideUnsupportedFormatError:
        return {}
    except openslide.OpenSlideError as error:
        raise FormatError(
            f"its coordinates cannot be converted, because the slide cannot be opened ({error})"
        ) from error
