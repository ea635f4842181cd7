"""The QuPath process: serves requests from standard input concurrently, until that is closed."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from grading.parallel import get_core_count
from integration.qupath.installed import pipe
from integration.qupath.installed.pipe import Fields, Operations


def serve_requests(start: Callable[[], Operations]) -> None:
    """Serve the operations that `start` returns. If it raises, every reply is that error."""
    replies, send_lock = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)  # Java logs to the standard output
    requests: SimpleQueue[Fields] = SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    start_error = None
    try:
        operations = start()
    except Exception as error:
        start_error = error

    def handle_request(request: Fields) -> None:
        try:
            if start_error:
                raise start_error
            result, payload = operations[request["operation"]](**request["arguments"])
            reply: Fields = {"result": result}
        except Exception as error:
            reply, payload = {"error": str(error) or repr(error)}, b""
        with send_lock:
            pipe.send_message(replies, reply | {"id": request["id"]}, payload)

    pool = ThreadPoolExecutor(get_core_count() + 1)
    while True:
        pool.submit(handle_request, requests.get())


def _read_requests(requests: SimpleQueue[Fields]) -> None:
    """Queue requests, and exit immediately when the pipe closes, even if Java is busy or the parent was killed."""
    try:
        while True:
            requests.put(pipe.receive_message(sys.stdin.buffer)[0])
    finally:
        os._exit(0)


def _start_qupath() -> Operations:
    from integration.qupath.installed.java import QuPath

    return QuPath().operations


if __name__ == "__main__":
    serve_requests(_start_qupath)
