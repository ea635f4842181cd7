"""Merges the annotations in all files of one slide, and applies a Change to its result files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from grading.errors import FailedError
from integration.folder.annotation_files import AnnotationFile, read_annotation_file
from integration.folder.regions_file import RegionsFile, expand_mark
from integration.formats import geojson
from integration.formats.geojson import FormatError
from integration.marks import Mark
from integration.repository import REGIONS_FILE, Annotation, Change


@dataclass(frozen=True)
class DirectoryAnnotations:
    """The annotations of one slide. Copies of a prediction, which users import and export again, count once."""

    user_files: Mapping[str, Sequence[Annotation]]  # by file name; never written
    results: Mapping[str, RegionsFile]  # by model
    result_errors: Mapping[str, str]  # by model, for files that cannot be read
    errors: tuple[str, ...]
    unsupported_files: tuple[str, ...]

    @classmethod
    def load(
        cls, slide: Path, files: Sequence[AnnotationFile], result_directories: Mapping[str, Path]
    ) -> Self:
        """Read the annotation `files` of `slide` and its `result_directories`, collecting errors."""
        user_files, results, result_errors, errors = {}, {}, {}, []
        unsupported_files = []
        for file in files:
            try:
                if (annotations := read_annotation_file(slide, file)) is None:
                    unsupported_files.append(file.name)
                else:
                    user_files[file.name] = annotations
            except (FormatError, OSError) as error:
                errors.append(_format_read_error(slide.parent / file.name, error))
        for model, directory in result_directories.items():
            try:
                results[model] = RegionsFile.load(directory, model)
            except (FormatError, OSError) as error:
                result_errors[model] = _format_read_error(directory / REGIONS_FILE, error)
        return cls(
            user_files, results, result_errors, (*errors, *result_errors.values()), tuple(unsupported_files)
        )

    @cached_property
    def annotations(self) -> tuple[Annotation, ...]:
        """Every distinct annotation, without superseded predictions."""
        unique: dict[object, Annotation] = {}
        for _, annotation in self._annotations_with_source:
            if annotation.is_prediction:
                if annotation.id not in self._superseded_ids:
                    unique.setdefault(annotation.id, annotation)
            else:
                fields = annotation.class_name, annotation.name, annotation.author, annotation.mark
                unique.setdefault((annotation.geometry.wkb, *fields), annotation)
        return tuple(unique.values())

    def apply(self, change: Change, directory: Path, slide: str) -> list[str]:
        """Write `change` to `directory`, the result directory of its model. Return notes for the user.

        `slide` is stored as `RegionsFile.slide`.
        """
        if change.model in self.result_errors:
            raise FailedError(
                f"{self.result_errors[change.model]}. It may hold your edits: repair or move it"
            )
        regions_file = self.results.get(change.model) or RegionsFile(directory)
        run = change.record.run if change.record else ""
        added = [geojson.build_prediction_feature(prediction, change.model, run) for prediction in change.add]
        features = [
            *geojson.remove_features(
                regions_file.features, self._find_features_to_remove(change.model, change)
            ),
            *added,
        ]
        marks = [mark for mark in regions_file.marks if mark.run == run]
        marks += filter(
            None, (self._resolve_identity(a).mark for _, a in geojson.read_features(features, ""))
        )
        replace(
            regions_file,
            features=features,
            summary=regions_file.summary.merge_result(change),
            record=change.record,
            slide=slide,
            marks=tuple(dict.fromkeys(mark for mark in marks if mark.run != geojson.UNKNOWN_RUN)),
        ).save()
        for model, other_file in self.results.items():
            if model != change.model and (to_remove := self._find_features_to_remove(model, change)):
                replace(other_file, features=geojson.remove_features(other_file.features, to_remove)).save()
        return [
            f"{name} holds copies of earlier predictions. slidegrade does not modify your file"
            for name, annotations in self.user_files.items()
            if any(self._resolve_identity(annotation).id in change.remove for annotation in annotations)
        ]

    def _find_features_to_remove(self, model: str, change: Change) -> list[geojson.Feature]:
        """Return the features that `change` removes from the file of `model`, and superseded ones of older runs."""
        removed_ids, run = set(change.remove), change.record and change.record.run
        to_remove = []
        for feature, stored in self.results[model].annotations if model in self.results else ():
            annotation = self._resolve_identity(stored)
            if annotation.mark and not annotation.edited:
                is_outdated = annotation.mark.model == change.model and annotation.mark.run != run
                if annotation.id in removed_ids or (is_outdated and annotation.id in self._superseded_ids):
                    to_remove.append(feature)
        return to_remove

    @cached_property
    def _annotations_with_source(self) -> list[tuple[str, Annotation]]:
        in_results = [
            (model, annotation) for model, file in self.results.items() for _, annotation in file.annotations
        ]
        in_user_files = [
            (name, annotation) for name, annotations in self.user_files.items() for annotation in annotations
        ]
        return [
            (source, self._resolve_identity(annotation))
            for source, annotation in (*in_results, *in_user_files)
        ]

    @cached_property
    def _superseded_ids(self) -> set[str]:
        """The ids of predictions that were edited in any file, or are missing from an exported annotation file."""
        unedited = {
            (source, annotation.id)
            for source, annotation in self._annotations_with_source
            if annotation.is_prediction
        }
        edited = {
            (source, _get_prediction_id(annotation.mark))
            for source, annotation in self._annotations_with_source
            if annotation.mark and annotation.edited
        }
        exported = {
            annotation.mark
            for source, annotation in self._annotations_with_source
            if annotation.mark and source in self.user_files
        }
        exported_runs = {(mark.model, mark.run) for mark in exported}
        deleted = {
            annotation.id
            for _, annotation in self._annotations_with_source
            if (mark := annotation.mark) and (mark.model, mark.run) in exported_runs and mark not in exported
        }
        return deleted | {prediction_id for _, prediction_id in edited - unedited}

    @cached_property
    def _written_marks(self) -> list[Mark]:
        return [mark for file in self.results.values() for mark in file.marks]

    def _resolve_identity(self, annotation: Annotation) -> Annotation:
        """Return `annotation` with its full mark. All unedited copies of a prediction get the same id."""
        mark = expand_mark(annotation.mark, self._written_marks)
        return (
            annotation
            if not mark
            else replace(
                annotation, mark=mark, id=annotation.id if annotation.edited else _get_prediction_id(mark)
            )
        )


def _get_prediction_id(mark: Mark) -> str:
    return f"{mark.model}/{mark.run}/{mark.region}"


def _format_read_error(path: Path, error: FormatError | OSError) -> str:
    return f"{path} cannot be read: {error.strerror if isinstance(error, OSError) else error}"
