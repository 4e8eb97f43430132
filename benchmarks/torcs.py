"""Laps on the real TORCS. Set TORCS to the `torcs` of a build with SCR's patch."""

import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from harness import measure, print_header, print_row, score, train

from canter.core.system.processes import kill_group
from canter.torcs.network import OwnNetwork
from canter.torcs.race import SCR_MODULE, race_file
from canter.torcs.settings import TorcsSettings

STEPS, EPISODES = 200_000, 12
ROBOTS = {"bt": 2, "berniw": 3}
"""The number of each robot's car1-trb1, which is the car that Canter drives."""


def laps(seeds: Sequence[int], out: Path) -> None:
    """Each learner with its defaults. The run's result then drives fresh episodes of one lap."""
    print_header("Learner", "Seed", "Laps finished", "Mean lap, s", "First lap at step")
    settings = {"env.kwargs.executable": os.environ["TORCS"], "steps": STEPS}
    for kind in ("ppo", "trpo"):
        for seed in seeds:
            _, rows = train("canter/Torcs-v0", out, settings | {"learner.kind": kind, "seed": seed})
            result = score(out, episodes=EPISODES)
            finished = f"{round(result['success_rate'] * EPISODES)} of {EPISODES}"
            first = next((f"{row['step']:,}" for row in rows if row.get("info/laps")), "none")
            seconds = result.get("info", {}).get("lap_time", float("nan"))
            print_row([kind, seed, finished, f"{seconds:.1f}", first])


def robots(seeds: Sequence[int], out: Path) -> None:
    """Each robot's first lap, alone, from the place on the grid that Canter's car has."""
    print_header("Robot", "Lap, s")
    out.mkdir()
    settings = TorcsSettings(executable=os.environ["TORCS"])
    for robot, car in ROBOTS.items():
        race = race_file(settings, car).replace(SCR_MODULE.encode(), robot.encode())
        (file := out / "race.xml").write_bytes(race)
        command = [os.environ["TORCS"], "-r", str(file), *settings.arguments]
        with closing(OwnNetwork()) as network:
            options = {"stdout": subprocess.PIPE, "env": os.environ | {"HOME": str(out)}}
            process = network.start(command, **options)
            output = process.stdout.read().decode()
            kill_group(process)
        print_row([robot, re.search(r"Sim Time: *([\d.]+)", output)[1]])


if __name__ == "__main__":
    measure(__doc__, laps, robots)
