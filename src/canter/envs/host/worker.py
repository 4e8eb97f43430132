"""The part of `WorkerEnvs` that runs in each worker process."""

import mmap
import pickle
from collections.abc import Callable
from pathlib import Path

import gymnasium
import numpy as np

from canter.core.errors import SettingError
from canter.core.goals import GoalBatch, GoalRewards
from canter.core.system.capacity import instances_that_fit
from canter.envs.env_info import EnvInfo
from canter.envs.factory import EnvFactory
from canter.envs.host.step_buffer import step_buffer_dtype
from canter.envs.host.sync_envs import SyncEnvs
from canter.envs.kinds import is_single
from canter.envs.workers.process import Worker


def map_records(path: Path, dtype: np.dtype) -> np.ndarray:
    """The file's bytes as records that every process mapping it shares."""
    with path.open("r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), dtype)


class EnvWorker(Worker):
    """Steps a `SyncEnvs` on this worker's share of a step buffer in shared memory."""

    factory: EnvFactory
    adapter: SyncEnvs

    def build(self, recipe: bytes, count: int) -> EnvInfo:
        """Build `count` instances from a pickled `EnvFactory`."""
        factory: EnvFactory = pickle.loads(recipe)
        for _ in instances_that_fit(count):
            self.envs.append(factory.build())
            if not is_single(self.envs[-1]):
                problem = "only single Gymnasium environments run in workers. Set it to 0 or auto."
                raise SettingError("env.workers", problem)
        self.factory, self.adapter = factory, SyncEnvs(self.envs, factory)
        return self.adapter.env_info

    def attach(self, path: Path, first_lane: int) -> None:
        """Map the step buffer in the file `path`, and use its lanes from `first_lane` onwards."""
        records = map_records(path, step_buffer_dtype(self.adapter.env_info))
        share = records[first_lane : first_lane + self.adapter.lanes]
        self.adapter.attach(share, first_lane, len(records))

    def reset(self, seed: int) -> None:
        self.adapter.reset(seed)

    def step(self) -> None:
        self.adapter.step()

    def inspect(self, function: Callable[[gymnasium.Env, EnvFactory], object]) -> object:
        return function(self.envs[0], self.factory)

    def goal_reward_fn(self, goal_batch: GoalBatch) -> GoalRewards:
        return self.adapter.goal_reward_fn(goal_batch)
