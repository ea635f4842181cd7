"""Serialisation of small fitted models as safetensors files in a bundle."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from grading.bundles.bundle import Bundle
from grading.errors import BundleError


@dataclass(frozen=True)
class StoredArrays:
    """A base class for dataclasses whose fields are all arrays. Field names are the safetensors keys."""

    file_name: ClassVar[str]
    description: ClassVar[str]  # completes the error message "PATH is not ..."

    @classmethod
    def load(cls, bundle: Bundle) -> Self:
        """Read `file_name` from `bundle`. Raise BundleError if it is invalid."""
        path = bundle.file(cls.file_name)
        try:
            return cls(**load_file(path))
        except (SafetensorError, TypeError) as error:
            raise BundleError(f"{path} is not {cls.description}: {error}") from error

    def save(self, directory: Path) -> None:
        """Write the fields as float32 to `file_name` in `directory`."""
        arrays = {name: np.ascontiguousarray(array, np.float32) for name, array in asdict(self).items()}
        save_file(arrays, directory / self.file_name)
