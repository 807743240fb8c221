"""Interpreter exit and fork.

A thread that is inside JAX while the interpreter finalises aborts the process. So at exit the
queued jobs are cancelled and the running launches and compiles awaited. XLA cannot stop those: if
they take too long, the process ends without finalising.
"""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import dis
import logging
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from time import monotonic
from types import FrameType
from typing import TypeVar

import anyio.lowlevel

from .._core import Dispatcher
from .._errors import Error, RuntimeClosed
from .._futures import Outcome

T = TypeVar("T")

# How long running work is awaited when the process has been told to stop.
GRACE_SECONDS = 2.0

_logger = logging.getLogger("pjrt_async")


class _Process:
    def __init__(self) -> None:
        self._dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
        self._compiles: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._exiting = False
        self._main_frame: FrameType | None = None
        self._requested_status: int | None = None

    def watch(self, dispatcher: Dispatcher) -> None:
        with self._lock:
            self._dispatchers.add(dispatcher)
        frame = sys._current_frames().get(threading.main_thread().ident or 0)  # noqa: SLF001
        while frame is not None:
            self._main_frame, frame = frame, frame.f_back

    def note_exit(self, error: BaseException | None) -> None:
        """Remember the status of a `SystemExit` that leaves work running."""
        if isinstance(error, SystemExit):
            code = error.code or 0
            self._requested_status = code & 0xFF if isinstance(code, int) else 1

    async def compile_in_thread(self, build: Callable[[], T]) -> T:
        """Run `build`, which raises only our errors. Cancelling the wait abandons the thread."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        outcome, thread = self.start_compile(build)
        try:
            return await outcome.wait()
        finally:
            if outcome.done:
                thread.join()

    def start_compile(self, build: Callable[[], T]) -> tuple[Outcome[T], threading.Thread]:
        """Not `anyio.to_thread`: Python waits for its threads at exit, before `atexit` runs."""
        outcome: Outcome[T] = Outcome()

        def run() -> None:
            try:
                outcome.settle(build())
            except Error as error:
                outcome.settle(None, error)

        thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(run,),
            name="pjrt_async compile",
            daemon=True,
        )
        with self._lock:
            if self._exiting:
                raise RuntimeClosed("the interpreter is exiting")
            self._compiles.add(thread)
            thread.start()
        return outcome, thread

    def at_exit(self) -> None:
        with self._lock:
            self._exiting = True
            dispatchers = list(self._dispatchers)
        status = self._exit_status()
        try:
            for dispatcher in dispatchers:
                dispatcher.close(cancel_queued=True)
            if self._wait(dispatchers, GRACE_SECONDS):
                return
            if status is None:
                _logger.warning("waiting for XLA to finish before exiting; Ctrl-C gives up")
                self._wait(dispatchers, threading.TIMEOUT_MAX)
                return
        except KeyboardInterrupt:
            status = -signal.SIGINT
        _logger.warning("exiting while XLA is still running a program or a compile")
        _last_word.status = status

    def after_fork(self) -> None:
        for dispatcher in self._dispatchers:
            dispatcher.disown()
        self._lock = threading.Lock()

    def _wait(self, dispatchers: list[Dispatcher], seconds: float) -> bool:
        deadline = monotonic() + seconds
        for dispatcher in dispatchers:
            if not dispatcher.workers.stopped.block(deadline - monotonic()):
                return False
            dispatcher.workers.join()
        compiles = [thread for thread in self._compiles if thread.is_alive()]
        for thread in compiles:
            thread.join(deadline - monotonic())
        return not any(thread.is_alive() for thread in compiles)

    def _exit_status(self) -> int | None:
        """What the process is about to exit with. Python does not reveal that of `sys.exit`."""
        frame = self._main_frame
        if frame and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_"):
            return 0
        uncaught = getattr(sys, "last_value", None)
        if uncaught is None:
            return self._requested_status
        return -signal.SIGINT if isinstance(uncaught, KeyboardInterrupt) else 1


class _LastWord:
    """Ends the process after every `atexit` handler has run, which is when `atexit` drops it."""

    status: int | None = None  # Negative for a signal.

    def __del__(self) -> None:
        if self.status is None:
            return
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        if self.status < 0:
            signal.signal(-self.status, signal.SIG_DFL)
            signal.raise_signal(-self.status)
        os._exit(self.status)


def _register_last_word() -> _LastWord:
    last_word = _LastWord()
    atexit.register(id, last_word)
    proxy: _LastWord = weakref.proxy(last_word)
    return proxy


process = _Process()
_last_word = _register_last_word()
atexit.register(process.at_exit)  # After JAX's own handler, so it runs before that one.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=process.after_fork)
