"""The slide job: reads, grades and writes back one slide. Every interface calls it."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from grading.errors import FailedError, RefusedError, UsageError
from grading.inference.prediction import Model, ProgressCallback
from grading.pipeline import RULE_REVISION, Grade, compute_grade
from grading.slide import check_mpp
from integration.jobs import writeback
from integration.jobs.inference import InferenceFunction, run_inference
from integration.jobs.inference_request import InferenceRequest
from integration.jobs.result_removal import clean_entry
from integration.primitives.error_messages import format_error
from integration.primitives.names import normalise_name
from integration.record import RunRecord
from integration.repository import Change, Entry, Repository, Snapshot, get_pixel_hash
from integration.results import directory as result_directory
from integration.results.metadata import describe_user_edits
from integration.results.regions_copy import write_regions
from integration.results.slide_result import SlideResult
from integration.results.stored_inference import StoredInference
from integration.review.history import refresh_reviewed_result
from integration.review.reviewed_result import ReviewedResult
from integration.review.rule_revision import apply_rule_revision
from integration.review.snapshots import read_snapshot
from integration.review.verdicts import has_region_verdicts


@dataclass(frozen=True)
class GradingOptions:
    """The options of one call. The field names are stored in the ledger."""

    within: str | None = None
    mpp: float | None = None
    force: bool = False
    dry_run: bool = False  # grade, and write nothing
    files_only: bool = False  # write the result directory only
    tiles: bool = False  # also write each tile, for QuPath's measurement maps
    regrade: bool = True  # False keeps a result that only new weights would replace

    def __post_init__(self) -> None:
        check_mpp(self.mpp)
        if self.within is not None and not self.within.strip():
            raise UsageError("--within needs the name of a class")


def grade_entry(
    repository: Repository,
    entry: Entry,
    model: Model,
    options: GradingOptions,
    progress: ProgressCallback | None = None,
    infer: InferenceFunction = run_inference,
) -> SlideResult:
    """Grade `entry`. An error of this slide is returned in the result; only UsageError is raised."""
    job = _SlideJob(repository, entry, model, options, progress)
    try:
        try:
            result = job.grade_slide(infer)
            return replace(result, notes=(*result.notes, *map(_describe_rename, job.renamed_files)))
        except RefusedError as refusal:
            notes = job.withdraw_result()
            return SlideResult(
                entry.name, "refused", str(refusal), model=model.name, uri=entry.uri, notes=notes
            )
    except UsageError:
        raise
    except Exception as error:
        return SlideResult(entry.name, "failed", format_error(error), model=model.name, uri=entry.uri)


class _SlideJob:
    def __init__(
        self,
        repository: Repository,
        entry: Entry,
        model: Model,
        options: GradingOptions,
        progress: ProgressCallback | None,
    ) -> None:
        self._repository, self._entry, self._model = repository, entry, model
        self._options, self._progress = options, progress
        self._directory = repository.get_result_directory(entry, model.name)
        is_read_only = options.files_only and not repository.owns_regions_file
        self._may_write_back = not (options.dry_run or is_read_only)
        self._previous: RunRecord | None = None
        self._request: InferenceRequest | None = None
        self.renamed_files: list[Path] = []

    def grade_slide(self, infer: InferenceFunction) -> SlideResult:
        options, repository, entry = self._options, self._repository, self._entry
        snapshot = read_snapshot(repository, entry) if options.dry_run else repository.read(entry)
        fingerprint = repository.fingerprint(entry)
        graded = {
            get_pixel_hash(record.origin.fingerprint) for record in snapshot.get_stored_records().values()
        }
        may_adopt = self._may_write_back and get_pixel_hash(fingerprint) not in graded
        if may_adopt and repository.adopt_results(entry, fingerprint, has_region_verdicts):
            snapshot = repository.read(entry)
        if not options.dry_run and self._directory.is_dir():
            result_directory.restrict_result_directory(self._directory, repository.get_readers(entry))
        self._previous = previous = snapshot.records.get(self._model.name)
        request = InferenceRequest.from_snapshot(
            self._model.bundle, fingerprint, snapshot, options.mpp, options.within
        )
        if previous or self._directory.is_dir():
            request = replace(request, header_spacing=repository.read_header_spacing(entry))
        self._request = request
        force_notes = self._describe_denied_force(snapshot, request)
        force_inference = options.force and not force_notes
        if previous and not force_inference and (not options.files_only or self._has_files_of(previous)):
            result = refresh_reviewed_result(snapshot, previous)
            force_inference = self._was_misread(result, request)
            if not force_inference and (notes := self._get_notes_if_kept(request, result)) is not None:
                return self._report_stored_result(
                    snapshot, result, force_notes + notes, self._recompute_grade(result, request, infer)
                )
        if previous:
            writeback.require_readable_annotations(snapshot)
        if request.outlines is not None and request.outlines.is_empty:
            raise RefusedError(_describe_missing_class(options.within, snapshot))
        if self._may_write_back:
            repository.check_writable(entry)

        stored = StoredInference.load(self._directory)
        if stored and request.is_met_by(stored.origin) and not force_inference:
            inference_result = stored
        else:
            earlier = previous.origin if previous else stored.origin if stored else None
            inference_result = infer(
                repository, entry, self._model, request.inherit_mpp(earlier), self._progress
            )
        grade = compute_grade(inference_result.tiles, self._model, request.outlines)
        notes = ("Written from the stored tiles, without inference",) if inference_result is stored else ()
        if options.dry_run:
            result, _ = self._build_run(snapshot, grade, inference_result)
            return SlideResult.from_reviewed_result(entry, result.record.status, result, None, notes)
        result_directory.create_result_directory(self._directory, repository.get_readers(entry))
        if inference_result is not stored:
            self.renamed_files += result_directory.write_inference(self._directory, inference_result)
        return self._write_result(snapshot, request, grade, inference_result, notes)

    def withdraw_result(self) -> tuple[str, ...]:
        """After a refusal, remove the stored result if the slide or its outlines, not the options, were the cause."""
        if self._previous is None or self._request is None or not self._may_write_back:
            return ()
        old, new = self._previous.origin, self._request
        has_same_class = old.within and normalise_name(old.within) == normalise_name(new.within or "")
        if old.fingerprint == new.fingerprint and not (has_same_class or new.has_same_input(old)):
            return ("The earlier result stays",)
        _, notes = clean_entry(self._repository, self._entry, self._model.name, is_withdrawal=True)
        return ("The earlier result was withdrawn", *notes)

    def _describe_denied_force(self, snapshot: Snapshot, request: InferenceRequest) -> tuple[str, ...]:
        """Return a note if `force` would only duplicate regions that this login may not remove."""
        record = self._previous
        if not (record and self._options.force and self._may_write_back and request.is_met_by(record.origin)):
            return ()
        if self._repository.owns_regions_file:  # its unremovable regions are copies in users' files
            return ()
        return tuple(
            f"Not graded again, because only {owner} or a group owner may replace its regions"
            for owner in writeback.find_blocking_owners(snapshot, record.model)
        )

    def _get_notes_if_kept(self, request: InferenceRequest, result: ReviewedResult) -> tuple[str, ...] | None:
        """Return the notes for a stored result that is kept, or None if it must be replaced."""
        origin = result.record.origin
        if request.is_met_by(origin):
            return None if self._options.tiles and not result.record.has_tile_objects else ()
        if result.slide_verdict and request.has_same_image(origin):
            return ("This slide has a verdict, so it is graded again only with --force",)
        if (
            not self._options.regrade
            and request.has_same_input(origin)
            and origin.checksum != request.bundle.checksum
        ):
            return ("Graded with earlier weights",)
        return None

    def _was_misread(self, result: ReviewedResult, request: InferenceRequest) -> bool:
        """Return whether an unsettled result of rule revision 1 came from levels that are now read differently."""
        record = result.record
        if record.rule_revision > 1 or result.slide_verdict or not request.is_met_by(record.origin):
            return False
        try:
            with self._repository.open(self._entry) as slide:
                return slide.has_corrected_levels
        except RefusedError:
            return False  # an unchanged slide keeps its result

    def _recompute_grade(
        self, result: ReviewedResult, request: InferenceRequest, infer: InferenceFunction
    ) -> Grade | None:
        """Return the grade of a result of an earlier rule revision under the current rules, if it can be computed."""
        record = result.record
        if record.rule_revision >= RULE_REVISION or not request.is_met_by(record.origin):
            return None
        stored = StoredInference.load(self._directory)
        if stored is None or stored.origin.key != record.origin.key:
            if result.slide_verdict or record.figures.label != record.vocabulary.negative_label:
                return None
            request = request.inherit_mpp(record.origin)
            stored = infer(self._repository, self._entry, self._model, request, self._progress)
        return compute_grade(stored.tiles, self._model, request.outlines)

    def _report_stored_result(
        self, snapshot: Snapshot, result: ReviewedResult, notes: tuple[str, ...], reassessed: Grade | None
    ) -> SlideResult:
        """Complete an interrupted write and update the reviewed figures, without inference."""
        run = result.record.run
        result = apply_rule_revision(result, reassessed)

        def decide(current: Snapshot) -> Change | None:
            nonlocal result
            if (record := current.records.get(self._model.name)) is None:
                raise FailedError("The result was removed while it was being checked")
            result = apply_rule_revision(
                refresh_reviewed_result(current, record), reassessed if record.run == run else None
            )
            change = writeback.build_change(current, result)
            if not writeback.is_needed(change, current):
                return None
            return (
                replace(change, attachments=self._get_attachment_paths())
                if self._refresh_files(result)
                else change
            )

        if self._may_write_back and writeback.is_needed(writeback.build_change(snapshot, result), snapshot):
            self._repository.check_writable(self._entry)
            notes += tuple(self._repository.update(self._entry, decide))
        has_files = (not self._options.dry_run and self._refresh_files(result)) or self._has_files_of(
            result.record
        )
        notes += writeback.describe_unremovable(writeback.find_stale_predictions(snapshot, result))
        notes += describe_user_edits(snapshot, result)
        if not has_files:
            notes += ("Its result directory is missing; --files-only writes one",)
        return SlideResult.from_reviewed_result(
            self._entry, "skipped", result, self._directory if has_files else None, notes
        )

    def _has_files_of(self, record: RunRecord) -> bool:
        stored = result_directory.read_stored_record(self._directory)
        return stored is not None and stored.origin.key == record.origin.key

    def _refresh_files(self, result: ReviewedResult) -> bool:
        if result_directory.is_up_to_date(self._directory, self._entry.name, result):
            return True
        inference_result, origin = StoredInference.load(self._directory), result.record.origin
        if (
            inference_result is None
            or inference_result.origin.key != origin.key
            or origin.checksum != self._model.bundle.checksum
        ):
            return False
        self._write_files(result, inference_result)
        return True

    def _write_files(self, reviewed_result: ReviewedResult, inference_result: StoredInference) -> None:
        self.renamed_files += result_directory.write_result(
            self._directory, self._entry.name, reviewed_result, inference_result, self._model.manifest
        )

    def _build_run(
        self, snapshot: Snapshot, grade: Grade, inference_result: StoredInference
    ) -> tuple[ReviewedResult, Change]:
        manifest, notes = self._model.manifest, self._build_notes(grade, inference_result)
        local_record = (
            None
            if self._model.name in snapshot.records
            else result_directory.read_local_record(self._directory)
        )
        run = writeback.build_run(snapshot, grade, manifest, inference_result.origin, notes, local_record)
        result, tiles = run.result, None
        if self._options.tiles:
            result = replace(result, record=result.record.model_copy(update={"has_tile_objects": True}))
            tiles = partial(result_directory.generate_tile_measurements, inference_result, manifest)
        return result, replace(writeback.build_change(snapshot, result), add=run.predictions, tiles=tiles)

    def _write_result(
        self,
        snapshot: Snapshot,
        request: InferenceRequest,
        grade: Grade,
        inference_result: StoredInference,
        notes: tuple[str, ...],
    ) -> SlideResult:
        results: list[SlideResult] = []

        def decide(snapshot: Snapshot) -> Change | None:
            record = snapshot.records.get(self._model.name)
            is_new = record and (self._previous is None or record.run != self._previous.run)
            if (
                record and is_new and request.is_met_by(record.origin)
            ):  # another process wrote this result first
                results.append(
                    SlideResult.from_reviewed_result(
                        self._entry, "skipped", refresh_reviewed_result(snapshot, record), self._directory
                    )
                )
                return None
            result, change = self._build_run(snapshot, grade, inference_result)
            if not self._repository.owns_regions_file:
                self.renamed_files += write_regions(
                    self._directory, change.add, change.model, result.record.run
                )
            self._write_files(result, inference_result)
            removal_notes = writeback.describe_unremovable(writeback.find_stale_predictions(snapshot, result))
            removal_notes += describe_user_edits(snapshot, result)
            results.append(
                SlideResult.from_reviewed_result(
                    self._entry, result.record.status, result, self._directory, notes + removal_notes
                )
            )
            return replace(change, attachments=self._get_attachment_paths())

        if not self._may_write_back:
            decide(snapshot)
            return replace(results[-1], notes=(*results[-1].notes, "Not written back to the repository"))
        later_notes = self._repository.update(self._entry, decide)
        return replace(results[-1], notes=(*results[-1].notes, *later_notes))

    def _get_attachment_paths(self) -> tuple[Path, ...]:
        return self._directory / result_directory.HEATMAP_FILE, self._directory / result_directory.REPORT_FILE

    def _build_notes(self, grade: Grade, inference_result: StoredInference) -> tuple[str, ...]:
        origin, mpp, training = inference_result.origin, self._options.mpp, self._model.manifest.training
        spacing, notes = origin.grid.spacing, []
        if spacing.nominal:
            notes.append(f"The pixel size is nominal: {spacing.x_um:g} µm, from the objective's power")
        elif mpp is not None and not origin.spacing_given and abs(mpp / spacing.x_um - 1) > 0.01:
            notes.append(
                f"--mpp was not used, because the slide has its own pixel size ({spacing.x_um:.4g} µm)"
            )
        if training and get_pixel_hash(origin.fingerprint) in training.slides:
            notes.append("The model was trained on this slide, so this result is no test of it")
        if grade.outlines.coarseness > 1:
            notes.append(
                "The outlines are simplified to stay usable in viewers; the figures come from the tiles"
            )
        return tuple(notes)


def _describe_rename(path: Path) -> str:
    return f"A result file was edited or read-only, and is kept as {path.name}"


def _describe_missing_class(within: str | None, snapshot: Snapshot) -> str:
    class_names = sorted({a.class_name for a in snapshot.annotations if a.class_name and not a.is_prediction})
    return f"No outline has the class '{within}'. " + (
        f"Found: {', '.join(class_names)}" if class_names else "None has a class."
    )
