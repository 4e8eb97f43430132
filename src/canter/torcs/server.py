"""Launches TORCS for one environment, with its own port and home folder."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import filelock
import platformdirs

from canter.core.errors import EnvError, SettingError
from canter.core.system.processes import kill_group, start_group
from canter.torcs.race import race_file
from canter.torcs.settings import DRIVERS, TorcsSettings

_LOCKSTEP_MICROSECONDS = 2 * 10**9
"""How long TORCS waits for an action. That must outlast any learner update, and fit in 31 bits."""
_EXIT_SECONDS, _LAST_BYTES = 1.0, 2000


def find_executable(name: str) -> str:
    """The absolute path of the TORCS program `name`, which may be on the PATH."""
    if found := shutil.which(Path(name).expanduser() if name.startswith("~") else name):
        return str(Path(found).absolute())
    problem = "is not executable" if Path(name).is_file() else "was not found"
    raise SettingError(
        "env.kwargs.executable", f"{name} {problem}. Give the `torcs` of a build with SCR's patch."
    )


class TorcsServer:
    """Runs a TORCS process for each race. It holds one SCR driver's port until it is closed."""

    def __init__(self, executable: str, settings: TorcsSettings) -> None:
        self._executable, self._settings = executable, settings
        self._driver, self._lock = _claim_driver(settings.port)
        self.port = settings.port + self._driver
        self._home = tempfile.TemporaryDirectory(prefix="canter-torcs-", ignore_cleanup_errors=True)
        self._race, self._log = (Path(self._home.name, name) for name in ("race.xml", "output"))
        self._race.write_bytes(race_file(settings, self._driver))
        self._process: subprocess.Popen[bytes] | None = None

    def launch(self) -> None:
        """Start a race in a new process, since TORCS without a display crashes on a restart."""
        self.end()
        is_free = _is_free(self.port)
        flags = "-r", str(self._race), "-t", str(_LOCKSTEP_MICROSECONDS), *self._settings.arguments
        with self._log.open("wb") as log:
            self._process = start_group(
                [self._executable, *flags],
                tethered=True,
                stdout=log,
                stderr=log,
                env=os.environ | {"HOME": self._home.name},
            )
        if not is_free:  # No client may connect: the port could belong to someone else's race.
            raise self.failure("finds its port in use by another program")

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
        said = self._log.read_bytes()[-_LAST_BYTES:].decode(errors="replace").strip()
        said = f"Its output ends:\n{said}" if said else "It printed nothing."
        return EnvError(
            f"TORCS on port {self.port} {problem}. It must be a build with SCR's patch. {said}"
        )

    def end(self) -> None:
        """Kill the current race's process, and wait briefly for its port to be free."""
        if process := self._process:
            self._process, was_running = None, not self.has_ended()
            kill_group(process)
            # `torcs` is a script. Its child cannot be waited for, and frees the port a bit later.
            deadline = time.monotonic() + _EXIT_SECONDS
            while was_running and not _is_free(self.port) and time.monotonic() < deadline:
                time.sleep(0.001)

    def close(self) -> None:
        self.end()
        self._home.cleanup()
        self._lock.release()


def _claim_driver(first_port: int) -> tuple[int, filelock.BaseFileLock]:
    """Lock the first available SCR driver, and return its number and the lock.

    A port is unbound between two races, so only the lock tells other environments that it is taken.
    """
    folder = platformdirs.user_cache_path("canter", ensure_exists=True)
    for needs_free_port, driver in itertools.product((True, False), range(DRIVERS)):
        file = folder / f"torcs-{first_port + driver}.lock"
        lock = filelock.FileLock(file, blocking=False, thread_local=False)
        with contextlib.suppress(filelock.Timeout):
            lock.acquire()
            if not needs_free_port or _is_free(first_port + driver):
                return driver, lock
            lock.release()
    raise EnvError(
        f"all {DRIVERS} of SCR's ports, from {first_port} on, are taken by other environments on "
        "this machine. Lower env.count, or wait for the other run."
    )


def _is_free(port: int) -> bool:
    """Whether the UDP port `port` can be bound.

    Hold the port's lock first, since the probe could keep a starting server from binding it.
    """
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
