"""The manifest schema: pipeline stages, their settings and the model's provenance."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, PositiveFloat, model_validator

FORMAT_VERSION = 2
MIN_POSITIVE_PATIENT_COUNT = 59  # the smallest n with 0.95 ** n <= 0.05

Fraction = Annotated[float, Field(ge=0, le=1)]
Triple = tuple[float, float, float]
# No dots or slashes: the name is part of metadata keys and of paths.
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$"
ModelName = Annotated[str, Field(pattern=NAME_PATTERN)]


class FrozenModel(BaseModel):
    """An immutable pydantic model that rejects unknown fields, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Tiling(FrozenModel):
    """The size and pixel spacing of the tiles that the network classifies."""

    tile_px: Annotated[int, Field(ge=16, le=2048)]
    spacing_um: PositiveFloat
    input_px: Annotated[int, Field(ge=16, le=2048)]  # the tile is resized to this
    min_tissue_fraction: Fraction = 0.25
    # The Pillow filter used in training, applied in one step from the scanned pixels to `input_px`.
    resampling: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = None


class StainStatistics(FrozenModel):
    """The mean and standard deviation of tissue pixels in CIELAB, for Reinhard normalisation."""

    mean: Triple
    deviation: Triple


class Preprocessing(FrozenModel):
    """The conversion of a tile to the network's input."""

    mean: Triple = (0.485, 0.456, 0.406)  # of RGB scaled to 0..1
    deviation: Triple = (0.229, 0.224, 0.225)
    bgr: bool = False  # the network takes the normalised channels in reverse order
    whiten: bool = True  # convert grey glass and unscanned areas to white
    stain_target: StainStatistics | None = None
    min_tile_score: Fraction | None = None  # tiles with a lower score are excluded as debris


class NetworkSpec(FrozenModel):
    """The runtime and architecture of the tile network."""

    runtime: str = "ncnn"
    architecture: str
    output: Literal["logits", "probabilities"] = "logits"
    options: dict[str, JsonValue] = {}  # runtime-specific settings for rebuilding the network


class CleanupSettings(FrozenModel):
    """The rules for removing small positive regions."""

    remove_isolated: bool = True
    min_region_mm2: Annotated[float, Field(ge=0)] = 0.0


class FamiliarityLimits(FrozenModel):
    """The limits of the out-of-distribution check. Its arrays are in `familiarity.safetensors`."""

    max_distance: PositiveFloat
    max_unfamiliar_fraction: Fraction


class CascadeSettings(FrozenModel):
    """The settings of the student network, whose file names start with `student.`."""

    input_px: Annotated[int, Field(ge=16, le=2048)]
    # Three components of the standard deviation between the student's and the teacher's log odds on a new slide.
    tile_error: PositiveFloat  # independent for each tile
    look_error: PositiveFloat  # correlated between tiles with similar features
    slide_error: PositiveFloat  # common to all tiles of the slide
    max_wrong_fraction: Fraction  # the limit on the expected fraction of misclassified tiles
    max_novelty: PositiveFloat  # a tile with a higher novelty always goes to the teacher


class SensitivityValidation(FrozenModel):
    """The held-out patients on which `review_low` has a sensitivity of 95% with 95% confidence."""

    positive_patient_count: Annotated[int, Field(ge=MIN_POSITIVE_PATIENT_COUNT)]
    missed_patient_count: Annotated[int, Field(ge=0)]


class DecisionRule(FrozenModel):
    """The mapping from slide probability to label. From `review_low` up to `review_high`, the label is withheld.

    With `wide_and_deep`, the probability comes from `wide_and_deep.safetensors`. Otherwise it is the
    highest tile threshold at which a region remains after clean-up.
    """

    positive_label: str
    negative_label: str
    wide_and_deep: bool = False
    min_tissue_mm2: Annotated[float, Field(ge=0)] = 0.1
    min_negative_tissue_mm2: Annotated[float, Field(ge=0)] = 0.0  # less tissue withholds the negative label
    review_low: Fraction
    review_high: Annotated[float, Field(ge=0)]  # above 1: never a positive label
    # The negative label, if it rules out disease. It is then given only with a `sensitivity_validation`.
    rule_out_label: str | None = None
    sensitivity_validation: SensitivityValidation | None = None
    # A connected excluded area of this size withholds the negative label. None derives it from the smallest region.
    max_excluded_mm2: PositiveFloat | None = None


def infer_rule_out_label(negative_label: str) -> str | None:
    """Return `negative_label` if its name states the absence of disease."""
    return negative_label if negative_label.strip().casefold() in ("normal", "benign") else None


class NecrosisScoring(FrozenModel):
    """The settings of the necrosis percentage and score."""

    viable_classes: tuple[str, ...] = ()  # if empty, a score requires tumour outlines
    min_tumour_mm2: Annotated[float, Field(ge=0)] = 0.25
    review_margin: Fraction = 0.05  # around the 50% cut-off


class TrainingProvenance(FrozenModel):
    """The provenance of the weights."""

    data: str
    slides: tuple[str, ...] = ()  # fingerprints, to flag a graded slide as a training slide
    command: str | None = None


class Manifest(FrozenModel):
    """The contents of `manifest.json`. Field names are hashed into result keys, so they must not change."""

    format_version: int = FORMAT_VERSION
    name: ModelName
    description: str
    licence: str
    classes: tuple[str, ...]
    positive_classes: tuple[str, ...]
    region_class: str  # the annotation class of a predicted region, such as "Necrosis"
    tiling: Tiling
    preprocessing: Preprocessing = Preprocessing()
    network: NetworkSpec
    neighbour_weight: Fraction = 0.0  # the blending weight of each adjacent tile; the centre has weight 1
    threshold: Fraction
    cleanup: CleanupSettings = CleanupSettings()
    familiarity: FamiliarityLimits | None = None
    cascade: CascadeSettings | None = None
    decision: DecisionRule
    necrosis: NecrosisScoring | None = None
    training: TrainingProvenance | None = None
    results: dict[str, JsonValue] = {}
    checksums: dict[str, str] = {}  # SHA-256 by file name

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if len(set(self.classes)) != len(self.classes) or len(self.classes) < 2:
            raise ValueError(f"classes needs two or more different names, but is {list(self.classes)}")
        referenced_classes = {
            *self.positive_classes,
            *(self.necrosis.viable_classes if self.necrosis else ()),
        }
        if not self.positive_classes or not referenced_classes <= set(self.classes):
            raise ValueError(f"positive and viable classes must be among {', '.join(self.classes)}")
        if self.decision.review_low > self.decision.review_high:
            raise ValueError(
                f"decision.review_low ({self.decision.review_low}) exceeds "
                f"decision.review_high ({self.decision.review_high})"
            )
        if self.decision.rule_out_label not in (None, self.decision.negative_label):
            raise ValueError(
                f"decision.rule_out_label ({self.decision.rule_out_label}) must be null or equal to "
                f"decision.negative_label ({self.decision.negative_label})"
            )
        return self

    @property
    def positive_indices(self) -> list[int]:
        """The indices of `positive_classes` in the network's output."""
        return self.get_class_indices(self.positive_classes)

    def get_class_indices(self, classes: tuple[str, ...]) -> list[int]:
        """Return the indices of `classes` in the network's output."""
        return [self.classes.index(name) for name in classes]
