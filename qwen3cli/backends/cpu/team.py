"""The threads that replay programs. They run native code without the GIL, and sleep when there is none to run."""

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable

import numpy as np

from qwen3cli.backends.cpu.library import Entry, Library
from qwen3cli.backends.cpu.program import Program
from qwen3cli.backends.cpu.tables import TEAM_FIELDS, TEAM_THREADS, TEAM_YIELD


def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _help(
    serve: Callable[[int, int, int], None], worker: int, wanted: threading.Event, closed: threading.Event
) -> None:
    while not closed.is_set():
        wanted.wait()
        wanted.clear()
        serve(0, 0, worker)


def _dismiss(closed: threading.Event, calls: list[threading.Event]) -> None:
    closed.set()
    for wanted in calls:
        wanted.set()


class Team:
    """The calling thread and `threads - 1` helpers. One caller at a time."""

    def __init__(self, library: Library, threads: int) -> None:
        state = np.zeros(TEAM_FIELDS, np.int64)
        state[TEAM_THREADS], state[TEAM_YIELD] = threads, _yield_address()
        entry, arguments = Entry(library.addresses["serve"]), ctypes.c_int64(state.ctypes.data)

        def serve(start: int, end: int, worker: int, _keep_alive: object = state) -> None:
            entry(start, end, worker, ctypes.addressof(arguments))

        self._serve = serve
        self._calls = [threading.Event() for _ in range(threads - 1)]
        closed = threading.Event()
        for worker, wanted in enumerate(self._calls, 1):
            threading.Thread(
                target=_help, args=(serve, worker, wanted, closed), name=f"qwen3-{worker}", daemon=True
            ).start()
        weakref.finalize(self, _dismiss, closed, self._calls)

    def run(self, program: Program, calls_at_once: int | None = None) -> None:
        """Replay a program. Python sees Ctrl-C after every `calls_at_once` calls."""
        stride = calls_at_once or len(program.calls)
        for first in range(0, len(program.calls), stride):
            for wanted in self._calls:
                if not wanted.is_set():
                    wanted.set()
            self._serve(program.address(first), program.address(first + stride), 0)
