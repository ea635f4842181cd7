"""Opening an entry's pixels: relocation, transforms, pixel size and series."""

import shutil
import unicodedata

import cv2
import numpy as np
import pytest
import tifffile

from grading.errors import FailedError, RefusedError, SlidegradeError
from grading.slide import Spacing
from integration.files import content_fingerprint
from integration.qupath.builders import BIO_FORMATS, OPENSLIDE
from integration.qupath.create import NewSlide, create_project
from integration.qupath.locations import find_file
from tests import slides
from tests.integration.qupath.support import (
    FIXTURES,
    SLIDE_NAME,
    copy_project,
    edit_entry,
    get_fingerprint,
    open_project,
    read_whole_slide,
)

PIXELS = cv2.imdecode(np.fromfile(FIXTURES / "slide.png", np.uint8), cv2.IMREAD_COLOR)[..., ::-1]


@pytest.fixture
def project(tmp_path):
    return copy_project(tmp_path)


def write_scn(path, pixels, corner_px, glass_px):
    """Write a Leica slide at 1 µm per pixel with one scanned area."""
    height, width = pixels.shape[:2]
    description = f"""<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
    <collection sizeX="{glass_px[0]}000" sizeY="{glass_px[1]}000"><image>
    <pixels sizeX="{width}" sizeY="{height}"><dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/></pixels>
    <view sizeX="{width}000" sizeY="{height}000" offsetX="{corner_px[0]}000" offsetY="{corner_px[1]}000"/>
    <scanSettings><objectiveSettings><objective>10</objective></objectiveSettings>
    <illuminationSettings><illuminationSource>brightfield</illuminationSource></illuminationSettings>
    </scanSettings></image></collection></scn>"""
    tifffile.imwrite(path, pixels, tile=(256, 256), photometric="rgb", description=description, metadata=None)
    return path


def set_builder(project, **fields):
    edit_entry(project, 1, lambda entry: entry["serverBuilder"].update(fields))


def wrap_builder(project, kind, **fields):
    edit_entry(
        project,
        1,
        lambda e: e.update(serverBuilder={"builderType": kind, "builder": e["serverBuilder"], **fields}),
    )


def test_plain_cropped_and_rotated_entries_of_a_moved_project(project):
    for entry_id, expected in {1: PIXELS, 6: PIXELS[200:800, 100:900], 7: np.rot90(PIXELS, -1)}.items():
        pixels, spacing = read_whole_slide(project, entry_id)
        assert np.array_equal(pixels, expected) and spacing == Spacing(0.5, 0.5)
    pixel_hashes = [get_fingerprint(project, entry_id).partition("@")[0] for entry_id in (1, 6, 7)]
    assert len(set(pixel_hashes)) == 3 and pixel_hashes[0] == content_fingerprint(FIXTURES / "slide.png")


def test_transforms_nest(project):
    wrap_builder(project, "flipped", flip="HORIZONTAL")
    wrap_builder(project, "cropped", region={"x": 10, "y": 20, "width": 900, "height": 700, "z": 0, "t": 0})
    wrap_builder(project, "pyramidize")
    wrap_builder(project, "rotated", rotation="ROTATE_270")
    wrap_builder(project, "flipped", flip="VERTICAL")
    assert np.array_equal(read_whole_slide(project, 1)[0], np.rot90(PIXELS[:, ::-1][20:720, 10:910])[::-1])


def test_unsupported_builder_types_are_listed_and_refused(project):
    wrap_builder(project, "affine")
    assert len(list(open_project(project).entries())) == 8
    for entry_id, kind in {1: "'affine'", 8: "6 channels"}.items():
        with pytest.raises(RefusedError, match=kind):
            read_whole_slide(project, entry_id)


def set_calibration(project, x, y, unit="µm"):
    sizes = {"pixelWidth": {"value": x, "unit": unit}, "pixelHeight": {"value": y, "unit": unit}}
    edit_entry(project, 1, lambda entry: entry["serverBuilder"]["metadata"].update(pixelCalibration=sizes))


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ((0.25, 0.3), Spacing(0.25, 0.3)),
        ((250, 250, "nm"), Spacing(0.25, 0.25)),
        ((1, 1, "px"), Spacing(2, 2)),
        ((352.8, 352.8), None),
    ],
)
def test_project_pixel_size_takes_precedence_over_the_file(tmp_path, stored, expected):
    slide = slides.write_tiff(tmp_path / "a.tif", slides.generate_blank(256, 256), spacing_um=2.0)
    project = create_project(tmp_path / "p.qpproj", [NewSlide(slide)])
    before = get_fingerprint(project)
    set_calibration(project, *stored)
    assert read_whole_slide(project, 1)[1] == expected and get_fingerprint(project) != before


def test_without_a_pixel_size_the_magnification_gives_a_nominal_one(project):
    set_calibration(project, 1, 1, "px")
    assert read_whole_slide(project, 1)[1] == Spacing(0.5, 0.5, nominal=True)


def test_another_slide_under_the_same_name_is_refused(project, tmp_path):
    (tmp_path / "slides" / SLIDE_NAME).write_bytes(cv2.imencode(".png", PIXELS[:1000])[1])
    with pytest.raises(RefusedError, match="2,048 x 1,536 px, but the file has 2,048 x 1,000"):
        read_whole_slide(project, 1)


def test_moving_changes_neither_id_nor_fingerprint_and_a_missing_slide_names_the_fix(project, tmp_path):
    before = get_fingerprint(project)
    shutil.move(tmp_path / "slides", tmp_path / "elsewhere")
    with pytest.raises(FailedError, match=r'--path-map "/data/histology/project/v0\.7\.0/slides=FOLDER"'):
        read_whole_slide(project, 1)
    repository = open_project(
        project, path_map=(("/data/histology/project/v0.7.0/slides", str(tmp_path / "elsewhere")),)
    )
    assert repository.fingerprint(repository.entry("1")) == before


@pytest.mark.parametrize(
    ("uri", "saved_uri", "prefix"),
    [
        ("file:/C:/Lab/scans/a%20%C3%A9+1.svs", "file:/C:/Lab/project/p.qpproj", None),
        ("file:///c:/lab/scans/a%20e%CC%81+1.svs", "file:/C:/Lab/project/p.qpproj", None),
        ("file:////nas/lab/scans/a%20é+1.svs", "file://nas/lab/project/p.qpproj", None),
        ("file:/D:/Scans/a%20%C3%A9+1.svs", "file:/C:/Lab/project/p.qpproj", "d:\\scans\\"),
        ("file:/D:/a%20%C3%A9+1.svs", None, "D:"),
        ("file://nas/share/a%20%C3%A9+1.svs", None, "\\\\NAS\\share"),
        ("file:/Volumes/My%20Disk/a%20%C3%A9+1.svs", None, "file:///Volumes/My%20Disk/"),
    ],
)
def test_slides_of_a_project_from_another_machine_are_found(tmp_path, uri, saved_uri, prefix):
    slide = tmp_path / "scans" / unicodedata.normalize("NFC", "a é+1.svs")
    slide.parent.mkdir()
    slide.touch()
    path_map = [(prefix, str(slide.parent))] if prefix else []
    assert find_file(uri, tmp_path / "project" / "p.qpproj", saved_uri, path_map).samefile(slide)


@pytest.mark.parametrize(
    "uri", ["file:/D:/scans2/a.svs", "file:/D:/scans/../a.svs", "file:/D:/scans/%2E%2E/a.svs"]
)
def test_path_map_matches_whole_components_and_stays_inside_its_directory(tmp_path, uri):
    (tmp_path / "scans" / "2").mkdir(parents=True)
    for path in (tmp_path / "a.svs", tmp_path / "scans" / "2" / "a.svs"):
        path.touch()
    with pytest.raises(FailedError):
        find_file(uri, tmp_path / "p.qpproj", None, [("D:/scans", str(tmp_path / "scans"))])


@pytest.mark.parametrize(
    ("suffix", "arguments", "series"),
    [("", ["--series", "1"], 1), ("", ["--series=0"], 0), ("#1", [], 1), ("?series=1", [], 1)],
)
def test_a_bio_formats_series_is_the_right_image(project, tmp_path, suffix, arguments, series):
    images = [slides.generate_blank(512, 512, (grey,) * 3) for grey in (100, 200)]
    path = slides.write_ome_tiff(tmp_path / "two.ome.tif", dict(zip("ab", images, strict=True)))
    set_builder(
        project, providerClassName=BIO_FORMATS, uri=path.as_uri() + suffix, args=arguments, metadata=None
    )
    assert np.array_equal(read_whole_slide(project, 1)[0], images[series])


@pytest.mark.parametrize(
    "arguments", [["--series", "1"], ["--name", "label"], ["--dims", "XYZCT"], ["--series"]]
)
def test_a_series_that_cannot_be_mapped_is_refused(project, tmp_path, arguments):
    path = slides.write_svs(tmp_path / "a.svs", slides.generate_blank(512, 512))
    set_builder(project, providerClassName=BIO_FORMATS, uri=path.as_uri(), args=arguments, metadata=None)
    with pytest.raises(RefusedError):
        read_whole_slide(project, 1)


@pytest.mark.parametrize(
    ("provider", "arguments", "cropped"),
    [(OPENSLIDE, [], True), (OPENSLIDE, ["--no-crop"], False)],
)
def test_the_bounds_offset_applies_as_in_qupath(project, tmp_path, provider, arguments, cropped):
    scan = np.full((256, 512, 3), 90, np.uint8)
    path = write_scn(tmp_path / "a.scn", scan, corner_px=(300, 200), glass_px=(1024, 768))
    size = {"width": 512, "height": 256} if cropped else {"width": 1024, "height": 768}
    set_builder(project, providerClassName=provider, uri=path.as_uri(), args=arguments, metadata=size)
    rows, columns = np.nonzero(read_whole_slide(project, 1)[0][..., 0] < 128)
    assert (columns.min(), rows.min(), len(rows)) == (*((0, 0) if cropped else (300, 200)), 512 * 256)


def test_a_bio_formats_entry_of_one_scanned_area_is_refused_not_shifted(project, tmp_path):
    path = write_scn(
        tmp_path / "a.scn", slides.generate_blank(512, 256), corner_px=(300, 200), glass_px=(1024, 768)
    )
    size = {"width": 512, "height": 256}
    set_builder(
        project, providerClassName=BIO_FORMATS, uri=path.as_uri(), args=["--series", "0"], metadata=size
    )
    with pytest.raises(RefusedError):
        read_whole_slide(project, 1)


@pytest.mark.parametrize("uri", [None, 5, "", "s3://bucket/a.svs", "file://[", "file:/a%00b", "http://[x/"])
def test_invalid_uri_fails_only_its_entry(project, uri):
    set_builder(project, uri=uri)
    assert len(list(open_project(project).entries())) == 8
    with pytest.raises(SlidegradeError):
        read_whole_slide(project, 1)


def test_real_projects_without_slides_name_the_option_to_set(shared_data):
    reasons = set()
    for project in shared_data.glob("annotations/**/*.qpproj"):
        repository = open_project(project)
        for entry in repository.entries():
            with pytest.raises(SlidegradeError, match=r"--path-map|--omero-server") as error:
                repository.open(entry)
            reasons.add((project.parent.name, error.type))
    assert sorted(kind.__name__ for _, kind in reasons) == ["FailedError"] * 3 + ["RefusedError"]
