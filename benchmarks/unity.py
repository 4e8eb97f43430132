"""`canter unity` beside `mlagents-learn`, on the tests' stand-in player. It needs Linux.

Set MLAGENTS_LEARN to that program. It listens on every interface, so both trainers run in a network
namespace that has only loopback.
"""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from harness import CANTER, HERE, Finished, print_header, print_row, run, steady_rate, train

from canter.envs.factory import EnvFactory
from canter.envs.multiagent.opening import open_scene
from canter.envs.settings import EnvSettings
from canter.mlagents.config import Config
from canter.mlagents.flags import parse_flags
from canter.runs.yaml_files import format_yaml

sys.path.append(str(HERE.parent / "tests/support"))
from players import STAND_IN_FILES, build_player

LOOPBACK_UP = (
    "import fcntl, os, socket, struct, sys;"
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41));"
    "os.execvp(sys.argv[1], sys.argv[1:])"
)
ISOLATED = ["unshare", "--map-root-user", "--net", sys.executable, "-c", LOOPBACK_UP]
DEMO_SPACES = {
    "Pyramid": {"sensors": [[56], [56], [56], [4]], "actions": [0, [5]]},
    "Hallway": {"sensors": [[105], [3]], "actions": [0, [5]]},
    "Push": {"sensors": [[105], [105]], "actions": [0, [7]]},
}


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.seeds, self.data, self.folder = options.seeds, options.data, folder
        self.trainers = {
            "canter": [*CANTER, "unity"],
            "mlagents": [os.environ.get("MLAGENTS_LEARN")],
        }

    def speed(self) -> None:
        """The whole process. The score is the mean reward in its last summary."""
        print_header("File", "Seed", "Seconds", "Score", "mlagents-learn", "Score", "Lead")
        self._race(self.data / "config/ppo/3DBall.yaml", 180_000, build_player(self.folder))

    def replay(self) -> None:
        print_header("File", "Seed", "Seconds", "Score", "mlagents-learn", "Score", "Lead")
        self._race(self.data / "config/sac/3DBall.yaml", 96_000, build_player(self.folder))

    def camera(self) -> None:
        """On noise with the 84x84 camera, the actions and the 8 agents of Unity's Visual3DBall."""
        print_header("File", "Seed", "Seconds", "Score", "mlagents-learn", "Score", "Lead")
        like = {"sensors": [[84, 84, 3]], "actions": [2, []], "length": 200}
        scene = "--scene=anything", "--names=Visual3DBall", "--agents=8"
        player = build_player(self.folder, *scene, "--like", json.dumps(like))
        self._race(self.data / "config/ppo/Visual3DBall.yaml", 20_480, player)

    def teams(self) -> None:
        """POCA with self-play, on noise with the spaces and the 32 agents of Unity's SoccerTwos."""
        print_header("File", "Seed", "Seconds", "Score", "mlagents-learn", "Score", "Lead")
        like = {"sensors": [[264], [72]], "actions": [0, [3, 3, 3]], "teams": 2, "pairs": True}
        scene = "--scene=anything", "--names=SoccerTwos", "--agents=16"
        player = build_player(self.folder, *scene, "--like", json.dumps(like | {"length": 200}))
        self._race(self.data / "config/poca/SoccerTwos.yaml", 70_000, player)

    def ceiling(self) -> None:
        """The player against a trainer that reads its messages and answers with zeros."""
        settings = EnvSettings(id=f"unity:{build_player(self.folder)}", count=1)
        with closing(open_scene(EnvFactory(settings), 0)) as scene:
            tick, steps, began = scene.receive(), 0, time.perf_counter()
            while steps < 100_000:
                asking = int((~tick.entries["3DBall"]["done"]).sum())
                scene.answer({"3DBall": np.zeros((asking, 2))})
                tick, steps = scene.receive(), steps + asking
            print(f"Ceiling: {steps / (time.perf_counter() - began):,.0f} steps a second.\n")

    def crowds(self) -> None:
        print_header("Agents", "Microseconds a decision, with the player's own")
        for agents in (10, 100, 1000):
            player = build_player(self.folder, "--agents", agents)
            settings = {"steps": 120_000, "learner": {"rollout": 12_000, "epochs": 3}}
            rate = steady_rate(train(player, self.folder / "run", settings)[1], 48_000)
            print_row([f"{agents:,}", f"{1e6 / rate:.0f}"])
        print_header("Steps, with new ids in every episode", "Peak MB")
        like = json.dumps({"sensors": [[8]], "actions": [2, []], "episodes": 1})
        player = build_player(self.folder, "--scene=anything", "--agents=100", "--like", like)
        for steps in (100_000, 100_000, 1_000_000):  # The first fills the compile cache.
            finished, _ = train(player, self.folder / "run", {"steps": steps, "learner.epochs": 1})
            print_row([f"{steps:,}", f"{finished.peak_bytes / 1e6:.0f}"])

    def proof(self) -> None:
        """Both trainers learn each of the stand-in's scenes from the same file."""
        print_header("Scene", "Behaviour", "Canter: first, last summary", "mlagents-learn")
        for scene, content in STAND_IN_FILES.items():
            (file := self.folder / "file.yaml").write_text(format_yaml(content))
            player = build_player(self.folder, "--scene", scene)
            both = [rewards(self._train(x, file, player, self.seeds[0])) for x in self.trainers]
            for name in both[0]:
                print_row([scene, name, *(f"{x[name][0]:.2f}, {x[name][-1]:.2f}" for x in both)])

    def files(self) -> None:
        """Each behaviour of each stock file, for just enough steps to update."""
        print_header("File", "Behaviours", "Fewest gradient steps")
        for file in sorted(self.data.glob("config*/**/*.yaml")):
            content = Config.read(parse_flags([str(file)])).file.model_dump(
                exclude_none=True, mode="json"
            )
            blocks = content["behaviors"] or {"Unnamed": content["default_settings"]}
            updates = [self._update_once(content, name, blocks) for name in blocks]
            print_row([file.relative_to(self.data), len(updates), min(updates)])

    def _update_once(self, content: dict[str, Any], name: str, blocks: dict[str, Any]) -> int:
        block, like = blocks[name], {"sensors": [[8]], "actions": [2, [3]]}
        own, network = block["hyperparameters"], block["network_settings"]
        block["max_steps"] = own.get("buffer_init_steps", 0) + 2 * own["batch_size"] + 200
        if network["vis_encode_type"] != "simple" or "Visual" in name or "Grid" in name:
            like["sensors"] = [[36, 36, 3]]
        for reader in filter(
            None, (block["reward_signals"].get("gail"), block.get("behavioral_cloning"))
        ):
            # The files name Unity's own project. A recording that is not here gets PushBlock's.
            kind = next((x for x in DEMO_SPACES if x in reader["demo_path"]), "Push")
            reader["demo_path"] = str(next(self.data.glob(f"demos/Expert{kind}*.demo")))
            like = dict(DEMO_SPACES[kind])
        like |= {"teams": 1 + ("self_play" in block), "pairs": block["trainer_type"] == "poca"}
        file = self.folder / "file.yaml"
        file.write_text(format_yaml(content | {"behaviors": blocks}))
        arguments = "--scene=anything", "--agents=4", "--names", name, "--like", json.dumps(like)
        self._train("canter", file, build_player(self.folder, *arguments), 0)
        rows = (self.folder / "canter" / name / "metrics.jsonl").read_text().splitlines()
        return json.loads(rows[-1])["updates"]

    def _race(self, stock: Path, steps: int, player: Path) -> None:
        file = self.folder / "file.yaml"
        file.write_text(re.sub(r"max_steps: \S+", f"max_steps: {steps}", stock.read_text()))
        for seed in self.seeds:
            both = [self._train(trainer, file, player, seed) for trainer in self.trainers]
            scores = (statistics.fmean(x[-1] for x in rewards(each).values()) for each in both)
            cells = [
                x for each, score in zip(both, scores, strict=True) for x in (each.seconds, score)
            ]
            lead = both[1].seconds / both[0].seconds
            print_row(
                [f"{stock.parent.name}/{stock.name}", seed, *(f"{x:.1f}" for x in (*cells, lead))]
            )

    def _train(self, trainer: str, file: Path, player: Path, seed: int) -> Finished:
        if None in self.trainers[trainer]:
            raise SystemExit("Set MLAGENTS_LEARN to the path of mlagents-learn 1.1.0.")
        flags = "--env", player, "--results-dir", self.folder, "--run-id", trainer, "--seed", seed
        return run([*ISOLATED, *self.trainers[trainer], file, *flags, "--force"])


def rewards(finished: Finished) -> dict[str, list[float]]:
    """By behaviour, from its summaries."""
    found: dict[str, list[float]] = {}
    for name, reward in re.findall(r"\] (\S+)\. Step.*Mean Reward: (-?\d+\.\d+)", finished.output):
        found.setdefault(name, []).append(float(reward))
    return found


if __name__ == "__main__":
    parts = ["speed", "replay", "camera", "teams", "ceiling", "crowds", "proof", "files"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, metavar="|".join(parts))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="tune on others")
    parser.add_argument("--data", type=Path, help="a folder with ML-Agents' config/ and demos/")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            getattr(Bench(options, Path(folder)), part)()
