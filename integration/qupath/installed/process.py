"""Starts the QuPath process on first use, and calls it with timeouts."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import IO, cast

from grading.errors import FailedError, MissingExtraError, has_extra
from integration.qupath.installed import pipe
from integration.qupath.installed.pipe import Fields

START_TIMEOUT_S = 120
OPEN_TIMEOUT_S = 600  # Bio-Formats indexes a whole file, which may be on a slow share
READ_TIMEOUT_S = 120

# -P keeps the working directory, which may be untrusted, off the import path.
_WORKER_COMMAND = (sys.executable, "-P", "-m", "integration.qupath.installed.worker")
_RETRY_AFTER_S = 300
_LOG_TAIL_BYTES = 300
_INSTALL_HINT = "Install QuPath, and set PAQUO_QUPATH_DIR to its directory"


class QuPathError(FailedError):
    """QuPath returned an error. Its process is still usable."""


class QuPathUnavailableError(FailedError):
    """paquo is missing, or QuPath does not start. The message says what to install."""


class WorkerProcess:
    """A thread-safe client of the worker. A timeout terminates the process and fails all pending calls."""

    def __init__(self, command: Sequence[str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # A separate process group does not receive Ctrl-C, so a server can finish its slide.
        self._child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, process_group=0
        )
        self._requests = cast(IO[bytes], self._child.stdin)
        self._request_ids = itertools.count()
        self._pending_replies: dict[int, Future[tuple[Fields, bytes]]] = {}
        self._send_lock, self._lock = threading.Lock(), threading.Lock()
        self.exit_reason: str | None = None  # None while the process runs
        self._receiver = threading.Thread(target=self._receive_replies, daemon=True)
        self._receiver.start()

    def call(self, operation: str, timeout_s: float, **arguments: object) -> tuple[Fields, bytes]:
        """Run `operation` in the worker, and return its fields and payload. Raises QuPathError or FailedError."""
        reply: Future[tuple[Fields, bytes]] = Future()
        with self._lock:
            if self.exit_reason:
                raise FailedError(self.exit_reason)
            self._pending_replies[request_id := next(self._request_ids)] = reply
        # If the pipe is broken or closed, the receiver fails this call with the reason.
        with self._send_lock, contextlib.suppress(OSError, ValueError):
            pipe.send_message(
                self._requests, {"id": request_id, "operation": operation, "arguments": arguments}
            )
        try:
            fields, payload = reply.result(timeout_s)
        except TimeoutError:
            self.stop(f"QuPath timed out after {timeout_s:g} s on '{operation}' and was stopped")
            raise FailedError(self.exit_reason) from None
        if "error" in fields:
            raise QuPathError(fields["error"])
        return fields["result"], payload

    def stop(self, reason: str = "QuPath was closed") -> None:
        """Kill the process, which is safe because it writes nothing. Pending calls fail with `reason`."""
        self.exit_reason = self.exit_reason or reason
        self._child.kill()
        self._receiver.join(READ_TIMEOUT_S)

    def _receive_replies(self) -> None:
        with self._log, cast(IO[bytes], self._child.stdout) as replies:
            with contextlib.suppress(EOFError, ValueError):  # end of file, or a malformed message
                while True:
                    fields, payload = pipe.receive_message(replies)
                    with self._lock:
                        self._pending_replies.pop(fields["id"]).set_result((fields, payload))
            self._child.kill()
            status = self._child.wait()
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            log_tail = " ".join(self._log.read().decode(errors="replace").split())
        with self._lock:
            self.exit_reason = (
                self.exit_reason or f"QuPath's process ended with status {status}. {log_tail}".strip()
            )
            while self._pending_replies:
                self._pending_replies.popitem()[1].set_exception(FailedError(self.exit_reason))
        with self._send_lock, contextlib.suppress(OSError):  # a request that was never read
            self._requests.close()


class InstalledQuPath:
    """Owns one WorkerProcess for all entries of a project, and restarts it if it has exited."""

    def __init__(self) -> None:
        self.version = ""
        self._process: WorkerProcess | None = None
        self._start_failure: tuple[float, str] | None = None  # retry time and error message
        self._lock = threading.Lock()

    def get_process(self) -> WorkerProcess:
        """Return the running process, starting it if necessary. Raises QuPathUnavailableError."""
        with self._lock:
            if self._process is None or self._process.exit_reason:
                self._process = self._start_process()
            return self._process

    def close(self) -> None:
        if self._process:
            self._process.stop()

    def _start_process(self) -> WorkerProcess:
        if not has_extra("paquo"):
            raise QuPathUnavailableError(f"{MissingExtraError('paquo')}. {_INSTALL_HINT}")
        # Otherwise each entry of a large project would wait for the same failure.
        if self._start_failure and time.monotonic() < self._start_failure[0]:
            raise QuPathUnavailableError(self._start_failure[1])
        process = self._process = WorkerProcess(_WORKER_COMMAND)
        try:
            self.version = process.call("version", START_TIMEOUT_S)[0]["version"]
        except FailedError as error:
            process.stop()
            reason = f"No QuPath could be started ({error}). {_INSTALL_HINT}"
            self._start_failure = time.monotonic() + _RETRY_AFTER_S, reason
            raise QuPathUnavailableError(reason) from error
        return process
