"""Converts SIGTERM and SIGINT into a shutdown event."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def handle_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGINT or SIGTERM sets. Repeating the signal terminates the process, which is safe."""
    stopping = threading.Event()

    def handle_signal(signal_number: int, _: FrameType | None) -> None:
        signal.signal(signal_number, signal.SIG_DFL)
        stopping.set()

    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stopping
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
