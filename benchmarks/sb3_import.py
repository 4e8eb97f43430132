"""How far an imported model's actions and values are from SB3's own, case by case.

For SB3 1.x, put it and Gym on the peer's PYTHONPATH with --peer-path, and add --gym.
"""

import argparse
import logging
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import HERE, PEER_PYTHON

import canter

TOLERANCE = 1e-4


def batched(observations: tuple) -> object:
    if isinstance(observations[0], dict):
        return {key: np.array([x[key] for x in observations]) for key in observations[0]}
    return np.array(observations)


def compare(case: dict, run: Path) -> tuple[str | None, float, float]:
    """Return the source, and the largest error of any action and, relatively, of any value."""
    name, kwargs = case["env"] or (None, None)
    agent = canter.import_sb3(
        case["model"],
        run,
        normalizer=case["normalizer"],
        env=name and f"{HERE / 'sb3_tasks.py'}:{name}",
        settings=name and {"env.kwargs": kwargs},
        progress=False,
    )
    agent.export(run / "model.onnx")  # It raises an error if the model differs from the agent.
    agent, memory, errors = canter.load(run), None, []
    observations, _, actions, values = zip(*case["steps"], strict=True)
    for observation, mask, expected, _ in case["steps"]:
        action, memory = agent.act(observation, memory, mask=mask)
        errors.append(np.abs(action - expected.astype(float)).max())
    value_error = np.nan
    if name:
        found = canter.load_critic(run).values(batched(observations), np.array(actions))
        value_error = np.abs(found - values).max() / np.abs(values).max()
    return agent.provenance.imported_from, max(errors), value_error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zoo", type=Path, help="a copy of DLR-RM/rl-trained-agents to compare")
    parser.add_argument("--peer-path", help="a folder with another release of SB3")
    parser.add_argument("--gym", action="store_true", help="that release needs Gym")
    parser.add_argument("--models", type=Path, help="keep the peer's files here, or reuse them")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        models = arguments.models or Path(scratch, "models")
        if not models.exists():
            variables = {
                "PYTHONPATH": arguments.peer_path or "",
                "SB3_USES_GYM": "1" * arguments.gym,
            }
            command = [
                PEER_PYTHON,
                HERE / "peer_sb3_models.py",
                models,
                *filter(None, [arguments.zoo]),
            ]
            subprocess.run(command, env=os.environ | variables, check=True)
        errors = []
        for file in sorted(models.glob("*/case.pkl")):
            case = pickle.loads(file.read_bytes())
            try:
                source, action, value = compare(case, Path(scratch, file.parent.name))
            except canter.CanterError as error:
                source, action, value = str(error), np.inf, np.nan
            print(
                f"actions {action:.1e}  values {value:.1e}  {case['label']}  ({source})", flush=True
            )
            errors.append(action)
    print(f"{len(errors)} models; the largest error of an action is {max(errors):.1e}")
    sys.exit(int(max(errors) > TOLERANCE))


if __name__ == "__main__":
    main()
