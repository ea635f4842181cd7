"""Runs the server: the scheduler and the dispatcher on the calling thread, HTTP on a second thread."""

import logging
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from grading.errors import FailedError, UsageError
from integration.server.config import Config, ServerSettings
from integration.server.queue.ledger import Ledger
from integration.server.queue.records import BatchSpec
from integration.server.scheduler import Scheduler
from integration.server.web.app import create_app
from integration.server.web.service import JobService
from integration.server.workers.dispatcher import Dispatcher
from integration.server.workers.retry_policy import FinalDecision

_POLL_INTERVAL_S = 0.5
_STALL_TIMEOUT_S = 120
_MAX_CONNECTIONS = 500
_SWITCH_INTERVAL_S = 0.001  # keeps a listing thread from delaying HTTP responses through the GIL

_log = logging.getLogger(__name__)


def serve(config: Config, stopping: threading.Event) -> None:
    """Run scheduled sweeps, the HTTP API and the pages until `stopping` is set.

    Requires the `server` extra. Workers are spawned, so the calling script needs an `if __name__ == "__main__"` guard.

    Args:
        config: The result of `load_config`.
        stopping: Set this event from another thread to shut down. The call returns after running jobs have
            been returned to the queue; they continue at the next start.

    Raises:
        SlidegradeError: The address, the certificate, the token, `state_dir` or a model is unusable.

    Example:
        serve(load_config("slidegrade.toml"), stopping=threading.Event())
    """
    bundles, settings = config.load_bundles(), config.server
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    last_step_s, last_error = time.monotonic(), None

    def get_health_error() -> str | None:
        if dispatcher.disk_error:
            return "disk full"
        return "stalled" if last_error or time.monotonic() - last_step_s > _STALL_TIMEOUT_S else None

    with (
        _create_listener(settings) as listener,
        Ledger(settings.state_dir) as ledger,
        Dispatcher(config, ledger, bundles, _log_job) as dispatcher,
    ):
        scheduler = Scheduler(config, ledger, bundles, dispatcher.pool.wake)
        with _run_http_server(
            create_app(JobService(config, ledger, bundles, dispatcher, scheduler), get_health_error),
            settings,
            listener,
        ):
            bound_settings = settings.model_copy(update={"port": listener.getsockname()[1]})
            _log.info(
                "Listening on %s. The administrator's token is in %s",
                bound_settings.local_url,
                bound_settings.token_path,
            )
            for sweep in config.sweep:
                _log.info("Sweep %s: %s", sweep.name, scheduler.describe_schedule(sweep))
            while not stopping.is_set():
                try:
                    scheduler.step(time.time())
                    dispatcher.step(_POLL_INTERVAL_S)
                    last_step_s, last_error = time.monotonic(), None
                except (FailedError, OSError) as error:
                    if str(error) != last_error:
                        _log.error("%s. Retrying until the error is resolved", error)
                    last_error = str(error)
                    stopping.wait(_POLL_INTERVAL_S)
            _log.info("Stopping. Unfinished jobs continue at the next start")


def _log_job(spec: BatchSpec, decision: FinalDecision) -> None:
    reason = decision.outcome.result.reason if decision.outcome.result.is_error else None
    _log.info(
        "Job %d, %r, %s: %s%s",
        decision.job.id,
        decision.job.slide,
        spec.model,
        decision.state,
        f" {reason!r}" * bool(reason),
    )


def _create_listener(settings: ServerSettings) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {settings.host}, port {settings.port}: {error.strerror}"
        ) from error
    # Accepted connections inherit TCP_NODELAY. Without it, delayed ACKs add 40 ms to each response.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _run_http_server(app: FastAPI, settings: ServerSettings, listener: socket.socket) -> Iterator[None]:
    """Serve `app` on a background thread for the duration of the context."""
    uvicorn_config = uvicorn.Config(
        app,
        ssl_certfile=settings.certificate_file,
        ssl_keyfile=settings.key_file,
        limit_concurrency=_MAX_CONNECTIONS,
        timeout_graceful_shutdown=3,
        log_config=None,
        access_log=False,
        server_header=False,
        lifespan="off",
        ws="none",
    )
    try:
        uvicorn_config.load()
    except OSError as error:
        raise UsageError(f"The certificate_file or key_file cannot be used: {error}") from error
    server = uvicorn.Server(uvicorn_config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http")
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
