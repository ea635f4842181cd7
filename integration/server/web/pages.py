"""The HTML pages. They contain no script except `PAGE_SCRIPT`, and load no external resources."""

import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Annotated, Any
from urllib.parse import urlencode, urlsplit

from fastapi import APIRouter, Cookie, Depends, Form, Query, Request
from fastapi.responses import FileResponse, HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from integration.omero.credentials import LoginError
from integration.results.slide_result import SlideResult
from integration.server.queue.records import JOBLESS_STATES, JobState
from integration.server.queue.slide_index import ListName
from integration.server.web.allowed_targets import ForbiddenError
from integration.server.web.api import FileName, Id, Service
from integration.server.web.auth import LimitExceededError, PageLogin
from integration.server.web.schemas import format_result_summary
from integration.server.web.service import JobService, SweepRunningError

_PAGE_SIZE = 100
COOKIE_NAME = "slidegrade"
PAGE_SCRIPT = (files("integration.server.web") / "templates" / "page.js").read_text("utf-8")
_MAX_FORM_TEXT_LENGTH = 1000
_LOCAL_URL_PATTERN = re.compile(r"(/|(/\w[\w.-]*)+)(\?[\w.%=&+~-]*)?", re.ASCII)
_NOT_DONE_QUERY = "not_done=true"  # marks the page of a form that was sent after its login had ended

FormText = Annotated[str, Form(max_length=_MAX_FORM_TEXT_LENGTH)]
PageNumber = Annotated[int, Query(ge=1, le=10**6)]
CookieValue = Annotated[str, Cookie(alias=COOKIE_NAME)]

router = APIRouter(include_in_schema=False)


def _list_result_fields(result: SlideResult) -> dict[str, Any]:
    """Return the fields of `result` that have a value."""
    return {name: value for name, value in vars(result).items() if value not in (None, ())}


@cache
def _get_template_environment() -> Environment:
    loader = PackageLoader("integration.server.web")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.globals["jobless_states"] = JOBLESS_STATES
    environment.filters |= {
        "format_result": format_result_summary,
        "list_fields": _list_result_fields,
        "format_time": lambda time: time.astimezone().strftime("%Y-%m-%d %H:%M %Z") if time else "",
    }
    return environment


def get_root_path(service: JobService) -> str:
    """Return the path prefix of `public_url`, under which a reverse proxy exposes this server."""
    return urlsplit(service.config.server.public_url or "").path.rstrip("/")


def render(
    service: JobService, name: str, login: PageLogin | None, status: int = 200, **values: Any
) -> HTMLResponse:
    """Render the template `name` with `values`."""
    template = _get_template_environment().get_template(f"{name}.html")
    text = template.render(
        root=get_root_path(service), login=login, page_size=_PAGE_SIZE, page_script=PAGE_SCRIPT, **values
    )
    return HTMLResponse(text, status)


def _redirect(service: JobService, path: str) -> RedirectResponse:
    return RedirectResponse(get_root_path(service) + path, 303)


def redirect_to_login(service: JobService, request: Request, query: str = "") -> RedirectResponse:
    """Redirect to /login and delete the cookie, which evicts this site from the back/forward cache."""
    response = _redirect(service, f"/login{query}")
    if COOKIE_NAME in request.cookies:  # a form on another site is sent without it
        response.delete_cookie(COOKIE_NAME, path=get_root_path(service) or "/")
    return response


def build_login_query(request: Request) -> str:
    """Return the query for /login that leads back to the page of `request`, with its filters."""
    path, query = request.scope["path"], dict(request.query_params)
    user = query.pop("user", None)  # the page is shown to whoever logs in, if they may read it
    if request.method == "GET":
        then = f"{path}?{urlencode(query)}" if query else path
    else:
        then = f"{path.removesuffix('/cancel')}?{_NOT_DONE_QUERY}"
    values = {"then": then if len(then) <= _MAX_FORM_TEXT_LENGTH else "/", "user": user}
    return "?" + urlencode({name: value for name, value in values.items() if value}, safe="/")


def _authenticate_cookie(
    service: Service, cookie: CookieValue = "", link_user: Annotated[str | None, Query(alias="user")] = None
) -> Iterator[PageLogin]:
    with service.authenticator.authenticate_cookie(cookie, link_user) as login:
        yield login


CurrentLogin = Annotated[PageLogin, Depends(_authenticate_cookie)]


def _check_form_token(login: CurrentLogin, form_token: FormText = "") -> PageLogin:
    if not secrets.compare_digest(form_token.encode(errors="replace"), login.form_token.encode()):
        raise ForbiddenError("Nothing was done, because this form is out of date. Load the page again")
    return login


CsrfCheckedLogin = Annotated[PageLogin, Depends(_check_form_token)]


def _render_login_page(
    service: JobService,
    cookie: str,
    then: str,
    user: str,
    status: int = 200,
    error_message: str | None = None,
) -> HTMLResponse:
    values = {
        "omero": service.config.omero_settings,
        "then": then,
        "not_done": then.endswith(_NOT_DONE_QUERY),
        "user": user,
        "error_message": error_message,
    }
    return render(
        service, "login", None, status, can_log_out=service.authenticator.has_login(cookie), **values
    )


@router.get("/login")
def get_login_page(
    service: Service, cookie: CookieValue = "", then: str = "/", user: str = ""
) -> HTMLResponse:
    return _render_login_page(service, cookie, then, user)


@router.post("/login", response_model=None)
def log_in(
    service: Service,
    request: Request,
    token: FormText = "",
    user: FormText = "",
    password: FormText = "",
    then: FormText = "/",
    old_cookie: CookieValue = "",
) -> HTMLResponse | RedirectResponse:
    service.authenticator.log_out(old_cookie)
    try:
        caller = (
            service.authenticator.authenticate_password(user.strip(), password)
            if user
            else service.authenticator.authenticate_token(token)
        )
    except (LoginError, LimitExceededError) as error:
        return _render_login_page(
            service, old_cookie, then, user, 401 if isinstance(error, LoginError) else 429, str(error)
        )
    response = _redirect(service, then if _LOCAL_URL_PATTERN.fullmatch(then) else "/")
    is_encrypted = (service.config.server.public_url or str(request.url)).startswith("https:")
    cookie, path = service.authenticator.log_in(caller), get_root_path(service) or "/"
    # A session cookie, so that closing the browser ends the login.
    response.set_cookie(COOKIE_NAME, cookie, path=path, secure=is_encrypted, httponly=True)
    return response


@router.post("/logout")
def log_out(service: Service, request: Request, cookie: CookieValue = "") -> RedirectResponse:
    """Needs no CSRF token, so that a stale page works. SameSite withholds the cookie from cross-site forms."""
    service.authenticator.log_out(cookie)
    return redirect_to_login(service, request)


def _create_list_handler(name: ListName) -> Callable[..., HTMLResponse]:
    def get_list_page(
        service: Service, login: CurrentLogin, model: str | None = None, page: PageNumber = 1
    ) -> HTMLResponse:
        slides = service.list_results(login.caller, name, model, _PAGE_SIZE + 1, (page - 1) * _PAGE_SIZE)
        return render(
            service, "slides", login, tab=name, slides=slides, page=page, model=model, models=service.bundles
        )

    return get_list_page


router.get("/")(_create_list_handler("worklist"))
router.get("/review")(_create_list_handler("review"))
router.get("/problems")(_create_list_handler("problems"))


@router.get("/results/{result}")
def get_result_page(service: Service, login: CurrentLogin, result: Id) -> HTMLResponse:
    return render(service, "result", login, slide=service.get_result(login.caller, result))


@router.get("/results/{result}/{name}")
def get_result_file(service: Service, login: CurrentLogin, result: Id, name: FileName) -> FileResponse:
    path = service.get_result_path(login.caller, result, name)
    return FileResponse(path, filename=None if name == "report.html" else f"{path.parent.name}-{name}")


@router.get("/batches")
def get_batches_page(service: Service, login: CurrentLogin, page: PageNumber = 1) -> HTMLResponse:
    batches = service.list_batches(
        login.caller, get_root_path(service), _PAGE_SIZE + 1, (page - 1) * _PAGE_SIZE
    )
    disk_error = service.dispatcher.disk_error if login.caller.is_admin else None
    return render(service, "batches", login, batches=batches, page=page, disk_error=disk_error)


@router.get("/batches/{batch}")
def get_batch_page(
    service: Service,
    login: CurrentLogin,
    batch: Id,
    state: JobState | None = None,
    page: PageNumber = 1,
    not_done: bool = False,
) -> HTMLResponse:
    view = service.get_batch(login.caller, batch, get_root_path(service))
    jobs = service.list_jobs(login.caller, batch, state, _PAGE_SIZE + 1, (page - 1) * _PAGE_SIZE)
    return render(service, "batch", login, batch=view, jobs=jobs, state=state, page=page, not_done=not_done)


@router.post("/batches/{batch}/cancel")
def cancel_batch(service: Service, login: CsrfCheckedLogin, batch: Id) -> RedirectResponse:
    service.cancel_batch(login.caller, batch)
    return _redirect(service, f"/batches/{batch}")


@router.get("/sweeps")
def get_sweeps_page(service: Service, login: CurrentLogin, not_done: bool = False) -> HTMLResponse:
    sweeps = service.list_sweeps(login.caller, get_root_path(service))
    return render(service, "sweeps", login, sweeps=sweeps, not_done=not_done)


@router.post("/sweeps")
def run_sweep(service: Service, login: CsrfCheckedLogin, name: FormText) -> RedirectResponse:
    with suppress(SweepRunningError):  # a double click; the page shows the run
        service.run_sweep(login.caller, name)
    return _redirect(service, "/sweeps")
