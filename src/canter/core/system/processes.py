"""Starts and kills external programs, together with any processes that they start."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from canter.core.system.windows_jobs import JobProcess

_TETHERED = 'exec 3<&0; (read _ <&3; kill -9 0) >&- 2>&- & exec "$@" </dev/null 3<&-'
"""A shell script that execs the program, and kills its process group once stdin closes."""


def start_group(
    command: Sequence[str | os.PathLike[str]], *, tethered: bool = False, **options: Any
) -> subprocess.Popen[bytes]:
    """Start `command` in a new process group. `options` go to `subprocess.Popen`.

    Ctrl-C then reaches only Canter, which can save before it stops the program. With `tethered`,
    the program also ends when this process ends or is killed. Outside Windows, a tethered program
    gets an empty standard input, whatever `stdin` says.
    """
    stdin = options.pop("stdin", subprocess.DEVNULL)
    if sys.platform == "win32":
        return JobProcess(command, tethered=tethered, stdin=stdin, **options)
    return subprocess.Popen(
        ["/bin/sh", "-c", _TETHERED, "sh", *command] if tethered else command,
        stdin=subprocess.PIPE if tethered else stdin,
        start_new_session=True,
        **options,
    )


def kill_group(process: subprocess.Popen[bytes]) -> None:
    """Kill `process` and its process group, since a program may be a script around the real one."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
    if process.stdin:
        process.stdin.close()
