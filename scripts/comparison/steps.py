"""The steps that a kind of run is made of. Each step uses only Canter's documented interface.

A step works in the current folder. Canter is imported only when a step runs, in a process whose
`PYTHONPATH` names the source tree under test.
"""

import json
import runpy
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

ROOT = Path(__file__).resolve().parents[2]
TEST_SUPPORT = ROOT / "tests/support"
"""The folder that holds the tests' environments and the stand-in Unity player."""

ENVIRONMENT_FILES = (
    TEST_SUPPORT / "tasks.py",
    TEST_SUPPORT / "jax_tasks.py",
    TEST_SUPPORT / "goal_tasks.py",
    TEST_SUPPORT / "games.py",
    ROOT / "examples/sacrifice.py",
)
"""Copied beside the runs, so that `config.yaml` names the same path wherever the originals are."""
PLAYER = TEST_SUPPORT / "stand_in/player.py"
SECONDS_FOR_RANKS = 300


class Step(Protocol):
    def run(self) -> None: ...


@dataclass(frozen=True)
class Train:
    """Calls `canter.train`. A callback stops the run at the first report from `stop_at` on."""

    settings: dict[str, Any]
    out: str = "run"
    stop_at: int | None = None

    def run(self) -> None:
        import canter

        callback = (lambda report: report.step < self.stop_at) if self.stop_at else None
        canter.train(settings_file(self.settings), out=self.out, callback=callback)


@dataclass(frozen=True)
class Resume:
    """Calls `canter.resume`."""

    folder: str = "run"

    def run(self) -> None:
        import canter

        canter.resume(self.folder)


@dataclass(frozen=True)
class Command:
    """Runs a `canter` command in this process. A file with `settings` is the last argument."""

    line: str
    settings: dict[str, Any] | None = None

    @property
    def arguments(self) -> list[str]:
        return self.line.split() + ([settings_file(self.settings)] if self.settings else [])

    def run(self) -> None:
        run_command(self.arguments)


class OnTwoRanks(Command):
    """Runs a `canter` command as two ranks, each in a new process, which meet on loopback."""

    def run(self) -> None:
        command = [sys.executable, "-m", "canter", *self.arguments, "--distributed", "--size=2"]
        command.append(f"--coordinator=127.0.0.1:{free_port()}")
        with ExitStack() as stack:
            ranks = []
            for rank in range(2):
                ranks.append(stack.enter_context(subprocess.Popen([*command, f"--rank={rank}"])))
                stack.callback(ranks[-1].kill)
            codes = [rank.wait(SECONDS_FOR_RANKS) for rank in ranks]
        if any(codes):
            raise RuntimeError(f"The ranks ended with the exit codes {codes}.")


@dataclass(frozen=True)
class Unity:
    """Runs `canter unity` with a trainer file, on one scene of the stand-in player."""

    scene: str
    trainer_file: dict[str, Any]
    flags: str = ""

    def run(self) -> None:
        # The player imports Canter's protocol messages, and takes them from its own source tree.
        player = ["env", f"PYTHONPATH={ROOT / 'src'}", sys.executable, str(PLAYER)]
        game = Path("Game.x86_64")
        game.write_text(f'#!/bin/sh\nexec {shlex.join(player)} --scene={self.scene} "$@"\n')
        game.chmod(0o755)
        flags = [f"--env={game}", f"--base-port={free_port()}", "--seed=0", *self.flags.split()]
        run_command(["unity", settings_file(self.trainer_file), *flags])


def run_command(arguments: list[str]) -> None:
    """Does what `python -m canter` does, without the cost of a new process."""
    sys.argv = ["canter", *arguments]
    try:
        runpy.run_module("canter", run_name="__main__")
    except SystemExit as ended:
        if ended.code:
            raise RuntimeError(f"{shlex.join(sys.argv)} ended with {ended.code}.") from None


def settings_file(settings: dict[str, Any]) -> str:
    """Writes the settings into the current folder, and returns the file's name."""
    file = Path("given.yaml")
    file.write_text(json.dumps(settings))
    return file.name


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
