"""The FastAPI application: routers, request limits, security headers and error responses."""

import base64
import hashlib
import logging
from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from grading.errors import SlidegradeError, UsageError, format_validation_errors
from grading.version import __version__
from integration.omero.credentials import LoginError
from integration.server.web import api, pages
from integration.server.web.allowed_targets import ForbiddenError
from integration.server.web.auth import LimitExceededError
from integration.server.web.schemas import replace_surrogates
from integration.server.web.service import JobService, NotFoundError, SweepRunningError

MAX_BODY_BYTES = 64 * 1024

_STATUS_BY_ERROR_TYPE = (
    (LoginError, 401),
    (ForbiddenError, 403),
    (NotFoundError, 404),
    (SweepRunningError, 409),
    (LimitExceededError, 429),
    (UsageError, 400),
)
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(pages.PAGE_SCRIPT.encode()).digest()).decode()
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
    f"script-src 'sha256-{_SCRIPT_HASH}'; "
    "connect-src 'self'; frame-src 'self'; frame-ancestors 'self'; form-action 'self'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}

_log = logging.getLogger(__name__)


def create_app(service: JobService, get_health_error: Callable[[], str | None]) -> FastAPI:
    """Build the application. `get_health_error` returns the reason why /health must fail, or None."""
    # FastAPI's documentation pages are disabled, because they load scripts from a CDN.
    app = FastAPI(
        title="slidegrade",
        version=__version__,
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service = service

    @app.get("/health", name="health")
    async def get_health() -> JSONResponse:
        """Return 503 while the server cannot process jobs. Needs no authentication."""
        return (
            JSONResponse({"status": cause}, 503)
            if (cause := get_health_error())
            else JSONResponse({"status": "ok"})
        )

    def build_error_response(request: Request, error: Exception) -> Response:
        status, message = (
            next((code for error_type, code in _STATUS_BY_ERROR_TYPE if isinstance(error, error_type)), 503),
            str(error),
        )
        if isinstance(error, RequestValidationError):
            details = ({**detail, "loc": detail["loc"][1:]} for detail in error.errors())
            status, message = 422, format_validation_errors(details)
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
        if isinstance(error, HTTPException):
            status, message, headers = (
                error.status_code,
                error.detail,
                dict(error.headers or {}),
            )
        if status == 503:
            _log.error("%s", message)
        message, path = replace_surrogates(message), request.scope["path"]
        is_api = path.startswith("/api/") or path in ("/metrics", "/openapi.json")
        is_unknown = isinstance(error, HTTPException) and status == 404
        if is_api and not (is_unknown and "text/html" in request.headers.get("accept", "")):
            return JSONResponse({"detail": message}, status, headers)
        if is_unknown or (status in (405, 422) and request.method == "GET"):
            status, message = 404, "There is no page at this address"
        if status == 401:
            return pages.redirect_to_login(service, request, pages.build_login_query(request))
        can_log_out = service.authenticator.has_login(request.cookies.get(pages.COOKIE_NAME, ""))
        return pages.render(service, "error", None, status, message=message, can_log_out=can_log_out)

    for error_type in (SlidegradeError, OSError, RequestValidationError, HTTPException):
        app.add_exception_handler(error_type, build_error_response)
    app.include_router(api.router)
    app.include_router(pages.router)
    app.add_middleware(_SecurityMiddleware)
    return app


class _SecurityMiddleware:
    """Rejects an oversized request body before reading it, and adds the security headers to each response."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        headers, app = Headers(raw=scope.get("headers", [])), self._app
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            app = JSONResponse({"detail": f"A request may have {MAX_BODY_BYTES} bytes at most"}, 413)
        elif "transfer-encoding" in headers:
            app = JSONResponse({"detail": "Send the request with a Content-Length"}, 411)
        await app(scope, receive, send_with_headers)
