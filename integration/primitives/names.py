"""Compares names that people type."""

import unicodedata


def normalise_name(name: str) -> str:
    """Return the same string for names that differ only in letter case, spacing or Unicode normalisation."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_class(class_name: str | None, expected: str) -> bool:
    """Return whether `class_name` is `expected` or derives from it, as `Tumor: Positive` does from `Tumor`."""
    normalised = normalise_name(class_name or "")
    return normalised == normalise_name(expected) or normalised.startswith(normalise_name(expected) + ":")
