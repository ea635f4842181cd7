"""Groups exported slides by patient, and lists each patient's slides that the export does not contain."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from integration.primitives.cell_values import normalise_number
from integration.primitives.names import normalise_name
from integration.repository import Entry, RelatedSlide
from integration.targets import get_patient

_MAX_EXAMPLES = 3


@dataclass(frozen=True)
class PatientGroup:
    patient: str  # as first spelled
    uris: list[str] = field(default_factory=list)  # of the exported slides
    missing: dict[str, str] = field(
        default_factory=dict
    )  # descriptions, by a key that is unique to the slide


def group_by_patient(
    entries: Sequence[Entry], unselected: Sequence[Entry], related: Sequence[RelatedSlide]
) -> list[PatientGroup]:
    """Return a group for each patient of `entries`, and of `related` slides that the target should contain."""
    groups: dict[str, PatientGroup] = {}  # however the name is spelled, as in training
    patient_by_uri = {}
    for entry in entries:
        if patient := get_patient(entry.metadata):
            groups.setdefault(normalise_name(patient), PatientGroup(patient)).uris.append(entry.uri)
            patient_by_uri[entry.uri] = normalise_name(patient)
    for slide in related:
        if slide.is_in_target and (patient := get_patient(slide.metadata or {})):
            groups.setdefault(normalise_name(patient), PatientGroup(patient))
    # A spreadsheet turns the patient 007 into 7. The two are not merged, because they may also differ.
    groups_by_number = defaultdict(list)
    for key, group in groups.items():
        groups_by_number[normalise_number(key)].append((key, group))
    reason = "left out by --name, --tag, --where or --limit"
    listed = [
        RelatedSlide(entry.name, reason, entry.metadata, entry.uri) for entry in (*entries, *unselected)
    ]
    for slide in (*listed, *related):
        if patient := get_patient(slide.metadata or {}):
            for key, group in groups_by_number.get(normalise_number(normalise_name(patient)), ()):
                if patient_by_uri.get(slide.uri or "") != key:
                    reason = (
                        slide.reason
                        if normalise_name(patient) == key
                        else f"its patient '{patient}' is the same number"
                    )
                    group.missing.setdefault(slide.uri or slide.reason, f"{slide.name}: {reason}")
    if unknown := _describe_unknown_patients((*entries, *unselected), related):
        for group in groups.values():
            group.missing[unknown] = unknown
    return list(groups.values())


def _describe_unknown_patients(entries: Iterable[Entry], related: Sequence[RelatedSlide]) -> str | None:
    """Describe the slides whose metadata cannot be read. They count as one missing slide of every patient."""
    causes = {(slide.name, slide.reason) for slide in related if slide.metadata is None}
    reported = {slide.reason for slide in related}
    causes |= {
        (entry.name, entry.fault)
        for entry in entries
        if entry.fault and entry.fault not in reported and not get_patient(entry.metadata)
    }
    if not causes:
        return None
    examples = ", ".join(f"{name} ({reason})" for name, reason in sorted(causes)[:_MAX_EXAMPLES])
    remainder = f" and {len(causes) - _MAX_EXAMPLES} more" if len(causes) > _MAX_EXAMPLES else ""
    return f"this patient may have slides among {examples}{remainder}"
