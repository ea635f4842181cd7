"""The metadata keys that slidegrade reads, and their aliases in tables, QuPath, OMERO and filters."""

import re
from functools import lru_cache

from integration.primitives.names import normalise_name

SLIDE_KEY, PATIENT_KEY, SPACING_KEY = "slide", "patient", "mpp"
SPACING_KEYS = (SPACING_KEY, "mpp_x", "mpp_y")

_MICROMETRES = "(?:[uμ]m|microns?|micromet(?:er|re)s?)"
_PER_PIXEL = "(?:per)?(?:px|pixel)"
_SPACING = "(?:mpp|pixelsize|pixelspacing)"
# Nanometres and millimetres are included so that such a value is refused, not ignored.
_UNIT = f"(?:(?:in)?(?:{_MICROMETRES}|[nm]m)(?:{_PER_PIXEL})?)?"
# Patterns for a key without spaces and punctuation. Of a key's aliases, the earlier takes precedence.
_ALIASES = {
    SLIDE_KEY: (
        *("slide", "slideid", "slidename", "filename", "file", "image"),
        "(?:slide|image)(?:file|filename|path)|imagename|filepath",
    ),
    PATIENT_KEY: ("patient", "patientid", "patient(?:no|nr|number|code|identifier)"),
    "label": ("label", "slidelabel"),
    "tags": ("tags",),
    SPACING_KEY: ("mpp", f"{_SPACING}{_UNIT}", f"(?:mpp)?{_MICROMETRES}{_PER_PIXEL}(?:mpp)?"),
    **{f"mpp_{axis}": (f"mpp{axis}", f"(?:{_SPACING}{axis}|{axis}{_SPACING}){_UNIT}") for axis in "xy"},
    "mitoses": ("mitoses", "(?:mitoses|mitoticcount)(?:(?:per|in)?10hpfs?)?"),
    "differentiation": ("differentiation", "differentiation(?:score)?(?:13)?"),
}


@lru_cache(maxsize=4096)
def parse_key(key: str) -> tuple[str, int]:
    """Return the canonical form of `key` and its precedence among the aliases of that form (0 is highest)."""
    letters = re.sub(r"[\W_]", "", normalise_name(key))
    for canonical_key, patterns in _ALIASES.items():
        for precedence, pattern in enumerate(patterns):
            if re.fullmatch(pattern, letters):
                return canonical_key, precedence
    return normalise_name(key), 0


def normalise_key(key: str) -> str:
    """Return the same string for all aliases and spellings of one key."""
    return parse_key(key)[0]


def is_known_key(key: str) -> bool:
    return normalise_key(key) in _ALIASES
