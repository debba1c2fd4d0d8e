"""Lets an iterator stop its threads in the middle of a large batch."""

import threading
from concurrent.futures import CancelledError


class _Thread(threading.local):
    cancelled: threading.Event | None = None


_thread = _Thread()


def cancel_on(event: threading.Event) -> None:
    """From now on, `event` cancels the work of the calling thread."""
    _thread.cancelled = event


def stop_if_cancelled() -> None:
    if _thread.cancelled is not None and _thread.cancelled.is_set():
        raise CancelledError
