"""The signals that the keyboard sends, as Canter's own child processes treat them."""

import signal
import threading

from canter.core.system.streams import take_standard_input

KEYBOARD_SIGNALS: tuple[signal.Signals, ...] = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGBREAK") if hasattr(signal, name)
)
"""Ctrl-C, and on Windows also Ctrl-Break, which reaches every process of a console."""


def ignore_keyboard_signals() -> None:
    """Leave Ctrl-C and Ctrl-Break to the parent, which saves and then ends this process."""
    for number in KEYBOARD_SIGNALS:
        signal.signal(number, lambda *_: None)  # Unlike `SIG_IGN`, this is not inherited.


def interrupt_at_end_of_input() -> None:
    """From now on, take the closing of standard input for Ctrl-C.

    Windows cannot send Ctrl-C to one process, and sends Ctrl-Break only where there is a console.
    """
    pipe = take_standard_input()

    def wait() -> None:
        pipe.read()
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=wait, daemon=True).start()
