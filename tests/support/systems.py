"""What tests do differently on Windows: signals, open files, programs."""

import ctypes
import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

IS_WINDOWS = sys.platform == "win32"
KILLED = 9 if IS_WINDOWS else -9
"""The exit code after `os.kill(pid, 9)`, which is SIGKILL, or on Windows TerminateProcess."""

_SEND_CTRL_C = """
import ctypes, sys
kernel = ctypes.WinDLL("kernel32")
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1])) and kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""
_HOLD = """
import os, sys
file = open(sys.argv[1], "rb")
os.chdir(os.path.dirname(sys.argv[1]))
print(flush=True)
sys.stdin.read()
"""


def only_on_windows(reason):
    return pytest.mark.skipif(not IS_WINDOWS, reason=reason)


def not_on_windows(reason):
    return pytest.mark.skipif(IS_WINDOWS, reason=reason)


def start_in_terminal(command, **options):
    """Start a process for `press_ctrl_c`. On Windows it gets a hidden console of its own."""
    if IS_WINDOWS:
        ctypes.WinDLL("kernel32").SetConsoleCtrlHandler(None, False)  # Ignoring is inherited.
        options["creationflags"] = subprocess.CREATE_NO_WINDOW
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, encoding="utf-8", **options)


def press_ctrl_c(process):
    if IS_WINDOWS:
        subprocess.run([sys.executable, "-c", _SEND_CTRL_C, str(process.pid)], check=True)
    else:
        process.send_signal(signal.SIGINT)


@contextmanager
def held_open(file):
    """Have another process keep `file` open, and work in its folder.

    Windows refuses to rename the folder for either reason, and Wine only for the second.
    """
    command = [sys.executable, "-c", _HOLD, file.absolute()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield


def write_program(file, script, *arguments):
    """Write an executable that runs a Python script with `arguments` and then with its own.

    Returns its path, which on Windows has the suffix `.exe` in place of that of `file`.
    """
    words = [os.fspath(script), *map(str, arguments)]
    if not IS_WINDOWS:
        file.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, *words])} "$@"\n')
        file.chmod(0o755)
        return file
    from distlib.scripts import ScriptMaker  # It makes the .exe files of pip's commands.

    maker = ScriptMaker(None, str(file.parent.absolute()))
    maker.variants, maker.clobber = {""}, True
    maker.script_template = (
        f"import runpy, sys; sys.argv[:1] = {words!a}; sys.path[0] = {str(script.parent)!a}\n"
        "runpy.run_path(sys.argv[0], run_name='__main__')\n"
    ).replace("%", "%%")
    return file.with_name(Path(maker.make(f"{file.stem} = unused:unused")[0]).name)
