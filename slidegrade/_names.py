"""The names of the Python API, which docs/api.md lists."""

from grading.errors import FailedError, RefusedError, SlidegradeError, UsageError
from grading.training.distillation.options import CascadeOptions
from grading.training.importing import ImportOptions, import_model
from grading.version import __version__
from integration.access import Access
from integration.api import clean, demo, export, grade, list_models, load_bundle, load_model, serve, sweep
from integration.datasets import About, LabelRules, TrainingOptions, evaluate, train
from integration.datasets.adaptation import add_cascade, fit_model
from integration.doctor import diagnose as doctor
from integration.jobs.batch import Watcher
from integration.results.slide_result import SlideResult
from integration.targets import Selection

__all__ = [
    "About",
    "Access",
    "CascadeOptions",
    "FailedError",
    "ImportOptions",
    "LabelRules",
    "RefusedError",
    "Selection",
    "SlideResult",
    "SlidegradeError",
    "TrainingOptions",
    "UsageError",
    "Watcher",
    "__version__",
    "add_cascade",
    "clean",
    "demo",
    "doctor",
    "evaluate",
    "export",
    "fit_model",
    "grade",
    "import_model",
    "list_models",
    "load_bundle",
    "load_model",
    "serve",
    "sweep",
    "train",
]
