"""The parts of a sarcoma grade that a pathologist enters as metadata."""

from collections.abc import Mapping
from dataclasses import dataclass

from grading.scoring.figures import Scheme, SlideMeasurements, compute_sarcoma_grade
from integration.primitives.names import normalise_name
from integration.targets import get_metadata_value

_SCHEMES: dict[str, Scheme] = {"fnclcc": "fnclcc", "canine": "canine"}


@dataclass(frozen=True)
class GradeInputs:
    scheme: Scheme
    differentiation: int
    mitoses: int

    def grade(self, figures: SlideMeasurements) -> int | None:
        if figures.necrosis_score is None or figures.necrosis_percent is None:
            return None
        return compute_sarcoma_grade(
            self.scheme, self.differentiation, self.mitoses, figures.necrosis_percent
        )


def read_grade_inputs(metadata: Mapping[str, str]) -> tuple[GradeInputs | None, list[str]]:
    """Return the inputs if all three are present and valid, and otherwise notes on the invalid ones."""
    scheme, differentiation, mitoses = (
        get_metadata_value(metadata, key) for key in ("scheme", "differentiation", "mitoses")
    )
    if differentiation is None and mitoses is None:
        return None, []
    level, count, parsed_scheme = (
        _parse_count(differentiation),
        _parse_count(mitoses),
        _SCHEMES.get(normalise_name(scheme or "")),
    )
    if parsed_scheme and level in (1, 2, 3) and count is not None:
        return GradeInputs(parsed_scheme, level, count), []
    checks = [
        (parsed_scheme is not None, "scheme", scheme, "FNCLCC or canine"),
        (level in (1, 2, 3), "differentiation", differentiation, "1, 2 or 3"),
        (count is not None, "mitoses", mitoses, "the count in ten high-power fields"),
    ]
    return None, [
        f"No grade: '{key}' is {'missing' if value is None else repr(value)}; it must be {expected}"
        for is_valid, key, value, expected in checks
        if not is_valid
    ]


def _parse_count(text: str | None) -> int | None:
    digits = (
        (text or "").removesuffix(".0").removesuffix(",0")
    )  # as spreadsheets and QuPath scripts write them
    return int(digits) if digits.isdecimal() and len(digits) < 6 else None
