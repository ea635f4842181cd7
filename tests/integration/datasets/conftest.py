import pytest

from tests.bundles import write_bundle
from tests.integration.datasets.cohort import FAST_TRAINING_OPTIONS, RecordingProgress, write_cohort
from tests.integration.omero.conftest import isolate_omero_credentials, owner, running_standin, site, standin  # noqa: F401


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    """With the classes Necrosis, Tumor and Stroma."""
    return write_bundle(tmp_path_factory.mktemp("bundle")).manifest


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """A session-wide directory of slides, which tests must not modify."""
    return write_cohort(tmp_path_factory.mktemp("cohort"))


@pytest.fixture(scope="session")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def quick_train(tmp_path_factory, cache_directory):
    """A function that trains on the stem of ResNet-18, and returns the result and the recorded progress."""
    torch = pytest.importorskip("torch")
    torch.set_num_threads(1)
    from integration.datasets import TrainingOptions, train

    def run_training(target, rules=None, out=None, **options):
        progress = RecordingProgress()
        training_options = TrainingOptions(**{"cache": cache_directory, **FAST_TRAINING_OPTIONS, **options})
        out = out or tmp_path_factory.mktemp("trained") / "model"
        return train(
            target, "necrosis", out, options=training_options, rules=rules, progress=progress
        ), progress

    return run_training


@pytest.fixture(scope="session")
def trained(quick_train, cohort):
    return quick_train(cohort)[0]
