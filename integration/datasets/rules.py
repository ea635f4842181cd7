"""Maps a lab's class names, metadata and annotations to training labels."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from grading.bundles.manifest import Manifest
from grading.errors import UsageError
from grading.files.user_paths import expand_path
from grading.slide import check_mpp
from grading.training.datasets.dataset import NOT_POSITIVE
from integration.primitives.class_synonyms import (
    IGNORE_CLASS,
    TUMOUR_NAMES,
    build_class_lookup,
    normalise_class_name,
)
from integration.primitives.names import is_class, normalise_name
from integration.record import LabelSchema


@dataclass(frozen=True)
class LabelRules:
    """How `train`, `evaluate` and `fit_model` derive labels and patients from a lab's data.

    Args:
        classes: Maps an annotation class to a model class, `negative`, `complete`, `ignore` or `unused`.
        labels: Maps a slide label to the model's positive or negative label.
        complete: Everything positive is annotated on every slide, so unannotated tissue is negative.
        consensus: Use only areas on which this many annotators agree, at least 2.
        table: A CSV file with the columns `slide`, `patient` and `label`. It overrides the slides' metadata.
        pattern: A regular expression for slide names, with the named groups `patient`, `label` or both.
            It overrides `table`.
        patient_key: The metadata key of the patient.
        label_key: The metadata key of the slide label.
        slide_is_patient: Treat each slide without a patient as a separate patient.
        test_patients: A text file with one patient on each line, to exclude from this and all later training.
        mpp: The pixel size in µm, for slides that have none.

    Raises:
        UsageError: `consensus`, `pattern` or `mpp` is invalid.

    Example:
        >>> rules = slidegrade.LabelRules(classes={"Nekrose": "necrosis"}, table="~/slides.csv")
        >>> slidegrade.train("~/slides", "necrosis", "~/models/necrosis", rules=rules)
    """

    classes: Mapping[str, str] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    complete: bool = False
    consensus: int | None = None
    table: Path | None = None
    pattern: str | None = None
    patient_key: str = "patient"
    label_key: str = "label"
    slide_is_patient: bool = False
    test_patients: Path | None = None
    mpp: float | None = None

    def __post_init__(self) -> None:
        check_mpp(self.mpp)
        for name in ("table", "test_patients"):
            if path := getattr(self, name):
                object.__setattr__(self, name, expand_path(path))
        if self.consensus is not None and self.consensus < 2:
            raise UsageError(f"--consensus needs two or more annotators, not {self.consensus}")
        try:
            groups = re.compile(self.pattern).groupindex if self.pattern else {"patient": 1}
        except re.error as error:
            raise UsageError(f"--pattern is not a regular expression: {error}") from error
        if not groups or not set(groups) <= {"patient", "label"}:
            raise UsageError("--pattern needs the group patient, label or both, as in '(?P<patient>[^_]+)_'")


class AnnotationRole(Enum):
    """The function of an annotation that is not an example of a class."""

    COMPLETE = "complete"  # everything positive inside it is annotated
    IGNORE = "ignore"  # its area is excluded from training
    UNUSED = "unused"  # the annotation itself is disregarded


UNCLASSIFIED = "unclassified"

_TRUE_VALUES = ("positive", "yes", "true", "1")
_FALSE_VALUES = ("negative", "no", "false", "0")


def is_truthy(value: str | None) -> bool:
    return normalise_name(value or "") in _TRUE_VALUES


class ClassNameMapper:
    """Maps a lab's class names and slide labels to those of one model."""

    def __init__(self, manifest: Manifest, rules: LabelRules) -> None:
        self.positives = manifest.positive_indices
        self._schema = LabelSchema.from_manifest(manifest)
        negatives = [index for index in range(len(manifest.classes)) if index not in self.positives]
        self.negative = negatives[0] if len(negatives) == 1 else NOT_POSITIVE
        canonical: dict[str, int | AnnotationRole] = {
            normalise_class_name(role.value): role for role in AnnotationRole
        } | {"negative": self.negative}
        canonical |= {normalise_class_name(name): index for index, name in enumerate(manifest.classes)}
        aliases: dict[str, int | AnnotationRole] = {IGNORE_CLASS: AnnotationRole.IGNORE}
        if "other" in canonical and canonical.get("necrosis") in self.positives:
            aliases |= dict.fromkeys(map(normalise_class_name, TUMOUR_NAMES), canonical["other"])
        aliases |= build_class_lookup(manifest.classes)
        aliases[normalise_class_name(manifest.region_class)] = self.positives[0]
        choices = ", ".join([*manifest.classes, "negative", *(role.value for role in AnnotationRole)])
        self._classes = aliases | canonical
        for source_name, target_name in rules.classes.items():
            if normalise_class_name(target_name) not in aliases | canonical:
                raise UsageError(
                    f"--class '{source_name}={target_name}': the value after = must be one of {choices}"
                )
            self._classes[normalise_class_name(source_name)] = (aliases | canonical)[
                normalise_class_name(target_name)
            ]

        decision = manifest.decision
        known_labels = {
            normalise_class_name(label): label in _TRUE_VALUES for label in (*_TRUE_VALUES, *_FALSE_VALUES)
        }
        known_labels |= {
            normalise_class_name(decision.positive_label): True,
            normalise_class_name(decision.negative_label): False,
        }
        if decision.negative_label == "normal":
            known_labels |= {"benign": False, "cancer": True}
        self._labels = dict(known_labels)
        for source_name, target_name in rules.labels.items():
            if normalise_class_name(target_name) not in known_labels:
                raise UsageError(
                    f"--label '{source_name}={target_name}': the value after = must be "
                    f"{decision.positive_label} or {decision.negative_label}"
                )
            self._labels[normalise_class_name(source_name)] = known_labels[normalise_class_name(target_name)]

    def map_class(self, name: str) -> int | AnnotationRole | None:
        """Return the class index or role of `name`, or None.

        A derived class such as `Tumor: Necrosis` matches by its full name, then a positive part, then its parent.
        """
        parts = [self._classes.get(normalise_class_name(part)) for part in name.split(":")]
        positive = next((mapped_class for mapped_class in parts if mapped_class in self.positives), parts[0])
        return self._classes.get(normalise_class_name(name), positive)

    def is_predicted_class(self, name: str) -> bool:
        return is_class(name, self._schema.predicted_class)

    def map_label(self, value: str) -> bool | None:
        """Return whether the slide label `value` is positive, or None if it is not recognised."""
        return self._labels.get(normalise_class_name(value))

    def matches_schema(self, schema: LabelSchema) -> bool:
        """Return whether a model with `schema` has the same region class and labels as this one."""
        return self._schema.has_same_labels(schema)
