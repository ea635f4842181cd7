"""Downsample factors of levels that OMERO reports padded to whole tiles."""

import pytest

pytest.importorskip("omero")

from tests.grading.readers import layouts
from tests.omero_standin.stores import ArrayPixels

pytestmark = pytest.mark.omero


@pytest.mark.parametrize(("side_px", "downsamples"), [(None, (1, 2, 4)), (500, (1, 4))])
def test_padded_levels_have_their_true_downsample(standin, owner, side_px, downsamples):
    scan = layouts.SCAN[:side_px, :side_px]
    source = ArrayPixels(*layouts.build_padded_levels(scan, downsamples, (256, 256)))
    image = standin.add_image(owner.name, "slide", source)
    with owner.connect(f"Image:{image}") as repository, repository.open(next(repository.entries())) as slide:
        assert tuple(level.downsample_x for level in slide.levels) == downsamples
        layouts.assert_levels_show(slide, scan)
