"""Raw tile reads: levels, channels, errors and pixel stores."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

pytest.importorskip("omero")

import omero

from grading.errors import DamagedRegionError, FailedError, RefusedError
from tests.integration.server.support import wait_until
from tests.omero_standin.dispatch import build_server_error
from tests.omero_standin.stores import ArrayPixels

pytestmark = pytest.mark.omero


def generate_noise(width, height, dtype=np.uint8, channels=3):
    return np.random.default_rng(width).integers(0, np.iinfo(dtype).max, (height, width, channels), dtype)


@pytest.fixture
def open_slide(standin, owner):
    """Open slides in the owner's session, which outlives the repository, so that leaked stores are detected."""

    @contextmanager
    def open_source(source, **settings):
        image, key = standin.add_image(owner.name, "slide", source), owner.client.getSessionId()
        standin.calls.clear()
        try:
            with (
                owner.connect(f"Image:{image}", session_key=key, **settings) as repository,
                repository.open(next(repository.entries())) as slide,
            ):
                # Wait for all stores: one whose creation reply is lost in a disconnect can never be closed.
                wait_until(lambda: standin.calls.count("setPixelsId") >= slide.read_concurrency)
                yield slide
        finally:
            assert owner.sf.activeServices() == []

    return open_source


def test_concurrent_reads_select_correct_level_with_limited_stores(standin, open_slide):
    levels = [generate_noise(2400, 120), generate_noise(600, 30), generate_noise(200, 10)]
    standin.calls.clear()
    with open_slide(ArrayPixels(*levels), stores=2) as slide, ThreadPoolExecutor(6) as pool:
        assert [level.downsample_x for level in slide.levels] == [1, 4, 12] and slide.read_concurrency == 2
        order = [0, 2, 1] * 4
        reads = [
            pool.submit(slide.read, level, 3, 2, *(np.array(levels[level].shape[1::-1]) - 3).tolist())
            for level in order
        ]
        for level, read in zip(order, reads, strict=True):
            np.testing.assert_array_equal(read.result(), levels[level][2:-1, 3:])
    assert standin.calls.count("createRawPixelsStore") <= 2


@pytest.mark.parametrize("bits", [12, 16])
def test_uint16_samples_are_big_endian_and_scaled_by_bit_depth(owner, bits):
    pixels = generate_noise(20, 10, np.uint16) >> (16 - bits)
    image = owner.create_image("slide", pixels)
    with owner.connect(f"Image:{image}") as repository, repository.open(next(repository.entries())) as slide:
        np.testing.assert_array_equal(slide.read(0, 0, 0, 20, 10), pixels >> (bits - 8))


@pytest.mark.parametrize("channels", [1, 4])
def test_non_rgb_image_is_refused(open_slide, channels):
    with (
        pytest.raises(RefusedError, match="brightfield"),
        open_slide(ArrayPixels(generate_noise(8, 8, channels=channels))),
    ):
        pass


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (omero.MissingPyramidException, "pyramid"),
        (omero.LockTimeout, "busy"),
        (omero.ResourceError, "the cause"),
    ],
)
def test_unavailable_pixels_raise_retryable_error(open_slide, kind, cause):
    source = ArrayPixels(generate_noise(8, 8))
    source.open_error = build_server_error(kind, "the cause")
    with pytest.raises(FailedError, match=cause), open_slide(source):
        pass


def test_missing_pyramid_is_requested_once(standin, open_slide):
    source = ArrayPixels(generate_noise(8, 8))
    source.open_error = build_server_error(omero.MissingPyramidException, "")
    standin.calls.clear()
    with pytest.raises(FailedError, match="pyramid"), open_slide(source):
        pass
    assert standin.calls.count("setPixelsId") == 1


def test_cached_region_needs_no_server_call(standin, open_slide, monkeypatch):
    monkeypatch.setattr("integration.omero.pixels._CACHE_MAX_BYTES", 30 * 20 * 3)
    source = ArrayPixels(generate_noise(80, 80), generate_noise(40, 40))

    def count_tile_calls(level, x, y, width, height):
        standin.calls.clear()
        pixels = slide.read(level, x, y, width, height)
        np.testing.assert_array_equal(pixels, source.read(level, x, y, width, height))
        pixels[:] = 0
        return standin.calls.count("getTile")

    with open_slide(source) as slide:
        for uncached_region in (
            (0, 4, 7, 30, 20),
            (0, 6, 7, 30, 20),
            (0, 5, 6, 9, 9),
            (0, 5, 8, 9, 20),
            (1, 5, 7, 9, 9),
        ):
            assert count_tile_calls(0, 5, 7, 30, 20) == 3  # evicted by the previous read
            assert count_tile_calls(0, 5, 7, 30, 20) == count_tile_calls(0, 26, 24, 9, 3) == 0
            assert count_tile_calls(*uncached_region) == 3


def test_closed_slide_opens_no_store(open_slide):
    with open_slide(ArrayPixels(generate_noise(8, 8))) as slide:
        slide.close()
        with pytest.raises(FailedError, match="closed"):
            slide.read(0, 0, 0, 8, 8)


def test_damaged_tile_fails_only_its_region(open_slide):
    source = ArrayPixels(generate_noise(40, 40))
    source.damaged_point = (30, 30)
    with open_slide(source) as slide:
        with pytest.raises(DamagedRegionError):
            slide.read(0, 20, 20, 20, 20)
        np.testing.assert_array_equal(slide.read(0, 0, 0, 20, 20), source.levels[0][:20, :20])


@pytest.mark.parametrize("channel", range(3))
def test_read_is_retried_after_disconnect(standin, open_slide, channel):
    source = ArrayPixels(generate_noise(80, 80), generate_noise(40, 40))
    with open_slide(source) as slide:
        standin.faults.schedule_disconnect(channel, "getTile")
        np.testing.assert_array_equal(slide.read(1, 0, 0, 40, 40), source.levels[1])
        assert not standin.faults.is_disconnect_pending


def test_outage_fails_slide(standin, open_slide):
    with open_slide(ArrayPixels(generate_noise(8, 8))) as slide:
        standin.faults.schedule_disconnect(outage=True)
        with pytest.raises(FailedError, match="No connection") as failure:
            slide.read(0, 0, 0, 8, 8)
        assert not isinstance(failure.value, DamagedRegionError)
        standin.faults.reset()


def test_parallel_reads_are_retried_after_disconnect(standin, owner):
    source = ArrayPixels(generate_noise(80, 80))
    with owner.connect(f"Image:{standin.add_image(owner.name, 'slide', source)}") as repository:
        standin.faults.schedule_disconnect(20, "getTile")
        with repository.open(next(repository.entries())) as slide, ThreadPoolExecutor(4) as pool:
            strips = list(pool.map(lambda y: slide.read(0, 0, y, 80, 4), range(0, 80, 4)))
    np.testing.assert_array_equal(np.vstack(strips), source.levels[0])
    assert not standin.faults.is_disconnect_pending
