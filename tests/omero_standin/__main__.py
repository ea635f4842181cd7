"""Serve slide files, with their GeoJSON outlines and slides.csv rows, until interrupted.

The first line of output is a JSON object with the target and the credentials.
"""

import argparse
import contextlib
import gc
import json
import secrets
import signal
import threading
from pathlib import Path

import omero.model
import shapely
from omero.rtypes import rstring

from integration.access import Access
from integration.omero.shapes import format_polygon_points
from integration.targets import connect
from tests.omero_standin.server import StandIn
from tests.omero_standin.stores import ArrayPixels, SlidePixels

USER = "pathologist"


def convert_to_planar(pixels):
    """Return `pixels` with each channel contiguous in memory, because getTile reads one channel."""
    return pixels.transpose(2, 0, 1).copy().transpose(1, 2, 0)


def insert_annotations(db, image, snapshot):
    def insert(kind, **fields):
        return db.insert(kind, image.owner, image.group, **fields)

    for outline in snapshot.annotations:
        for polygon in shapely.get_parts(outline.geometry) if outline.mark is None else ():
            if polygon.area:
                points, text = rstring(format_polygon_points(polygon)), rstring(outline.class_name or "")
                insert("Polygon", roi=insert("Roi", image=image), points=points, textValue=text)
    pairs = [omero.model.NamedValue(*pair) for pair in snapshot.metadata.items()]
    if pairs := [pair for pair in pairs if not pair.name.startswith("slidegrade.")]:
        insert("ImageAnnotationLink", parent=image, child=insert("MapAnnotation", mapValue=pairs))


def add_slide(server, path, dataset_id, options):
    with connect(str(path), Access()) as repository:
        entry = next(repository.entries())
        slide, snapshot = repository.open(entry), repository.read(entry)
    source = SlidePixels(slide)
    if options.decoded:
        source = ArrayPixels(
            *(convert_to_planar(slide.read(level, 0, 0, *size)) for level, size in enumerate(source.sizes))
        )
    spacing_um = slide.spacing and (slide.spacing.x_um, slide.spacing.y_um)
    for _ in range(options.copies):
        image_id = server.add_image(USER, path.name, source, spacing_um, dataset_id)
        insert_annotations(server.db, server.db.get("Image", image_id), snapshot)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.omero_standin", description=__doc__)
    parser.add_argument("slides", nargs="*", type=Path)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--delay-ms", type=float, default=0, help="added to every call")
    parser.add_argument("--copies", type=int, default=1, help="images for each slide")
    parser.add_argument(
        "--decoded", action="store_true", help="decode at the start, so that serving takes little CPU"
    )
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(50_000)  # avoids repeated garbage collector scans of all rows
    with StandIn(options.port) as server, contextlib.suppress(KeyboardInterrupt):
        password = secrets.token_hex(8)
        server.add_user(USER, password, server.add_group("lab"))
        dataset_id = server.add_dataset(USER)
        for path in options.slides:
            add_slide(server, path, dataset_id, options)
        server.faults.delay_s = options.delay_ms / 1000
        address = f"{server.host}:{server.port}"
        environment = {
            "OMERO_HOST": address,
            "OMERO_USER": USER,
            "OMERO_PASSWORD": password,
            "OMERO_CA_FILE": str(server.ca_file),
        }
        login = {"environment": environment, "root_password": server.root_password}
        print(json.dumps({"target": f"omero://{address}/Dataset:{dataset_id}", **login}), flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
