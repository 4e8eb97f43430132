"""Starts and kills external programs, together with any processes that they start."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

_TETHERED = 'exec 3<&0; (read _ <&3; kill -9 0) >&- 2>&- & exec "$@" </dev/null 3<&-'
"""A script that execs the program, beside a shell that kills the group once stdin closes."""


def start_group(
    command: Sequence[str | os.PathLike[str]], *, tethered: bool = False, **options: Any
) -> subprocess.Popen[bytes]:
    """Start `command` in a new process group. `options` go to `subprocess.Popen`.

    Ctrl-C then reaches only the trainer, which saves before it ends the program. Except on Windows,
    a `tethered` program also ends when this process does, even by being killed.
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
    """Kill `process` and its whole group, since a program may be a script around the real one."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
    if process.stdin:
        process.stdin.close()
