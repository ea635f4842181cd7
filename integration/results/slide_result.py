"""What a job reports about one slide."""

from dataclasses import KW_ONLY, asdict, dataclass
from html import escape
from pathlib import Path
from typing import Any, Literal, Self

from grading.readers.encoding import encode_data_uri
from integration.repository import Entry
from integration.results.directory import HEATMAP_FILE
from integration.review.result_fields import ResultFields
from integration.review.reviewed_result import ReviewedResult

Status = Literal["graded", "review", "refused", "skipped", "failed"]


@dataclass(frozen=True)
class _SlideStatus:
    """A base class of its own, so that these fields come first."""

    slide: str
    status: Status


@dataclass(frozen=True)
class SlideResult(ResultFields, _SlideStatus):
    """What `grade` reports for one slide. Its attributes are the JSON fields that the manual lists.

    In Jupyter, a result displays its heat map.

    Attributes:
        slide: The slide's name, or its path in a directory.
        status: `graded`, `review`, `refused`, `skipped` or `failed`.
        reason: Why the slide has no label.
        label: The predicted label, or None if it is withheld.
        likely_label: The more probable label, also if `label` is withheld. None on unfamiliar tissue.
        probability: The slide's probability of the positive label.
        tissue_mm2: The area of the graded tiles.
        excluded_mm2: The area of tissue that was not classified.
        positive_mm2: The predicted positive area.
        positive_fraction: `positive_mm2` divided by `tissue_mm2`.
        tumour_mm2: The area of necrotic and viable tumour, for a necrosis model.
        necrosis_percent: `positive_mm2` as a percentage of `tumour_mm2`.
        necrosis_score: The FNCLCC necrosis score: 0, 1 or 2.
        grade: The sarcoma grade, if the metadata give scheme, differentiation and mitoses.
        reviewed_label: `label` after review. All reviewed fields are None until there is a verdict.
        reviewed_fraction: `positive_fraction` after review.
        reviewed_percent: `necrosis_percent` after review.
        reviewed_score: `necrosis_score` after review.
        reviewed_grade: `grade` after review.
        reviewer: The authors of the verdicts, if the repository records them.
        reviewed_at: The ISO 8601 time of the latest verdict, if the repository records it.
        tiles: The number of graded tiles.
        regions: The number of predicted regions.
        files: The result directory, or None if there is none.
        needs_review: True for `review`, and for a skipped slide that still has no verdict.
        model: The model's name.
        checksum: The checksum of its weights.
        uri: A unique address of the slide.
        notes: Remarks for the user.
    """

    reason: str | None = None
    _: KW_ONLY
    tiles: int | None = None
    regions: int | None = None
    files: str | None = None
    needs_review: bool = False
    model: str | None = None
    checksum: str | None = None
    uri: str | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def from_reviewed_result(
        cls,
        entry: Entry,
        status: Status,
        result: ReviewedResult,
        files: Path | None,
        notes: tuple[str, ...] = (),
    ) -> Self:
        return cls(
            slide=entry.name,
            status=status,
            tiles=result.record.tiles,
            regions=len(result.record.regions),
            files=None if files is None else str(files.absolute()),
            needs_review=result.needs_review,
            model=result.record.model,
            checksum=result.record.origin.checksum,
            uri=entry.uri,
            notes=tuple(dict.fromkeys((*result.notes, *notes))),
            **result.get_fields(),
        )

    @property
    def is_error(self) -> bool:
        return self.status in ("refused", "failed")

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON fields."""
        return asdict(self)

    def _repr_html_(self) -> str:
        """Jupyter's display hook."""
        details = [self.status, self.reviewed_label or self.label, self.reason]
        html = f"<p><b>{escape(self.slide)}</b>: {escape(', '.join(filter(None, details)))}</p>"
        if self.files and (path := Path(self.files, HEATMAP_FILE)).is_file():
            html += f'<img src="{encode_data_uri(path.read_bytes(), "png")}" alt="Heat map" style="max-width: 100%">'
        return html
