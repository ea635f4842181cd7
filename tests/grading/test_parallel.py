"""The ordered thread pool."""

import threading

import pytest

from grading.parallel import map_in_threads


def test_results_are_ordered_and_pending_calls_are_bounded():
    started = []
    for index, value in enumerate(map_in_threads(lambda item: started.append(item) or item, range(200), 3)):
        assert value == index and len(started) <= index + 6


def test_an_exception_propagates_and_all_threads_are_joined():
    initial_threads = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(lambda item: 1 / item, range(-5, 50), 2))
    assert set(threading.enumerate()) <= initial_threads
