"""Delete2, modelled on omero-blitz's blitz-delete-rules.xml: atomic, with the response in a handle."""

import omero.cmd

from tests.omero_standin.database import get_table_name

_OWNED_TABLES = {"Image": {"Pixels", "Roi"}, "Roi": {"Shape"}}
_DELETED_WITH_LAST_LINK = {"CommentAnnotation", "ListAnnotation", "MapAnnotation", "XmlAnnotation"}
_PACKAGES = {"Roi": "roi", "Shape": "roi", "OriginalFile": "core", "Image": "core", "Pixels": "core"}


def delete(call, request):
    with call.db.lock:
        rows_to_delete = {}
        for kind, ids in request.targetObjects.items():
            for row_id in ids:
                row = call.db.get(kind, row_id)
                if row is None or not call.access.can_see(row):
                    return _build_error_response(f"cannot read {kind}[{row_id}]")
                if not call.access.can_edit(row):
                    return _build_error_response(f"not permitted to delete {kind}[{row_id}]")
                _collect_cascade(row, rows_to_delete, call.access)
        deleted = {}
        for row in rows_to_delete:
            package = _PACKAGES.get(
                get_table_name(row.kind), "annotations" if "Annotation" in row.kind else "containers"
            )
            deleted.setdefault(f"ome.model.{package}.{row.kind}", []).append(row.id)
            if not request.dryRun:
                call.db.remove(row)
        return omero.cmd.Delete2Response(deletedObjects=deleted)


def _build_error_response(message):
    return omero.cmd.GraphException(category="::omero::cmd::Delete2", name="graph-fail", message=message)


def _collect_cascade(row, rows_to_delete, access):
    """Add `row` and its dependants to `rows_to_delete`. A link cascades from either end, whoever owns it."""
    if row in rows_to_delete:
        return
    rows_to_delete[row] = None
    for (table, _), referrers in row.referrers.items():
        if table.endswith("Link") or table in _OWNED_TABLES.get(row.kind, ()):
            for referrer in referrers.values():
                _collect_cascade(referrer, rows_to_delete, access)
    child = row.fields.get("child") or row.fields.get("file")
    is_cascaded = (
        child
        and (child.kind in _DELETED_WITH_LAST_LINK or row.kind == "FileAnnotation")
        and access.can_edit(child)
    )
    if is_cascaded and all(
        other in rows_to_delete for others in child.referrers.values() for other in others.values()
    ):
        _collect_cascade(child, rows_to_delete, access)


class Handle:
    """A command handle whose first poll returns None, to simulate an asynchronous request."""

    def __init__(self, response):
        self._response, self._was_polled = response, False

    def getResponse(self, call):
        was_polled, self._was_polled = self._was_polled, True
        return self._response if was_polled else None

    def getStatus(self, call):
        return omero.cmd.Status()

    def addCallback(self, call, callback):
        self._was_polled = True
        call.create_callback_proxy(callback, omero.cmd.CmdCallbackPrx).begin_finished(
            self._response, omero.cmd.Status()
        )

    def removeCallback(self, call, callback):
        pass

    def close(self, call):
        call.server.release(call.current.id)
