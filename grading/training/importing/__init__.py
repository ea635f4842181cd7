"""Converts third-party tile classifiers to bundles. Importing this package requires neither torch nor TensorFlow."""

from grading.training.importing.options import ImportOptions
from grading.training.importing.run import import_model

__all__ = ["ImportOptions", "import_model"]
