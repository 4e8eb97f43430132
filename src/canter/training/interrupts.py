"""Ctrl-C, Ctrl-Break, SIGTERM and a closed terminal, held back until the run can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Self

from canter.core.system.signals import KEYBOARD_SIGNALS


class Interrupts:
    """A context manager that defers signals, so that they raise only in `allowed` or `check`.

    Ctrl-C and Ctrl-Break raise `KeyboardInterrupt`. SIGTERM and SIGHUP raise
    `SystemExit(128 + signal number)`.
    """

    may_save = True
    """Whether a run that has stopped early can still be saved."""

    def __init__(self) -> None:
        self._pending: int | None = None
        self._is_allowed = False
        self._previous: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _stopping_signals():
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Let a signal raise at once in the `with` block, whose work must be safe to abandon."""
        self._is_allowed = True
        try:
            self.check()
            yield
        finally:
            self._is_allowed = False
            # An environment may have swallowed the exception, or turned it into another.
            self.check()

    def check(self) -> None:
        """Raise the exception of a signal that has been held back, if there is one."""
        if self._pending is not None:
            self._is_allowed = False
            is_key = self._pending in KEYBOARD_SIGNALS
            raise KeyboardInterrupt if is_key else SystemExit(128 + self._pending)

    def _receive(self, number: int, frame: object) -> None:
        self._pending = number
        if self._is_allowed:
            self.check()


def _stopping_signals() -> list[signal.Signals]:
    hang_up = getattr(signal, "SIGHUP", None)
    # Under `nohup` SIGHUP is ignored, and must stay so.
    is_fatal = hang_up is not None and signal.getsignal(hang_up) == signal.SIG_DFL
    return [*KEYBOARD_SIGNALS, signal.SIGTERM, *([hang_up] if hang_up and is_fatal else [])]
