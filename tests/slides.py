"""Generates synthetic tissue and writes it in several slide formats."""

import cv2
import numpy as np
import tifffile

GLASS = (244, 244, 244)


def generate_tissue(width=1024, height=1024, *, seed=0, nuclei_per_mm2=3000, spacing_um=1.0):
    """Return synthetic H&E pixels without a background: fibrous eosin with nuclei."""
    rng = np.random.default_rng(seed)

    def generate_texture(scale_um):
        shape = [max(2, round(side * spacing_um / scale_um)) for side in (height, width)]
        return cv2.resize(
            rng.standard_normal(shape, np.float32), (width, height), interpolation=cv2.INTER_CUBIC
        )

    eosin = np.clip(
        0.6 + 0.12 * generate_texture(60) + 0.15 * generate_texture(7) + 0.12 * generate_texture(2),
        0.05,
        None,
    )
    nuclei = np.zeros((height, width), np.uint8)
    for _ in range(round(nuclei_per_mm2 * width * height * spacing_um**2 / 1e6)):
        centre = int(rng.integers(width)), int(rng.integers(height))
        axes = [max(1, round(rng.uniform(2, 5) / spacing_um)) for _ in "xy"]
        cv2.ellipse(
            nuclei, centre, axes, rng.uniform(0, 180), 0, 360, int(rng.integers(150, 255)), -1, cv2.LINE_AA
        )
    density = eosin[..., None] * np.float32([0.15, 0.85, 0.4])
    density += nuclei[..., None] * np.float32([0.9, 1.0, 0.4]) / 255
    return (np.float32(GLASS) * np.exp(-density)).astype(np.uint8)


def add_glass_margin(pixels, margin_px=256, glass=GLASS):
    """Return `pixels` with a margin of empty glass."""
    return cv2.copyMakeBorder(pixels, *[margin_px] * 4, cv2.BORDER_CONSTANT, value=glass)


def generate_blank(width=1024, height=1024, glass=GLASS):
    """Return an image of the uniform colour `glass`."""
    return np.full((height, width, 3), glass, np.uint8)


def build_pyramid(pixels, downsamples):
    """Return `pixels` reduced by each of `downsamples`."""
    height, width = pixels.shape[:2]
    return [
        cv2.resize(
            pixels, (max(1, width // downsample), max(1, height // downsample)), interpolation=cv2.INTER_AREA
        )
        for downsample in downsamples
    ]


def write_tiff(path, pixels=None, *, spacing_um=1.0, downsamples=(1, 4), compression="jpeg", **options):
    """Write a tiled TIFF, by default of 1 mm² of tissue on glass. `spacing_um` is a number, (x, y) or None."""
    pixels = add_glass_margin(generate_tissue()) if pixels is None else pixels
    options = {"tile": (256, 256), "photometric": "rgb", "metadata": None, **options}
    with tifffile.TiffWriter(path) as writer:
        for downsample, level in zip(downsamples, build_pyramid(pixels, downsamples), strict=True):
            if spacing_um is not None:
                options["resolution"] = tuple(1e4 / np.broadcast_to(spacing_um, 2) / downsample)
                options["resolutionunit"] = "centimeter"
            writer.write(level, compression=compression, subfiletype=int(downsample > 1), **options)
    return path


def write_svs(
    path, pixels=None, *, fields="AppMag = 10|MPP = 1.0", downsamples=(1, 4), compression="jpeg", **options
):
    """Write an Aperio SVS: the scan, a thumbnail, reduced levels, a blue label and a green macro."""
    pixels = add_glass_margin(generate_tissue()) if pixels is None else pixels
    header = "Aperio Image Library v12.0.0\n"
    common_options = {"photometric": "rgb", "metadata": None}
    with tifffile.TiffWriter(path) as writer:
        for index, level in enumerate(build_pyramid(pixels, downsamples)):
            description = f"{header}{level.shape[1]}x{level.shape[0]} (240x240)|{fields}"
            writer.write(
                level,
                tile=(240, 240),
                compression=compression,
                description=description,
                **common_options,
                **options,
            )
            if index == 0:
                writer.write(
                    build_pyramid(pixels, [16])[0], description=f"{header}thumbnail", **common_options
                )
        writer.write(
            generate_blank(96, 96, (0, 0, 255)),
            description=f"{header}label 96x96",
            subfiletype=1,
            **common_options,
        )
        writer.write(
            generate_blank(192, 64, (0, 255, 0)),
            description=f"{header}macro 192x64",
            subfiletype=9,
            **common_options,
        )
    return path


def write_ome_tiff(path, images, *, size=1.0, unit="µm", downsamples=(1, 4), compression="zlib"):
    """Write an OME-TIFF with one series for each item of `images`, a mapping from name to pixels."""
    options = {"tile": (256, 256), "photometric": "rgb", "compression": compression}
    with tifffile.TiffWriter(path, ome=True) as writer:
        for name, pixels in images.items():
            metadata = {"Name": name}
            for axis in "XY" if size else "":
                metadata |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": unit}
            full_level, *reduced_levels = build_pyramid(pixels, downsamples)
            writer.write(full_level, subifds=len(reduced_levels), metadata=metadata, **options)
            for level in reduced_levels:
                writer.write(level, subfiletype=1, **options)
    return path


def damage_tiles(path, indices, page=0):
    """Overwrite the TIFF tiles at `indices` with zeros."""
    with tifffile.TiffFile(path) as tiff:
        spans = [(tiff.pages[page].dataoffsets[i], tiff.pages[page].databytecounts[i]) for i in indices]
    with path.open("r+b") as file:
        for offset, byte_count in spans:
            file.seek(offset)
            file.write(bytes(byte_count))
    return path


def write_scn(path, pixels, offset_px=(2048, 1024), glass_px=(8192, 4096)):
    """Write a Leica SCN at 1 µm/px. The scan is one region of the glass, so it has a bounds offset."""
    levels = build_pyramid(pixels, (1, 4))
    height, width = pixels.shape[:2]
    dimensions = "".join(
        f'<dimension sizeX="{level.shape[1]}" sizeY="{level.shape[0]}" r="{index}" ifd="{index}"/>'
        for index, level in enumerate(levels)
    )
    description = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="{glass_px[0]}000" sizeY="{glass_px[1]}000"><image>'
        f'<pixels sizeX="{width}" sizeY="{height}">{dimensions}</pixels>'
        f'<view sizeX="{width}000" sizeY="{height}000" offsetX="{offset_px[0]}000" offsetY="{offset_px[1]}000"/>'
        "<scanSettings><objectiveSettings><objective>10</objective></objectiveSettings><illuminationSettings>"
        "<illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings>"
        "</image></collection></scn>"
    )
    options = {"tile": (256, 256), "metadata": None, "resolution": (1e4, 1e4), "resolutionunit": "centimeter"}
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for level in levels:
            writer.write(level, description=description, compression="jpeg", **options)
    return path


def write_dicom(directory, pixels=None, *, name="level", spacing_um=1.0, downsamples=(1, 4), suffix=".dcm"):
    """Write a whole-slide DICOM series with one file of JPEG frames for each level. Return `directory`."""
    import imagecodecs
    from pydicom import Dataset, encaps, uid

    def build_dataset(**fields):
        dataset = Dataset()
        dataset.update(fields)
        return dataset

    pixels = add_glass_margin(generate_tissue()) if pixels is None else pixels
    directory.mkdir(parents=True, exist_ok=True)
    for downsample, level in zip(downsamples, build_pyramid(pixels, downsamples), strict=True):
        height, width = level.shape[:2]
        padded = cv2.copyMakeBorder(level, 0, -height % 256, 0, -width % 256, cv2.BORDER_REPLICATE)
        frames = [
            imagecodecs.jpeg8_encode(padded[y : y + 256, x : x + 256].copy(), level=95, subsampling="422")
            for y in range(0, height, 256)
            for x in range(0, width, 256)
        ]
        measures = build_dataset(PixelSpacing=[spacing_um * downsample / 1000] * 2)
        dataset = build_dataset(
            ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
            SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
            SOPInstanceUID=uid.generate_uid(entropy_srcs=[name, str(downsample)]),
            SeriesInstanceUID=uid.generate_uid(entropy_srcs=[name]),
            DimensionOrganizationType="TILED_FULL",
            SamplesPerPixel=3,
            PhotometricInterpretation="YBR_FULL_422",
            PlanarConfiguration=0,
            NumberOfFrames=len(frames),
            Rows=256,
            Columns=256,
            BitsAllocated=8,
            BitsStored=8,
            HighBit=7,
            PixelRepresentation=0,
            TotalPixelMatrixColumns=width,
            TotalPixelMatrixRows=height,
            TotalPixelMatrixFocalPlanes=1,
            SharedFunctionalGroupsSequence=[build_dataset(PixelMeasuresSequence=[measures])],
            PixelData=encaps.encapsulate(frames),
        )
        dataset.ensure_file_meta()
        dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
        dataset.save_as(directory / f"{name}-{downsample}{suffix}", enforce_file_format=True)
    return directory
