import numpy as np
import pytest

from grading.bundles.bundle import seal_bundle
from grading.runtimes.ncnn import NcnnNetwork
from tests.bundles import write_bundle

# A residual block, so that a blob made before the shared convolution is still needed after it.
_GRAPH = """7767517
7 8
Input in0 0 1 in0
Convolution widen 1 1 in0 wide 0=256 1={step} 3={step} 6={stem}
Split split 1 2 wide main skip
Convolution heavy 1 1 main mixed 0=256 1=3 11=3 12=1 13=1 14=1 2=1 3=1 4=1 5=0 6=589824 9=1
BinaryOp add 2 1 mixed skip sum 0=0
Pooling mean 1 1 sum pooled 0=1 4=1
InnerProduct head 1 1 pooled out0 0=3 2=768
"""


@pytest.mark.parametrize(("stride", "tile_count"), [(4, 11), (6, 7), (32, 2)])
def test_batched_convolution_matches_individual_tiles(tmp_path, stride, tile_count):
    rng, stem_weight_count = np.random.default_rng(0), 256 * 3 * stride**2
    manifest = write_bundle(
        tmp_path, network={"architecture": "block", "options": {"features": "pooled"}}
    ).manifest
    (tmp_path / "network.param").write_text(_GRAPH.format(step=stride, stem=stem_weight_count))
    layers = [np.append(0, rng.normal(0, 0.03, size)) for size in (stem_weight_count, 589824, 768)]
    (tmp_path / "network.bin").write_bytes(np.concatenate(layers).astype("<f4").tobytes())
    network = NcnnNetwork(seal_bundle(tmp_path, manifest))
    assert network.batch_tiles > 1

    tiles = rng.integers(0, 256, (tile_count, 32, 32, 3), np.uint8)
    batched, individual = network(tiles), [network(tile[None]) for tile in tiles]
    np.testing.assert_allclose(batched.features, [output.features[0] for output in individual], atol=2e-4)
    np.testing.assert_allclose(
        batched.probabilities, [output.probabilities[0] for output in individual], atol=1e-5
    )
