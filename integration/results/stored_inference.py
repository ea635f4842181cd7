"""The output of inference for one slide, from which its result and report can be rewritten without pixels."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from grading.arrays import Floats
from grading.bundles.manifest import Manifest
from grading.errors import DamagedRegionError
from grading.inference.tile_source import TileSource
from grading.parallel import map_in_threads
from grading.quality.checks import StainWarning
from grading.readers.encoding import encode_jpeg
from grading.scoring.cleanup import invert_smoothing
from grading.scoring.tile_map import TileMap
from integration.record import Provenance

FORMAT_VERSION = 1
FILE_NAME = "tiles.npz"
_SUSPICIOUS_TILE_COUNT = 8
_OVERVIEW_PX = 1400
_TILE_IMAGE_PX = 256


@dataclass(frozen=True)
class StoredInference:
    """The content of `tiles.npz`."""

    origin: Provenance
    tiles: TileMap
    overview: bytes  # JPEG
    tile_images: dict[tuple[int, int], bytes]  # JPEG by row and column, most probable first

    @classmethod
    def from_tiles(cls, origin: Provenance, tiles: TileMap, source: TileSource, manifest: Manifest) -> Self:
        probability = np.nan_to_num(tiles.get_peak_probabilities(manifest), nan=-1)
        order = np.argsort(-probability, axis=None, kind="stable")[:_SUSPICIOUS_TILE_COUNT]
        positions = [
            divmod(index, probability.shape[1]) for index in order.tolist() if tiles.graded.flat[index]
        ]

        def encode_tile(position: tuple[int, int]) -> bytes:
            try:
                return encode_jpeg(source.read_tile(*position), _TILE_IMAGE_PX)
            except DamagedRegionError:
                return b""

        images = map_in_threads(encode_tile, positions, _SUSPICIOUS_TILE_COUNT)
        suspicious = {position: jpeg for position, jpeg in zip(positions, images, strict=True) if jpeg}
        return cls(origin, tiles, encode_jpeg(source.tissue.overview, _OVERVIEW_PX), suspicious)

    def to_bytes(self) -> bytes:
        images = [self.overview, *self.tile_images.values()]
        peaks = self.tiles.peak_probabilities
        optional_arrays: dict[str, Any] = {} if peaks is None else {"peak_probabilities": peaks}
        with io.BytesIO() as file:
            np.savez(  # most of it is JPEG, which does not compress
                file,
                format_version=FORMAT_VERSION,
                origin=self.origin.model_dump_json(),
                probabilities=self.tiles.probabilities,
                area_mm2=self.tiles.area_mm2,
                unfamiliar=self.tiles.unfamiliar,
                exclusions=self.tiles.exclusions,
                stain_warning=int(self.tiles.stain_warning),
                **optional_arrays,
                suspicious=np.array(list(self.tile_images), np.int64).reshape(-1, 2),
                picture_ends=np.cumsum([len(image) for image in images]),
                pictures=np.frombuffer(b"".join(images), np.uint8),
            )
            return file.getvalue()

    @classmethod
    def load(cls, directory: Path) -> Self | None:
        """Return the stored inference, or None if the file is missing, damaged or of a newer format."""
        try:
            with (directory / FILE_NAME).open("rb") as file, np.load(file) as stored:
                if stored["format_version"] > FORMAT_VERSION:
                    return None
                origin = Provenance.model_validate_json(str(stored["origin"]))
                tiles = TileMap(
                    origin.grid,
                    stored["probabilities"],
                    stored["area_mm2"],
                    stored["unfamiliar"],
                    stored["exclusions"],
                    StainWarning(int(stored.get("stain_warning", 0))),
                    _read_peak_probabilities(stored, origin.settings),
                )
                overview, *images = map(bytes, np.split(stored["pictures"], stored["picture_ends"][:-1]))
                positions = [(row, column) for row, column in stored["suspicious"].tolist()]
                return cls(
                    origin,
                    tiles,
                    overview,
                    dict(zip(positions, images, strict=True)),
                )
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
            return None


def _read_peak_probabilities(stored: Mapping[str, Any], settings: Mapping[str, Any]) -> Floats:
    """Return the stored peaks. slidegrade 0.1.0 stored none, so they are recovered from its blended map."""
    if "peak_probabilities" in stored:
        return np.asarray(stored["peak_probabilities"], np.float32)
    unblended = invert_smoothing(stored["probabilities"], settings.get("neighbour_weight", 0))
    indices = [settings["classes"].index(name) for name in settings["positive_classes"]]
    return np.asarray(np.minimum(unblended[..., indices].sum(axis=-1), 1), np.float32)
