"""Stores runs whose checkpoints have a special layout: several behaviours, devices or ranks.

`make release` writes them to `released/layouts/VERSION.zip`, never to be changed. This file uses
only the `canter` command, so with an earlier release's `src` on `PYTHONPATH` that release trains.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, chdir
from pathlib import Path

from players import base_port, block, build_player, lesson

import canter

TESTS = Path(__file__).parents[2]
LAYOUTS = TESTS / "released/layouts"
PPO = {"kind": "ppo", "rollout": 32, "batch": 32, "epochs": 2}
LESSONS = [{"value": 0, "until": {"progress": 0.3}}, {"value": {"uniform": [0, 1]}}]
COMMON = {
    "steps": 384,
    "learner": PPO,
    "network": {"hidden": [4], "attention": 4},
    "evaluation": {"every": 0},
    "checkpoint": {"every": 128, "keep": 2},
    "metrics": {"every": 128},
}
RUNS = {
    "behaviours": {
        "env": {"id": "games.py:Penalties", "count": 4},
        "curriculum": {"kind": "lessons", "parameters": {"level": LESSONS}},
    },
    "self_play": {
        "env": {"id": "games.py:Penalties", "count": 4},
        "self_play": {"snapshot_every": 100, "swap_every": 50, "team_every": 100},
    },
    "groups": {
        "env": {"id": "games.py:Relay", "count": 4, "agents": {"runner_*": {"group": "all"}}},
        "learner": PPO | {"kind": "poca"},
    },
    "devices": {
        "env": {"id": "Pendulum-v1", "count": 4, "workers": 0, "max_steps": 20},
        "learner": {"kind": "sac", "rollout": 8, "batch": 32, "warmup": 64},
        "replay": {"size": 256},
    },
    "ranks": {"env": {"id": "Pendulum-v1", "count": 4, "workers": 0, "max_steps": 20}},
}


def unity_arguments(steps):
    """Writes a trainer file with two behaviours and two lessons, and builds a player for it."""
    trainer = block(steps, network_settings={"hidden_units": 4}, keep_checkpoints=1)
    lessons = [lesson(-5, measure="progress", threshold=0.5), lesson(5)]
    content = {
        "behaviors": {"SmallWallJump": trainer, "BigWallJump": trainer},
        "environment_parameters": {"big_wall_height": {"curriculum": lessons}},
    }
    Path("trainer.yaml").write_text(json.dumps(content))
    player = build_player(Path(), "--scene=walls")
    return "unity", "trainer.yaml", f"--env={player}", f"--base-port={base_port()}", "--seed=0"


def run_canter(name, *arguments):
    """Runs the command on as many devices and ranks as the run `name` has, and returns stderr."""
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2" if name == "devices" else "1"}
    commands = [[sys.executable, "-m", "canter", *arguments]]
    if name == "ranks":
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        cluster = "--distributed", f"--coordinator={address}", "--size=2"
        commands = [[*commands[0], *cluster, f"--rank={rank}"] for rank in range(2)]
    with ExitStack() as stack:
        processes, options = [], {"env": os.environ | variables, "stderr": subprocess.PIPE}
        for command in commands:
            processes.append(stack.enter_context(subprocess.Popen(command, text=True, **options)))
            stack.callback(processes[-1].kill)
        errors = "".join(process.communicate(timeout=300)[1] for process in processes)
    assert not any(process.returncode for process in processes), errors
    return errors


def last_checkpoints(run):
    """The folder of each behaviour's newest checkpoint."""
    return [
        max(folder.glob("[0-9]*"), key=lambda step: int(step.name))
        for folder in sorted(Path(run).rglob("checkpoints"))
    ]


def store_runs():
    """Trains into the working folder. Each run's last checkpoint comes from a resume."""
    shutil.copy(TESTS / "support/games.py", ".")
    for name, settings in RUNS.items():
        Path("settings.yaml").write_text(json.dumps(COMMON | settings))
        run_canter(name, "train", "settings.yaml", "--out", name)
        for folder in last_checkpoints(name):
            shutil.rmtree(folder)
        run_canter(name, "resume", name)
    run_canter("unity", *unity_arguments(600))
    # No test reads these files, and some of them name this machine's folders.
    for pattern in ("settings.yaml", "Game.*", "*.log", "*.pyc", "events.out.*"):
        for file in Path().rglob(pattern):
            file.unlink()


if __name__ == "__main__":
    archive = LAYOUTS.resolve() / f"{canter.__version__}.zip"
    if archive.exists():
        sys.exit(f"{canter.__version__} is stored already. Raise the version in pyproject.toml.")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        store_runs()
        shutil.make_archive(str(archive.with_suffix("")), "zip")
