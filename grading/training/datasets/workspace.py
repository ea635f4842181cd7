"""The resources that recipes share during fitting: the device, cached features and inner splits."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from grading.arrays import Booleans, Floats, Integers, Pixels
from grading.bundles.manifest import Manifest
from grading.runtimes import Output
from grading.runtimes.devices import detect_accelerator, open_device
from grading.runtimes.networks.backbone import Backbone
from grading.runtimes.networks.tile_network import TileNetwork
from grading.training.datasets.cache import TrainingCache, compute_cache_key
from grading.training.datasets.dataset import UNKNOWN, SlideTiles
from grading.training.datasets.folds import assign_folds, split_by_fold
from grading.training.options import TrainingOptions
from grading.training.progress import Progress

# Must be immutable and fully described by its repr, which is its cache key.
Augment = Callable[[Tensor, torch.Generator], Tensor]
Split = tuple[list[SlideTiles], list[SlideTiles]]

_FEATURES_FILE = "features.npy"
_BATCH_PIXELS = {"cpu": 2**18}  # fits in the CPU cache
_ACCELERATOR_BATCH_PIXELS = 2**22


@dataclass(frozen=True)
class _WeightsHash:
    versions: tuple[int, ...]
    key: str


class Workspace:
    """Holds the manifest, options, device and feature cache of one training run."""

    def __init__(
        self, manifest: Manifest, options: TrainingOptions, cache: TrainingCache, progress: Progress
    ) -> None:
        self.manifest, self.options, self.progress = manifest, options, progress
        self.device = open_device(options.device or detect_accelerator() or "cpu", "--device cpu")
        self.generator = torch.Generator().manual_seed(options.seed)
        self._cache = cache
        self._weight_hashes: WeakKeyDictionary[Backbone, _WeightsHash] = WeakKeyDictionary()

    def is_positive(self, labels: Integers) -> Booleans:
        return np.isin(labels, self.manifest.positive_indices)

    def prepare_images(
        self, pixels: Pixels, augmentation: Augment | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        """Convert `pixels` to a normalised, optionally augmented batch on the device."""
        images = torch.tensor(pixels, device=self.device).permute(0, 3, 1, 2) / 255
        if augmentation:
            images = augmentation(images, generator or self.generator)
        mean, deviation = (
            images.new_tensor(values)[:, None, None]
            for values in (self.manifest.preprocessing.mean, self.manifest.preprocessing.deviation)
        )
        return ((images - mean) / deviation).contiguous(memory_format=torch.channels_last)

    def extract_features(
        self,
        backbone: Backbone,
        tiles: SlideTiles,
        indices: Integers | None = None,
        augmentation: Augment | None = None,
        view: int = 0,
    ) -> Floats:
        """Return cached features for `indices`, by default all tiles. `view` seeds the augmentation."""
        tile_indices = np.arange(len(tiles)) if indices is None or augmentation is None else indices
        sample_key = compute_cache_key(
            tiles.key, tile_indices.tobytes(), augmentation, view, self.options.seed if augmentation else 0
        )

        def write_features(directory: Path) -> None:
            generator = torch.Generator().manual_seed(int(sample_key[:15], 16))
            batch_size = (
                _BATCH_PIXELS.get(self.device.type, _ACCELERATOR_BATCH_PIXELS) // backbone.spec.input_px**2
                + 1
            )
            backbone.to(self.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
            features = np.empty((len(tile_indices), backbone.feature_count), np.float32)
            with torch.no_grad():
                for start in range(0, len(tile_indices), batch_size):
                    images = self.prepare_images(
                        tiles.pixels[tile_indices[start : start + batch_size]], augmentation, generator
                    )
                    with (
                        torch.autocast("cuda", torch.float16) if self.device.type == "cuda" else nullcontext()
                    ):
                        features[start : start + batch_size] = backbone(images).cpu().numpy()
            np.save(directory / _FEATURES_FILE, features)

        key = compute_cache_key(
            self._hash_backbone(backbone), self.manifest.preprocessing, self.device.type, sample_key
        )
        stored = np.load(self._cache.get_or_create(key, write_features) / _FEATURES_FILE, mmap_mode="r")
        return np.array(stored if indices is None or augmentation else stored[indices])

    def predict_tiles(self, network: TileNetwork, tiles: SlideTiles) -> Output:
        features = self.extract_features(network.backbone, tiles)
        with torch.no_grad():
            logits = network.head.to(self.device).eval()(torch.from_numpy(features).to(self.device))
        return Output(logits.softmax(1).cpu().numpy(), features)

    def split_slides(self, slides: Sequence[SlideTiles], max_folds: int) -> list[Split]:
        """Return inner (training, held-out) splits whose training sets have positive and negative tiles.

        Groups by patient, or by slide if only one patient is positive. Empty with under 2 positive slides.
        """
        has_positive = [bool(self.is_positive(tiles.labels).any()) for tiles in slides]
        groups = [tiles.slide.patient for tiles in slides]
        positive_patients = {
            group for group, is_positive in zip(groups, has_positive, strict=True) if is_positive
        }
        if self.options.split_by == "slide" or len(positive_patients) < 2:
            groups = [tiles.slide.fingerprint for tiles in slides]
        if sum(has_positive) < 2:
            return []
        splits = split_by_fold(slides, assign_folds(groups, has_positive, max_folds, self.options.seed))
        return [split for split in splits if any(map(self.has_negative_tiles, split[0]))]

    def has_negative_tiles(self, tiles: SlideTiles) -> bool:
        return bool((~self.is_positive(tiles.labels) & (tiles.labels != UNKNOWN)).any())

    def _hash_backbone(self, backbone: Backbone) -> str:
        """Return a hash of the spec and weights, recomputed only when a tensor's version counter changes."""
        state = backbone.state_dict(keep_vars=True).values()
        versions = tuple(value._version for value in state)
        if backbone not in self._weight_hashes or self._weight_hashes[backbone].versions != versions:
            weights = hashlib.sha256()
            for value in state:
                weights.update(value.detach().cpu().numpy().tobytes())
            self._weight_hashes[backbone] = _WeightsHash(
                versions,
                compute_cache_key(backbone.spec.model_dump(exclude_defaults=True), weights.hexdigest()),
            )
        return self._weight_hashes[backbone].key
