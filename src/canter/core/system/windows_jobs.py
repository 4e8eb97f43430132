"""Job objects, with which Windows ends a process together with all that it has started."""

import ctypes
import functools
import subprocess
import weakref
from collections.abc import Sequence
from ctypes import wintypes
from typing import Any

import psutil

_NEW_PROCESS_GROUP, _SUSPENDED = 0x200, 0x4
_SET_QUOTA_AND_TERMINATE = 0x101
_EXTENDED_LIMITS, _KILL_ON_CLOSE = 9, 0x2000


class _ExtendedLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION of 64-bit Windows, of which only `flags` is used."""

    _fields_ = (
        ("before", ctypes.c_byte * 16),
        ("flags", ctypes.c_uint32),
        ("after", ctypes.c_byte * 124),
    )


class JobProcess(subprocess.Popen[bytes]):
    """A process in a job of its own, which Ctrl-C does not reach. `kill` ends the whole job.

    With `tethered`, Windows also ends the job when this process ends or is killed.
    """

    def __init__(self, command: Sequence[Any], *, tethered: bool, **options: Any) -> None:
        self._job = _call("CreateJobObjectW", None, None)
        weakref.finalize(self, _call, "CloseHandle", self._job).atexit = False
        limits = _ExtendedLimits(flags=_KILL_ON_CLOSE * tethered)
        setting = _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
        _call("SetInformationJobObject", self._job, *setting)
        # It is held until it is in the job, so that it can start nothing outside.
        super().__init__(command, creationflags=_NEW_PROCESS_GROUP | _SUSPENDED, **options)
        try:
            handle = _call("OpenProcess", _SET_QUOTA_AND_TERMINATE, False, self.pid)
            _call("AssignProcessToJobObject", self._job, handle)
            _call("CloseHandle", handle)
            psutil.Process(self.pid).resume()
        except BaseException:
            self.terminate()
            raise

    def kill(self) -> None:
        _call("TerminateJobObject", self._job, 1)


def _call(name: str, *arguments: object) -> wintypes.HANDLE:
    """Call a function of kernel32 that returns 0 when it fails. Raises an `OSError` if it does."""
    # Even a handle has only 32 significant bits, so the default result type suits them all.
    if not (result := getattr(_kernel32(), name)(*arguments)):
        raise ctypes.WinError(ctypes.get_last_error())  # type: ignore[attr-defined]
    return wintypes.HANDLE(result)


@functools.cache
def _kernel32() -> ctypes.CDLL:
    return ctypes.WinDLL("kernel32", use_last_error=True)  # type: ignore[attr-defined]
