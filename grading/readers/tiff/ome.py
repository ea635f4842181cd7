"""Parses OME-XML into images (order, pixel size and pages), and selects the scan among them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element

from defusedxml.ElementTree import fromstring

from grading.errors import RefusedError
from grading.readers.auxiliary import MAX_PHOTOGRAPH_SIDE_PX, find_photographs, is_reduced_copy
from grading.readers.photographs import is_photograph
from grading.readers.read_errors import (
    MAX_METADATA_BYTES,
    MAX_PAGE_COUNT,
    make_plane_count_error,
    make_series_error,
)
from grading.readers.tiled import TileGrid
from grading.readers.units import convert_pixel_size, parse_decimal
from grading.slide import Spacing


@dataclass(frozen=True)
class OmeImage:
    """The metadata of one Bio-Formats series."""

    name: str
    size_px: tuple[int, int]
    spacing: Spacing | None
    plane_count: int  # focal planes times time points
    pages: tuple[tuple[Path, int], ...]  # (file, page index) for each channel
    channel_count: int = 3
    is_uncalibrated_attachment: bool = False  # small and without the pixel size that an earlier image has

    @property
    def is_photograph(self) -> bool:
        return self.is_uncalibrated_attachment or is_photograph(self.name, self.size_px, self.spacing)


GridOpener = Callable[[OmeImage], TileGrid | None]  # None if the image's pixels cannot be read


def is_ome(description: str) -> bool:
    return bool(re.search(r"OME>\s*(<!--[^>]*>\s*)*$", description[-1000:]))


def read_images(path: Path, description: str | bytes) -> list[OmeImage]:
    """Return the images in the OME-XML `description` of `path`, in Bio-Formats' series order."""
    root = _parse_xml(path, description)
    file_uuid = root.get("UUID")
    if (binary_only := root.find("{*}BinaryOnly")) is not None:
        source = _find_sibling(path, binary_only.get("MetadataFile", ""))
        root = _parse_xml(source, _read_xml(source))
    images, has_calibrated_image = [], False
    for element in root.iterfind("{*}Image"):
        image = _parse_image(path, file_uuid, root, element)
        is_calibrated = image.spacing is not None and not image.spacing.nominal
        if has_calibrated_image and not is_calibrated and max(image.size_px) <= MAX_PHOTOGRAPH_SIDE_PX:
            image = replace(image, is_uncalibrated_attachment=True)
        has_calibrated_image |= is_calibrated and not image.is_photograph
        images.append(image)
    return images


def select_image(
    path: Path, images: list[OmeImage], series: int | None, open_grid: GridOpener = lambda _: None
) -> OmeImage:
    """Return the image with index `series`, or the only scan if `series` is None.

    `open_grid` gives the pixels by which unnamed photographs and levels are recognised.
    """
    if series is None:
        local_images = [image for image in images if image.pages and image.pages[0][0] == path]
        selected_image = _get_only_scan(path, local_images or images, open_grid)
    elif 0 <= series < len(images):
        selected_image = images[series]
    else:
        raise make_series_error(path, series)
    if selected_image.is_photograph or _is_unnamed_photograph(selected_image, images, open_grid):
        raise RefusedError(
            f"'{selected_image.name}' in {path.name} is a label or overview photograph, not a scan"
        )
    if selected_image.plane_count > 1:
        raise make_plane_count_error(path, selected_image.plane_count)
    return selected_image


def _is_unnamed_photograph(image: OmeImage, images: list[OmeImage], open_grid: GridOpener) -> bool:
    """Classify `image` by its pixels. Only the first and last two images can be a label or a macro."""
    outer_images = [other for other in dict.fromkeys(images[:2] + images[-2:]) if other.plane_count == 1]
    if len(images) == 1 or image not in outer_images or max(image.size_px) > MAX_PHOTOGRAPH_SIDE_PX:
        return False
    if image is images[0] and image is max(images, key=_get_area):
        return False
    readable_images = [other for other in outer_images if all(file.exists() for file, _ in other.pages)]
    photographs = list(
        compress(readable_images, find_photographs([open_grid(other) for other in readable_images]))
    )
    return image in photographs and any(not (other in photographs or other.is_photograph) for other in images)


def _get_only_scan(path: Path, images: list[OmeImage], open_grid: GridOpener) -> OmeImage:
    """Return the only scan. Raises RefusedError for several, because a label would not cover the unread ones."""
    scans = [image for image in images if not image.is_photograph]
    scans = [
        image for image in scans if len(scans) == 1 or not _is_unnamed_photograph(image, images, open_grid)
    ]
    main_image, *others = sorted(scans or images, key=_get_area, reverse=True)
    other_scan_count = sum(
        _is_another_scan(image, main_image) and not is_reduced_copy(open_grid(image), open_grid(main_image))
        for image in others
    )
    if other_scan_count:
        raise RefusedError(
            f"{path.name} contains {other_scan_count + 1} scans. "
            "Add it to a QuPath project or to OMERO, where each is an image."
        )
    return main_image


def _get_area(image: OmeImage) -> int:
    return image.size_px[0] * image.size_px[1]


def _is_another_scan(image: OmeImage, main_image: OmeImage) -> bool:
    ratio = round(main_image.size_px[0] / image.size_px[0])
    if ratio > 1 and all(abs(main_image.size_px[axis] / ratio - image.size_px[axis]) <= 1 for axis in (0, 1)):
        return False  # a pyramid level that is stored as a separate series
    if main_image.spacing is None:
        return max(image.size_px) > min(2048, max(main_image.size_px) / 2)
    return image.spacing is not None and image.spacing.x_um < 4.5 * main_image.spacing.x_um


def _parse_image(path: Path, file_uuid: str | None, root: Element, image: Element) -> OmeImage:
    pixels = next(image.iterfind("{*}Pixels"))
    channel = pixels.find("{*}Channel")
    samples_per_pixel = 1 if channel is None else int(channel.get("SamplesPerPixel", 1))
    page_count = min(MAX_PAGE_COUNT, max(1, int(pixels.get("SizeC", 1)) // samples_per_pixel))
    pages = {}
    for tiff_data in pixels.iterfind("{*}TiffData"):
        uuid_element = tiff_data.find("{*}UUID")
        # The XML of a renamed file contains its old name, so the UUID takes precedence.
        file = path
        if uuid_element is not None and uuid_element.text != file_uuid and "FileName" in uuid_element.attrib:
            file = _find_sibling(path, uuid_element.attrib["FileName"])
        declared_count = int(tiff_data.get("PlaneCount", 1 if "IFD" in tiff_data.attrib else page_count))
        for offset in range(min(declared_count, page_count)):
            pages[int(tiff_data.get("FirstC", 0)) + offset] = file, int(tiff_data.get("IFD", 0)) + offset
    sizes = [
        (pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "µm")) for axis in "XY"
    ]
    return OmeImage(
        name=image.get("Name", ""),
        size_px=(int(pixels.attrib["SizeX"]), int(pixels.attrib["SizeY"])),
        spacing=convert_pixel_size(*((parse_decimal(size), unit) for size, unit in sizes))
        or _get_nominal_spacing(root, image),
        plane_count=int(pixels.get("SizeZ", 1)) * int(pixels.get("SizeT", 1)),
        pages=tuple(pages[index] for index in sorted(pages)),
        channel_count=int(pixels.get("SizeC", 1)),
    )


def _get_nominal_spacing(root: Element, image: Element) -> Spacing | None:
    """Return the nominal spacing of the image's objective, or None if its magnification is ambiguous."""
    objective_ids = {settings.get("ID") for settings in image.iterfind("{*}ObjectiveSettings")}
    magnifications = {
        parse_decimal(objective.get("NominalMagnification"))
        for objective in root.iterfind("{*}Instrument/{*}Objective")
        if not objective_ids or objective.get("ID") in objective_ids
    }
    return Spacing.from_objective(magnifications.pop()) if len(magnifications) == 1 else None


def _parse_xml(path: Path, text: str | bytes) -> Element:
    if len(text) > MAX_METADATA_BYTES:
        raise RefusedError(f"{path.name} has more than {MAX_METADATA_BYTES // 10**6} MB of OME-XML")
    try:
        root: Element = fromstring(text)
    except (SyntaxError, ValueError) as error:
        raise RefusedError(f"The OME-XML in {path.name} is not valid: {error}") from error
    return root


def _read_xml(path: Path) -> str | bytes:
    from tifffile import tiffcomment

    if path.suffix.lower() in (".tif", ".tiff"):
        return tiffcomment(path) or ""
    with path.open("rb") as file:
        return file.read(MAX_METADATA_BYTES + 1)


def _find_sibling(path: Path, name: str) -> Path:
    """Return the file `name` in the directory of `path`, or else in that of its link target."""
    sibling = path.parent / PureWindowsPath(name).name
    return path.resolve().parent / sibling.name if path.is_symlink() and not sibling.exists() else sibling
