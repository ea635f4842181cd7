"""Reads the annotations and run records of a data file, and converts a Change to a DataFileEdit."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import shapely
from shapely.geometry.base import BaseGeometry

from integration.formats import geojson
from integration.formats.qupath_marks import (
    ID_KEY,
    MARK_KEY,
    EditableFields,
    build_mark_metadata,
    find_mark,
    select_user_metadata,
)
from integration.marks import Mark
from integration.qupath import compose
from integration.qupath.data_file import ANNOTATION, TILE, DataFile, ImageProperty
from integration.qupath.limits import MAX_ANNOTATIONS
from integration.qupath.objects import ObjectReader, PathObject, snap_to_grid
from integration.qupath.rewrite import DataFileEdit
from integration.qupath.stream.values import StreamError, Value
from integration.record import RunRecord
from integration.repository import Annotation, Change, Prediction, TileMeasurement

_RECORD_PREFIX, _RECORD_SUFFIX = "slidegrade.", ".record"


class QuPathAnnotations:
    """The annotations and run records in `file`, decoded on first use."""

    def __init__(self, file: DataFile) -> None:
        self.file = file
        self._reader = ObjectReader(file)
        self.shape_errors: list[str] = []  # complete once `annotations` has been read

    @cached_property
    def annotations(self) -> dict[int, Annotation]:
        """The annotations by object index."""
        indices = self.file.objects.find_indices(ANNOTATION)
        if len(indices) > MAX_ANNOTATIONS:
            raise StreamError(f"exceeds the limit of {MAX_ANNOTATIONS:,} annotations")
        by_index: dict[int, Annotation] = {}
        ids: set[str] = set()
        prediction_marks: set[Mark | None] = set()
        for index in indices:
            annotation = self._decode_annotation(self._reader.read_object(index))
            # QuPath lets two objects have one id, for example after an import.
            if annotation.id in ids:
                annotation = replace(annotation, id=f"{annotation.id}#{index}")
            if annotation.is_prediction and annotation.mark in prediction_marks:
                annotation = replace(annotation, mark=None)
            elif annotation.is_prediction:
                prediction_marks.add(annotation.mark)
            ids.add(annotation.id)
            by_index[index] = annotation
        return by_index

    @cached_property
    def records(self) -> dict[str, RunRecord]:
        """The run records by model."""
        return {model: RunRecord.parse(text) for model, (text, _) in self._stored_records.items()}

    @property
    def has_records(self) -> bool:
        return bool(self._stored_records)

    def build_edit(self, change: Change) -> DataFileEdit | None:
        """Return the edit that implements `change`, or None if the file needs no change."""
        removed_ids = set(change.remove)
        remove = [
            index
            for index, annotation in self.annotations.items()
            if annotation.id in removed_ids and annotation.is_prediction
        ]
        run = change.record.run if change.record else None
        model_tiles = dict(self._find_unedited_tiles(change.model))
        remove += [index for index, mark in model_tiles.items() if mark.run != run]

        add: Iterator[Value] = iter(())
        tiles: list[TileMeasurement] = []
        if run:
            if change.tiles and not any(mark.run == run for mark in model_tiles.values()):
                tiles = list(change.tiles())
            add = itertools.chain(
                (_build_marked_annotation(prediction, change.model, run) for prediction in change.add),
                (_build_marked_tile(tile, change.model, run) for tile in tiles),
            )
        add_count = len(change.add) + len(tiles) if run else 0

        old_text, old_property = self._stored_records.get(change.model, (None, None))
        text = change.record.model_dump_json() if change.record else None
        if text == old_text:
            return DataFileEdit(remove, add, add_count) if remove or add_count else None
        properties = {get_record_key(change.model): text} if text else {}
        return DataFileEdit(remove, add, add_count, [old_property] if old_property else [], properties)

    @cached_property
    def _stored_records(self) -> dict[str, tuple[str, ImageProperty]]:
        # Records are image properties, which no QuPath command that deletes objects removes.
        return {
            key.removeprefix(_RECORD_PREFIX).removesuffix(_RECORD_SUFFIX): (text, entry)
            for key, text, entry in self.file.find_text_properties(_RECORD_PREFIX)
            if key.endswith(_RECORD_SUFFIX)
        }

    def _decode_annotation(self, path_object: PathObject) -> Annotation:
        try:
            geometry = self._reader.read_geometry(path_object)
        except StreamError as error:
            self.shape_errors.append(str(error))
            geometry = shapely.Polygon()
        mark = find_mark(path_object.metadata)
        edited = mark is not None and mark.content_hash != self._read_editable_fields(
            path_object
        ).hash_annotation(geometry)
        if MARK_KEY not in path_object.metadata:
            mark, edited = _find_imported_mark(path_object, geometry)
        annotation_id = path_object.metadata.get(ID_KEY) or f"object-{path_object.index}"
        return Annotation(
            annotation_id, geometry, path_object.class_name, path_object.name, mark=mark, edited=edited
        )

    def _find_unedited_tiles(self, model: str) -> Iterator[tuple[int, Mark]]:
        indices = self.file.objects.find_indices(TILE)
        if not indices or f" model={model} ".encode() not in self.file.stream.data:
            return
        reader = ObjectReader(self.file)
        for index in indices:
            path_object = reader.read_object(index)
            mark = find_mark(path_object.metadata)
            if mark is None or mark.model != model:
                continue
            if mark.content_hash == self._read_editable_fields(path_object).hash_tile(
                reader.read_corners(path_object)
            ):
                yield index, mark

    def _read_editable_fields(self, path_object: PathObject) -> EditableFields:
        plane, metadata = self._reader.read_plane(path_object), select_user_metadata(path_object.metadata)
        return EditableFields(
            path_object.class_name, path_object.name or None, path_object.colour, plane, metadata
        )


def get_record_key(model: str) -> str:
    """Return the key of the image property that holds the run record of `model`."""
    return _RECORD_PREFIX + model + _RECORD_SUFFIX


def _find_imported_mark(path_object: PathObject, geometry: BaseGeometry) -> tuple[Mark | None, bool]:
    """Return the mark of a region imported from `regions.geojson`, and whether it was edited."""
    metadata = {key: text for key, text in path_object.metadata.items() if key != ID_KEY}
    if geometry.is_empty or not any(
        text.startswith("slidegrade") for text in (path_object.name or "", *metadata)
    ):
        return None, False
    properties = {"name": path_object.name, "classification": path_object.class_name, "metadata": metadata}
    feature = {"geometry": json.loads(shapely.to_geojson(geometry)), "properties": properties}
    ((_, imported),) = geojson.read_features([feature], "")
    return imported.mark, imported.edited or (imported.mark is not None and path_object.colour is not None)


def _build_marked_annotation(prediction: Prediction, model: str, run: str) -> Value:
    geometry = snap_to_grid(prediction.geometry)
    editable = EditableFields(class_name=compose.format_class_name(prediction.class_name))
    mark = Mark(model, run, prediction.id, editable.hash_annotation(geometry))
    classification = compose.build_path_class(prediction.class_name, prediction.colour)
    return compose.build_annotation(
        geometry, classification, build_mark_metadata(mark), prediction.measurements, locked=True
    )


def _build_marked_tile(tile: TileMeasurement, model: str, run: str) -> Value:
    x, y, width, height = tile.box
    corners = (float(x), float(y), float(x + width), float(y + height))
    mark = Mark(model, run, f"tile-{x}-{y}", EditableFields().hash_tile(corners))
    return compose.build_tile(corners, build_mark_metadata(mark), tile.measurements)
