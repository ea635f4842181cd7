"""The JSON API. Credentials are accepted only in headers, which prevents cross-site request forgery."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Path, Query, Request
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import generate_latest

from integration.omero.credentials import LoginError
from integration.server.queue.records import JobState
from integration.server.queue.slide_index import ListName
from integration.server.web.auth import Caller
from integration.server.web.metrics import ServerCollector
from integration.server.web.schemas import (
    BatchView,
    JobView,
    ModelView,
    ResultView,
    StatusView,
    Submission,
    SweepView,
    Targets,
)
from integration.server.web.service import JobService, require_admin

FileName = Literal["result.json", "regions.geojson", "heatmap.png", "report.html", "tiles.csv"]
Id = Annotated[int, Path(ge=1, lt=2**53)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Offset = Annotated[int, Query(ge=0, lt=2**31)]

_TOKEN_SCHEME = HTTPBearer(auto_error=False, description="The administrator's token.")
_SESSION_SCHEME = APIKeyHeader(
    name="X-OMERO-Session", auto_error=False, description="A user's OMERO session key."
)


async def _get_service(request: Request) -> JobService:
    service: JobService = request.app.state.service
    return service


Service = Annotated[JobService, Depends(_get_service)]


def _authenticate_caller(
    service: Service,
    token: Annotated[HTTPAuthorizationCredentials | None, Depends(_TOKEN_SCHEME)],
    session_key: Annotated[str | None, Depends(_SESSION_SCHEME)],
) -> Iterator[Caller]:
    if token:
        yield service.authenticator.authenticate_token(token.credentials)
    elif session_key:
        with service.authenticator.authenticate_session(session_key) as caller:
            yield caller
    else:
        raise LoginError("Send 'Authorization: Bearer TOKEN' or 'X-OMERO-Session: KEY'")


async def _get_base_url(service: Service, request: Request) -> str:
    return (service.config.server.public_url or str(request.base_url)).rstrip("/")


CurrentCaller = Annotated[Caller, Depends(_authenticate_caller)]
BaseUrl = Annotated[str, Depends(_get_base_url)]

# A route's name, by default its function's, determines its OpenAPI operationId.
router = APIRouter(dependencies=[Depends(_authenticate_caller)])


@router.get("/openapi.json", include_in_schema=False)
def get_openapi_schema(request: Request) -> Any:
    return request.app.openapi()


@router.get("/metrics", name="metrics", response_class=PlainTextResponse)
def get_metrics(service: Service, caller: CurrentCaller) -> str:
    """Return metrics in the Prometheus text format."""
    require_admin(caller)
    return generate_latest(ServerCollector(service)).decode()


@router.get("/api/models")
def list_models(service: Service) -> list[ModelView]:
    return [ModelView.from_bundle(bundle) for bundle in service.bundles.values()]


@router.post("/api/batches", status_code=202)
def submit(service: Service, caller: CurrentCaller, base_url: BaseUrl, submission: Submission) -> BatchView:
    """Queue one job for each slide of the targets."""
    return service.submit_batch(caller, submission, base_url)


@router.get("/api/batches")
def list_batches(
    service: Service, caller: CurrentCaller, base_url: BaseUrl, limit: Limit = 50, offset: Offset = 0
) -> list[BatchView]:
    """List batches, newest first. An OMERO user receives only the batches that they submitted."""
    return service.list_batches(caller, base_url, limit, offset)


@router.get("/api/batches/{batch}")
def watch_batch(service: Service, caller: CurrentCaller, base_url: BaseUrl, batch: Id) -> BatchView:
    return service.get_batch(caller, batch, base_url)


@router.delete("/api/batches/{batch}")
def cancel_batch(service: Service, caller: CurrentCaller, base_url: BaseUrl, batch: Id) -> BatchView:
    """Cancel the batch's pending jobs. Results that are already written are kept."""
    service.cancel_batch(caller, batch)
    return service.get_batch(caller, batch, base_url)


@router.get("/api/batches/{batch}/jobs")
def list_jobs(
    service: Service,
    caller: CurrentCaller,
    batch: Id,
    state: JobState | None = None,
    limit: Limit = 100,
    offset: Offset = 0,
) -> list[JobView]:
    return service.list_jobs(caller, batch, state, limit, offset)


@router.get("/api/jobs/{job}")
def watch_job(service: Service, caller: CurrentCaller, job: Id) -> JobView:
    return service.get_job(caller, job)


@router.delete("/api/jobs/{job}")
def cancel_job(service: Service, caller: CurrentCaller, job: Id) -> JobView:
    service.cancel_job(caller, job)
    return service.get_job(caller, job)


@router.post("/api/status", name="status")
def get_status(service: Service, caller: CurrentCaller, base_url: BaseUrl, selection: Targets) -> StatusView:
    """Return the grading state of each slide of the targets. Read-only."""
    return service.get_status(caller, selection.targets, base_url)


@router.get("/api/results")
def list_results(
    service: Service,
    caller: CurrentCaller,
    name: Annotated[ListName, Query(alias="list")] = "worklist",
    model: str | None = None,
    limit: Limit = 100,
    offset: Offset = 0,
) -> list[ResultView]:
    """List results by descending probability. An OMERO user receives only slides that they can read."""
    return service.list_results(caller, name, model, limit, offset)


@router.get("/api/results/{result}")
def get_result(service: Service, caller: CurrentCaller, result: Id) -> ResultView:
    return service.get_result(caller, result)


@router.get("/api/results/{result}/{name}", response_class=FileResponse)
def get_result_file(service: Service, caller: CurrentCaller, result: Id, name: FileName) -> FileResponse:
    return FileResponse(service.get_result_path(caller, result, name))


@router.get("/api/sweeps")
def list_sweeps(service: Service, caller: CurrentCaller, base_url: BaseUrl) -> list[SweepView]:
    return service.list_sweeps(caller, base_url)


@router.post("/api/sweeps/{name}/run", status_code=202)
def run_sweep(service: Service, caller: CurrentCaller, name: str) -> None:
    """Resume the sweep if it is paused, and start a run."""
    service.run_sweep(caller, name)
