"""The last result of each slide and model, used for sweep planning and the result lists."""

import json
import sqlite3
import time
from collections.abc import Iterator, Sequence
from typing import Literal

from integration.results.slide_result import SlideResult
from integration.server.queue.database import Database
from integration.server.queue.records import AttemptResult, Job, SlideIndexEntry, parse_result_json

ListName = Literal["worklist", "review", "problems"]

_LIST_CONDITIONS = {"worklist": "list = 'worklist'", "review": "list = 'review'", "problems": "is_problem"}
_UNLISTED = "unlisted"  # the `list` of a stored result that is on no list
_QUERY_CHUNK_SIZE = 500


class SlideIndex:
    """Queries and updates of the `slides` table."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def store_result(self, job: Job, settings_hash: str, outcome: AttemptResult) -> None:
        """Store `outcome` for the slide of `job`. `settings_hash` identifies the job's model, options and rules."""
        result = outcome.result
        with self._database.transaction():
            previous = self.find_entries([job.uri], result.model or "").get(job.uri)
            stored_result, hold = result if result.tiles is not None else None, outcome.hold
            if previous and (result.status == "failed" or outcome.keeps_result):
                stored_result = previous.stored_result
            if previous and previous.hold == "removed" and result.is_error:
                hold = "removed"
            values = {
                "uri": job.uri,
                "model": result.model,
                "target": json.dumps(job.target),
                "entry_id": json.dumps(job.entry_id),
                "link": job.link,
                "revision": outcome.revision,
                "settings": settings_hash,
                "hold": hold,
                "list": _get_list_name(stored_result),
                "is_problem": result.is_error,
                "suspicion": round(stored_result.probability or 0, 2) if stored_result else 0,
                "extent": (stored_result and stored_result.positive_fraction) or 0,
                "standing": json.dumps(vars(stored_result))
                if stored_result and stored_result is not result
                else None,
                "updated_s": time.time(),
                "result": json.dumps(vars(result)),
            }
            updates = ", ".join(f"{name} = excluded.{name}" for name in values)
            self._database.execute(
                f"""INSERT INTO slides ({", ".join(values)}) VALUES ({", ".join("?" * len(values))})
                ON CONFLICT (uri, model) DO UPDATE SET {updates}""",
                *values.values(),
            )

    def find_entries(self, uris: Sequence[str], model: str) -> dict[str, SlideIndexEntry]:
        """Return the index entries of `model` for `uris`, keyed by URI."""
        statement = "SELECT * FROM slides WHERE model = ? AND uri IN (SELECT value FROM json_each(?))"
        return {
            row["uri"]: _parse_slide_row(row)
            for start in range(0, len(uris), _QUERY_CHUNK_SIZE)
            for row in self._database.execute(
                statement, model, json.dumps(uris[start : start + _QUERY_CHUNK_SIZE])
            )
        }

    def get_entry(self, row_id: int) -> SlideIndexEntry | None:
        return next(
            map(_parse_slide_row, self._database.execute("SELECT * FROM slides WHERE id = ?", row_id)), None
        )

    def list_slides(
        self, name: ListName, model: str | None, limit: int, offset: int
    ) -> list[tuple[int, str]]:
        """Return (ID, URI) pairs of the list `name`.

        Problems are sorted newest first; other lists by descending rounded probability, then positive fraction.
        """
        sort_order = "updated_s DESC" if name == "problems" else "suspicion DESC, extent DESC, id"
        rows = self._database.execute(
            f"""SELECT id, uri FROM slides WHERE {_LIST_CONDITIONS[name]} AND (?1 IS NULL OR model = ?1)
            ORDER BY {sort_order} LIMIT ?2 OFFSET ?3""",
            *(model, limit, offset),
        )
        return [(row["id"], row["uri"]) for row in rows]

    def iterate_entries(self) -> Iterator[SlideIndexEntry]:
        """Yield all entries in ID order."""
        last_id = 0
        while rows := self._database.execute(
            "SELECT * FROM slides WHERE id > ? ORDER BY id LIMIT ?", last_id, _QUERY_CHUNK_SIZE
        ):
            yield from map(_parse_slide_row, rows)
            last_id = rows[-1]["id"]

    def list_listed_slides(self) -> list[tuple[int, str, str]]:
        """Return the ID, URI and target of each entry that is on any list."""
        statement = f"""SELECT id, uri, target FROM slides NOT INDEXED
            WHERE id > ? AND ({" OR ".join(_LIST_CONDITIONS.values())}) ORDER BY id LIMIT ?"""
        slides: list[tuple[int, str, str]] = []
        while rows := self._database.execute(statement, slides[-1][0] if slides else 0, _QUERY_CHUNK_SIZE):
            slides += ((row["id"], row["uri"], json.loads(row["target"])) for row in rows)
        return slides

    def set_listed(self, row_ids: Sequence[int], is_listed: bool) -> None:
        """Put entries on their lists, or take them off. They keep their results and holds."""
        for start in range(0, len(row_ids), _QUERY_CHUNK_SIZE):
            with self._database.transaction():
                for entry in filter(None, map(self.get_entry, row_ids[start : start + _QUERY_CHUNK_SIZE])):
                    name = _get_list_name(entry.stored_result)
                    self._database.execute(
                        "UPDATE slides SET list = ?, is_problem = ? WHERE id = ?",
                        name if is_listed else name and _UNLISTED,
                        is_listed and entry.result.is_error,
                        entry.id,
                    )

    def count_slides(self, name: ListName) -> int:
        return int(
            self._database.execute(f"SELECT count(*) FROM slides WHERE {_LIST_CONDITIONS[name]}")[0][0]
        )

    def delete_entry(self, row_id: int) -> None:
        self._database.execute("DELETE FROM slides WHERE id = ?", row_id)


def _get_list_name(stored_result: SlideResult | None) -> ListName | None:
    if stored_result is None:
        return None
    return "review" if stored_result.needs_review else "worklist"


def _parse_slide_row(row: sqlite3.Row) -> SlideIndexEntry:
    result = parse_result_json(row["result"])
    earlier_result = parse_result_json(row["standing"]) if row["standing"] else None
    return SlideIndexEntry(
        **{name: row[name] for name in ("id", "link", "revision", "settings", "hold", "updated_s")},
        **{name: json.loads(row[name]) for name in ("target", "entry_id")},
        result=result,
        stored_result=earlier_result or (result if row["list"] else None),
        is_listed=bool(row["is_problem"]) or row["list"] not in (None, _UNLISTED),
    )
