"""What a release promises. `make release` stores it in `released/VERSION`, never to be changed.

There, `interface.json` has its names, `runs.zip` a small run of each stored part, and `program.py`
a user's program, which `make release` does not write.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from helpers import tiny, write_settings
from players import base_port, block, build_player

import canter
from canter.core.settings import merge
from release.interface import interface

TESTS = Path(__file__).parents[2]
RELEASED = TESTS / "released"
NARROW = {"hidden": [4]}
GOAL_AND_ENTITIES = {"attention": 4, "hypernetwork": 2, "inputs": {"goal": {"goal": True}}}
LESSONS = [{"value": 0, "until": {"progress": 0.3}}, {"value": {"uniform": [0, 1]}}]
DATA = {
    "observation": ["x", "y", "speed"],
    "action": "torque",
    "reward": "reward",
    "episode": "day",
}
RUNS = {
    "senses": tiny(
        env={"id": "senses.py:Senses", "frame_stack": 2, "max_entities": 2},
        network={"memory": 4, "sequence": 4, "layer_norm": True, **GOAL_AND_ENTITIES},
        curriculum={"kind": "lessons", "parameters": {"level": LESSONS}},
        evaluation={"every": 128},
    ),
    "trpo": tiny(
        "trpo",
        env={"id": "canter/Maze-v0", "max_steps": 20},
        curriculum={"kind": "reverse", "starts": 4, "old_starts": 2, "walks": 8},
    ),
    "sac": tiny(
        "sac", env={"id": "canter/Point-v0"}, hindsight={"strategy": "model", "model": NARROW}
    ),
    "td3": tiny("td3", env={"id": "canter/MultiGoal-v0"}, rewards={"curiosity": NARROW}),
    "ddpg": tiny("ddpg", env={"id": "canter/MultiGoal-v0"}, rewards={"rnd": NARROW}),
    "dqn": tiny("dqn", env={"id": "FrozenLake-v1"}, replay={"n_step": 3, "priority": "td"}),
    "gail": tiny(
        env={"id": "FrozenLake-v1"},
        rewards={"gail": {"demos": "shown", "bottleneck": 2, **NARROW}},
        cloning={"demos": "shown"},
    ),
    "bc": tiny("bc", env={"id": "FrozenLake-v1"}, cloning={"demos": "shown"}),
    "pqn": tiny("pqn", env={"id": "FrozenLake-v1"}),
    "residual": tiny("sac", env={"id": "Pendulum-v1", "max_steps": 20}, network={"residual": True}),
    "iql": tiny("iql", cloning={"demos": "log.csv"}, data=DATA, evaluation={"every": 256}),
    "online": tiny("sac", env={"id": "Pendulum-v1", "max_steps": 20}, warm_start="runs/iql"),
    "words": tiny(
        "iql",
        cloning={"demos": "log.csv"},
        data=DATA | {"observation": ["x", "mode"], "action": ["torque", "gear"]},
    ),
    "softq": tiny("softq", env={"id": "canter/MultiGoal-v0"}),
    "self_play": tiny(
        env={"id": "pettingzoo:classic/tictactoe-v3"}, self_play={"snapshot_every": 100}
    ),
    "poca": tiny("poca", env={"id": "sacrifice.py:Sacrifice", "agents": {"*": {"group": "all"}}}),
}
"""Between them, they have every learner, reward and curriculum, and each kind of observation."""

SENSES = """import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence


class Senses(gymnasium.Env):
    def __init__(self):
        image, vector = Box(0, 255, (20, 20, 1), np.uint8), Box(-1, 1, (2,))
        self.observation_space = Dict(image=image, goal=vector, near=Sequence(vector, stack=True))
        self.action_space = Dict(move=vector, pick=Discrete(3))

    def reset(self, seed=None, options=None):
        self.left = 5
        return self.step(None)[::4]

    def step(self, action):
        self.left -= 1
        goal = np.full(2, self.left / 4, "f")
        seen = {"image": np.full((20, 20, 1), self.left, "u1"), "goal": goal, "near": goal[None]}
        return seen, 1.0, not self.left, False, {"action_mask": np.array([True, False, True])}
"""


def probe(agent):
    """What it does, and then remembers, on seeing 0.5 or 1 everywhere."""
    space = agent.behaviour.observation
    seen = {}
    for name, leaf in space.leaves.items():
        shape = (1, leaf.shape[1] - 1) if leaf.ragged else leaf.shape
        seen[name] = np.full(shape, 0.5 if leaf.is_real else 1, leaf.dtype)
    mask = np.ones(agent.behaviour.mask_size, bool) if agent.behaviour.mask_size else None
    action, memory = agent.act(space.join(seen), mask=mask)
    parts = [*agent.behaviour.action.split(action).values(), [] if memory is None else memory]
    values = [x for part in parts for x in np.ravel(part)]
    return [float(sum(x.encode()) if isinstance(x, str) else x) for x in values]  # A word's bytes.


def write_log(file):
    """A table of random numbers and words, whose numbers fit Pendulum-v1."""
    lines = ["day,x,y,speed,torque,reward,mode,gear"]
    for row, numbers in enumerate(np.random.default_rng(0).uniform(-1, 1, (60, 5))):
        words = ("eco", "boost")[row % 2], ("low", "high")[row % 3 == 0]
        lines.append(",".join([str(row // 6), *(f"{x:.4f}" for x in numbers), *words]))
    file.write_text("\n".join(lines) + "\n")


def command(*words):
    subprocess.run([sys.executable, "-m", "canter", *map(str, words)], check=True)


def store_runs():
    """Into the working folder."""
    shutil.copy(TESTS.parent / "examples/sacrifice.py", ".")
    Path("senses.py").write_text(SENSES)
    write_log(Path("log.csv"))
    small = {"steps": 256, "network": NARROW, "checkpoint": {"keep": 1}}
    for name, settings in RUNS.items():
        file = write_settings(Path("settings.yaml"), merge(settings, small))
        canter.train(file, out=f"runs/{name}")
        if name == "dqn":
            command("record", "runs/dqn", "--out", "shown", "--sample")
    file = write_settings(Path("settings.yaml"), merge(RUNS["softq"], small))
    command("train", file, "--seeds", 2, "--out", "runs/seeds")
    canter.compose(["runs/seeds/seed-0", "runs/seeds/seed-1"], "runs/composed", updates=10)
    trainer = block(600, network_settings={"hidden_units": 4}, keep_checkpoints=1)
    file = write_settings(Path("trainer.yaml"), {"behaviors": {"3DBall": trainer}})
    player = build_player(Path())
    command("unity", file, "--env", player, "--base-port", base_port(), "--seed=0")
    agents = sorted(x for x in Path().rglob("*.safetensors") if x.stem in ("agent", "best"))
    acts = {file.as_posix(): probe(canter.load(file)) for file in agents}
    Path("actions.json").write_text(json.dumps(acts))
    for file in (*Path().glob(f"{player}*"), *Path().rglob("*.log"), *Path().rglob("*.pyc")):
        file.unlink()  # They name this machine's folders.


if __name__ == "__main__":
    folder = RELEASED / canter.__version__
    if (folder / "runs.zip").exists():
        sys.exit(f"{canter.__version__} is stored already. Raise the version in pyproject.toml.")
    folder.mkdir(exist_ok=True)
    (folder / "interface.json").write_text(json.dumps(interface(), indent=1) + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        store_runs()
        shutil.make_archive(str(folder / "runs"), "zip")
        os.chdir(folder)  # Windows cannot remove the working folder.
