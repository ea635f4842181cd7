"""Finds the scan in an OME-Zarr store, with its axes, levels and pixel size."""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from grading.errors import RefusedError
from grading.readers.read_errors import (
    MAX_METADATA_BYTES,
    MAX_PAGE_COUNT,
    check_smallest_level,
    make_truncation_error,
)
from grading.readers.tiff import ome
from grading.readers.tiled import TiledSlide
from grading.readers.units import convert_pixel_size
from grading.readers.zarr import OME_XML_FILE, list_series, read_attributes, resolve_member
from grading.readers.zarr.grid import Axes, ZarrGrid, open_array, open_grids
from grading.slide import Slide, Spacing

_UNIT_SYMBOLS = {
    "picometer": "pm",
    "angstrom": "Å",
    "nanometer": "nm",
    "micrometer": "µm",
    "millimeter": "mm",
    "centimeter": "cm",
    "meter": "m",
}
_RGB_COLOURS = ("FF0000", "00FF00", "0000FF")


def open_zarr(store: Path, series: int | None) -> Slide:
    """Open the only scan of `store`, or the image with the Bio-Formats index `series`."""
    try:
        image = _choose_image(store, series)
        grids = _open_image(store, image)
    except FileNotFoundError as error:
        raise make_truncation_error(store, "an image or a level is missing") from error
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise RefusedError(f"{store.name} has OME-Zarr metadata that cannot be read: {error!r}") from error
    slide = TiledSlide(grids, image.spacing, ExitStack())
    check_smallest_level(store, slide.levels[-1].width_px, slide.levels[-1].height_px)
    reduced_levels = [(grids[i], level) for i, level in slide.stored_levels.items() if i]
    grids[0].set_reduced_levels(reduced_levels)
    return slide


def _choose_image(store: Path, series: int | None) -> ome.OmeImage:
    attributes = read_attributes(store)
    if "plate" in attributes:
        raise RefusedError(f"{store.name} is an OME-Zarr plate, not a slide")
    if "image-label" in attributes:
        raise RefusedError(f"{store.name} is an OME-Zarr segmentation mask, not a slide")
    if not (groups := list_series(store)):
        if "bioformats2raw.layout" in attributes or not any(store.iterdir()):
            raise make_truncation_error(store, "it has no image")
        raise RefusedError(f"{store.name} is not an OME-Zarr image: it has no 'multiscales' metadata")
    if len(groups) > MAX_PAGE_COUNT:
        raise RefusedError(f"{store.name} has {len(groups):,} images; the limit is {MAX_PAGE_COUNT:,}")
    images = [_describe_image(group) for group in groups]
    if (store / OME_XML_FILE).is_file():
        with (store / OME_XML_FILE).open("rb") as file:
            xml_images = ome.read_images(store, file.read(MAX_METADATA_BYTES + 1))
        if len(xml_images) > len(images) and "bioformats2raw.layout" in attributes:
            raise make_truncation_error(
                store, f"it has {len(images)} of the {len(xml_images)} images in its OME-XML"
            )
        for index, (image, xml_image) in enumerate(zip(images, xml_images, strict=False)):
            if image.size_px == xml_image.size_px:
                images[index] = replace(
                    image,
                    name=xml_image.name or image.name,
                    spacing=image.spacing or xml_image.spacing,
                    is_uncalibrated_attachment=xml_image.is_uncalibrated_attachment and not image.spacing,
                )
    return ome.select_image(store, images, series, partial(_open_full_resolution, store))


def _open_image(store: Path, image: ome.OmeImage) -> list[ZarrGrid]:
    group = image.pages[0][0]
    attributes = read_attributes(group)
    multiscale = attributes["multiscales"][0]
    arrays = [open_array(resolve_member(group, level["path"])) for level in multiscale["datasets"]]
    return open_grids(store, arrays, _get_axes(multiscale), _get_channel_order(attributes))


def _open_full_resolution(store: Path, image: ome.OmeImage) -> ZarrGrid | None:
    try:
        return _open_image(store, image)[0] if image.plane_count == 1 else None
    except RefusedError:
        return None


def _describe_image(group: Path) -> ome.OmeImage:
    if not (multiscales := read_attributes(group).get("multiscales")):
        raise FileNotFoundError(group)
    multiscale = multiscales[0]
    if "coordinateSystems" in multiscale:
        raise RefusedError(f"{group.name} is OME-Zarr 0.6 or later. Save it as version 0.5 or 0.4.")
    axes = _get_axes(multiscale)
    shape = open_array(resolve_member(group, multiscale["datasets"][0]["path"])).shape
    plane_count = axes.count_planes(shape)
    return ome.OmeImage(
        name=str(multiscale.get("name") or ""),
        size_px=(shape[axes.x], shape[axes.y]),
        spacing=_get_spacing(multiscale, axes),
        plane_count=plane_count,
        pages=((group, 0),),
    )


def _list_axes(multiscale: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the axes as dictionaries. Version 0.3 lists only names, and earlier versions imply five axes."""
    return [{"name": axis} if isinstance(axis, str) else axis for axis in multiscale.get("axes", "tczyx")]


def _get_axes(multiscale: dict[str, Any]) -> Axes:
    axes = _list_axes(multiscale)
    names = [axis["name"].lower() for axis in axes]
    if "x" in names and "y" in names:
        y, x = names.index("y"), names.index("x")
    else:
        y, x = [index for index, axis in enumerate(axes) if axis.get("type") == "space"][-2:]
    channels = (
        index for index, axis in enumerate(axes) if axis.get("type") == "channel" or names[index] == "c"
    )
    return Axes(x, y, next(channels, None), len(axes))


def _get_spacing(multiscale: dict[str, Any], axes: Axes) -> Spacing | None:
    """Return the scale of the first level, multiplied by the scale that applies to all levels."""
    scales = [
        transformation["scale"]
        for owner in (multiscale["datasets"][0], multiscale)
        for transformation in owner.get("coordinateTransformations") or ()
        if transformation["type"] == "scale"
    ]
    if not scales:
        return None
    sizes = []
    for index in (axes.x, axes.y):
        unit = str(_list_axes(multiscale)[index].get("unit")).replace("metre", "meter")
        sizes.append((float(math.prod(scale[index] for scale in scales)), _UNIT_SYMBOLS.get(unit, unit)))
    return convert_pixel_size(*sizes)


def _get_channel_order(attributes: dict[str, Any]) -> list[int]:
    """Return the indices of red, green and blue, by the display colours if those are exactly these three."""
    channels = (attributes.get("omero") or {}).get("channels") or ()
    colours = [str(channel.get("color")).upper().removeprefix("#") for channel in channels]
    return (
        [colours.index(colour) for colour in _RGB_COLOURS]
        if sorted(colours) == sorted(_RGB_COLOURS)
        else [0, 1, 2]
    )
