"""Writes minimal synthetic VSI and iSyntax files, which the real slideio and libisyntax decode."""

import base64
import struct
from itertools import product

import cv2
import numpy as np
import simplejpeg

VSI_TILE_PX = 256
_NESTED, _INDEXED = 0x10000001, 0x08000000


def _encode_volume(*fields):
    """Each field is (tag, value type, content, index or None)."""
    body = b""
    for number, (tag, value_type, content, index) in enumerate(fields, 1):
        suffix = b"" if index is None else struct.pack("<i", index)
        end = 24 + len(body) + 16 + len(suffix) + len(content)
        value_type |= _INDEXED * bool(suffix)
        body += (
            struct.pack("<iiiI", value_type, tag, end * (number < len(fields)), len(content))
            + suffix
            + content
        )
    return struct.pack("<HHIqII", 24, 21321, 0, 24, len(fields), 0) + body


def _encode_nested_field(tag, *fields, index=None):
    return tag, _NESTED, _encode_volume(*fields), index


def _write_ets(path, pixels):
    tiles, table = b"", b""
    for level in range(3):
        reduced = cv2.resize(
            pixels, (pixels.shape[1] >> level, pixels.shape[0] >> level), interpolation=cv2.INTER_AREA
        )
        for y, x in product(*(range(0, side, VSI_TILE_PX) for side in reduced.shape[:2])):
            tile = reduced[y : y + VSI_TILE_PX, x : x + VSI_TILE_PX]
            padding = [(0, VSI_TILE_PX - side) for side in tile.shape[:2]]
            data = simplejpeg.encode_jpeg(np.pad(tile, [*padding, (0, 0)], "edge"), quality=98)
            position = x // VSI_TILE_PX, y // VSI_TILE_PX, 0, level
            table += struct.pack("<4x4iqI4x", *position, 292 + len(tiles), len(data))
            tiles += data
    header = struct.pack("<4s3IQI4xQI20x", b"SIS", 64, 2, 4, 64, 228, 292 + len(tiles), len(table) // 36)
    image_header = struct.pack("<4s9I112xI72x", b"ETS", 0, 2, 3, 4, 2, 98, VSI_TILE_PX, VSI_TILE_PX, 1, 1)
    path.parent.mkdir(parents=True)
    path.write_bytes(header + image_header + tiles + table)


def write_vsi(path, scans, *, spacing_um=1.0, tile_origin=(0, 0)):
    """Write an overview stack, followed by one stack for each array in `scans`."""
    images = []
    stacks = [(1, "Overview", 1, scans[0][::4, ::4], 3.5)]
    stacks += [(10001 + index, "20x", 0, pixels, spacing_um) for index, pixels in enumerate(scans)]
    for stack_id, name, stack_type, pixels, size_um in stacks:
        _write_ets(path.with_name(f"_{path.stem}_") / f"stack{stack_id}" / "frame_t.ets", pixels)
        external_file = _encode_nested_field(
            2018,
            (2053, 259, struct.pack("<4i", 0, 0, pixels.shape[1], pixels.shape[0]), None),
            (2410, 259, struct.pack("<4i", *tile_origin, 0, 0), None),
            (20005, 5, struct.pack("<i", 1), None),
        )
        properties = _encode_nested_field(
            2005,
            (2019, 260, struct.pack("<2d", size_um, size_um), None),
            (2020, 8192, "10^-6m^1\0".encode("utf-16-le"), None),
            (2030, 8192, f"{name}\0".encode("utf-16-le"), None),
            (2074, 5, struct.pack("<i", stack_type), None),
        )
        images.append(
            _encode_nested_field(
                2001, _encode_nested_field(2002, external_file, index=0), properties, index=stack_id
            )
        )
    metadata = _encode_volume(_encode_nested_field(2000, *images, index=0))
    metadata += bytes(len(metadata) % 2)
    tiff_tags = {256: 1, 257: 1, 258: 8, 259: 1, 262: 1, 273: 0, 277: 1, 278: 1, 279: 1}
    directory = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tiff_tags.items())
    path.write_bytes(
        struct.pack("<4sI", b"II*\0", 8 + len(metadata))
        + metadata
        + struct.pack("<H", len(tiff_tags))
        + directory
        + bytes(4)
    )
    return path


def _encode_flat_tree(code=0, depth=0):
    """Return the bits of a Huffman tree in which the code of each byte equals its value."""
    if depth == 8:
        return [1, *((code >> bit) & 1 for bit in range(8))]
    return [0, *_encode_flat_tree(code, depth + 1), *_encode_flat_tree(code | 1 << depth, depth + 1)]


def _encode_code_block(coefficients):
    """Encode the sign plane, then the magnitude planes from the lowest bit, in blocks of 4 x 4 coefficients."""
    values = coefficients.reshape(32, 4, 32, 4).transpose(0, 2, 1, 3).ravel()
    planes = [values < 0, *((np.abs(values) >> bit) & 1 for bit in range(15))]
    bits = np.concatenate([_encode_flat_tree(), *planes]).astype(np.uint8)
    return struct.pack("<IBB", 2 * len(values), 0, 0) + np.packbits(bits, bitorder="little").tobytes()


def _format_attribute(element, value, object_type=None):
    if object_type:
        objects = "".join(f'<DataObject ObjectType="{object_type}">{item}</DataObject>' for item in value)
        value = f"\n<Array>{objects}</Array>"
    value_type = "IDataObjectArray" if object_type else "IString"
    return f'<Attribute Name="A" Group="0x301D" Element="0x{element:04X}" PMSVR="{value_type}">{value}</Attribute>'


def _format_ranges(*ranges):
    values = [_format_attribute(0x200B, f"{first} 1 {last}") for first, last in ranges]
    return _format_attribute(0x200A, values, "UFSImageDimensionRange")


def write_isyntax(path, pixels, *, spacing_um=0.5):
    """Write two levels with low-pass coefficients only, so the image is `pixels` blurred to a quarter."""
    padded = np.pad(pixels, [(9, 9), (9, 9), (0, 0)], "edge")
    row_count, column_count = (-(-side // 512) for side in padded.shape[:2])
    canvas = np.pad(
        padded, [(0, 512 * row_count - padded.shape[0]), (0, 512 * column_count - padded.shape[1]), (0, 0)]
    )
    # Coefficient i of the smallest level lies at pixel 4 * i + 6 of the padded image.
    low_pass = cv2.blur(np.roll(canvas, (-6, -6), (0, 1)), (5, 5))[::4, ::4]
    red, green, blue = np.moveaxis(low_pass.astype(int), 2, 0)
    middle = blue + (red - blue) // 2
    components = middle + (green - middle) // 2, red - blue, green - middle  # Y, Co, Cg
    top_count = row_count * column_count
    headers, blocks = b"", {}
    for row, column, component in product(range(row_count), range(column_count), range(3)):
        x, y = 512 * column, 512 * row
        children = [(x + left + 1, y + top + 1, component, 0, 1) for top, left in product((0, 256), repeat=2)]
        for coordinates in [(x + 4, y + 4, component, 1, 1), *children, (x + 6, y + 6, component, 1, 0)]:
            headers += struct.pack(
                "<HHIHHI5IHHII", 0xFFFE, 0xE000, 40, 0x301D, 0x200E, 20, *coordinates, 0x301D, 0x2012, 4, 0
            )
        block_id = (6 * component + 5) * top_count + row * column_count + column
        blocks[block_id] = _encode_code_block(components[component][y // 4 :, x // 4 :][:128, :128])
    dimensions = [_format_attribute(0x2007, spacing_um)] * 2
    general_header = _format_attribute(0x2003, dimensions, "UFSImageDimension") + _format_attribute(
        0x200F, 16
    )
    image = (
        _format_attribute(0x1004, "WSI")
        + _format_attribute(
            0x2000,
            [
                general_header,
                _format_ranges((0, padded.shape[1] - 1), (0, padded.shape[0] - 1), (0, 2), (0, 1), (0, 3)),
            ],
            "UFSImageGeneralHeader",
        )
        + _format_attribute(
            0x2009,
            [_format_ranges((0, 127), (0, 127), (0, 0), (0, 0), (0, 0))],
            "UFSImageBlockHeaderTemplate",
        )
        + _format_attribute(0x2014, base64.b64encode(struct.pack("<I", len(headers)) + headers).decode())
    )
    body = _format_attribute(0x1001, "5.0") + _format_attribute(0x1003, [image], "DPScannedImage")
    root = f'<DataObject ObjectType="DPUfsImport">{body}</DataObject>'
    header = f'<?xml version="1.0" encoding="UTF-8"?>{root}\r\n\x04'.encode()
    table, data = b"", b""
    for block_id in range(18 * top_count):
        block = blocks.get(block_id, b"")
        offset = len(header) + 8 + 40 * 18 * top_count + len(data)
        table += struct.pack(
            "<HHIHHIQHHIQ", 0xFFFE, 0xE000, 32, 0x301D, 0x2010, 8, offset, 0x301D, 0x2011, 8, len(block)
        )
        data += block
    path.write_bytes(header + struct.pack("<HHI", 0x301D, 0x2015, len(table)) + table + data)
    return path
