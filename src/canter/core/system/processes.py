"""Starts and kills external programs, together with any processes that they start."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from canter.core.system.windows_jobs import JobProcess

_TETHERED = 'exec 3<&0; (read _ <&3; kill -9 0) >&- 2>&- & exec "$@" </dev/null 3<&-'
"""A shell script that execs the program, and kills its process group once stdin closes."""
_SET_CHILD_SUBREAPER, _GET_CHILD_SUBREAPER = 36, 37
"""Operations of Linux's `prctl`. A subreaper becomes the parent of its orphaned descendants."""
_REAP_SECONDS, _POLL_SECONDS = 1.0, 0.001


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
    with _reaping_orphans(process.pid):
        if sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.wait()
    if process.stdin:
        process.stdin.close()


@contextlib.contextmanager
def _reaping_orphans(group: int) -> Iterator[None]:
    """On Linux, wait for the processes of `group` whose parents end inside this block.

    That is the job of init, which a container often lacks. Each killed program would then leave
    zombies behind, and TORCS is killed after every episode.
    """
    if sys.platform != "linux":
        yield
        return
    prctl, was_subreaper = ctypes.CDLL(None).prctl, ctypes.c_int()
    prctl(_GET_CHILD_SUBREAPER, ctypes.byref(was_subreaper))
    prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        yield
        deadline = time.monotonic() + _REAP_SECONDS  # Another user's process survives the kill.
        with contextlib.suppress(ChildProcessError):  # None is left.
            while os.waitpid(-group, os.WNOHANG)[0] or time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
    finally:
        prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(was_subreaper.value))
