"""A single-threaded executor that polls while it has nothing else to do."""

import atexit
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")


class PollingThread(Executor):
    """Runs calls in order on one thread. Unlike a timer, its polls never wake the event loop."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], object]] | None] = SimpleQueue()
        self._poll: Callable[[], None] = lambda: None
        self._interval: float | None = None
        self._is_closed, self._lock = False, threading.Lock()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()
        # A daemon thread that is inside a C++ library when Python exits can abort the process.
        atexit.register(self.shutdown)

    def poll_when_idle(self, poll: Callable[[], None], seconds: float) -> None:
        """Calls `poll` on the thread whenever no call has come for `seconds`."""
        self._poll, self._interval = poll, seconds
        self.submit(lambda: None)  # ends the wait that has no timeout

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the thread has been shut down")
            future: Future[T] = Future()
            self._calls.put((future, partial(fn, *args, **kwargs)))
            return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        """Ends the thread after the running call. The calls that are waiting are canceled."""
        atexit.unregister(self.shutdown)
        with self._lock:
            self._is_closed = True
            self._calls.put(None)
        if wait:
            self._thread.join()

    def _run(self) -> None:
        while call := self._next_call():
            future, function = call
            if self._is_closed:
                future.cancel()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

    def _next_call(self) -> tuple[Future[Any], Callable[[], object]] | None:
        has_failed = False
        while True:
            try:
                return self._calls.get(timeout=self._interval)
            except Empty:
                pass
            try:
                self._poll()
            except Exception:  # the thread must go on, or every later call would wait forever
                if not has_failed:
                    log.exception("polling failed on the thread %s", self._thread.name)
                has_failed = True
