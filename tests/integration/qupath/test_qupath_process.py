"""The pipe to the QuPath process, with the real worker loop and stub operations instead of Java."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grading.errors import FailedError, has_extra
from integration.qupath.installed import pipe, process
from integration.qupath.installed.pixels import _QuPathTileGrid
from integration.qupath.installed.process import (
    InstalledQuPath,
    QuPathError,
    QuPathUnavailableError,
    WorkerProcess,
)

STUB_WORKER = """
import os, sys, threading, time
from integration.qupath.installed.worker import serve_requests
gate = threading.Event()
def echo(text):
    os.write(1, b"a line of Java's log")
    return {"text": text}, text.encode() * 100_000
def crash():
    os.write(2, b"out of memory")
    os._exit(7)
serve_requests(lambda: {
    "version": lambda: ({"version": "stub"}, b""), "echo": echo, "crash": crash, "fail": lambda: 1 / 0,
    "wait": lambda: ({"opened": gate.wait(60)}, b""), "release": lambda: (gate.set() or {}, b""),
})
"""
COMMAND = (sys.executable, "-c", STUB_WORKER)


@pytest.fixture
def qupath(monkeypatch):
    monkeypatch.setattr(process, "has_extra", lambda _: True)
    monkeypatch.setattr(process, "_WORKER_COMMAND", COMMAND)
    installed = InstalledQuPath()
    yield installed
    installed.close()


@given(st.dictionaries(st.text(), st.text()), st.binary(), st.integers(1, 8))
def test_truncated_message_raises_eof_error(fields, payload, truncated_byte_count):
    pipe.send_message(stream := io.BytesIO(), fields, payload)
    assert pipe.receive_message(io.BytesIO(stream.getvalue())) == (fields, payload)
    with pytest.raises(EOFError):
        pipe.receive_message(io.BytesIO(stream.getvalue()[:-truncated_byte_count]))


def test_concurrent_calls_get_their_own_replies(qupath):
    worker, texts = qupath.get_process(), [f"é{index}" for index in range(20)]
    with ThreadPoolExecutor(5) as pool:
        waiting = pool.submit(worker.call, "wait", 60)
        replies = list(pool.map(lambda text: worker.call("echo", 60, text=text), texts))
        assert replies == [({"text": text}, text.encode() * 100_000) for text in texts]
        with pytest.raises(QuPathError, match="division by zero"):
            worker.call("fail", 60)
        worker.call("release", 60)
        assert waiting.result()[0] == {"opened": True}
    assert qupath.get_process() is worker and qupath.version == "stub"


def test_a_process_that_hangs_or_crashes_fails_its_calls_and_is_replaced(qupath):
    first = qupath.get_process()
    for _ in range(2):
        with pytest.raises(FailedError, match=r"timed out after 0\.1 s"):
            first.call("wait", 0.1)
    assert first._child.poll() is not None
    with pytest.raises(FailedError, match=r"status 7\. out of memory"):
        qupath.get_process().call("crash", 60)


def test_a_failed_start_says_what_to_install_and_is_not_tried_for_every_entry(qupath, monkeypatch):
    monkeypatch.setattr(process, "_WORKER_COMMAND", (sys.executable, "-c", "raise SystemExit('no Java')"))
    for _ in range(2):
        with pytest.raises(QuPathUnavailableError, match=r"no Java.*PAQUO_QUPATH_DIR"):
            qupath.get_process()
        monkeypatch.setattr(process, "_WORKER_COMMAND", COMMAND)


def test_paquo_without_qupath_reports_it_and_is_imported_only_by_the_worker(monkeypatch, tmp_path):
    if not has_extra("paquo"):
        pytest.skip("paquo is not installed")
    monkeypatch.setenv("PAQUO_QUPATH_DIR", str(tmp_path))
    with pytest.raises(QuPathError, match="paquo says"):
        try:
            (worker := WorkerProcess(process._WORKER_COMMAND)).call("version", 60)
        finally:
            worker.stop()
    assert not {"paquo", "jpype"} & set(sys.modules) and not list(tmp_path.iterdir())


def test_a_busy_worker_ends_when_its_parent_is_killed():
    # The worker inherits the parent's standard error, which closes only when both have exited.
    parent = f"""
import subprocess, sys
from grading.errors import has_extra
from integration.qupath.installed import pipe
child = subprocess.Popen({COMMAND!r}, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
for operation in ("wait", "version"):
    pipe.send_message(child.stdin, {{"id": 0, "operation": operation, "arguments": {{}}}})
print(pipe.receive_message(child.stdout)[0]["result"]["version"], flush=True)
child.wait()
"""
    with subprocess.Popen(
        [sys.executable, "-c", parent], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as run:
        assert run.stdout.readline().strip() == b"stub"
        run.kill()
        run.communicate(timeout=30)


def test_a_tile_is_padded_and_only_black_that_reaches_its_edge_turns_white():
    argb = np.full((7, 8), 0xFF102030, np.uint32)
    argb[:, :2] = argb[3, 4] = 0xFF000000
    argb[0, 7] = 0  # transparent
    stub_process = SimpleNamespace(call=lambda *_, **__: ({"width": 8, "height": 7}, argb.tobytes()))
    expected = np.full((8, 8, 3), (0x10, 0x20, 0x30), np.uint8)
    expected[:, :2], expected[3, 4], expected[0, 7] = 255, 0, 255
    assert np.array_equal(
        _QuPathTileGrid(stub_process, 0, 0, (8, 8), (8, 8), "a").read_tile(0, 0, 1), expected
    )
