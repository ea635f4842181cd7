"""Parses an entry's `serverBuilder`: its image files, and the transforms to the entry's coordinates."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from grading.errors import RefusedError
from grading.readers import views
from grading.slide import Slide, Spacing
from integration.qupath.locations import is_file

OPENSLIDE = "qupath.lib.images.servers.openslide.OpenslideServerBuilder"
BIO_FORMATS = "qupath.lib.images.servers.bioformats.BioFormatsServerBuilder"

_MAX_STEPS = 32
_QUARTER_TURNS = {"ROTATE_NONE": 0, "ROTATE_90": 1, "ROTATE_180": 2, "ROTATE_270": 3}
_FLIPS = {"NONE": (0, 0), "HORIZONTAL": (1, 0), "VERTICAL": (0, 1), "BOTH": (1, 1)}
_MICROMETRES_PER_UNIT = {"µm": 1.0, "μm": 1.0, "um": 1.0, "nm": 1e-3, "mm": 1e3, "cm": 1e4}


@dataclass(frozen=True)
class Step:
    """One builder with the metadata that QuPath stored for it. Its repr is hashed into `Entry.revision`."""

    kind: str
    arguments: tuple[int, ...]
    size_px: tuple[int, int] | None
    pixel_size_um: tuple[float, float] | None
    magnification: float | None

    def transform_slide(self, slide: Slide) -> Slide:
        """Return `slide` with this builder's transform and pixel size."""
        if self.kind == "cropped":
            slide = views.CroppedSlide(slide, *self.arguments)
        elif self.kind == "rotated":
            slide = views.rotate_slide(slide, *self.arguments)
        elif self.kind == "flipped":
            slide = views.FlippedSlide(
                slide, left_right=bool(self.arguments[0]), top_bottom=bool(self.arguments[1])
            )
        self.require_size(slide.width_px, slide.height_px)
        spacing = self.resolve_spacing(slide.spacing)
        return slide if spacing == slide.spacing else views.RecalibratedSlide(slide, spacing)

    def require_size(self, width_px: int, height_px: int) -> None:
        """Raise RefusedError if the size differs from the one that QuPath stored."""
        if self.size_px not in (None, (width_px, height_px)):
            raise RefusedError(
                "QuPath shows this entry as {:,} x {:,} px, but the file has {:,} x {:,} px, so regions would be "
                "misplaced. The file is another slide, or QuPath's reader lays it out differently; "
                "in that case add the slide to the project with OpenSlide".format(
                    *self.size_px or (), width_px, height_px
                )
            )

    def resolve_spacing(self, source_spacing: Spacing | None) -> Spacing | None:
        """Return the stored pixel size, which a user may have corrected, or else `source_spacing`."""
        if self.pixel_size_um is None:
            return source_spacing or Spacing.from_objective(self.magnification)
        nominal = (
            source_spacing
            if source_spacing and source_spacing.nominal
            else Spacing.from_objective(self.magnification)
        )
        return Spacing.plausible(*self.pixel_size_um) or nominal


@dataclass(frozen=True)
class Image:
    """The image of one entry. Its repr is hashed into `Entry.revision`."""

    uris: tuple[str, ...]  # several only if `obstacle` is set
    series: int | None = None
    crop_to_bounds: bool = False
    obstacle: str | None = None  # the reason why only QuPath can open this image
    steps: tuple[Step, ...] = ()  # innermost first
    source: Any = field(default=None, repr=False)  # the builder of the first step; may hold a password

    @property
    def can_fall_back_to_qupath(self) -> bool:
        """Whether QuPath may open an image that the built-in readers refuse. Its OpenSlide reader would not."""
        uses_openslide = _get_provider_name(self.source) == OPENSLIDE.rpartition(".")[2]
        return all(map(is_file, self.uris)) and not uses_openslide

    def apply_steps(self, slide: Slide) -> Slide:
        """Return `slide` with all steps applied. Closes `slide` if a step fails."""
        try:
            for step in self.steps:
                slide = step.transform_slide(slide)
        except BaseException:
            slide.close()
            raise
        return slide

    @property
    def viewpoint(self) -> tuple[object, ...]:
        """The series and transforms that distinguish the entry from the file's first image; empty if none do."""
        transforms = [(step.kind, step.arguments) for step in self.steps if any(step.arguments)]
        if self.obstacle:
            return _encode_without_paths(self.source), *transforms
        return (self.series or 0, *transforms) if self.series or transforms else ()

    @property
    def scale(self) -> tuple[object, ...]:
        """The cropping, pixel sizes and reader arguments that the project stores. Part of the fingerprint."""
        files = list(find_file_builders(self.source))
        sizes = [step.pixel_size_um or step.magnification for step in (*self.steps, *map(parse_step, files))]
        return (
            self.crop_to_bounds,
            *sizes,
            *(file.get("args") or [] for file in files if is_file(file["uri"])),
        )


def parse_builder(builder: Any) -> Image:
    """Return the image that a `serverBuilder` describes. Raises RefusedError."""
    steps: list[Step] = []
    try:
        while len(steps) < _MAX_STEPS:
            steps.insert(0, parse_step(builder))
            if steps[0].kind not in _ARGUMENT_PARSERS:
                image = _parse_file_builder(builder) if steps[0].kind == "uri" else _parse_composite(builder)
                return replace(image, steps=tuple(steps), source=builder)
            builder = builder["builder"]
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError):
        # The cause is left out, because it may quote arguments that hold a password.
        raise RefusedError("This entry's serverBuilder in the project file is missing or damaged") from None
    raise RefusedError(f"This entry is transformed more than {_MAX_STEPS} times")


def find_file_builders(part: Any) -> Iterator[Any]:
    """Yield the builders nested in `part` that have a `uri`."""
    if isinstance(part, dict) and "uri" in part:
        yield part
    if isinstance(part, dict):
        part = [inner for key, inner in part.items() if key != "metadata"]
    for inner in part if isinstance(part, list) else ():
        yield from find_file_builders(inner)


def replace_uris(builder: Any, find_file: Callable[[str], Path]) -> Any:
    """Return a copy of `builder` with each URI replaced by that of the path from `find_file`."""
    copy = json.loads(json.dumps(builder))
    for file in find_file_builders(copy):
        file["uri"] = find_file(file["uri"]).absolute().as_uri() + _get_series_suffix(file["uri"])
    return copy


def _encode_without_paths(builder: Any) -> str:
    """Return `builder` as JSON, without the fields that change when files move or the image is renamed."""

    def strip_paths(part: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in part.items() if key not in ("metadata", "path")}
        return kept | {"uri": _get_series_suffix(part["uri"])} if "uri" in part else kept

    return json.dumps(json.loads(json.dumps(builder), object_hook=strip_paths), sort_keys=True)


def _get_series_suffix(uri: str) -> str:
    return uri[len(re.split(r"[?#]", uri)[0]) :]


# The builder types that slidegrade applies itself.
_ARGUMENT_PARSERS: dict[str, Callable[[Any], tuple[int, ...]]] = {
    "pyramidize": lambda _: (),
    "cropped": lambda builder: tuple(int(builder["region"][key]) for key in ("x", "y", "width", "height")),
    "rotated": lambda builder: (_QUARTER_TURNS[builder["rotation"]],),
    "flipped": lambda builder: _FLIPS[builder["flip"]],
}


def parse_step(builder: Any) -> Step:
    """Parse `builder` alone, without its nested builders."""
    kind = builder["builderType"]
    metadata = builder.get("metadata") or {}
    size_px = (int(metadata["width"]), int(metadata["height"])) if "width" in metadata else None
    calibration = metadata.get("pixelCalibration") or {}
    x_um, y_um = (_parse_micrometres(calibration.get(key)) for key in ("pixelWidth", "pixelHeight"))
    magnification = float(metadata["magnification"]) if metadata.get("magnification") else None
    arguments = _ARGUMENT_PARSERS[kind](builder) if kind in _ARGUMENT_PARSERS else ()
    return Step(kind, arguments, size_px, (x_um, y_um) if x_um and y_um else None, magnification)


def _parse_micrometres(quantity: Any) -> float | None:
    scale = _MICROMETRES_PER_UNIT.get(quantity["unit"]) if quantity else None
    return scale * float(quantity["value"]) if scale else None


def _get_provider_name(builder: Any) -> str:
    return str(builder.get("providerClassName") or "").rpartition(".")[2]


def _parse_composite(builder: Any) -> Image:
    obstacle = (
        f"This is a '{builder['builderType']}' entry. "
        "slidegrade's own readers take only plain, cropped, rotated and flipped entries"
    )
    files = list(find_file_builders(builder))
    # Remote URIs are refused, so that a project cannot make QuPath connect to an arbitrary host.
    if not files or not all(parse_step(file).kind == "uri" and is_file(file["uri"]) for file in files):
        raise RefusedError(obstacle)
    return Image(tuple(file["uri"] for file in files), obstacle=obstacle)


def _parse_file_builder(builder: Any) -> Image:
    (file,) = find_file_builders(builder)
    uri, arguments, provider = file["uri"], file.get("args") or [], _get_provider_name(file)
    image = Image((uri,))
    if not is_file(uri):
        return image
    if provider == BIO_FORMATS.rpartition(".")[2]:
        return _parse_bio_formats_arguments(image, arguments)
    if provider == OPENSLIDE.rpartition(".")[2]:
        return replace(image, crop_to_bounds="--no-crop" not in arguments)
    if arguments:
        obstacle = f"This entry is opened by '{provider}' with options that slidegrade does not know"
        return replace(image, obstacle=obstacle)
    return replace(image, crop_to_bounds=not provider)


def _parse_bio_formats_arguments(image: Image, arguments: Sequence[str]) -> Image:
    tokens = [word for argument in arguments for word in argument.split("=", 1)]
    if "--dims" in tokens:
        obstacle = "This entry has Bio-Formats swap its dimensions (--dims), which slidegrade cannot do"
        return replace(image, obstacle=obstacle)
    for option in ("--series", "-s"):
        if option in tokens and (series := int(tokens[tokens.index(option) + 1])) >= 0:
            return replace(image, series=series)
    parts = urlsplit(image.uris[0])
    if series_match := re.fullmatch(r"(?:series=)?(\d+)", parts.fragment or parts.query):
        return replace(image, series=int(series_match[1]))
    if "--name" in tokens or "-n" in tokens:
        obstacle = "This entry picks its Bio-Formats series by name. Add it to the project by number"
        return replace(image, obstacle=obstacle)
    return image
