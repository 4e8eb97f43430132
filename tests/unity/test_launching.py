"""A player that was built for Windows, started from WSL and refused by plain Linux."""

import json
import os
import sys

import pytest
from systems import write_program

import canter
from canter.unity import launching
from canter.unity.settings import PlayerSettings

only_on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it imitates WSL, a Linux")


@pytest.fixture
def wsl(tmp_path, monkeypatch):
    """A stand-in for `wslpath -w`, which takes only paths that exist."""
    (script := tmp_path / "translate.py").write_text(r"""
import os, sys
assert sys.argv[1] == "-w" and os.path.exists(sys.argv[2])
print("W:" + sys.argv[2].replace("/", "\\"))
""")
    write_program(tmp_path / "wslpath", script)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


def test_a_player_for_another_system_is_named_as_such(tmp_path):
    (tmp_path / "Game.x86_64").touch()
    with pytest.raises(canter.UsageError, match=r"Game\.x86_64 is a player for another system"):
        launching.find_player(tmp_path / "Game.x86_64", "win32")


@only_on_linux
def test_wsl_takes_the_player_that_is_named_or_else_prefers_its_own(wsl, tmp_path):
    (windows := tmp_path / "Game.exe").touch(0o755)
    assert launching.find_player(tmp_path / "Game") == windows
    (linux := tmp_path / "Game.x86_64").touch(0o755)
    assert launching.find_player(tmp_path / "Game") == linux
    assert launching.find_player(windows) == windows


@only_on_linux
@pytest.mark.parametrize("name", ["Game.exe", "Game.x86_64"])
def test_wsl_gives_each_player_a_log_path_that_it_understands(name, wsl, tmp_path):
    told, log = tmp_path / "told.json", str(tmp_path / "日志/Player-0.log")
    (script := tmp_path / "game.py").write_text(
        "import json, pathlib, sys; pathlib.Path(sys.argv[1]).write_text(json.dumps(sys.argv[2:]))"
    )
    arguments = launching.arguments(PlayerSettings(logs=str(tmp_path / "日志"), args=["/x"]), 0)
    player = write_program(tmp_path / name, script, told)
    assert launching.launch(player, arguments, shows_output=True).wait() == 0
    expected = "W:" + log.replace("/", "\\") if name == "Game.exe" else log
    assert json.loads(told.read_text())[-3:] == ["-logFile", expected, "/x"]
