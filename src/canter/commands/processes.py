"""Running several `canter` commands as processes of their own, a few at a time."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from canter.core.system.processes import kill_group, start_group
from canter.training.interrupts import Interrupts

_POLL_SECONDS = 0.2
_WINDOWS_PROGRAM = (
    "from canter.core.system.signals import interrupt_at_end_of_input; "
    "from canter.cli import start; interrupt_at_end_of_input(); start()"
)
_CANTER = ("-c", _WINDOWS_PROGRAM) if sys.platform == "win32" else ("-m", "canter")
"""Python's arguments for running `canter` so that `_interrupt` can stop it."""


def run_side_by_side(commands: Mapping[str, Sequence[str]], at_once: int) -> list[str]:
    """Run the named commands, at most `at_once` at a time. Return the names of those that failed.

    A command is the arguments of `canter`. Each line of its standard error is printed with its name
    in front. On a signal, the commands are interrupted, and the signal's exception is raised once
    they have ended.
    """
    started: list[subprocess.Popen[bytes]] = []
    starting, is_stopping = threading.Lock(), threading.Event()
    # They share an accelerator, of whose memory each would otherwise take most.
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | dict(os.environ)
    variables["PYTHONIOENCODING"] = "utf-8:backslashreplace"

    def run(name: str) -> int:
        with starting:
            if is_stopping.is_set():
                return 0
            process = start_group(
                [sys.executable, *_CANTER, *commands[name]],
                tethered=True,
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
            )
            started.append(process)
        assert process.stderr
        with process.stderr:
            for line in process.stderr:
                sys.stderr.write(f"{name}: {line.decode(errors='replace').rstrip()}\n")
        code = process.wait()
        kill_group(process)
        return code

    with Interrupts() as interrupts, ThreadPoolExecutor(at_once) as pool:
        codes = {name: pool.submit(run, name) for name in commands}
        try:
            while wait(codes.values(), _POLL_SECONDS).not_done:
                interrupts.check()
        except BaseException:
            with starting:
                is_stopping.set()
            for process in started:
                _interrupt(process)
            raise
    return [name for name, code in codes.items() if code.result()]


def _interrupt(process: subprocess.Popen[bytes]) -> None:
    """Have a command stop as it does after Ctrl-C."""
    if sys.platform == "win32":
        assert process.stdin
        process.stdin.close()
    else:
        process.send_signal(signal.SIGINT)
