"""Times every route in the server's routers against a running server, for `breadth`."""

import re
import statistics
import time
from collections.abc import Iterator

import httpx

from benchmarks.sites import Site
from integration.server.web import api, pages
from tests.integration.server.support import wait_until

_GET_REPEAT_COUNT = 5
ROUTES = [
    ("GET", "/health"),
    *((method, route.path) for route in api.router.routes + pages.router.routes for method in route.methods),
]


class ApiClient:
    """An HTTP client logged in as the administrator or, with `as_user`, as the images' owner."""

    def __init__(self, site: Site, client: httpx.Client, as_user: bool) -> None:
        self._site, self._admin_client, self._login_form = site, client, {"token": site.facility.token}
        self._client = httpx.Client(
            base_url=client.base_url, headers=client.headers, timeout=600, trust_env=False
        )
        if as_user:
            from integration.omero.logins import open_session
            from integration.omero.settings import OmeroSettings

            user, password = site.login["OMERO_USER"], site.login["OMERO_PASSWORD"]
            key = open_session(OmeroSettings(host=site.login["OMERO_HOST"]), user, password, 3600)
            self._client.headers, self._login_form = (
                {"X-OMERO-Session": key},
                {"user": user, "password": password},
            )
        self._batch_request = {
            "targets": [site.target],
            "model": self._client.get("/api/models").json()[0]["name"],
        }
        lists = {name: client.get(f"/api/results?list={name}").json() for name in ("worklist", "review")}
        self._list_name = max(lists, key=lambda name: len(lists[name]))
        self._path_parameters = {"result": lists[self._list_name][0]["id"], **self._submit_batch()}
        self._cancel_latest_batch()

    def time_routes_ms(self) -> Iterator[tuple[str, float]]:
        """Yield each route with its latency in ms: the median for GET, a single request otherwise."""
        routes = [(method, path) for method, path in ROUTES if path != "/logout"]
        self._log_in()
        for method, path in (*routes, ("POST", "/logout")):
            responses = [
                self._send_request(method, path) for _ in range(_GET_REPEAT_COUNT if method == "GET" else 1)
            ]
            if responses[0].status_code != 403:  # for the administrator only
                yield (
                    f"{method} {path}",
                    statistics.median(1000 * response.elapsed.total_seconds() for response in responses),
                )
        self._client.close()

    def _send_request(self, method: str, path: str) -> httpx.Response:
        path_parameters = self._path_parameters | {"name": "nightly" if "sweeps" in path else "report.html"}
        if method == "DELETE" or path.endswith("/cancel"):
            path_parameters |= self._submit_batch()
        request_options = {
            "GET /api/results": {"params": {"list": self._list_name}},
            "POST /api/batches": {"json": self._batch_request},
            "POST /api/status": {"json": {"targets": self._batch_request["targets"]}},
            "POST /login": {"data": self._login_form},
        }
        form = {"data": {"form_token": self._form_token, "name": "nightly"}} if method == "POST" else {}
        response = self._client.request(
            method, path.format(**path_parameters), **request_options.get(f"{method} {path}", form)
        )
        is_redirected_to_login = "/login?" in response.headers.get("location", "")
        if (
            (response.is_error and "token" in self._login_form)
            or is_redirected_to_login
            or response.status_code > 403
        ):
            raise RuntimeError(f"{method} {path}: {response.status_code} {response.text[:300]}")
        if (method, path) == ("POST", "/login"):
            self._log_in()
        if method != "GET":
            self._cancel_latest_batch(is_sweep="sweeps" in path)
        return response

    def _log_in(self) -> None:
        self._client.post("/login", data=self._login_form)
        self._form_token = re.search(r'name="form_token" value="(.*?)"', self._client.get("/problems").text)[
            1
        ]

    def _submit_batch(self) -> dict[str, int]:
        batch = self._client.post("/api/batches", json=self._batch_request).raise_for_status().json()
        last_jobs = self._admin_client.get(
            f"/api/batches/{batch['id']}/jobs", params={"offset": batch["slides"] - 1}
        )
        return {"batch": batch["id"], "job": last_jobs.json()[0]["id"]}

    def _cancel_latest_batch(self, is_sweep: bool = False) -> None:
        """Cancel the latest batch, so that grading does not affect the next measurement."""
        time.sleep(0.1 if is_sweep else 0)  # its batch begins on another thread
        newest = self._admin_client.get("/api/batches", params={"limit": 1}).json()[0]
        wait_until(
            lambda: self._admin_client.delete(f"/api/batches/{newest['id']}").json()["state"] == "finished"
        )
