"""Finds and starts a built Unity player."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path, PureWindowsPath

from canter.core.errors import UsageError
from canter.core.system.processes import start_group
from canter.runs.files import writing
from canter.unity.settings import PLAYER_SUFFIXES, PlayerSettings


def find_player(path: Path, platform: str = sys.platform) -> Path:
    """The absolute path of the player's executable. Raises a `UsageError` if none can be run.

    `path` may have any platform's suffix, or no suffix. WSL runs players for Linux and for Windows,
    and takes the one for Windows if `path` names it or there is no other.
    """
    is_named = path.suffix.lower() in PLAYER_SUFFIXES
    stem = path.with_suffix("") if is_named else path
    candidates = _candidates(stem, platform)
    if platform == "linux" and _is_wsl():
        candidates = [*[path] * _is_for_windows(path), *candidates, *_candidates(stem, "win32")]
    if (found := next(filter(Path.is_file, candidates), None)) is None:
        problem = f"there is no Unity player at {candidates[0]}"
        if is_named and path.exists() and not candidates[0].is_relative_to(path):
            problem = f"{path} is a player for another system"
        raise UsageError(
            f"{problem}. Build one for this system, and give its path; or leave the path out to "
            "train in the Editor."
        )
    if not os.access(found, os.X_OK):
        raise UsageError(f"{found} is not executable. Allow it with: chmod +x {found}")
    return found.absolute()


def _candidates(stem: Path, platform: str) -> list[Path]:
    """Where the executable may be in a build for `platform`, the likeliest place first."""
    if platform == "darwin":
        inside = Path(f"{stem}.app/Contents/MacOS")
        return [inside / stem.name, *sorted(inside.glob("*")), stem]
    if platform == "win32":
        others = (x for x in stem.glob("*.exe") if not x.name.startswith("UnityCrashHandler"))
        return [Path(f"{stem}.exe"), stem / f"{stem.name}.exe", *sorted(others)]
    return [Path(f"{stem}.x86_64"), Path(f"{stem}.x86"), stem]


def _is_wsl() -> bool:
    # The kernel's name would not tell: Docker's containers have it too, and cannot run a .exe.
    return sys.platform == "linux" and shutil.which("wslpath") is not None


def _is_for_windows(player: Path) -> bool:
    return player.suffix.lower() == ".exe"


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
    if _is_for_windows(player) and _is_wsl():
        arguments = _with_windows_paths(arguments)
    try:
        return start_group([player, *arguments], stdout=output, stderr=output)
    except OSError as error:
        raise UsageError(
            f"{player} cannot be started: {error.strerror}. Was it built for this system?"
        ) from None


def _with_windows_paths(arguments: list[str]) -> list[str]:
    """Rewrite the log file's path in WSL as the path under which Windows knows that file."""
    rewritten = list(arguments)
    for number, (flag, value) in enumerate(itertools.pairwise(arguments), 1):
        if flag.lower() == "-logfile" and value.startswith("/"):
            with writing(folder := Path(value).parent):
                folder.mkdir(parents=True, exist_ok=True)  # `wslpath` needs a path that exists.
                known_as = subprocess.check_output(["wslpath", "-w", folder], encoding="utf-8")
            rewritten[number] = str(PureWindowsPath(known_as.rstrip("\n"), Path(value).name))
    return rewritten
