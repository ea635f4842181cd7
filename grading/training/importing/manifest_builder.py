"""Builds a manifest from a model's own metadata and `ImportOptions`. A missing value is an error, never guessed."""

import re

from grading.bundles.manifest import (
    DecisionRule,
    Manifest,
    NecrosisScoring,
    NetworkSpec,
    Preprocessing,
    Tiling,
    infer_rule_out_label,
)
from grading.errors import UsageError
from grading.inference.bundle_summary import format_class_list
from grading.training.importing.external_model import ExternalModel
from grading.training.importing.options import NORMALISATIONS, ImportOptions

# The model is not validated on the lab's slides, so a label requires odds of 3 to 1.
REVIEW_BAND = (0.25, 0.75)
NOT_VALIDATED_SUFFIX = ", and not yet checked on this lab's slides"
_IMAGENET_CLASSES = 1000
# Keras and torchvision sort classes by name, which puts these after "cancer" and "necrosis".
_NEGATIVE_CLASS_PATTERN = (
    r"(not?|non)([\W_]|tumo|cancer|necro).*|normal|benign|healthy|negative|other|stroma|viable.*"
)


def resolve_input_settings(
    external_model: ExternalModel, options: ImportOptions
) -> tuple[Tiling, Preprocessing]:
    """Return the network's input settings. `options` take precedence over the model's metadata."""
    input_px = options.input_px or external_model.input_px or options.tile_px
    spacing_um = options.spacing_um or external_model.spacing_um
    preprocessing = _resolve_preprocessing(external_model, options)
    if not (input_px and spacing_um and preprocessing):
        required = {
            "the size of a tile's pixel in µm (--spacing-um; about 0.5 at 20x)": spacing_um,
            "the side of a tile (--tile-px)": input_px,
            f"how pixels were scaled (--normalisation {'|'.join(NORMALISATIONS)}, or --mean and --std)": preprocessing,
        }
        missing = ", and ".join(description for description, value in required.items() if not value)
        raise UsageError(f"This {external_model.kind} model does not say how it was trained. Give {missing}.")
    tiling = {
        "tile_px": options.tile_px or external_model.tile_px or input_px,
        "spacing_um": spacing_um,
        "input_px": input_px,
        "resampling": options.resampling or external_model.resampling,
    }
    if min(preprocessing.deviation) <= 0:
        raise UsageError(f"The deviation of each channel must be above 0, not {preprocessing.deviation}")
    # The model was trained without background whitening.
    return Tiling.model_validate(tiling), preprocessing.model_copy(update={"whiten": False})


def build_manifest(
    external_model: ExternalModel,
    options: ImportOptions,
    name: str,
    tiling: Tiling,
    preprocessing: Preprocessing,
    output_count: int,
) -> Manifest:
    """Return the manifest of an imported network that has `output_count` outputs."""
    classes = _resolve_classes(
        tuple(name.strip() for name in options.classes or external_model.classes), output_count
    )
    if not options.positive and len(classes) > 2:
        raise UsageError(_format_positive_class_advice(classes))
    if not options.positive and re.fullmatch(_NEGATIVE_CLASS_PATTERN, classes[1], re.IGNORECASE):
        raise UsageError(
            f"The second class, '{classes[1]}', would be the positive one. Say which is with --positive."
        )
    positive = _match_classes(options.positive, classes) or classes[1:]
    viable = _match_classes(options.viable, classes)
    negative = [label for label in classes if label not in positive]
    if not negative or set(viable) & set(positive):
        raise UsageError("At least one class must be negative, and a viable class cannot be positive")
    region_class = options.region_class or " or ".join(positive)
    negative_label = negative[0] if len(classes) == 2 else f"no {region_class}"
    return Manifest(
        name=name,
        description=f"Imported from {external_model.hub_name or external_model.kind}{NOT_VALIDATED_SUFFIX}",
        licence=options.licence or external_model.licence or "not stated",
        classes=classes,
        positive_classes=positive,
        region_class=region_class,
        tiling=tiling,
        preprocessing=preprocessing,
        network=NetworkSpec(architecture=external_model.kind),
        threshold=0.5,
        decision=DecisionRule(
            positive_label=region_class,
            negative_label=negative_label,
            rule_out_label=infer_rule_out_label(negative_label),
            review_low=REVIEW_BAND[0],
            review_high=REVIEW_BAND[1],
        ),
        necrosis=NecrosisScoring(viable_classes=viable) if viable else None,
    )


def _format_positive_class_advice(classes: tuple[str, ...]) -> str:
    advice = f"Say which classes are positive with --positive. The model has {format_class_list(classes)}"
    if len(classes) >= _IMAGENET_CLASSES:
        advice += "\nAn ImageNet model has no tissue classes. To build on it: slidegrade train --backbone"
    elif classes[0] == "0":
        advice += ". Name them in that order with --classes."
    return advice


def _resolve_preprocessing(external_model: ExternalModel, options: ImportOptions) -> Preprocessing | None:
    if options.mean or options.deviation:
        if not (options.mean and options.deviation) or options.normalisation:
            raise UsageError("Give either --normalisation, or both --mean and --std")
        if max(options.mean) > 1:
            raise UsageError("--mean and --std are for pixels from 0 to 1, so divide yours by 255")
        return Preprocessing(mean=options.mean, deviation=options.deviation)
    if options.normalisation and options.normalisation not in NORMALISATIONS:
        raise UsageError(
            f"--normalisation must be one of {', '.join(NORMALISATIONS)}, not '{options.normalisation}'"
        )
    if external_model.scales_pixels and options.normalisation not in (None, "0-255"):
        raise UsageError(
            "This network scales its pixels itself, so leave out --normalisation. If they really were scaled "
            "twice in training, give the first scaling as --mean and --std."
        )
    name = "0-255" if external_model.scales_pixels else options.normalisation
    return NORMALISATIONS[name] if name else external_model.preprocessing


def _resolve_classes(names: tuple[str, ...], output_count: int) -> tuple[str, ...]:
    """Return the class names. A single output is the probability of the second of two classes."""
    class_count = max(2, output_count)
    if output_count == 1 and len(names) == 1:
        return f"no {names[0]}", names[0]
    if names and len(names) != class_count:
        raise UsageError(
            f"The network has {class_count} classes, but {len(names)} are named: {format_class_list(names)}"
        )
    return names or (("negative", "positive") if class_count == 2 else tuple(map(str, range(class_count))))


def _match_classes(names: tuple[str, ...], classes: tuple[str, ...]) -> tuple[str, ...]:
    spelling = {name.casefold(): name for name in classes} | {name: name for name in classes}
    matches = [spelling.get(name) or spelling.get(name.casefold()) for name in names]
    if None in matches:
        raise UsageError(
            f"The model has no class '{names[matches.index(None)]}', only {format_class_list(classes)}"
        )
    return tuple(name for name in classes if name in matches)
