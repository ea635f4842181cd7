"""The class names that review and training read as the same tissue."""

import re
from collections.abc import Sequence
from functools import lru_cache

from integration.primitives.names import normalise_name

IGNORE_CLASS = "ignore*"  # QuPath's class for areas to exclude, normalised
_NORMAL = ("normal", "benign", "stroma", "non-tumor", "non-tumour", "other")
TUMOUR_NAMES = ("tumor", "tumour", "viable", "viable tumor", "viable tumour")
_CANCER = ("malignant", "cancer", "carcinoma")
# Keyed by the name of a model's class. If two of its classes share a synonym, the earlier key takes precedence.
SYNONYMS = {
    "necrosis": ("necrotic", "non-viable tumor", "non-viable tumour"),
    **dict.fromkeys(TUMOUR_NAMES, TUMOUR_NAMES),
    **dict.fromkeys(_CANCER, (*_CANCER, "tumor", "tumour", "gleason 3", "gleason 4", "gleason 5")),
    "other": _NORMAL,
    "normal": _NORMAL,
}


def normalise_class_name(name: str) -> str:
    """Like `normalise_name`, and also without hyphens inside a word. A sign, as in the label -1, is kept."""
    return re.sub(r"(?<=[^\W\d])[-_](?=\w)", "", normalise_name(name))


def build_class_lookup(classes: Sequence[str]) -> dict[str, int]:
    """Return the index in `classes` of each normalised class name and synonym."""
    indices = {normalise_class_name(name): index for index, name in enumerate(classes)}
    lookup: dict[str, int] = {}
    for name, synonyms in reversed(SYNONYMS.items()):
        if (index := indices.get(normalise_class_name(name))) is not None:
            lookup |= dict.fromkeys(map(normalise_class_name, synonyms), index)
    return lookup | indices


@lru_cache(maxsize=1024)
def is_synonym(class_name: str | None, model_class: str) -> bool:
    """Return whether `class_name`, or a part of a derived class such as `Tumor: Necrotic`, means `model_class`."""
    names = {normalise_class_name(name) for name in (model_class, *SYNONYMS.get(model_class.casefold(), ()))}
    return not names.isdisjoint(map(normalise_class_name, [class_name or "", *(class_name or "").split(":")]))
