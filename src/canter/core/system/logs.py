"""Passing Canter's log records on to a program's own handlers, without printing them twice."""

import logging
import sys


def pass_on_unless_console(record: logging.LogRecord) -> None:
    """Give `record` to each of the root logger's handlers that does not print to the console."""
    for handler in logging.getLogger().handlers:
        if record.levelno >= handler.level and not _prints(handler):
            handler.handle(record)


def _prints(handler: logging.Handler) -> bool:
    inner = getattr(handler, "python_handler", handler)  # Abseil wraps a stream handler.
    console = getattr(handler, "console", None)  # Rich's handler has a console for a stream.
    stream = getattr(inner, "stream", None) or getattr(console, "file", None)
    consoles = sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__
    return stream is not None and any(stream is each for each in consoles)
