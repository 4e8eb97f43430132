"""Trains d3rlpy on a dataset, in the peers' environment, and prints its score and speed as JSON.

The argument is a JSON job. IQL has the settings of d3rlpy's own reproduction of the paper, and
standardised observations. d3rlpy has no discrete IQL, so discrete actions get its CQL.
"""

import json
import sys
import time
from typing import Any

import d3rlpy
import gymnasium
import numpy as np
import torch


def learner(job: dict[str, Any], is_discrete: bool) -> Any:
    scaler = d3rlpy.preprocessing.StandardObservationScaler()
    if is_discrete:
        return d3rlpy.algos.DiscreteCQLConfig(
            observation_scaler=scaler,
            batch_size=256,
            learning_rate=3e-4,
            target_update_interval=200,
        )
    cosine = d3rlpy.optimizers.CosineAnnealingLRFactory(T_max=job["updates"])
    return d3rlpy.algos.IQLConfig(
        observation_scaler=scaler,
        reward_scaler=d3rlpy.preprocessing.ReturnBasedRewardScaler(multiplier=1000.0),
        actor_optim_factory=d3rlpy.optimizers.AdamFactory(lr_scheduler_factory=cosine),
    )


def mean_return(algo: Any, env: gymnasium.Env, episodes: int) -> float:
    total = 0.0
    for seed in range(episodes):
        observation, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            action = algo.predict(observation[None].astype(np.float32))[0]
            observation, reward, terminated, truncated, _ = env.step(action)
            total, is_over = total + reward, terminated or truncated
    return total / episodes


def main(job: dict[str, Any]) -> None:
    torch.set_num_threads(job["threads"])
    d3rlpy.seed(job["seed"])
    data = d3rlpy.dataset.MDPDataset(**np.load(job["data"]))
    env = gymnasium.make(job["env"])
    algo = learner(job, isinstance(env.action_space, gymnasium.spaces.Discrete)).create("cpu:0")
    times = []
    algo.fit(
        data,
        n_steps=job["updates"],
        n_steps_per_epoch=job["updates"],
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        show_progress=False,
        callback=lambda *_: times.append(time.perf_counter()),
    )
    steady = times[len(times) // 5 :]
    rate = (len(steady) - 1) / (steady[-1] - steady[0])
    score = mean_return(algo, env, job["episodes"]) if job["episodes"] else None
    print(json.dumps({"updates_per_second": rate, "mean_return": score}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
