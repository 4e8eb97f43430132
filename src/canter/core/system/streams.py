"""The standard streams of Canter's own processes."""

import os
from typing import IO


def take_standard_input() -> IO[bytes]:
    """Return the pipe that is standard input, and leave the rest of the process an empty one.

    Other code then cannot read from the pipe. On Windows it could also hang: while one thread
    waits on standard input, loading a library or starting a process may wait for that thread.
    """
    pipe = os.fdopen(os.dup(0), "rb")
    with open(os.devnull, "rb") as empty:  # noqa: PTH123
        os.dup2(empty.fileno(), 0)
    return pipe
