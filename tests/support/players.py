"""Building and watching the stand-in Unity player."""

import json
import os
import re
from pathlib import Path

import psutil
from systems import write_program

from canter.core.settings import merge

PLAYER = Path(__file__).with_name("stand_in") / "player.py"


def build_player(folder, *arguments, name="Game"):
    """An executable that passes `arguments` on, and takes notes beside itself."""
    file = folder / f"{name}.x86_64"
    return write_program(file, PLAYER, *arguments, "--notes", notes_file(file).absolute())


def notes_file(player):
    """It has one name on all systems, though the player's own suffix differs."""
    return Path(re.sub(r"\.exe$", ".x86_64", str(player)) + ".notes")


def notes(player, key):
    file = notes_file(player)
    lines = file.read_text().splitlines() if file.exists() else []
    return [note for note in map(json.loads, lines) if key in note]


def assert_all_ended(player):
    started = notes(player, "pid")
    assert started
    assert not any(psutil.pid_exists(note["pid"]) for note in started)


def base_port():
    """The first of a few. They lie below those that the system hands out, apart for each worker."""
    return 21000 + 100 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])


def block(steps, kind="ppo", **sections):
    """A behaviour's, for a scene that is learned in seconds."""
    hyperparameters = {"batch_size": 64, "buffer_size": 512, "learning_rate": 0.005}
    if kind == "sac":
        hyperparameters |= {"buffer_size": 4000, "steps_per_update": 4, "init_entcoef": 0.05}
    usual = {"trainer_type": kind, "hyperparameters": hyperparameters, "max_steps": steps}
    usual |= {"network_settings": {"hidden_units": 32, "num_layers": 1}, "summary_freq": steps // 6}
    return merge(usual, sections)


def lesson(value, **criteria):
    end = {"behavior": "BigWallJump", "min_lesson_length": 50, **criteria}
    return {"name": str(value), "value": value} | ({"completion_criteria": end} if criteria else {})


HIGH = {"sampler_type": "uniform", "sampler_parameters": {"min_value": 5, "max_value": 8}}
LESSONS = [lesson(-5, threshold=0.8, require_reset=True), lesson(HIGH)]
STAND_IN_FILES = {
    "balance": {"behaviors": {"3DBall": block(24_000, network_settings={"normalize": True})}},
    "grid": {"behaviors": {"GridWorld": block(9000, hyperparameters={"learning_rate": 0.002})}},
    "recall": {
        "behaviors": {
            "Hallway": block(
                15_000, network_settings={"memory": {"memory_size": 32, "sequence_length": 8}}
            )
        }
    },
    "crowd": {"behaviors": {"Crowd": block(9000, hyperparameters={"learning_rate": 0.002})}},
    "walls": {
        "behaviors": {"SmallWallJump": block(3000, "sac"), "BigWallJump": block(9000)},
        "environment_parameters": {"big_wall_height": {"curriculum": LESSONS}},
    },
}
"""A trainer file for each scene."""
