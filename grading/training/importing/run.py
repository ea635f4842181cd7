"""`models import`: converts a third-party model to a bundle, and verifies that the probabilities match."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from pydantic import ValidationError

from grading.arrays import Floats, Pixels
from grading.bundles.bundle import Bundle, seal_bundle
from grading.bundles.manifest import Manifest
from grading.errors import (
    EXTRAS,
    BundleError,
    MissingExtraError,
    SlidegradeError,
    UsageError,
    format_validation_errors,
)
from grading.runtimes import load_network, normalise_tiles, to_probabilities
from grading.runtimes.ncnn import GRAPH_FILE, WEIGHTS_FILE
from grading.training.export.destination import move_bundle, open_staging_directory, resolve_destination
from grading.training.export.model_card import CARD_FILE
from grading.training.importing.manifest_builder import build_manifest, resolve_input_settings
from grading.training.importing.options import ImportOptions
from grading.training.importing.sources import find_model

MAX_PROBABILITY_ERROR = 0.0005
_MAX_LOG_ERROR = 0.02  # detects errors that probabilities near 0 and 1 would hide
_CHECK_TILE_COUNT = 6
_CARD_TEMPLATE = """# {name}

{description}. Licence: {licence}. Research software, not a medical device.

Its makers' own card tells what it was trained on. It has no guard against other tissue until it is fitted.
"""

_log = logging.getLogger(__name__)


def import_model(
    source: str | Path,
    out: str | Path,
    *,
    model_name: str | None = None,
    options: ImportOptions | None = None,
) -> Bundle:
    """Convert a third-party tile classifier to a bundle, and verify that it gives the same probabilities.

    The bundle gives no negative label until `fit_model` has fitted its familiarity check.

    Args:
        source: A WSInfer or timm directory, a Hugging Face name, or an ONNX, Keras, safetensors or
            TorchScript file.
        out: The directory for the bundle. An existing bundle there is kept as `OUT.previous`.
        model_name: The name of the model. By default the name of `out`.
        options: The values that the model's files do not state, or that override them.

    Returns:
        The new bundle.

    Raises:
        UsageError: The model is unsupported, a required option is missing, or the conversion is inaccurate.
        FailedError: A download failed.

    Example:
        >>> bundle = slidegrade.import_model("~/wsinfer/breast-tumour", "~/models/breast")
        >>> slidegrade.grade("~/slides", bundle)
    """
    options = options or ImportOptions()
    output_directory, name = resolve_destination(out, model_name)
    with open_staging_directory(output_directory) as temporary_directory:
        (staging_directory := temporary_directory / "bundle").mkdir()
        with _translate_errors(source):
            external_model = find_model(source, options)
            tiling, preprocessing = resolve_input_settings(external_model, options)
            network, tiles = external_model.load(), _generate_check_tiles(tiling.input_px)
            outputs = network(normalise_tiles(tiles, preprocessing))
            if outputs.ndim > 2 and outputs[0].squeeze().ndim > 1:
                raise UsageError(f"{source} gives a map for each tile, not one value for each class")
            outputs = outputs.reshape(len(tiles), -1)
            manifest = build_manifest(external_model, options, name, tiling, preprocessing, outputs.shape[1])
            spec = network.write_files(tiling.input_px, staging_directory, temporary_directory)
        sums_to_one = (
            outputs.shape[1] > 1 and outputs.min() >= 0 and np.allclose(outputs.sum(1), 1, atol=2e-3)
        )
        if external_model.kind == "WSInfer":  # WSInfer always applies softmax or sigmoid to the outputs
            spec = spec.model_copy(update={"output": "logits"})
        elif sums_to_one:
            spec = spec.model_copy(update={"output": "probabilities"})
        elif spec.output == "probabilities" and outputs.shape[1] > 1:
            raise UsageError(
                f"{source} has a sigmoid for each class, but a tile's classes must exclude each other"
            )
        (staging_directory / CARD_FILE).write_text(_CARD_TEMPLATE.format(**dict(manifest)), encoding="utf-8")
        manifest = manifest.model_copy(update={"network": spec})
        _verify_and_seal(
            staging_directory, manifest, tiles, to_probabilities(outputs, spec.output == "logits")
        )
        return move_bundle(staging_directory, output_directory)


def _verify_and_seal(staging_directory: Path, manifest: Manifest, tiles: Pixels, expected: Floats) -> None:
    try:
        error = _measure_probability_error(seal_bundle(staging_directory, manifest), tiles, expected)
    except UsageError:
        if "timm" not in manifest.network.options or manifest.network.runtime == "torch":
            raise
        _log.warning(
            "ncnn cannot run %s faithfully, so grading with it needs torch", manifest.network.architecture
        )
        for name in (GRAPH_FILE, WEIGHTS_FILE):
            (staging_directory / name).unlink(missing_ok=True)
        network = manifest.network.model_copy(update={"runtime": "torch"})
        _verify_and_seal(staging_directory, manifest.model_copy(update={"network": network}), tiles, expected)
    else:
        seal_bundle(
            staging_directory,
            manifest.model_copy(update={"results": {"import": {"probability_error": error}}}),
        )


@contextmanager
def _translate_errors(source: str | Path) -> Iterator[None]:
    """Convert the exceptions of the various model libraries to `UsageError`."""
    try:
        yield
    except SlidegradeError:
        raise
    except ValidationError as error:
        raise UsageError(
            f"{source} cannot be imported: {format_validation_errors(error.errors())}"
        ) from error
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in EXTRAS["train"]:
            raise MissingExtraError("train") from error
        text = str(error).partition("Exception raised from")[0]  # torch's C++ stack follows
        lines = text.strip().splitlines() or [repr(error)]
        raise UsageError(f"{source} cannot be imported: {lines[-1][-400:]}") from error


def _measure_probability_error(bundle: Bundle, tiles: Pixels, expected: Floats) -> float:
    try:
        actual = load_network(bundle, bundle.manifest.network.runtime)(tiles).probabilities
    except BundleError as error:
        raise UsageError("The network has a layer that the runtime lacks, so it was not imported") from error
    if actual.shape != expected.shape or not np.isfinite(np.stack([actual, expected])).all():
        raise UsageError("The network does not give one number for each class, so it was not imported")
    difference = float(np.abs(actual - expected).max())
    epsilon = 1e-30 if bundle.manifest.network.output == "logits" else 1e-4
    logs = np.log(np.stack([actual, expected]) + epsilon)
    if difference > MAX_PROBABILITY_ERROR or not np.allclose(
        logs[0], logs[1], rtol=1e-3, atol=_MAX_LOG_ERROR
    ):
        raise UsageError(
            f"After conversion the probabilities differ by up to {difference:.2g}, and their logarithms by "
            f"{np.ptp(logs, axis=0).max():.2g}, so the network was not imported"
        )
    return difference


def _generate_check_tiles(side_px: int) -> Pixels:
    """Return synthetic tiles of random haematoxylin and eosin patterns, from coarse to fine."""
    rng, tiles = np.random.default_rng(0), []
    for cell_count in np.geomspace(4, side_px // 2, _CHECK_TILE_COUNT).astype(int):
        concentrations = cv2.resize(rng.random((cell_count, cell_count, 2)) ** (3, 1), (side_px, side_px))
        density = concentrations * rng.uniform(0.5, 2, 2) @ ((0.65, 0.70, 0.29), (0.07, 0.99, 0.11))
        tiles.append(240 * np.exp(-density) + rng.uniform(0, 12, density.shape))
    return np.array(tiles).astype(np.uint8)
