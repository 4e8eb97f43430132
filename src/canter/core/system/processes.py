"""Other people's programs, started so that they can be ended with all that they start."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

_TETHERED = 'exec 3<&0; (read _ <&3; kill -9 0) >&- 2>&- & exec "$@" </dev/null 3<&-'
"""It becomes the program, beside a shell that ends their group when standard input closes."""


def start_group(
    command: Sequence[Any], *, tethered: bool = False, **options: Any
) -> subprocess.Popen[bytes]:
    """In a process group of its own, so that Ctrl-C reaches only the trainer, which saves first.

    Except on Windows, a `tethered` one ends with this process, even if that is killed.
    """
    tethered &= sys.platform != "win32"
    return subprocess.Popen(
        ["/bin/sh", "-c", _TETHERED, "sh", *command] if tethered else command,
        stdin=subprocess.PIPE if tethered else subprocess.DEVNULL,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        **options,
    )


def kill_group(process: subprocess.Popen[bytes]) -> None:
    """With what it has started, since a program may be a script around the real one."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
    if process.stdin:
        process.stdin.close()
