"""Loads a model, and runs its network over a slide's tiles, concurrently with reading them."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from grading.arrays import Booleans, Doubles, Floats, Integers
from grading.bundles.bundle import Bundle, get_model_name, load_bundle
from grading.errors import BundleError
from grading.inference.cascade.decisive_tiles import DecisiveTileFinder
from grading.inference.cascade.student import Student
from grading.inference.cascade.triage import GROUP_TILES, Triage
from grading.inference.cascade.verification import verify_student_predictions
from grading.inference.shifted_tiles import search_shifted_tiles
from grading.inference.tile_source import TileBlock, TileSource
from grading.parallel import map_in_threads
from grading.quality.familiarity import FamiliarityModel
from grading.runtimes import Network, Output, get_batch_settings, load_network, run_in_batches
from grading.runtimes.devices import get_requested_device, may_use_gpu, select_torch_device
from grading.scoring.tile_map import TileMap
from grading.scoring.wide_deep import WideAndDeep

# Called with the processed and total tile counts. An exception from it cancels the slide.
ProgressCallback = Callable[[int, int], None]

_GPU_CONCURRENT_SLIDES = 4
_MIN_GPU_TILE_COUNT = 64
_LOAD_LOCK = threading.Lock()  # several slides may load a network concurrently

type ModelArgument = str | Path | Bundle | Model  # the `model` argument of the Python API


class Model:
    """A bundle whose networks are loaded on first use and then cached.

    Args:
        bundle: The bundle, from `load_bundle`.
        runtime: The name of a `slidegrade.runtimes` entry point. By default it is selected automatically.
    """

    def __init__(self, bundle: Bundle, runtime: str | None = None) -> None:
        self.bundle, self._runtime = bundle, runtime
        self.manifest = bundle.manifest
        self.name = bundle.name

    @cached_property
    def network(self) -> Network:
        return load_network(self.bundle, self._runtime)

    @cached_property
    def student(self) -> Student | None:
        """The cascade's student, or None. On a GPU, the teacher alone is faster than the student on the CPU."""
        if self.manifest.cascade is None or (not self._runtime and select_torch_device(self.bundle)):
            return None
        return Student(self.bundle)

    @property
    def max_concurrent_slides(self) -> int:
        """The number of slides to grade concurrently. One saturates the CPU; a GPU needs several to hide I/O."""
        return _GPU_CONCURRENT_SLIDES if may_use_gpu(self.bundle) else 1

    def select_for_tile_count(self, tile_count: int) -> "Model":
        """Return the CPU model if `tile_count` tiles take less time there than importing torch, else self."""
        has_choice = self.manifest.network.runtime != "torch" and may_use_gpu(self.bundle)
        return (
            self._cpu_model
            if has_choice and tile_count < _MIN_GPU_TILE_COUNT and not get_requested_device()
            else self
        )

    @cached_property
    def _cpu_model(self) -> "Model":
        return Model(self.bundle, self.manifest.network.runtime)

    @cached_property
    def familiarity(self) -> FamiliarityModel | None:
        return FamiliarityModel.load(self.bundle) if self.manifest.familiarity else None

    @cached_property
    def wide_and_deep(self) -> WideAndDeep | None:
        return WideAndDeep.load(self.bundle) if self.manifest.decision.wide_and_deep else None

    def detect_unfamiliar_tiles(self, output: Output) -> Booleans:
        """Validate the `output` of the bundle's network, and return the mask of out-of-distribution tiles."""
        class_count, limits = len(self.manifest.classes), self.manifest.familiarity
        if output.probabilities.shape[1] != class_count or not np.isfinite(output.probabilities).all():
            raise BundleError(
                f"The network of {self.name} does not give {class_count} probabilities for a tile"
            )
        if not (self.familiarity and limits):
            return np.zeros(len(output.probabilities), bool)
        if output.features is None:
            raise BundleError(f"The network of {self.name} gives no features for its familiarity check")
        return ~(self.familiarity.compute_distances(output.features) <= limits.max_distance)


def predict_tile_map(source: TileSource, model: Model, progress: ProgressCallback | None = None) -> TileMap:
    """Classify the tiles of `source` with `model`, and return the map after neighbour blending."""
    shape, class_count = source.grid.shape, len(model.manifest.classes)
    tiles = TileMap(
        source.grid,
        probabilities=np.full((*shape, class_count), np.nan, np.float32),
        area_mm2=np.zeros(shape),
        unfamiliar=np.zeros(shape, bool),
        exclusions=np.zeros(shape, np.uint8),
        stain_warning=source.stain_warning,
    )
    with _LOAD_LOCK:
        model = model.select_for_tile_count(int(source.candidates.sum()))
        _, student = model.network, model.student
    classifier = _TileClassifier(tiles, source, model, progress)
    if student:
        finder = DecisiveTileFinder(model.manifest, model.wide_and_deep, source.is_within_outlines)
        verify_student_predictions(
            tiles, classifier.classify_with_cascade(student), finder, classifier.classify_with_network
        )
    else:
        classifier.classify_with_network(source.candidates)
    peaks = search_shifted_tiles(tiles, model.manifest, classifier.classify_shifted_tiles)
    return replace(tiles, peak_probabilities=peaks).clear_sparse_edges().blend_neighbours(model.manifest)


class _TileClassifier:
    """Writes network outputs, areas and exclusions into a TileMap, and reports progress."""

    def __init__(
        self, tile_map: TileMap, source: TileSource, model: Model, progress: ProgressCallback | None
    ) -> None:
        self._tile_map, self._source, self._model = tile_map, source, model
        self._progress = progress or (lambda done, total: None)
        self._done_count, self._total_count = 0, int(source.candidates.sum())

    def classify_with_network(self, mask: Booleans) -> None:
        batch_size, thread_count = get_batch_settings(self._model.network)
        # Clear the student's prediction, in case this read excludes the tile.
        self._tile_map.probabilities[mask], self._tile_map.area_mm2[mask] = np.nan, 0

        def classify_batch(batch: TileBlock) -> None:
            self._store_output(batch, self._model.network(batch.tiles))

        with closing(self._read_blocks(mask)) as blocks:
            batches = (
                block[start : start + batch_size]
                for block in blocks
                for start in range(0, len(block), batch_size)
            )
            for _ in map_in_threads(classify_batch, batches, thread_count):
                pass

    def classify_with_cascade(self, student: Student) -> Floats:
        """Classify all candidates. Return the student's uncertainty for each tile, or 0 where the teacher ran."""
        triage = Triage(student.regression, self._model.manifest)
        uncertainties = np.zeros(self._source.grid.shape, np.float32)
        with closing(self._read_blocks(self._source.candidates)) as blocks:
            for group in _group_blocks(blocks):
                predictions = triage.classify_tiles(
                    student.extract_features(group.tiles), partial(self._run_teacher, group)
                )
                self._tile_map.probabilities[group.grid_index], uncertainties[group.grid_index] = predictions
        return uncertainties

    def classify_shifted_tiles(self, positions: Doubles) -> Floats:
        """Return the positive probability at each fractional (row, column), or 0 where no tile is usable."""
        self._progress(self._done_count, self._total_count)  # allows cancellation
        probabilities = np.zeros(len(positions), np.float32)
        if inputs := self._source.read_shifted_tiles(positions):
            output = run_in_batches(self._model.network, np.stack(list(inputs.values())))
            probabilities[list(inputs)] = output.probabilities[:, self._model.manifest.positive_indices].sum(
                axis=1
            )
        return probabilities

    def _run_teacher(self, group: TileBlock, indices: Integers) -> Floats:
        self._progress(self._done_count, self._total_count)  # allows cancellation between rounds
        selected = group[indices]
        self._store_output(selected, output := run_in_batches(self._model.network, selected.tiles))
        return output.probabilities

    def _store_output(self, block: TileBlock, output: Output) -> None:
        self._tile_map.unfamiliar[block.grid_index] = self._model.detect_unfamiliar_tiles(output)
        self._tile_map.probabilities[block.grid_index] = output.probabilities

    def _read_blocks(self, mask: Booleans) -> Generator[TileBlock, None, None]:
        with closing(self._source.read_blocks(mask)) as blocks:
            for block in blocks:
                self._tile_map.area_mm2[block.grid_index] = self._source.area_mm2[block.grid_index]
                for position, exclusion in block.exclusions.items():
                    self._tile_map.exclusions[position] = exclusion
                yield block
                self._done_count = min(
                    self._total_count, self._done_count + block.read_count
                )  # a cascade rereads tiles
                self._progress(self._done_count, self._total_count)


def _group_blocks(blocks: Iterable[TileBlock]) -> Iterator[TileBlock]:
    pending: list[TileBlock] = []
    for block in filter(len, blocks):
        pending.append(block)
        if sum(map(len, pending)) >= GROUP_TILES:
            group, pending = TileBlock.join(pending), []
            yield group
    if pending:
        yield TileBlock.join(pending)


def resolve_bundle(model: ModelArgument) -> Bundle:
    """Return the bundle of `model`, loading it if `model` is an installed model's name or a path."""
    if isinstance(model, Model):
        return model.bundle
    return model if isinstance(model, Bundle) else load_bundle(model)


def resolve_model(model: ModelArgument) -> Model:
    """Return `model` if it is a `Model`, and otherwise a new one for its bundle."""
    return model if isinstance(model, Model) else Model(resolve_bundle(model))


def resolve_model_name(model: ModelArgument) -> str:
    """Return the name that the results of `model` carry. A plain name needs no installed bundle."""
    return model.name if isinstance(model, Bundle | Model) else get_model_name(model)
