"""One run of SB3, sb3-contrib or SBX, in the peers' own environment. Prints one JSON object.

The job names the `library`, `algo`, `env`, `envs`, `vector`, `threads`, `steps` and the model's
`arguments`, and perhaps its `policy`, `device` and `frames`. With `after`, it measures the rate
from that step on. With `threshold`, it stops at the first evaluation that reaches it;
with `hindsight`, the arguments of its replay buffer, that is a rate of success.
With `seconds`, it stops once the process is that old, and then evaluates.
`atari` applies SB3's Atari wrappers. `normalize` is RL Zoo's: observations and rewards go through
`VecNormalize`. In `policy_kwargs`, `activation_fn` is the name of a class in `torch.nn`.
"""

import importlib
import json
import sys
import time
from typing import Any

import gymnasium
import psutil
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecFrameStack,
    VecNormalize,
    sync_envs_normalization,
)


def make_envs(
    job: dict[str, Any], count: int, seed: int, vector: type[VecEnv] = DummyVecEnv
) -> VecEnv:
    name, arguments, wrapper = job["env"], {}, None
    if job.get("atari"):  # The wrapper skips frames itself.
        name, arguments, wrapper = f"ale_py:{name}", {"frameskip": 1}, AtariWrapper
    # Given an id, SB3 sets a render mode. LunarLander then simulates its exhaust, and steps up to
    # ten times more slowly. Canter sets none.
    make = lambda: gymnasium.make(name, **arguments)  # noqa: E731
    envs = make_vec_env(make, count, seed, wrapper_class=wrapper, vec_env_cls=vector)
    return VecFrameStack(envs, job["frames"]) if "frames" in job else envs


def is_normalized(job: dict[str, Any]) -> bool:
    return "hindsight" in job or job.get("normalize", False)


class Watch(BaseCallback):
    """Acts between an update and the next rollout, so that whole iterations are timed."""

    def __init__(self, job: dict[str, Any]) -> None:
        super().__init__()
        self.job = job
        self.origin: tuple[int, float] | None = None
        self.evaluated, self.score = 0, float("-inf")
        self.deadline = psutil.Process().create_time() + job.get("seconds", float("inf"))
        if "episodes" in job:
            self.evaluation_env = make_envs(job, job["episodes"], job["seed"] + 1000)
            if is_normalized(job):
                self.evaluation_env = VecNormalize(
                    self.evaluation_env, training=False, norm_reward=False
                )

    def _on_rollout_start(self) -> None:
        job, step = self.job, self.model.num_timesteps
        if self.origin is None and step >= job.get("after", 0):
            self.origin = step, time.perf_counter()
        if "threshold" in job and step // job["every"] > self.evaluated // job["every"]:
            self.evaluated, self.score = step, self._evaluate()

    def _on_training_end(self) -> None:
        self.ended = time.perf_counter()
        # Canter too evaluates once more when its budget is spent.
        if "episodes" in self.job and self.score < self.job.get("threshold", float("inf")):
            self.evaluated, self.score = self.model.num_timesteps, self._evaluate()

    def _evaluate(self) -> float:
        arguments = self.model, self.evaluation_env, self.job["episodes"]
        if is_normalized(self.job):
            sync_envs_normalization(self.training_env, self.evaluation_env)
        if "hindsight" not in self.job:
            # Like Canter's, each evaluation plays from the same starts.
            self.evaluation_env.seed(self.job["seed"] + 1000)
            # As in RL Zoo, an Atari policy samples. A greedy one can get stuck in a loop.
            return evaluate_policy(*arguments, deterministic=not self.job.get("atari"))[0]
        successes = []

        def note(step: dict[str, Any], _: Any) -> None:
            if step["done"]:
                successes.append(step["info"]["is_success"])

        evaluate_policy(*arguments, callback=note)
        return sum(successes) / len(successes)

    def _on_step(self) -> bool:
        return self.score < self.job.get("threshold", float("inf")) and time.time() < self.deadline


def main(job: dict[str, Any]) -> None:
    torch.set_num_threads(job["threads"])
    vector = {"loop": DummyVecEnv, "processes": SubprocVecEnv}[job["vector"]]
    env = make_envs(job, job["envs"], job["seed"], vector)
    arguments = {
        name: LinearSchedule(value, 0, 1) if name in job.get("schedules", ()) else value
        for name, value in job["arguments"].items()
    }
    if activation := arguments.get("policy_kwargs", {}).get("activation_fn"):
        activation_fn = getattr(torch.nn, activation)
        arguments["policy_kwargs"] = arguments["policy_kwargs"] | {"activation_fn": activation_fn}
    if job.get("normalize"):
        env = VecNormalize(env, gamma=arguments.get("gamma", 0.99))
    if "hindsight" in job:
        env = VecNormalize(env)
        arguments |= {
            "replay_buffer_class": HerReplayBuffer,
            "replay_buffer_kwargs": job["hindsight"],
        }
    algorithm = getattr(importlib.import_module(job["library"]), job["algo"])
    policy = job.get("policy", "MlpPolicy")
    model = algorithm(policy, env, seed=job["seed"], device=job.get("device", "cpu"), **arguments)
    watch = Watch(job)
    model.learn(job["steps"], callback=watch)
    step, began = watch.origin
    rate = (model.num_timesteps - step) / (watch.ended - began)
    evaluation = {"evaluated": watch.evaluated, "score": float(watch.score)}
    print(json.dumps({"rate": rate, "steps": model.num_timesteps} | evaluation))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
