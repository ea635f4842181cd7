"""The GPU runtime: its logic on the CPU, and on CUDA where there is one."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from grading.errors import UsageError
from grading.inference.prediction import Model
from grading.runtimes import Output, devices, load_network, select_runtime
from grading.runtimes.batch_merging import BatchMerger
from grading.training.importing import import_model
from tests.bundles import write_bundle
from tests.grading.training.importing.support import build_small_resnet, make_varied_tissue, write_wsinfer

torch = pytest.importorskip("torch")
pytest.importorskip("timm")
pytest.importorskip("pnnx")
from safetensors.torch import save_file  # noqa: E402

from grading.runtimes.torch import MAX_HALF_ERROR, TorchNetwork  # noqa: E402

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
TILES = make_varied_tissue(144).reshape(3, 48, 3, 48, 3).swapaxes(1, 2).reshape(9, 48, 48, 3)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    source = write_wsinfer(tmp_path_factory.mktemp("gpu") / "source", architecture="test_resnet")
    save_file(build_small_resnet().state_dict(), source / "model.safetensors")
    return import_model(source, source.parent / "model")


def test_torch_output_matches_ncnn(bundle, monkeypatch):
    monkeypatch.setenv("SLIDEGRADE_DEVICE", "cpu")
    expected = load_network(bundle)(TILES)
    monkeypatch.setenv("SLIDEGRADE_DEVICE", "torch:cpu")
    network = load_network(bundle)
    assert isinstance(network, TorchNetwork)
    np.testing.assert_allclose(network(TILES).probabilities, expected.probabilities, atol=1e-4)
    np.testing.assert_allclose(network(TILES).features, expected.features, atol=1e-3)


def test_gpu_is_selected_automatically_for_rebuildable_bundles(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_has_driver", lambda: True)
    monkeypatch.setattr(devices, "detect_accelerator", devices.detect_accelerator.__wrapped__)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert (devices.select_torch_device(bundle), Model(bundle).max_concurrent_slides) == ("cuda", 4)
    assert select_runtime(write_bundle(tmp_path)) == "ncnn"
    monkeypatch.setenv("SLIDEGRADE_DEVICE", "cpu")
    assert (select_runtime(bundle), Model(bundle).max_concurrent_slides) == ("ncnn", 1)
    monkeypatch.setenv("SLIDEGRADE_DEVICE", "abacus")
    with pytest.raises(UsageError, match="'abacus' cannot be used"):
        load_network(bundle)


@pytest.mark.parametrize(
    ("has_driver", "tile_count", "is_imported"), [(False, 5000, 0), (True, 20, 0), (True, 64, 1)]
)
def test_torch_is_imported_only_with_a_gpu_and_enough_tiles(bundle, has_driver, tile_count, is_imported):
    # A torch import raises ImportError, which is detected without the seconds that the import would take.
    code = (
        "import sys; from grading.bundles.bundle import load_bundle; from grading.inference.prediction import Model;"
        f"from grading.runtimes import devices; devices._has_driver = lambda: {has_driver};"
        "model = Model(load_bundle(sys.argv[1])); model.max_concurrent_slides; assert 'torch' not in sys.modules;"
        f"devices._has_torch = lambda: True; sys.modules['torch'] = None; "
        f"model.select_for_tile_count({tile_count}).network"
    )
    process = subprocess.run(
        [sys.executable, "-c", code, bundle.folder], capture_output=True, text=True, check=False
    )
    assert (process.returncode, "import of torch halted" in process.stderr) == (is_imported, is_imported)


@needs_cuda
def test_gpu_output_matches_cpu_for_any_batch_size(bundle):
    tiles = np.concatenate([TILES, TILES[:, ::-1]] * 120)
    expected, network = load_network(bundle, "ncnn")(tiles).probabilities, load_network(bundle)
    full_precision = TorchNetwork(bundle, is_half=False)(tiles).probabilities
    np.testing.assert_allclose(full_precision, expected, atol=1e-4)
    half_precision = network(tiles).probabilities
    assert network.is_half and 0 < np.abs(half_precision - expected).max() <= MAX_HALF_ERROR
    np.testing.assert_array_equal(network(tiles[3:5]).probabilities, half_precision[3:5])


@needs_cuda
def test_network_runs_on_gpu_if_graph_capture_fails(bundle):
    expected, network = load_network(bundle, "ncnn")(TILES).probabilities, load_network(bundle)
    network._module.register_forward_pre_hook(lambda module, inputs: inputs[0].cpu().to(inputs[0].device))
    for candidate in (network, network, load_network(bundle)):
        np.testing.assert_allclose(candidate(TILES).probabilities, expected, atol=MAX_HALF_ERROR)


@needs_cuda
def test_gpu_memory_limit_reduces_the_batch_size(bundle):
    expected, network = load_network(bundle, "ncnn")(TILES).probabilities, load_network(bundle)
    initial_batch_size = network._max_batch_size
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + 150e6
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    try:
        np.testing.assert_allclose(network(TILES).probabilities, expected, atol=MAX_HALF_ERROR)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert network._max_batch_size < initial_batch_size


def test_half_precision_is_kept_only_while_it_is_accurate(bundle, monkeypatch):
    monkeypatch.setenv("SLIDEGRADE_DEVICE", "torch:cpu")
    full_precision = TorchNetwork(bundle, is_half=False)(TILES).probabilities
    network = TorchNetwork(bundle, is_half=True)
    first, *_, last = (network(TILES).probabilities for _ in range(9))
    np.testing.assert_array_equal(first, last)  # whether or not they were among the checked tiles
    assert network.is_half and 0 < np.abs(last - full_precision).max() <= MAX_HALF_ERROR

    # Scaling up and down again overflows in half precision only.
    convolution = next(layer for layer in network._module.modules() if isinstance(layer, torch.nn.Conv2d))
    convolution.register_forward_hook(lambda layer, inputs, output: output * 2.0**20 / 2.0**20)
    np.testing.assert_allclose(network(TILES).probabilities, full_precision, atol=1e-5)
    assert not network.is_half


def test_batches_shrink_when_memory_runs_out(bundle, monkeypatch):
    monkeypatch.setenv("SLIDEGRADE_DEVICE", "torch:cpu")
    network, batch_sizes = TorchNetwork(bundle, is_half=False), []
    expected = network(TILES).probabilities

    def limit_memory(module, inputs):
        batch_sizes.append(len(inputs[0]))
        if batch_sizes[-1] > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")

    network._module.register_forward_pre_hook(limit_memory)
    np.testing.assert_allclose(network(TILES).probabilities, expected, atol=1e-5)
    assert batch_sizes == [9, 4, 2, 2, 2, 2, 1]


def test_merged_calls_receive_their_rows_and_errors():
    batch_sizes, barrier = [], threading.Barrier(8)

    def run_slowly(tiles):
        batch_sizes.append(len(tiles))
        time.sleep(0.05)
        if (tiles == 99).any():
            raise ValueError("batch failed")
        return Output(tiles * 2.0, tiles + 1.0)

    def call(number):
        barrier.wait()
        return merger(np.full((2, 1), number))

    merger = BatchMerger(run_slowly, max_batch_size=8)
    with ThreadPoolExecutor(8) as pool:
        for number, output in enumerate(pool.map(call, range(8))):
            assert output.probabilities.tolist() == [[2 * number]] * 2
            assert output.features.tolist() == [[number + 1]] * 2
        assert sum(batch_sizes) == 16 and 2 < max(batch_sizes) <= 8
        assert all(
            isinstance(future.exception(), ValueError) for future in [pool.submit(call, 99) for _ in range(8)]
        )
