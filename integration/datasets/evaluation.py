"""`evaluate`: compares one or two models with the ground truth. Writes nothing to a repository."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from grading.bundles.bundle import Bundle
from grading.errors import FailedError, RefusedError, UsageError
from grading.evaluation.report import check_report_directory, write_report
from grading.evaluation.samples import EvaluatedSlide, Evaluation, ReportTable
from grading.evaluation.summary import Json, summarise_evaluation
from grading.files.user_paths import expand_path
from grading.inference.prediction import Model, ModelArgument, predict_tile_map, resolve_model
from grading.inference.tile_source import TileSource
from grading.pipeline import compute_grade
from grading.training.datasets.dataset import LabelledSlide
from grading.training.datasets.ground_truth import compare_with_ground_truth, resize_overview
from grading.training.progress import Progress
from integration.access import Access
from integration.datasets.cohort import Cohort, Target, open_cohort
from integration.datasets.rules import LabelRules
from integration.record import LabelSchema
from integration.targets import Selection

# The same field names as in `grade --json`.
_SLIDE_FIELDS = (
    "slide", "status", "reason", "label", "probability", "positive_fraction", "tissue_mm2", "tiles", "regions",
    "files", "reviewed_label", "reviewed_fraction",
)  # fmt: skip


@dataclass(frozen=True)
class EvaluationResult:
    """The result of `evaluate`."""

    summaries: Sequence[Json]  # for each model, as in evaluation.json
    slides: Sequence[Json]  # for each model and slide, refused and failed ones included
    figures: ReportTable
    changes: ReportTable | None  # with two models: the slides whose label differs
    report_directories: Sequence[Path]  # of the reports

    @property
    def has_errors(self) -> bool:
        return any(row["status"] in ("refused", "failed") for row in self.slides)


@dataclass(frozen=True)
class _SlideEvaluation:
    key: str  # identifies the slide across both models
    fields: Json = field(default_factory=dict)
    case: EvaluatedSlide | None = None

    @property
    def outcome(self) -> str:
        return str(self.fields.get("label") or self.fields["status"])


def evaluate(
    targets: Target | Iterable[Target],
    model: ModelArgument | Sequence[ModelArgument],
    *,
    out: str | Path | None = None,
    rules: LabelRules | None = None,
    selection: Selection | None = None,
    access: Access | None = None,
    progress: Progress | None = None,
) -> EvaluationResult:
    """Grade labelled slides and compare the results with their labels and annotations.

    Slides of patients that a model was trained on are excluded from the metrics, unless there are no others.

    Args:
        targets: One or more slide files, directories, QuPath projects or OMERO addresses.
        model: An installed model's name, a bundle's path, or a loaded `Bundle` or `Model`. A list of two
            compares them; they must have the same region class and labels.
        out: The directory for the report; a second model's goes into `second/`. By default none is written.
        rules: How class names, metadata and annotations map to labels and patients.
        selection: A filter on the slides of `targets`.
        access: The credentials and options for opening `targets`.
        progress: Receives progress and warnings. By default they are discarded.

    Returns:
        An object with `summaries` (the metrics of each model), `slides` (a row for each model and slide)
        and, for two models, `changes` (the slides whose label differs).

    Raises:
        UsageError: An argument is invalid, no slide matches, or the models cannot be compared.
        FailedError: No slide could be graded, or the report cannot be written.

    Example:
        >>> result = slidegrade.evaluate("~/test-slides", "necrosis-starter", out="~/report")
        >>> result.summaries[0]["headline"]["tile_f1"]
    """
    arguments = [model] if isinstance(model, str | Path | Bundle | Model) else model
    models = list(map(resolve_model, arguments))
    if len(models) not in (1, 2):
        raise UsageError(f"Give one model, or two to compare, not {len(models)}")
    if not LabelSchema.from_manifest(models[0].manifest).has_same_labels(
        LabelSchema.from_manifest(models[-1].manifest)
    ):
        raise UsageError(
            f"{models[0].name} and {models[1].name} give different labels or region classes and cannot be compared"
        )
    titles = [loaded.name for loaded in models]
    if len(set(titles)) < len(titles):
        titles = [f"{titles[0]} (first)", f"{titles[1]} (second)"]
    root = None if out is None else expand_path(out).resolve()
    report_directories = [root, root / "second"][: len(models)] if root else []
    for directory in report_directories:
        check_report_directory(directory)
    progress = progress or Progress()
    with open_cohort(
        targets, access or Access(), selection or Selection(), rules or LabelRules(), progress
    ) as cohort:
        runs = [_evaluate_model(cohort, loaded, progress) for loaded in models]
        evaluations = _build_evaluations(cohort, models, runs)
        summaries = [summarise_evaluation(evaluation) for evaluation in evaluations]
        metrics_table = build_metrics_table(titles, [summary["headline"] for summary in summaries])
        changes = _build_changes_table(titles, runs, evaluations[0]) if len(models) == 2 else None
        for index, directory in enumerate(report_directories):
            try:
                tables = (metrics_table, changes) if changes else ()
                summaries[index] = write_report(
                    replace(evaluations[index], tables=tables), directory, cohort.get_readers()
                )
            except OSError as error:
                raise FailedError(f"The report cannot be written: {error}") from error
    if trained_on_count := len(summaries[0]["trained_on"]):
        progress.warn(
            "Every slide is of a patient from training, so these figures are no test."
            if summaries[0]["figures_are_on_training_slides"]
            else f"{trained_on_count} slides are of patients from training, and are left out of the figures."
        )
    rows = [
        row
        for index, run in enumerate(runs)
        for row in _build_json_rows(run, summaries[index], report_directories[index : index + 1])
    ]
    return EvaluationResult(summaries, rows, metrics_table, changes, report_directories)


def build_metrics_table(titles: Sequence[str], headlines: Sequence[Mapping[str, Any]]) -> ReportTable:
    """Tabulate the summary metrics in `headlines`, with one column for each of `titles`."""
    names = dict.fromkeys(name for headline in headlines for name in headline)
    rows = ((name.replace("_", " "), *(headline.get(name) for headline in headlines)) for name in names)
    return ReportTable("Figures", ("figure", *titles), tuple(rows))


def _evaluate_model(cohort: Cohort, model: Model, progress: Progress) -> list[_SlideEvaluation]:
    dataset = cohort.load_dataset(model.manifest, for_training=False)
    results, errors = [], list(dataset.errors)
    for slide in progress.track(dataset.slides, model.name):
        try:
            result = _grade_slide(slide, model)
        except (RefusedError, FailedError) as error:
            errors.append((slide.fingerprint, slide.name, error))
            continue
        if reviewed := dataset.reviewed.get((slide.fingerprint, model.name)):
            result.fields.update(reviewed_label=reviewed.label, reviewed_fraction=reviewed.positive_fraction)
        results.append(result)
    if not results:
        raise FailedError(f"No slide could be graded. {errors[0][1]}: {errors[0][2]}")
    for key, name, cause in errors:
        status = "refused" if isinstance(cause, RefusedError) else "failed"
        progress.warn(f"{name} {status}: {cause}")
        results.append(_SlideEvaluation(key, {"slide": name, "status": status, "reason": str(cause)}))
    return results


def _grade_slide(slide: LabelledSlide, model: Model) -> _SlideEvaluation:
    manifest = model.manifest
    with slide.open() as reader:
        source = TileSource(reader, slide.spacing, manifest.tiling, manifest.preprocessing)
        grade, overview = compute_grade(predict_tile_map(source, model), model), resize_overview(source)
    fields = {
        "slide": slide.name,
        "status": "review" if grade.review_reason else "graded",
        "reason": grade.review_reason,
        **grade.figures.model_dump(),
        "tissue_mm2": round(float(grade.tiles.area_mm2.sum()), 6),
        "tiles": int(grade.tiles.graded.sum()),
        "regions": len(grade.outlines.regions),
    }
    return _SlideEvaluation(
        slide.fingerprint, fields, compare_with_ground_truth(slide, grade, manifest, overview)
    )


def _build_evaluations(
    cohort: Cohort, models: Sequence[Model], runs: Sequence[Sequence[_SlideEvaluation]]
) -> list[Evaluation]:
    """Build each model's evaluation, flagging the patients that either model was trained on."""
    training_fingerprints = {
        key for model in models if model.manifest.training for key in model.manifest.training.slides
    }
    seen_fingerprints = cohort.find_same_patient_fingerprints(training_fingerprints)
    return [
        Evaluation(
            model.name,
            model.manifest.decision.positive_label,
            model.manifest.decision.negative_label,
            f"The bundle {model.bundle.checksum[:12]} as it is, with its own threshold and review band.",
            tuple(
                replace(result.case, was_trained_on=result.key in seen_fingerprints)
                for result in run
                if result.case
            ),
        )
        for model, run in zip(models, runs, strict=True)
    ]


def _build_changes_table(
    titles: Sequence[str], runs: Sequence[Sequence[_SlideEvaluation]], evaluation: Evaluation
) -> ReportTable:
    labels = {True: evaluation.positive_label, False: evaluation.negative_label, None: None}
    second_outcomes = {result.key: result.outcome for result in runs[1]}
    rows = (
        (
            result.fields["slide"],
            labels[result.case.is_positive if result.case else None],
            result.outcome,
            second_outcomes.get(result.key),
        )
        for result in runs[0]
        if result.outcome != second_outcomes.get(result.key)
    )
    return ReportTable("Slides whose label would change", ("slide", "true label", *titles), tuple(rows))


def _build_json_rows(
    run: Sequence[_SlideEvaluation], summary: Json, report_directories: Sequence[Path]
) -> list[Json]:
    rows = iter(summary["slides"])
    defaults = dict.fromkeys(_SLIDE_FIELDS) | {
        "model": summary["model"],
        "files": str(report_directories[0]) if report_directories else None,
    }
    return [defaults | result.fields | (next(rows) if result.case else {}) for result in run]
