"""Playing a policy in environments that run in Python, outside the compiled program."""

import time
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np

from canter.collect.acting_policy import ActingPolicy, HostPolicy
from canter.collect.action_log import ActionLog
from canter.collect.base import PREFIX, Block, Collector, Interruptible
from canter.collect.episodes import StepOutcomes
from canter.core.errors import EnvError
from canter.core.masks import MASK_KEY, allows
from canter.core.ranks import rank
from canter.core.records import INFO, Action, PolicyInput, Steps
from canter.core.seeds import Purpose, draw_keys, episode_seed, generator
from canter.core.tensors import Tensors, to_tensors, under
from canter.core.trees import assembled
from canter.envs.host.base import HostEnvs
from canter.envs.host.bounds import BoundsWatch
from canter.envs.multiagent.base import NOT_REPEATED
from canter.networks.policy import Policy

_RESULT_FIELDS = (
    *("reward", "own_reward", "decided", "faulty"),
    *("last", "terminal", "success", "ended_by"),
)
"""The fields that `Steps` takes over from the step buffer unchanged."""


class HostRollout:
    """Steps host environments with a policy, and keeps the ticks of the current block.

    Training and evaluation both step through this class: `begin_block`, then `tick` up to the
    block's length, then `steps`.
    """

    history: np.ndarray
    """`[tick + 1, lane]`: the step buffer's records before the block, and after each tick."""

    def __init__(
        self,
        envs: HostEnvs,
        policy: ActingPolicy,
        memory: np.ndarray | None = None,
        *,
        obeys_late_masks: bool = False,
    ) -> None:
        """`memory` is the policy's initial memory, `[lane, size]`, and by default zero.

        A *late mask* is an action mask from an environment that declared none. With
        `obeys_late_masks`, the policy chooses only actions that such a mask allows. Training cannot
        do that, because its losses would not know the masks.
        """
        records, sizes = envs.records, policy.policy.memory
        self.memory = np.zeros((envs.lanes, sizes.size), np.float32) if memory is None else memory
        """The policy's memory for the next decision, `[lane, size]`. Zero at an episode's start."""
        self.acting_seconds = 0.0
        self._envs, self._policy, self._recurrent = envs, HostPolicy(policy), sizes.recurrent
        # Looking a field up costs more than reading it, so each view is made once.
        leaves = envs.env_info.behaviour.observation.leaves
        self._observation = {name: records["current"][name] for name in leaves}
        self._mask, self._bytes = records["current"][MASK_KEY], records.view(np.uint8)
        self._action, self._age, self._episode = (records[x] for x in ("action", "age", "episode"))
        self._has_late_mask = records["has_late_mask"] if obeys_late_masks else None

    def begin_block(self, ticks: int) -> None:
        """Make room for a new block of at most `ticks` ticks."""
        records, self._ticks = self._envs.records, 0
        self.history = np.empty((ticks + 1, len(records)), records.dtype)
        # As bytes, a tick is logged with one plain copy instead of one for each field.
        self._history_bytes = self.history.view(np.uint8)
        self._history_bytes[0] = self._bytes
        self._memories = np.empty((2, ticks, len(records), self._recurrent), np.float32)

    def tick(self, key: np.ndarray) -> None:
        """Choose an action in every lane and step the environments. `HostPolicy` explains `key`."""
        began, masks, has_late = time.perf_counter(), self._mask, self._has_late_mask
        if has_late is not None and np.count_nonzero(has_late):
            masks = self._envs.records["late_mask"] | ~has_late[:, None]
        key = self._policy.key_for(key, self._episode, self._age)
        chosen = self._policy(self._observation, masks, self.memory, key)
        width = self._action.shape[1]
        self._action[:], memory = chosen[:, :width], chosen[:, width:]
        self.acting_seconds += time.perf_counter() - began
        self._envs.step()
        if memory.size:
            self._memories[0, self._ticks] = self.memory[:, : self._recurrent]
            self._memories[1, self._ticks] = memory[:, : self._recurrent]
            self.memory = np.where(self._age[:, None] > 0, memory, np.float32(0))
        self._ticks += 1
        self._history_bytes[self._ticks] = self._bytes

    def steps(self) -> Steps:
        """Return the block's ticks so far as `Steps`. Most arrays are views of `history`."""
        env_info, ticks = self._envs.env_info, self._ticks
        behaviour, before, after = (
            env_info.behaviour,
            self.history[:ticks],
            self.history[1:][:ticks],
        )

        def policy_input(view: np.ndarray, memory: np.ndarray) -> PolicyInput:
            leaves = {name: view[name] for name in behaviour.observation.leaves}
            return assembled(PolicyInput, observation=leaves, mask=view[MASK_KEY], memory=memory)

        continuous, discrete = np.split(after["action"], [behaviour.codec.continuous], axis=-1)
        return assembled(
            Steps,
            before=policy_input(before["current"], self._memories[0, :ticks]),
            action=assembled(Action, continuous=continuous, discrete=discrete.astype(np.int32)),
            after=policy_input(after["outcome"], self._memories[1, :ticks]),
            first=before["age"] == 0,
            extras={INFO + name: after["info"][name] for name in env_info.info},
            opening_extras={},
            **{name: after[name] for name in _RESULT_FIELDS},
        )


class HostCollector(Collector):
    """Collects steps from environments that run in Python: in this process or in workers."""

    def __init__(
        self, envs: HostEnvs, seed: int, memory_size: int, *, replay_actions: bool = True
    ) -> None:
        """`seed` is the run's. With `replay_actions`, `restore` rebuilds unfinished episodes."""
        self.envs = envs
        self._seed, self._episode_seed = seed, episode_seed(seed, Purpose.EPISODES, rank())
        self._logs_actions = replay_actions and envs.replayable
        self._memory = np.zeros((envs.lanes, memory_size), np.float32)
        self._action_log = ActionLog(envs.lanes, envs.env_info.behaviour.codec.width)
        self._bounds = BoundsWatch(envs.env_info)

    def start(self, policy: Policy, episode_starts: np.ndarray | None = None) -> None:
        self.reset(self._episode_seed, np.arange(self.envs.lanes), episode_starts)

    def reset(
        self, seed: int, episodes: np.ndarray, episode_starts: np.ndarray | None = None
    ) -> None:
        """Reset every lane to the episode number `episodes[lane]`, with `seed` plus that number."""
        records = self.envs.records
        records["idle"], records["episode"] = False, episodes
        records["episode_start"] = 0 if episode_starts is None else episode_starts
        self.envs.reset(seed)
        self._committed = records.copy()

    def collect(self, interruptible: Interruptible = nullcontext) -> Block:
        began, request, records = time.perf_counter(), self._request, self.envs.records
        rng = generator(self._seed, Purpose.ACTING, request.iteration, rank())
        rollout = HostRollout(self.envs, request.policy, self._memory)
        rollout.begin_block(request.rollout)
        with interruptible():
            for tick, key in enumerate(draw_keys(rng, request.rollout)):
                if request.episode_starts is not None:
                    records["episode_start"] = request.episode_starts[tick]
                rollout.tick(key)
        history, steps, acting = rollout.history, rollout.steps(), rollout.acting_seconds
        self._pending = history, rollout.memory
        self._bounds.check(history[1:])
        return Block(
            steps,
            StepOutcomes.of(steps),
            seconds={"environment": time.perf_counter() - began - acting, "acting": acting},
            has_masks=bool(history["has_late_mask"].any()),
            has_wrapped_rewards=bool(np.any(steps.reward != steps.own_reward)),
        )

    def commit(self, get_policy: Callable[[], Policy]) -> dict[str, float]:
        history, self._memory = self._pending
        self._committed = history[-1].copy()
        if self._logs_actions:
            self._action_log.extend(history[1:]["action"], self._committed["age"])
        return {}

    def state(self) -> Tensors:
        logged = {"actions": self._action_log.pack(), "memory": self._memory}
        return to_tensors(_lane_positions(self._committed) | logged, PREFIX)

    def restore(
        self, tensors: Tensors, policy: Policy, episode_starts: np.ndarray | None = None
    ) -> str | None:
        tensors = under(PREFIX, tensors)
        try:
            problem = self._replay(tensors, episode_starts)
        except EnvError as error:
            problem = f"replaying their actions failed ({str(error).splitlines()[-1]})"
        self.envs.records["idle"] = False
        if problem is None:
            self._memory = tensors["memory"]
            self._committed = self.envs.records.copy()
        else:
            self.reset(self._episode_seed, tensors["episode"] + self.envs.lanes, episode_starts)
        return problem

    def _replay(self, tensors: Tensors, episode_starts: np.ndarray | None) -> str | None:
        """Rebuild the stored episodes from their seeds and actions, or return why that failed."""
        if not self.envs.replayable:
            return "a vector environment cannot be put back in an earlier state"
        if not self._logs_actions:
            return "env.restore is off"
        records, ages = self.envs.records, tensors["age"]
        actions = ActionLog.unpack(tensors["actions"], ages)
        if actions is None:
            return "their actions were not all recorded"
        self.reset(self._episode_seed, tensors["episode"], episode_starts)
        masks, codec = records["current"][MASK_KEY], self.envs.env_info.behaviour.codec
        for tick, action in enumerate(actions):
            records["idle"], records["action"] = ages < len(actions) - tick, action
            if masks.size and not (allows(masks, action, codec) | records["idle"]).all():
                return NOT_REPEATED
            self.envs.step()
        found = _lane_positions(records)
        if not all(np.array_equal(value, tensors[name]) for name, value in found.items()):
            return NOT_REPEATED
        self._action_log.extend(actions, ages)
        return None


def _lane_positions(records: np.ndarray) -> Tensors:
    """Each lane's episode number, its age in decisions, and its current observation and mask."""
    current = records["current"]
    seen = {f"current.{name}": current[name] for name in current.dtype.names or ()}
    return {"episode": records["episode"], "age": records["age"], **seen}
