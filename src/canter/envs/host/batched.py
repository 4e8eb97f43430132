"""The adapter for a built-in `Simulator`, which steps all lanes in one call."""

from typing import Any

import numpy as np

from canter.core.batches import Simulator
from canter.core.goals import GoalBatch, GoalRewards
from canter.core.seeds import SEED_RANGE
from canter.envs.describe import describe
from canter.envs.env_info import EnvInfo
from canter.envs.factory import EnvFactory
from canter.envs.final_info import Numbers, floats_in
from canter.envs.host.step_buffer import StepBuffer, step_buffer_dtype


class BatchedEnvs:
    """`HostEnvs` for a `Simulator`. It plays the same episodes as separate instances would."""

    replayable = True
    placement = "in one batch"

    def __init__(self, single: Any, factory: EnvFactory, lanes: int) -> None:
        """`single` is the Gymnasium environment that has `as_batch`."""
        self._simulator: Simulator = single.as_batch(lanes)
        self.lanes, self._episode_starts, self._seed = lanes, factory.episode_starts, 0
        spaces, settings = (single.observation_space, single.action_space), factory.settings
        self.env_info = EnvInfo(
            describe(*spaces, settings, masked=False),
            factory.label,
            max_steps=min(settings.max_steps or self._simulator.horizon, self._simulator.horizon),
            own_limit=self._simulator.horizon,
            start_size=self._episode_starts.size if self._episode_starts else 0,
        )
        self.attach(np.zeros(lanes, step_buffer_dtype(self.env_info)), 0, lanes)

    def attach(self, records: np.ndarray, first_lane: int, all_lanes: int) -> None:
        """Use `records` as the step buffer: lanes `first_lane` onwards, out of `all_lanes`."""
        self.records, self._all_lanes = records, all_lanes
        self._buffer = StepBuffer(records, self.env_info, first_lane)

    def reset(self, seed: int) -> None:
        self._seed = seed
        self.take_final_infos()
        self._start(np.arange(self.lanes))

    def step(self) -> None:
        buffer, behaviour = self._buffer, self.env_info.behaviour
        lanes = np.flatnonzero(~buffer.idle)
        if not len(lanes):  # All of a worker's lanes may be idle.
            buffer.decided[:] = buffer.faulty[:] = buffer.last[:] = False
            return
        results = self._simulator.step(lanes, behaviour.action.join(buffer.actions())[lanes])
        truncated = results.truncated | (buffer.age[lanes] + 1 == self.env_info.max_steps)
        columns = behaviour.observation.split(results.observations)
        buffer.write_outcomes(lanes, columns, results.rewards, results.terminated, truncated)
        buffer.success[lanes] = results.info["is_success"]
        if len(ended := np.flatnonzero(buffer.last | buffer.faulty)):
            for lane in ended.tolist():
                buffer.write_final_info(lane, floats_in(results.info, lanes.tolist().index(lane)))
            buffer.episode[ended] += self._all_lanes
            self._start(ended)

    def take_final_infos(self) -> dict[int, Numbers]:
        return self._buffer.take_final_infos()

    def goal_reward_fn(self, goal_batch: GoalBatch) -> GoalRewards:
        raise NotImplementedError("a batched simulator has no goals")

    def close(self) -> None:
        self._simulator.close()

    def _start(self, lanes: np.ndarray) -> None:
        buffer, space = self._buffer, self.env_info.behaviour.observation
        while len(lanes):  # Once for each distinct start vector.
            start = buffer.episode_start[lanes[0]]
            is_alike = (buffer.episode_start[lanes] == start).all(1)
            alike, lanes = lanes[is_alike], lanes[~is_alike]
            options = self._episode_starts.options(start) if self._episode_starts else {}
            seeds = (self._seed + buffer.episode[alike]) % SEED_RANGE
            buffer.write_starts(alike, space.split(self._simulator.start(alike, seeds, options)))
