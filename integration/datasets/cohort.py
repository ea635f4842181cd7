"""Loads labelled slides from any repositories, with their patients, labels and areas."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from grading.bundles.manifest import Manifest
from grading.errors import FailedError, RefusedError, UsageError
from grading.files.permissions import Readers
from grading.files.user_paths import expand_targets
from grading.pipeline import resolve_spacing
from grading.scoring.figures import SlideMeasurements
from grading.training.datasets.dataset import LabelledSlide
from grading.training.progress import Progress
from integration.access import Access
from integration.datasets.areas import build_labelled_areas, read_slide_annotations
from integration.datasets.exclusion import exclude_test_patients
from integration.datasets.listed_slide import ListedSlide, get_pixel_hashes, resolve_slides
from integration.datasets.rules import ClassNameMapper, LabelRules, is_truthy
from integration.primitives.names import normalise_name
from integration.repository import Snapshot
from integration.review import reviewed_result
from integration.review.snapshots import read_snapshot
from integration.targets import Selection, get_metadata_value, open_targets

MAX_TRAINING_SLIDES = 5000  # each keeps an overview of up to 0.8 MB in memory

Target = str | Path
SlideError = tuple[str, str, RefusedError | FailedError]  # URI, name, error


@dataclass(frozen=True)
class LabelledDataset:
    """The labelled slides of a cohort, and the errors of the slides that could not be loaded."""

    slides: Sequence[LabelledSlide] = ()
    errors: list[SlideError] = field(default_factory=list)
    reviewed: dict[tuple[str, str], SlideMeasurements | None] = field(
        default_factory=dict
    )  # by fingerprint and model

    @contextmanager
    def record_errors(self, item: ListedSlide) -> Iterator[None]:
        try:
            yield
        except (RefusedError, FailedError) as error:
            self.errors.append((item.entry.uri, item.entry.name, error))

    def get_usable_slides(self, progress: Progress) -> Sequence[LabelledSlide]:
        """Return the slides. Warn about each refused slide, and raise `FailedError` if one failed."""
        for _, name, error in self.errors:
            with progress.skip_if_refused(name):
                raise error
        return self.slides


class Cohort:
    """The slides of the targets, and the subset that `selection` matches."""

    def __init__(
        self,
        targets: Sequence[str],
        slides: Sequence[ListedSlide],
        selection: Selection,
        rules: LabelRules,
        progress: Progress,
    ) -> None:
        self._targets, self._all_slides, self._rules, self._progress = targets, slides, rules, progress
        selected_uris = {
            entry.uri for entry in selection.filter_entries(item.merged_entry for item in slides)
        }
        self._selected_slides = [item for item in slides if item.entry.uri in selected_uris]
        if not self._selected_slides:
            raise UsageError("No slide matches")

    def get_readers(self) -> Readers:
        """Return the users who may read all selected slides, and therefore a report that shows them."""
        return Readers.intersect(item.repository.get_readers(item.entry) for item in self._selected_slides)

    def deselect_test_patients(self) -> None:
        """Deselect test patients. Unselected slides are checked too, so a filter cannot bypass the exclusion."""
        self._selected_slides = exclude_test_patients(
            self._targets, self._all_slides, self._selected_slides, self._rules, self._progress
        )

    def find_same_patient_fingerprints(self, fingerprints: Collection[str]) -> set[str]:
        """Return the fingerprints of the selected slides whose patient has any slide in `fingerprints`."""
        return get_pixel_hashes(self._find_slides_of_same_patients(set(fingerprints)))

    def _find_slides_of_same_patients(self, fingerprints: set[str]) -> list[ListedSlide]:
        groups = {item.group for item in self._selected_slides} if fingerprints else set()
        related = (item for item in self._all_slides if item.group in groups)
        matching_groups = {item.group for item in related if get_pixel_hashes([item]) & fingerprints}
        return [item for item in self._selected_slides if item.group in matching_groups]

    def load_dataset(
        self, manifest: Manifest, for_training: bool, include_unlabelled: bool = False
    ) -> LabelledDataset:
        """Load the selected slides, merging the copies of each image.

        With `for_training`, labelled slides require a patient, and the others are skipped by default.
        """
        keeps_unlabelled = include_unlabelled or not for_training
        mapper, copies = ClassNameMapper(manifest, self._rules), defaultdict(list)
        dataset, unsupported_files = LabelledDataset(), list[str]()
        for item in self._progress.track(self._selected_slides, "Annotations"):
            with dataset.record_errors(item):
                snapshot = read_snapshot(item.repository, item.entry)
                if snapshot.faults:
                    raise FailedError("; ".join(snapshot.faults))
                unsupported_files += snapshot.unsupported_files
                is_unannotated = not (
                    snapshot.annotations
                    or snapshot.get_stored_records()
                    or item.label
                    or self._is_complete(item)
                )
                if keeps_unlabelled or not is_unannotated:
                    copies[item.pixel_hash].append((item, snapshot))
            if for_training and len(copies) > MAX_TRAINING_SLIDES:
                raise UsageError(
                    f"The targets exceed the limit of {MAX_TRAINING_SLIDES:,} slides with labels or annotations "
                    "in one training. Narrow them with --name, --tag, --where or --limit"
                )
        if unsupported_files:
            self._progress.warn(
                f"Files beside the slides are not in a supported annotation format, and are not used "
                f"({len(unsupported_files)}, such as {', '.join(unsupported_files[:3])}). "
                "If they hold outlines, export these as GeoJSON."
            )
        slides, warnings = [], Counter[str]()
        for slide_copies in copies.values():
            items, snapshots = zip(*slide_copies, strict=True)
            with dataset.record_errors(items[0]):
                slide = self._build_labelled_slide(items, snapshots, mapper, warnings)
                if keeps_unlabelled or slide.has_labels:
                    slides.append(slide)
                for model, record in snapshots[0].records.items():
                    dataset.reviewed[slide.fingerprint, model] = reviewed_result.compute_reviewed_result(
                        snapshots[0], record
                    ).reviewed
        for warning, count in warnings.items():
            self._progress.warn(f"{warning} ({count} {'slide' if count == 1 else 'slides'})")
        without_patient = [slide.name for slide in slides if slide.has_labels and not slide.patient]
        if without_patient and for_training:
            raise UsageError(
                f"{len(without_patient)} slides have no patient, such as {without_patient[0]}. Folds are split by "
                f"patient, so give the metadata key '{self._rules.patient_key}', --table, --pattern or "
                "--slide-is-patient."
            )
        spelling = {
            normalise_name(slide.patient): slide.patient for slide in reversed(slides) if slide.patient
        }
        normalised_slides = [
            replace(slide, patient=spelling.get(normalise_name(slide.patient), slide.name))
            for slide in slides
        ]
        return replace(dataset, slides=normalised_slides)

    def _build_labelled_slide(
        self,
        items: Sequence[ListedSlide],
        snapshots: Sequence[Snapshot],
        mapper: ClassNameMapper,
        warnings: Counter[str],
    ) -> LabelledSlide:
        first, rules = items[0], self._rules
        patients = {normalise_name(item.patient): item.patient for item in items if item.patient}
        if len(patients) > 1:
            names = ", ".join(dict.fromkeys(item.entry.name for item in items))
            raise UsageError(
                f"One image ({names}) is listed under the patients {' and '.join(patients.values())}"
            )
        annotations = read_slide_annotations(snapshots, mapper)
        warnings.update(
            f"Outlines of the class '{name}' are not used. Say what they are with --class \"{name}=...\""
            for name in sorted(set(annotations.unknown_names))
        )
        if rules.consensus and 0 < len(annotations.drawn) < rules.consensus:
            warnings[f"Fewer than {rules.consensus} annotators drew outlines, so these are not used"] += 1
        is_positive = self._resolve_slide_label(items, snapshots, mapper, warnings)
        is_complete = any(map(self._is_complete, items))
        if (
            is_complete
            and not annotations.drawn
            and any(snapshot.unsupported_files for snapshot in snapshots)
        ):
            warnings["A slide without outlines is not complete while an unsupported file may hold them"] += 1
            is_complete = False
        drawn = [area for areas in annotations.drawn.values() for area in areas]
        has_positive_annotation = bool(annotations.accepted.area) or any(
            area.label in mapper.positives for area in drawn
        )
        positives = (area.geometry for area in drawn if area.label in mapper.positives)
        if any(annotations.rejected.intersection(geometry).area for geometry in positives):
            warnings[
                "A rejected or deleted region lies on a person's positive outline, which still counts. "
                "Change the outline if it is wrong"
            ] += 1
        if is_positive is False and has_positive_annotation:
            warnings[
                f"{first.entry.name} is labelled negative but has positive outlines; the label is not used"
            ] += 1
            is_positive = None
        if is_positive and is_complete and not has_positive_annotation:
            warnings[
                f"{first.entry.name} is labelled positive but has no such outline, so it is not complete"
            ] += 1
            is_complete = False
        areas = build_labelled_areas(
            annotations, mapper, is_complete or is_positive is False, rules.consensus
        )
        if is_positive is None and any(area.label in mapper.positives for area in areas):
            is_positive = True
        elif (
            is_positive is None and is_complete and not (has_positive_annotation or annotations.unknown_names)
        ):
            is_positive = False
        with first.repository.open(first.entry) as reader:
            spacing = resolve_spacing(reader, rules.mpp)
        patient = next(iter(patients.values()), first.entry.name if rules.slide_is_patient else "")
        open_slide = partial(first.repository.open, first.entry)
        return LabelledSlide(
            first.entry.name, patient, first.pixel_hash, open_slide, spacing, areas, is_positive
        )

    def _resolve_slide_label(
        self,
        items: Sequence[ListedSlide],
        snapshots: Sequence[Snapshot],
        mapper: ClassNameMapper,
        warnings: Counter[str],
    ) -> bool | None:
        """Return whether the slide is positive, or None if unknown. A verdict takes precedence over metadata."""
        reviewed_results = (
            reviewed_result.compute_reviewed_result(snapshot, record)
            for snapshot in snapshots
            for record in snapshot.get_stored_records().values()
            if mapper.matches_schema(record.vocabulary)
        )
        labels: set[bool | None] = {
            result.reviewed.label == result.record.vocabulary.positive_label
            for result in reviewed_results
            if result.slide_verdict and result.reviewed and result.reviewed.label
        }
        for value in () if labels else {item.label for item in items if item.label}:
            labels.add(mapper.map_label(value))
            if mapper.map_label(value) is None:
                warnings[
                    f"The slide label '{value}' is not used. Say what it is with --label \"{value}=...\""
                ] += 1
        if len(labels) > 1:
            warnings[f"{items[0].entry.name} has labels that disagree, so none is used"] += 1
        return labels.pop() if len(labels) == 1 else None

    def _is_complete(self, item: ListedSlide) -> bool:
        entry = item.merged_entry
        return (
            self._rules.complete
            or "complete" in map(normalise_name, entry.tags)
            or is_truthy(get_metadata_value(entry.metadata, "complete"))
        )


@contextmanager
def open_cohort(
    targets: Target | Iterable[Target],
    access: Access,
    selection: Selection,
    rules: LabelRules,
    progress: Progress,
) -> Iterator[Cohort]:
    """Open the repositories of `targets`, and yield their slides as a cohort."""
    names = expand_targets(targets)
    # Apply `selection` later: it must see the table's metadata, and must not hide a test patient's slides.
    with open_targets(names, Selection(), access) as listings:
        yield Cohort(names, resolve_slides(listings, rules, progress), selection, rules, progress)
