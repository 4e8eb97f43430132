"""Exported policies: whether they score as their agents do, and what one decision costs."""

import argparse
import statistics
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import onnxruntime
from harness import CANTER, HERE, PEER_PYTHON, print_header, print_row, run, score, train

import canter

AGENTS = {
    "Hopper-v5": {"steps": 1_000_000},
    "Taxi-v4": {"steps": 300_000, "network.memory": 32},
}
EPISODES, CALLS = 50, 2000


def played(model: Path, name: str) -> list[float]:
    """Each episode's return, with nothing of Canter's."""
    session, env, returns = onnxruntime.InferenceSession(model), gymnasium.make(name), []
    inputs = {each.name: each for each in session.get_inputs()}
    dtype = np.int64 if "int64" in inputs["observation"].type else np.float32
    for seed in range(EPISODES):
        (observation, info), flags = env.reset(seed=seed), [False]
        memory = [np.zeros((1, inputs["memory"].shape[1]), "f")] if "memory" in inputs else []
        returns.append(0.0)
        while not any(flags):
            masks = [np.float32([info["action_mask"]])] if "action_mask" in inputs else []
            given = [np.array([observation], dtype), *masks, *memory]
            action, *memory = session.run(None, dict(zip(inputs, given, strict=True)))
            observation, reward, *flags, info = env.step(action[0])
            returns[-1] += reward
    return returns


def scores(folder: Path) -> None:
    print_header("Agent", "`canter eval`", "ONNX Runtime", "Largest gap in one episode", "Export")
    for name, settings in AGENTS.items():
        if not (folder / name).exists():
            train(name, folder / name, settings)
        said = run([*CANTER, "export", folder / name, "--out", folder / "model.onnx"]).output
        ours = score(folder / name, episodes=EPISODES)["returns"]
        theirs = played(folder / "model.onnx", name)
        gap = np.abs(np.subtract(ours, theirs)).max()
        print_row(
            [
                name,
                f"{np.mean(ours):,.2f}",
                f"{np.mean(theirs):,.2f}",
                f"{gap:.3g}",
                said.partition(": ")[2].strip(),
            ]
        )


def microseconds(decide: Callable[[], Any]) -> float:
    return 1e6 * min(timeit.repeat(decide, number=CALLS, repeat=3)) / CALLS


def latency(folder: Path) -> None:
    """PPO's 64x64 policy, on one observation."""
    print_header("Microseconds", "ONNX Runtime", "`Agent.act`", "SB3's `predict`")
    for name in ("CartPole-v1", "Hopper-v5"):
        agent = canter.train(name, steps=1, settings={"evaluation.every": 0}, progress=False)
        agent.export(folder / "model.onnx")
        session = onnxruntime.InferenceSession(folder / "model.onnx")
        seen, _ = gymnasium.make(name).reset(seed=0)
        rounds = [
            (
                microseconds(lambda: session.run(None, {"observation": np.float32([seen])})),  # noqa: B023
                microseconds(lambda: agent.act(seen)),  # noqa: B023
                min(
                    run([PEER_PYTHON, HERE / "peer_predict.py", name, n]).result["microseconds"]
                    for n in (1, 2)
                ),
            )
            for _ in range(3)
        ]
        print_row([name, *(f"{statistics.median(x):.0f}" for x in zip(*rounds, strict=True))])


if __name__ == "__main__":
    parts = {"scores": scores, "latency": latency}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--keep", type=Path, help="a folder in which agents outlast this program")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](options.keep or Path(scratch))
