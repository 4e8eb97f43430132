"""Finds and starts a built Unity player."""

import os
import subprocess
import sys
from pathlib import Path

from canter.core.errors import UsageError
from canter.core.system.processes import start_group
from canter.unity.settings import PLAYER_SUFFIXES, PlayerSettings


def find_player(path: Path, platform: str = sys.platform) -> Path:
    """The absolute path of the player's executable. Raises a `UsageError` if none can be run.

    `path` may have any platform's suffix, or no suffix.
    """
    stem = path.with_suffix("") if path.suffix in PLAYER_SUFFIXES else path
    if platform == "darwin":
        inside = Path(f"{stem}.app/Contents/MacOS")
        candidates = [inside / stem.name, *sorted(inside.glob("*")), stem]
    elif platform == "win32":
        others = (x for x in stem.glob("*.exe") if not x.name.startswith("UnityCrashHandler"))
        candidates = [Path(f"{stem}.exe"), *sorted(others)]
    else:
        candidates = [Path(f"{stem}.x86_64"), Path(f"{stem}.x86"), stem]
    if (found := next(filter(Path.is_file, candidates), None)) is None:
        raise UsageError(
            f"there is no Unity player at {candidates[0]}. Build one for this system, and give "
            "its path; or leave the path out to train in the Editor."
        )
    if not os.access(found, os.X_OK):
        raise UsageError(f"{found} is not executable. Allow it with: chmod +x {found}")
    return found.absolute()


def log_file(settings: PlayerSettings, number: int) -> Path | None:
    """The log file for player `number`, or None if `logs` is unset or `args` name a log file."""
    if not settings.logs or "-logfile" in map(str.lower, settings.args):
        return None
    return Path(settings.logs, f"Player-{number}.log").absolute()


def arguments(settings: PlayerSettings, number: int) -> list[str]:
    """The command-line arguments for player `number`."""
    renders = settings.graphics == "all" or (settings.graphics == "first" and number == 0)
    log = log_file(settings, number)
    return [
        *([] if renders else ["-nographics", "-batchmode"]),
        *("--mlagents-port", str(settings.port + number)),
        *(["-logFile", str(log)] if log else []),
        *settings.args,
    ]


def launch(player: Path, arguments: list[str], *, shows_output: bool) -> subprocess.Popen[bytes]:
    """Start the player's process. Its output is discarded unless `shows_output` is true."""
    output = None if shows_output else subprocess.DEVNULL
    try:
        return start_group([player, *arguments], stdout=output, stderr=output)
    except OSError as error:
        raise UsageError(
            f"{player} cannot be started: {error.strerror}. Was it built for this system?"
        ) from None
