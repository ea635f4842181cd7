"""Grading Status, for OMERO's script menu.

A slidegrade server handles the request, with the permissions of the user who runs the script.
OMERO copies only this one file, so it shares no code with the other two scripts.
"""

import http.client
import json
import os
import sys
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import omero.scripts as scripts
from omero.rtypes import rlong, rstring, wrap

# `slidegrade scripts` fills this in. A mounted copy reads $OMERODIR/etc/slidegrade.url instead.
SERVER_URL = ""


class ScriptError(Exception):
    """The selection is empty, or the slidegrade server is unreachable or returned an error."""


def call_api(client: Any, path: str, body: object = None, timeout_s: float = 600) -> Any:
    """GET `path` from the slidegrade server, or POST `body` to it. Return the decoded JSON response."""
    url_file = Path(os.environ.get("OMERODIR", ""), "etc", "slidegrade.url")
    url = SERVER_URL or (url_file.read_text("utf-8-sig").strip() if url_file.is_file() else "")
    if not url:
        raise ScriptError(f"The address of the slidegrade server is missing. It belongs in {url_file}")
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url.rstrip("/") + path, data, {"Content-Type": "application/json"})
    # Send the session key only to this URL: never to a redirect target or through a proxy.
    request.add_unredirected_header("X-OMERO-Session", client.getSessionId())
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=timeout_s) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        is_json = error.headers.get_content_type() == "application/json"
        raise ScriptError(json.load(error).get("detail") if is_json else f"{url} answered: {error}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        message = f"The slidegrade server at {url} does not answer ({error}). Tell its administrator"
        raise ScriptError(message) from None


def get_targets(inputs: dict[str, Any]) -> list[str]:
    """Return the selected objects. `IDs` is optional, because OMERO reports a missing input as a success."""
    if not inputs.get("IDs"):
        raise ScriptError(
            "Nothing is selected. Select images, datasets, projects or tags, and run this again"
        )
    return [f"{inputs['Data_Type']}:{object_id}" for object_id in inputs["IDs"]]


def main() -> None:
    data_types = [rstring(data_type) for data_type in ("Image", "Dataset", "Project", "Tag")]
    client = scripts.client(
        "Grading Status",
        "Tells which slides are graded, waiting, refused or in need of review. The Info button lists each one.",
        scripts.String("Data_Type", optional=False, grouping="1", values=data_types, default="Image"),
        scripts.List("IDs", grouping="2").ofType(rlong(0)),
    )
    try:
        inputs = client.getInputs(unwrap=True)
        targets = get_targets(inputs)
        status = call_api(client, "/api/status", {"targets": targets})
        sys.stdout.buffer.write("\n".join(status["slides"]).encode())
        message, url = status["summary"], status["url"]
        client.setOutput("Message", rstring(message))
        client.setOutput("Link", wrap({"type": "URL", "href": url, "title": "Open in slidegrade"}))
    except ScriptError as error:
        client.setOutput("Message", rstring(f"There is no status. {error}"))
        raise SystemExit(1) from None
    finally:
        client.closeSession()


if __name__ == "__main__":
    main()
