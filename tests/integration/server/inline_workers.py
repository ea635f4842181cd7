"""Runs the real worker on a thread, for tests that need no process isolation."""

import multiprocessing
import threading

import pytest

from integration.server.workers import pool, worker


class _WorkerThread(threading.Thread):
    def kill(self):
        """The thread ends when the pool closes its pipe."""


@pytest.fixture
def inline_workers(monkeypatch, tmp_path):
    def spawn_worker(worker_pool):
        parent_pipe, child_pipe = multiprocessing.Pipe()
        thread = _WorkerThread(target=worker._Worker(child_pipe, None).process_messages, daemon=True)
        thread.start()
        worker_pool._workers.append(pool._WorkerProcess(thread, parent_pipe))
        return worker_pool._workers[-1]

    monkeypatch.setattr("integration.folder.fallback_registry.user_data_path", lambda _: tmp_path / "user")
    monkeypatch.setattr(pool.WorkerPool, "_spawn_worker", spawn_worker)
