"""Writers for the layouts of scanners and converters. The tissue is synthetic."""

import struct

import cv2
import numpy as np
import pydicom
import tifffile

from grading.readers.sampling import read_scaled, resize
from tests import slides
from tests.grading.readers.support import compute_mean_difference

SCAN = slides.add_glass_margin(slides.generate_tissue(700, 420), 64)
RESOLUTION = {"resolution": (1e4, 1e4), "resolutionunit": "centimeter"}


def pad_to_tiles(pixels, tile_shape, value=244):
    padding = [(0, -side % tile) for side, tile in zip(pixels.shape, tile_shape, strict=False)]
    return np.pad(pixels, [*padding, (0, 0)], constant_values=value)


def reduce_pixels(pixels, downsample):
    """Average blocks of `downsample` px and drop partial blocks, so that the downsample is exact."""
    height, width = pixels.shape[0] // downsample, pixels.shape[1] // downsample
    return resize(pixels[: height * downsample, : width * downsample], (width, height))


def build_padded_levels(pixels, downsamples, tile_shape):
    return [pad_to_tiles(reduce_pixels(pixels, downsample), tile_shape) for downsample in downsamples]


def build_label(width, height, colour=(235, 235, 220)):
    pixels = slides.generate_blank(width, height, colour)
    for y in range(20, height, 24):
        cv2.putText(pixels, "CASE 0042 H&E", (4, y), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (20, 20, 20), 2)
    return pixels


def build_macro():
    pixels = slides.generate_blank(640, 216)
    pixels[:, :160], pixels[40:177, 300:507] = build_label(160, 216), reduce_pixels(SCAN, 4)
    return pixels


def write_pages(path, pages, **common_options):
    """Write one page for each (pixels, options)."""
    with tifffile.TiffWriter(path, ome=False) as writer:
        for pixels, options in pages:
            writer.write(pixels, **{"metadata": None, **RESOLUTION, **common_options, **options})
    return path


def write_dicom_levels(directory, levels):
    """Write each array of `levels` as one file of a series, without resizing it."""
    for index, pixels in enumerate(levels):
        path = slides.write_dicom(directory, pixels, name=str(index), downsamples=(1,)) / f"{index}-1.dcm"
        edit_dicom(path, SeriesInstanceUID="2.25.7")
    return directory


def edit_dicom(path, **attributes):
    dataset = pydicom.dcmread(path)
    dataset.update(attributes)
    dataset.save_as(path)


def add_tiff_personality(path, padding_bytes=0):
    """Put a TIFF header in the DICOM preamble, and an IFD for the frames in the trailing padding."""
    dataset, data = pydicom.dcmread(path), path.read_bytes()
    frames = list(pydicom.encaps.generate_frames(dataset.PixelData, number_of_frames=dataset.NumberOfFrames))
    values = {
        256: [dataset.TotalPixelMatrixColumns],
        257: [dataset.TotalPixelMatrixRows],
        258: [8],
        259: [7],
        262: [6],
        277: [3],
        322: [dataset.Columns],
        323: [dataset.Rows],
        324: [data.index(frame) for frame in frames],
        325: [len(frame) for frame in frames],
    }
    start, arrays, entries = len(data) + 12, b"\1" * padding_bytes, b""
    for code, numbers in values.items():
        value = numbers[0] if len(numbers) == 1 else start + len(arrays)
        entries += struct.pack("<HHII", code, 4, len(numbers), value)
        arrays += struct.pack(f"<{len(numbers)}I", *numbers)
    padding = arrays + struct.pack("<H", len(values)) + entries + bytes(4)
    element = struct.pack("<HH4sI", 0xFFFC, 0xFFFC, b"OB", len(padding)) + padding
    path.write_bytes(struct.pack("<4sI", b"II*", start + len(arrays)) + data[8:] + element)


def remove_tiles(path, page_index, tile_indices):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        page = tiff.pages[page_index]
        tag = page.tags["TileByteCounts" if page.is_tiled else "StripByteCounts"]
        tag.overwrite([0 if index in tile_indices else count for index, count in enumerate(tag.value)])
    return path


def assert_levels_show(slide, pixels, tolerance=6):
    """Assert that every level of `slide` shows `pixels` at the same coordinates."""
    for index, level in enumerate(slide.levels):
        step = 4 * round(level.downsample_x)
        expected = reduce_pixels(pixels, step) if step <= min(pixels.shape[:2]) else None
        if expected is not None:
            height, width = expected.shape[:2]
            actual = read_scaled(slide, (0, 0, width * step, height * step), (width, height), index)
            assert compute_mean_difference(actual, expected) < tolerance, level
