"""Every name that the released manual or the example plugin shows stays importable."""

import pkgutil

import pytest

DOCUMENTED_NAMES = {
    "slidegrade": """About Access CascadeOptions FailedError ImportOptions LabelRules RefusedError Selection
        SlideResult SlidegradeError TrainingOptions UsageError Watcher __version__ add_cascade clean demo doctor
        evaluate export fit_model grade import_model list_models load_bundle load_model serve sweep train""",
    "grading.arrays": "Pixels",
    "grading.errors": "DamagedRegionError FailedError RefusedError UsageError",
    "grading.readers": "Reader Request open_slide slide_files",
    "grading.runtimes": "Network Output to_probabilities",
    "grading.slide": "Level Slide Spacing",
    "integration.access": "Access",
    "integration.contract": "RepositoryContract",
    "integration.files": "content_fingerprint",
    "integration.harness": "Harness Harness.editable SampleSlide.write_tiff",
    "integration.marks": "Mark Mark.find content_hash",
    "integration.qupath.create": "NewSlide create_project",
    "integration.record": "RunRecord RunRecord.parse",
    "integration.repository": """Annotation Change Entry RESULTS_FOLDER Repository Repository.entries
        Repository.entry Repository.fingerprint Repository.open Repository.read Repository.update
        Repository.results_root RepositoryPlugin Snapshot key_prefix tag_prefix""",
    "integration.server.config": "load_config",
    "integration.server.once": "Reporter sweep_once",
    "integration.server.serving": "serve",
    "integration.shapes": "repaired",
    "integration.targets": "connect",
}


@pytest.mark.parametrize("module", DOCUMENTED_NAMES)
def test_documented_names_resolve(module):
    for name in DOCUMENTED_NAMES[module].split():
        assert pkgutil.resolve_name(f"{module}:{name}") is not None
