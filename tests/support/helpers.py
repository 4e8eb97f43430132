"""Settings that many tests share, so that they share compilations too, and ways to read runs."""

import dataclasses
import json
import os
import shutil
import warnings
from contextlib import closing
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import canter
from canter.agent.file import Provenance
from canter.collect.acting_policy import ActingPolicy
from canter.collect.base import Request
from canter.collect.host import HostCollector
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.core.settings import merge
from canter.core.tensors import from_tensors, to_tensors
from canter.envs.describe import describe
from canter.envs.factory import EnvFactory
from canter.envs.opening import open_envs
from canter.envs.settings import EnvSettings
from canter.learners.kinds import is_offline, keeps_replay
from canter.networks.policy import Policy
from canter.networks.settings import NetworkSettings
from canter.training.pipeline import Pipeline

TASKS = Path(__file__).with_name("tasks.py")
JAX_TASKS = Path(__file__).with_name("jax_tasks.py")
GOAL_TASKS = Path(__file__).with_name("goal_tasks.py")
DEMO_TASKS = Path(__file__).with_name("demo_tasks.py")
GAMES = Path(__file__).with_name("games.py")
NIM, PENALTIES = f"{GAMES}:Nim", f"{GAMES}:Penalties"
SACRIFICE = f"{Path(__file__).parents[2] / 'examples/sacrifice.py'}:Sacrifice"
WALK = f"{TASKS}:Walk"
RIDDLE = f"{TASKS.with_name('riddle.py')}:Riddle"

_COMMON = {
    "env": {"count": 4, "workers": 0},
    "network": {"hidden": [32]},
    "evaluation": {"every": 0, "episodes": 4},
    "metrics": {"every": 128},
}
_ON_POLICY = {"learner": {"rollout": 32, "batch": 64, "epochs": 4, "learning_rate": 0.01}}
_CLONING = {"learner": {"rollout": 16, "batch": 64, "learning_rate": 0.01}}
_REPLAY = {
    "learner": {"rollout": 8, "batch": 64, "warmup": 64, "learning_rate": 0.005},
    "replay": {"size": 600},
}


def tiny(kind="ppo", **sections):
    sizes = _CLONING if is_offline(kind) else _REPLAY if keeps_replay(kind) else _ON_POLICY
    return merge(_COMMON, sizes, {"learner": {"kind": kind}}, sections)


def shared(path):
    """A file or folder of other people's data, which is kept beside the repository."""
    found = Path(__file__).parents[3] / "shared/data" / path
    if not found.exists():
        pytest.skip(f"{path} is not part of this repository, and is absent")
    return found


def write_settings(path, settings):
    path.write_text(json.dumps(settings, default=str))
    return path


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def timeless(run):
    """A run's metrics without what depends on the clock."""
    return [
        {name: value for name, value in row.items() if not name.startswith(("time/", "seconds"))}
        for row in rows(run)
    ]


def checkpoint_steps(run):
    return sorted(int(folder.name) for folder in (run / "checkpoints").glob("[0-9]*"))


def final_state(run):
    """The bytes of every tensor in the newest checkpoint."""
    file = run / "checkpoints" / str(checkpoint_steps(run)[-1]) / "state.safetensors"
    return {name: tensor.tobytes() for name, tensor in load_file(file).items()}


def assert_resumes_exactly(run, env=None):
    """A finished run loses its last checkpoint, and comes to the same one again."""
    unbroken = final_state(run), timeless(run)
    shutil.rmtree(run / "checkpoints" / str(checkpoint_steps(run)[-1]))
    assert checkpoint_steps(run)[-1] > 0
    canter.resume(run, env)
    assert (final_state(run), timeless(run)) == unbroken


def weights(agent):
    return {name: tensor.tobytes() for name, tensor in to_tensors(agent.policy).items()}


def opened(target, count=2, info=None, episode_starts=None, **settings):
    name = target if isinstance(target, str) else None
    factory = EnvFactory.find(
        EnvSettings(id=name, **{"workers": 0} | settings), None if name else target
    )
    return closing(
        open_envs(dataclasses.replace(factory, info=info, episode_starts=episode_starts), count)
    )


def new_policy(behaviour, **network):
    return Policy(behaviour, NetworkSettings(hidden=(8,), **network), np.random.default_rng(0))


def restless_agent(observation, action, head="stochastic", frames=1, seed=0, **network):
    """Untrained, but with no weight or statistic at its plain first value, which hides mistakes."""
    env, rng = EnvSettings(frame_stack=frames, max_entities=4), np.random.default_rng(seed)
    settings = NetworkSettings(**{"hidden": (8, 8), "attention": 8, "hypernetwork": 4} | network)
    policy = Policy(describe(observation, action, env, masked=True), settings, rng, head)
    tensors = {}
    for name, tensor in to_tensors(policy).items():
        noise = rng.standard_normal(tensor.shape) / np.sqrt(np.prod(tensor.shape[:-1]) or 1)
        is_positive = name.endswith(("variance", ".noise"))
        tensors[name] = np.array(tensor + 0.4 * (abs(noise) + 0.5 if is_positive else noise), "f")
    return canter.Agent(from_tensors(policy, tensors), Provenance(learner="ppo", step=0))


def new_pipeline(behaviour, settings, blank=False):
    layers = SettingLayers()
    layers.add(settings, "")
    return jax.device_put(Pipeline.create(resolve(layers), behaviour, blank=blank))


def collect(envs, ticks, policy=None):
    """The steps of a policy, by default an untrained one, in host environments."""
    policy = policy or jax.device_put(new_policy(envs.env_info.behaviour))
    collector = HostCollector(envs, seed=0, memory_size=policy.memory.size, replay_actions=False)
    collector.reset(0, np.arange(envs.lanes))
    collector.begin(Request(ActingPolicy(policy), ticks))
    return collector.collect().steps


def demonstrate(folder, env, expert, episodes=10, **storage):
    """A dataset of what `expert(env)` does, written by Minari's own collector."""
    import minari

    class MasksOnly(minari.StepDataCallback):
        """The collector needs the same entries in every `info`."""

        def __call__(self, env, obs, info, **step):
            masks = {name: np.array(x) for name, x in info.items() if name == "action_mask"}
            obs = np.float32(obs) if isinstance(obs, list) else obs
            return super().__call__(env, obs, masks, **step)

    with mock.patch.dict(os.environ, MINARI_DATASETS_PATH=str(folder)):
        collector = minari.DataCollector(env, MasksOnly, record_infos=True, **storage)
        for seed in range(episodes):
            collector.reset(seed=seed)
            while not any(collector.step(expert(env.unwrapped))[2:4]):
                pass
        with warnings.catch_warnings(action="ignore"):  # It asks for an author and a licence.
            collector.create_dataset("shown/expert-v0")
        collector.close()
    return folder / "shown/expert-v0"
