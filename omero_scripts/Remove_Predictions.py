"""Remove Predictions, for OMERO's script menu.

A slidegrade server handles the request, with the permissions of the user who runs the script.
OMERO copies only this one file, so it shares no code with the other two scripts.
"""

import http.client
import json
import os
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import omero
import omero.scripts as scripts
from omero.rtypes import rlong, rstring, wrap

# `slidegrade scripts` fills this in. A mounted copy reads $OMERODIR/etc/slidegrade.url instead.
SERVER_URL = ""
WAIT_TIMEOUT_S = 30
MAX_WAIT_TIMEOUT_S = 55 * 60
FAILURE_TEXT = "No result was removed."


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


def build_model_parameter() -> Any:
    """Return the Model parameter: a list of the server's models, or a text field if it is unreachable."""
    client = omero.client()
    try:
        client.createSession().detachOnDestroy()
        models = call_api(client, "/api/models", timeout_s=5)
        description = " ".join(f"{model['name']}: {model['description']}" for model in models)
        names = [rstring(model["name"]) for model in models]
        return scripts.String("Model", optional=False, grouping="3", values=names, description=description)
    except ScriptError as error:
        # Optional, so that the script runs and reports the outage.
        return scripts.String("Model", grouping="3", description=str(error))
    finally:
        client.closeSession()


def wait_for_batch(client: Any, batch: Any) -> tuple[Any, str]:
    """Poll `batch` until it finishes or the timeout expires. Return its latest state, and the last poll's error."""
    # Jobs without their own session end with this script, so wait until just before OMERO's script timeout.
    deadline = time.monotonic() + (WAIT_TIMEOUT_S if batch["outlives_login"] else MAX_WAIT_TIMEOUT_S)
    poll_error = ""
    while batch["state"] != "finished" and time.monotonic() < deadline:
        time.sleep(1)
        try:
            batch, poll_error = call_api(client, f"/api/batches/{batch['id']}"), ""
        except ScriptError as error:
            poll_error = str(error)  # the jobs are persisted, and resume when the server restarts
    return batch, poll_error


def describe_batch(batch: Any, poll_error: str) -> tuple[str, bool]:
    """Return the message for `batch`, and whether it reports a failure."""
    summary = batch["summary"]
    if poll_error:
        advice = (
            "The jobs resume when it is back" if batch["outlives_login"] else "Run this again when it is back"
        )
        return f"{poll_error}. {advice}. The last known state: {summary}", True
    if not batch["waiting"]:
        has_failed = not any(
            batch["counts"].get(state) for state in ("graded", "review", "skipped", "removed")
        )
        return (f"{FAILURE_TEXT} {summary}" if has_failed else summary), has_failed
    if batch["outlives_login"]:
        return f"{summary} The work goes on; follow it with the link or Grading Status.", False
    return f"{summary} This script's time is up. Run it again for the rest.", False


def run_batch(client: Any, request: dict[str, Any]) -> None:
    """Submit `request`, wait for the batch and set the outputs. Exit with status 1 if it failed."""
    batch, poll_error = wait_for_batch(client, call_api(client, "/api/batches", request))
    message, has_failed = describe_batch(batch, poll_error)
    client.setOutput("Message", rstring(message))
    client.setOutput("Link", wrap({"type": "URL", "href": batch["url"], "title": "Open in slidegrade"}))
    if has_failed:
        raise SystemExit(1)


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
        "Remove Predictions",
        "Removes a model's untouched regions, its tag and its figures. Whatever a person drew, changed or "
        "accepted stays. Sweeps leave these slides alone until you run Grade Slides on them.",
        scripts.String("Data_Type", optional=False, grouping="1", values=data_types, default="Image"),
        scripts.List("IDs", grouping="2").ofType(rlong(0)),
        build_model_parameter(),
        namespaces=[omero.constants.namespaces.NSDYNAMIC],
    )
    try:
        inputs = client.getInputs(unwrap=True)
        targets = get_targets(inputs)
        run_batch(client, {"targets": targets, "model": inputs.get("Model", ""), "action": "remove"})
    except ScriptError as error:
        client.setOutput("Message", rstring(f"{FAILURE_TEXT} {error}"))
        raise SystemExit(1) from None
    finally:
        client.closeSession()


if __name__ == "__main__":
    main()
