"""Launches TORCS for one environment, with a home folder of its own."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from canter.core.errors import EnvError, SettingError
from canter.core.system.processes import kill_group
from canter.torcs.client import ServerSilentError
from canter.torcs.network import MachineNetwork, OwnNetwork
from canter.torcs.race import SCR_MODULE, race_file
from canter.torcs.settings import DRIVERS, TorcsSettings

_LOCKSTEP_MICROSECONDS = 2 * 10**9
"""How long TORCS waits for an action. That must outlast any learner update, and fit in 31 bits."""
_EXIT_SECONDS, _POLL_SECONDS, _LAST_CHARACTERS = 1.0, 0.005, 2000
_PORT_IS_TAKEN = "cannot bind socket"
_MISSING_DRIVER = re.compile(r"Pb with loading .*[/\\](.+)\.\w+ driver")


def find_executable(name: str) -> str:
    """The absolute path of the TORCS program `name`, which may be on the PATH."""
    if found := shutil.which(Path(name).expanduser() if name.startswith("~") else name):
        return str(Path(found).absolute())
    problem = "is not executable" if Path(name).is_file() else "was not found"
    raise SettingError(
        "env.kwargs.executable", f"{name} {problem}. Give the `torcs` of a build with SCR's patch."
    )


class TorcsServer:
    """Runs a TORCS process for each race. If `is_isolated`, each has a network of its own."""

    def __init__(self, executable: str, settings: TorcsSettings, is_isolated: bool) -> None:
        self._executable, self._settings = executable, settings
        self._new_network = OwnNetwork if is_isolated else MachineNetwork
        self._home = tempfile.TemporaryDirectory(prefix="canter-torcs-", ignore_cleanup_errors=True)
        self._race, self._log = (Path(self._home.name, name) for name in ("race.xml", "output"))
        self._process: subprocess.Popen[bytes] | None = None
        self._driver = 0
        """The number of the SCR module's car. The cars are alike, and each has its own port."""

    def launch(self) -> socket.socket:
        """Start a race, and return a socket that is connected to it.

        Each race is a new process, since TORCS without a display crashes on a restart.
        """
        for _ in range(DRIVERS):
            connection = self._start()
            if missing := _MISSING_DRIVER.search(output := self._output()):
                if connection:  # TORCS would race on without that robot, and all after it.
                    connection.close()
                self.end()
                raise _missing_driver(missing[1])
            if connection:
                return connection
            if _PORT_IS_TAKEN not in output:
                raise ServerSilentError(
                    f"has ended before the race. Check that {self._executable} is a build with "
                    f"SCR's patch, and that it has the track {self._settings.track}"
                )
            self._driver = (self._driver + 1) % DRIVERS
        self.end()
        raise EnvError(
            f"all {DRIVERS} of SCR's ports are taken by other races or programs on this machine. "
            "Lower env.count, or wait for the other run."
        )

    def has_ended(self) -> bool:
        return self._process is None or self._process.poll() is not None

    def failure(self, problem: str) -> EnvError:
        """Kill the process, and return an error that states `problem` and quotes TORCS's output.

        The exit status is no help: TORCS exits with 0 whatever has happened.
        """
        if self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
        self.end()
        said = self._output()[-_LAST_CHARACTERS:].strip()
        said = f"Its output ends:\n{said}" if said else "It printed nothing."
        return EnvError(f"TORCS {problem}. {said}")

    def end(self) -> None:
        """Kill the current race's process."""
        if process := self._process:
            self._process = None
            kill_group(process)

    def close(self) -> None:
        self.end()
        self._home.cleanup()

    def _start(self) -> socket.socket | None:
        """Start a process, and connect to it once it listens. Return None if it ends first."""
        self.end()
        self._race.write_bytes(race_file(self._settings, self._driver))
        flags = "-r", str(self._race), "-t", str(_LOCKSTEP_MICROSECONDS), *self._settings.arguments
        # TORCS would otherwise keep what it prints in a buffer, which a crash or a kill loses.
        unbuffered = ["stdbuf", "-oL"] if shutil.which("stdbuf") else []
        command = [*unbuffered, self._executable, *flags]
        variables = os.environ | {"HOME": self._home.name}
        with contextlib.closing(self._new_network()) as network, self._log.open("wb") as log:
            try:
                self._process = network.start(command, stdout=log, stderr=log, env=variables)
            except OSError as error:
                problem = f"{self._executable} cannot be started: {error.strerror}."
                raise SettingError("env.kwargs.executable", problem) from None
            deadline = time.monotonic() + self._settings.timeout
            while not (connection := network.connect()) and not self.has_ended():
                if time.monotonic() > deadline:
                    raise ServerSilentError(
                        f"has opened no port in {self._settings.timeout:g} s. The executable must "
                        "start it as its own child, and not through a service such as Docker"
                    )
                time.sleep(_POLL_SECONDS)
        return connection

    def _output(self) -> str:
        return self._log.read_text(errors="replace")


def _missing_driver(name: str) -> SettingError:
    if name == SCR_MODULE:
        problem = f"this TORCS has no driver {name}. Give the `torcs` of a build with SCR's patch."
        return SettingError("env.kwargs.executable", problem)
    return SettingError(
        "env.kwargs.opponents", f"this TORCS has no robot {name}. Its usual ones are bt and berniw."
    )
