"""Running several commands as processes of their own, a few at a time."""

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
_STOP = getattr(signal, "CTRL_BREAK_EVENT", signal.SIGINT)


def run_side_by_side(commands: Mapping[str, Sequence[str]], at_once: int) -> list[str]:
    """Run the named commands, at most `at_once` at a time. Return the names of those that failed.

    Each line of a command's standard error is printed with the command's name in front. On a
    signal, the commands are interrupted, and the signal's exception is raised once they have ended.
    """
    started: list[subprocess.Popen[bytes]] = []
    starting, is_stopping = threading.Lock(), threading.Event()
    # They share an accelerator, of whose memory each would otherwise take most.
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | dict(os.environ)

    def run(name: str) -> int:
        with starting:
            if is_stopping.is_set():
                return 0
            pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
            started.append(
                process := start_group(commands[name], tethered=True, env=variables, **pipes)
            )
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
                process.send_signal(_STOP)
            raise
    return [name for name, code in codes.items() if code.result()]
