"""Selects the scan among the pages of a TIFF, with its reduced levels and its pixel size."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

from tifffile import RESUNIT, tiffcomment

from grading.errors import RefusedError
from grading.readers import dicom
from grading.readers.auxiliary import find_photographs, is_reduced_copy
from grading.readers.photographs import is_photograph_description
from grading.readers.pyramid import has_same_shape
from grading.readers.read_errors import (
    check_smallest_level,
    make_channel_count_error,
    make_plane_count_error,
    make_series_error,
    make_truncation_error,
)
from grading.readers.tiff import ome
from grading.readers.tiff.file import Page, TiffFile, convert_structure_errors, convert_truncation_errors
from grading.readers.tiff.grid import Plane, is_decodable, open_grids
from grading.readers.tiled import TiledSlide, TileGrid
from grading.readers.units import convert_resolution, parse_decimal
from grading.slide import Slide, Spacing

_RESOLUTION_UNITS: dict[int, str] = {
    RESUNIT.INCH: "in",
    RESUNIT.CENTIMETER: "cm",
    RESUNIT.MILLIMETER: "mm",
    RESUNIT.MICROMETER: "µm",
}


def open_tiff(path: Path, series: int | None) -> Slide | None:
    """Open a TIFF, or return None for a vendor layout that requires OpenSlide."""
    with ExitStack() as resources, convert_structure_errors(path):
        file = TiffFile(path, resources)
        if ome.is_ome(file.pages[0].description):
            slide = _open_ome(file, series, resources)
        elif _needs_openslide(file):
            return None
        elif series:
            raise make_series_error(path, series)
        else:
            slide = _open_pages(path, [(file, page) for page in file.pages], resources)
        slide.take_resources(resources)
        return slide


def open_dicom_tiffs(path: Path, file_paths: Sequence[Path], series: int | None) -> Slide:
    """Open a DICOM series whose files are also TIFFs, as Bio-Formats writes them and OpenSlide rejects them."""
    if series:
        raise make_series_error(path, series)
    with ExitStack() as resources, convert_structure_errors(path):
        files = [TiffFile(file_path, resources) for file_path in file_paths]
        pages = [(file, file.pages[0]) for file in files]
        slide = _open_pages(path, pages, resources)
        full_file, _ = max(pages, key=lambda plane: _get_area(plane[1]))
        slide.spacing = slide.spacing or dicom.read_spacing(full_file.path)
        slide.take_resources(resources)
        return slide


def list_ome_files(path: Path) -> list[Path]:
    """Return the files that contain the channels of the OME images whose first channel is in `path`."""
    with convert_truncation_errors(path):
        description = str(tiffcomment(path))
        images = ome.read_images(path, description) if ome.is_ome(description) else []
    return [file for image in images for file, _ in image.pages if image.pages[0][0] == path]


def _needs_openslide(file: TiffFile) -> bool:
    """Return whether the vendor's tiles overlap, or are padded or positioned by other metadata."""
    page = file.pages[0]
    if page.is_ndpi or page.is_scn:
        return True
    xmp = page.tags.valueof("XMP")
    is_ventana = isinstance(xmp, bytes | str) and "iScan" in str(xmp)
    if not (is_ventana or page.software.startswith(("Philips", "MedScan"))):
        return False
    from openslide import OpenSlide

    return OpenSlide.detect_format(file.path) is not None  # a converter may have copied only the tag


def _open_ome(file: TiffFile, series: int | None, resources: ExitStack) -> TiledSlide:
    files = {file.path: file}

    def get_planes(image: ome.OmeImage) -> list[Plane]:
        if not image.pages:
            raise RefusedError(f"No page of {file.path.name} matches the image '{image.name}' in its OME-XML")
        planes = []
        for path, index in image.pages:
            if path not in files:
                files[path] = TiffFile(path, resources)
            if index >= len(files[path].pages):
                raise make_truncation_error(path, "a page is missing")
            planes.append((files[path], files[path].pages[index]))
            if planes[0][1].samplesperpixel > 1:
                break
        return planes

    @cache
    def open_image_grid(image: ome.OmeImage) -> TileGrid | None:
        return _try_open_grid(get_planes(image), resources) if image.pages else None

    images = _assign_default_pages(file, ome.read_images(file.path, file.pages[0].description))
    image = ome.select_image(file.path, images, series, open_image_grid)
    planes = get_planes(image)
    subifds = [[(source, page) for page in source.get_subifds(full_page)] for source, full_page in planes]
    candidates = [level for level in zip(*subifds, strict=False) if _is_compatible(level[0], planes[0])]
    return _build_slide([planes, *candidates], image.spacing or _get_spacing(planes[0][1]), set(), resources)


def _assign_default_pages(file: TiffFile, images: list[ome.OmeImage]) -> list[ome.OmeImage]:
    """Give each image without `TiffData` the next full-resolution pages of its size."""
    used_indices = {index for image in images for path, index in image.pages if path == file.path}
    assigned_images = []
    for image in images:
        indices = [
            index
            for index, page in enumerate(() if image.pages else file.pages)
            if index not in used_indices and _get_size(page) == image.size_px and not page.is_reduced
        ]
        if indices:
            page_count = max(1, image.channel_count // file.pages[indices[0]].samplesperpixel)
            used_indices.update(indices[: page_count * image.plane_count])
        pages = tuple((file.path, index) for index in indices[:page_count]) if indices else image.pages
        assigned_images.append(replace(image, pages=pages))
    return assigned_images


def _open_pages(path: Path, pages: Sequence[Plane], resources: ExitStack) -> TiledSlide:
    """Open the largest image of `pages`. The others must be its levels, or photographs."""
    images = [
        (file, page)
        for file, page in pages
        if not is_photograph_description(page.description) and not page.is_mask
    ]
    if not images:
        raise RefusedError(f"{path.name} is a label or overview photograph, not a scan")
    full_plane = _choose_full_resolution(images, resources)
    file, full_page = full_plane
    # The thumbnail of a very small SVS is as large as the scan.
    same_size_planes = [
        (source, page)
        for source, page in images
        if (_get_size(page), page.is_tiled, page.is_reduced)
        == (_get_size(full_page), full_page.is_tiled, full_page.is_reduced)
    ]
    if full_page.samplesperpixel == 1 and len(same_size_planes) not in (1, 3):
        raise make_channel_count_error(path, len(same_size_planes))
    planes = same_size_planes if full_page.samplesperpixel == 1 else [full_plane]
    other_planes = [plane for plane in images if plane not in planes]
    candidates = [
        plane
        for plane in (
            *((file, page) for page in file.get_subifds(full_page)),
            *filter(_may_be_level, other_planes),
        )
        if len(planes) == 1 and _is_compatible(plane, full_plane)
    ]
    # Aperio declares the size of each level in its description, and names its photographs.
    untrusted_indices = {
        index
        for index, (_, page) in enumerate(candidates, 1)
        if not (page.is_svs and f"{page.imagewidth}x{page.imagelength}" in page.description)
    }
    slide = _build_slide(
        [planes, *([plane] for plane in candidates)], _get_spacing(full_page), untrusted_indices, resources
    )
    levels = [plane for index, plane in enumerate(candidates, 1) if index in slide.stored_levels]
    other_planes = [plane for plane in other_planes if plane not in levels]
    if extra_count := sum(plane in same_size_planes for plane in other_planes):
        raise make_plane_count_error(path, extra_count + 1)
    if any(_may_be_scan(page, full_page) for _, page in other_planes):
        are_photographs = find_photographs([_try_open_grid([plane], resources) for plane in other_planes])
        for (_, page), is_photograph in zip(other_planes, are_photographs, strict=True):
            if _may_be_scan(page, full_page) and not is_photograph:
                raise RefusedError(
                    f"{path.name} contains several scans. Export the one to grade as a separate file."
                )
    return slide


def _choose_full_resolution(images: Sequence[Plane], resources: ExitStack) -> Plane:
    """Return the largest image, unless that is a photograph or a padded level that follows a smaller scan."""
    first, largest = images[0], max(images, key=lambda plane: _get_area(plane[1]))
    unreduced = next((plane for plane in images if not plane[1].is_reduced), largest)
    if unreduced is largest:
        return largest
    if is_reduced_copy(_try_open_grid([largest], resources), _try_open_grid([unreduced], resources)):
        return unreduced
    if first[1].is_reduced or has_same_shape(_get_size(first[1]), _get_size(largest[1])):
        return largest
    are_photographs = find_photographs([_try_open_grid([plane], resources) for plane in images])
    scans = [plane for plane, is_photograph in zip(images, are_photographs, strict=True) if not is_photograph]
    largest_scan = max(scans, key=lambda plane: _get_area(plane[1]), default=largest)
    return first if largest_scan is first else largest


def _build_slide(
    levels: Sequence[Sequence[Plane]],
    spacing: Spacing | None,
    untrusted_indices: set[int],
    resources: ExitStack,
) -> TiledSlide:
    slide = TiledSlide(
        open_grids(levels, resources), spacing, ExitStack(), untrusted_indices=untrusted_indices
    )
    *_, smallest = slide.stored_levels.values()
    check_smallest_level(levels[0][0][0].path, smallest.width_px, smallest.height_px)
    slide.has_corrected_levels |= any(0 in page.databytecounts for planes in levels[1:] for _, page in planes)
    return slide


def _try_open_grid(planes: Sequence[Plane], resources: ExitStack) -> TileGrid | None:
    try:
        return open_grids([planes], resources)[0]
    except RefusedError:
        return None


def _may_be_scan(page: Page, full_page: Page) -> bool:
    spacing = _get_spacing(page)
    return (
        not page.is_reduced
        and (page.is_tiled, page.samplesperpixel) == (full_page.is_tiled, full_page.samplesperpixel)
        and not has_same_shape(_get_size(page), _get_size(full_page))
        and spacing is not None
        and spacing == _get_spacing(full_page)
    )


def _may_be_level(plane: Plane) -> bool:
    page = plane[1]
    return page.is_tiled or (page.is_reduced and not page.is_svs)


def _is_compatible(plane: Plane, full_plane: Plane) -> bool:
    page, full_page = plane[1], full_plane[1]
    has_same_samples = (
        page.samplesperpixel == full_page.samplesperpixel and page.bitspersample == full_page.bitspersample
    )
    return has_same_samples and _get_area(page) > 0 and is_decodable(page)


def _get_size(page: Page) -> tuple[int, int]:
    return page.imagewidth, page.imagelength


def _get_area(page: Page) -> int:
    return page.imagewidth * page.imagelength


def _get_spacing(page: Page) -> Spacing | None:
    """Return the spacing from Aperio's MPP field, or else the resolution tags, or else the magnification."""
    fields = dict(re.findall(r"\b(MPP|AppMag|unit) ?= ?([^|\s;]+)", page.description))
    size_um = parse_decimal(fields.get("MPP"))
    return (
        Spacing.plausible(size_um, size_um)
        or _read_resolution(page, fields.get("unit") if page.is_imagej else None)
        or Spacing.from_objective(parse_decimal(fields.get("AppMag")))
    )


def _read_resolution(page: Page, imagej_unit: str | None) -> Spacing | None:
    try:
        return convert_resolution(
            *page.resolution, imagej_unit or _RESOLUTION_UNITS.get(page.resolutionunit, "")
        )
    except (ValueError, TypeError, ArithmeticError, LookupError):  # the tags are optional
        return None
