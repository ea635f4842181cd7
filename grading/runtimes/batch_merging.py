"""Merges the calls of several threads, and so of several slides, into the large batches that a GPU needs."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from grading.arrays import Pixels
from grading.runtimes import Output


class BatchMerger:
    """Runs one batch at a time, made of the calls queued during the previous batch. It never waits to fill one."""

    def __init__(self, run_batch: Callable[[Pixels], Output], max_batch_size: int) -> None:
        self._run_batch, self._max_batch_size = run_batch, max_batch_size
        self._queue: deque[tuple[Pixels, Future[Output]]] = deque()
        self._condition = threading.Condition()
        self._is_busy = False

    def __call__(self, tiles: Pixels) -> Output:
        future: Future[Output] = Future()
        self._queue.append((tiles, future))
        while True:
            with self._condition:
                self._condition.wait_for(lambda: future.done() or not self._is_busy)
                if future.done():
                    return future.result()
                self._is_busy = True
            try:
                self._run_next_batch()
            finally:
                with self._condition:
                    self._is_busy = False
                    self._condition.notify_all()

    def _run_next_batch(self) -> None:
        calls = [self._queue.popleft()]
        end_indices = [len(calls[0][0])]
        while self._queue and end_indices[-1] + len(self._queue[0][0]) <= self._max_batch_size:
            calls.append(self._queue.popleft())
            end_indices.append(end_indices[-1] + len(calls[-1][0]))
        try:
            output = self._run_batch(np.concatenate([tiles for tiles, _ in calls]))
        except BaseException as error:  # propagate to every caller, so that none blocks indefinitely
            for _, future in calls:
                future.set_exception(error)
            return
        for (tiles, future), end in zip(calls, end_indices, strict=True):
            rows = slice(end - len(tiles), end)
            features = None if output.features is None else output.features[rows]
            future.set_result(Output(output.probabilities[rows], features))
