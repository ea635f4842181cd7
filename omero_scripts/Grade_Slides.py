"""Grade Slides, for OMERO's script menu.

The work is done by a slidegrade server, with the rights of the user who runs this.
OMERO copies only this one file, so it shares no code with the other two scripts.
"""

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
WAIT_S = 30
LONGEST_WAIT_S = 55 * 60


class ServerError(Exception):
    pass


def call(client: Any, path: str, body: object = None, timeout_s: float = 600) -> Any:
    url_file = Path(os.environ.get("OMERODIR", ""), "etc", "slidegrade.url")
    url = SERVER_URL or (url_file.read_text("utf-8-sig").strip() if url_file.is_file() else "")
    if not url:
        raise ServerError(f"The address of the slidegrade server is missing. It belongs in {url_file}")
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url.rstrip("/") + path, data, {"Content-Type": "application/json"})
    # The key goes to this address only: not on to a redirect, and not through a proxy.
    request.add_unredirected_header("X-OMERO-Session", client.getSessionId())
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=timeout_s) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        is_ours = error.headers.get_content_type() == "application/json"
        raise ServerError(json.load(error).get("detail") if is_ours else f"{url} answered: {error}") from None
    except (OSError, ValueError) as error:
        raise ServerError(f"The slidegrade server at {url} does not answer ({error})") from None


def model_field() -> Any:
    """Lists the server's models. If it does not answer, the name can be typed."""
    client = omero.client()
    try:
        client.createSession().detachOnDestroy()
        models = call(client, "/api/models", timeout_s=5)
        about = " ".join(f"{model['name']}: {model['description']}" for model in models)
        names = [rstring(model["name"]) for model in models]
        return scripts.String("Model", optional=False, grouping="3", values=names, description=about)
    except ServerError as error:
        return scripts.String("Model", optional=False, grouping="3", description=str(error))
    finally:
        client.closeSession()


def follow(client: Any, batch: Any) -> Any:
    # Jobs that have no login of their own end with this script, so then it waits as long as OMERO lets it.
    deadline = time.monotonic() + (WAIT_S if batch["outlives_login"] else LONGEST_WAIT_S)
    while batch["waiting"] and time.monotonic() < deadline:
        time.sleep(1)
        try:
            batch = call(client, f"/api/batches/{batch['id']}")
        except ServerError as error:
            print(error)  # the jobs are stored, and go on when the server is back
    return batch


def hand_over(client: Any, request: dict[str, Any]) -> tuple[str, str]:
    batch = follow(client, call(client, "/api/batches", request))
    summary, url = batch["summary"], batch["url"]
    if not batch["waiting"]:
        return summary, url
    if batch["outlives_login"]:
        return f"{summary} The work goes on; follow it with the link or Grading Status.", url
    return f"{summary} This script's time is up. Run it again for the rest.", url


def main() -> None:
    kinds = [rstring(kind) for kind in ("Image", "Dataset", "Project", "Tag")]
    client = scripts.client(
        "Grade Slides",
        "Adds predicted regions and a tag to each H&E slide. Your own ROIs are never changed. "
        "For research only: not a diagnosis.",
        scripts.String("Data_Type", optional=False, grouping="1", values=kinds, default="Image"),
        scripts.List("IDs", optional=False, grouping="2").ofType(rlong(0)),
        model_field(),
        scripts.String("Within_Class", grouping="4", description="Grade only inside ROIs with this label."),
        scripts.Bool(
            "Grade_Again", grouping="5", default=False, description="Also slides that have a result."
        ),
        namespaces=[omero.constants.namespaces.NSDYNAMIC],
    )
    try:
        inputs = client.getInputs(unwrap=True)
        targets = [f"{inputs['Data_Type']}:{number}" for number in inputs["IDs"]]
        within = inputs.get("Within_Class", "").strip() or None
        options = {"model": inputs["Model"], "within": within, "force": inputs.get("Grade_Again", False)}
        message, url = hand_over(client, {"targets": targets, **options})
        client.setOutput("Message", rstring(message))
        client.setOutput("Link", wrap({"type": "URL", "href": url, "title": "Open in slidegrade"}))
    except ServerError as error:
        client.setOutput("Message", rstring(f"Nothing was graded. {error}"))
        raise SystemExit(1) from None
    finally:
        client.closeSession()


if __name__ == "__main__":
    main()
