"""Playing a policy in environments that run in Python, outside the compiled program."""

import time
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np

from canter.collect.acting_policy import HostPolicy
from canter.collect.action_log import ActionLog
from canter.collect.base import PREFIX, Block, Collector, Interruptible
from canter.collect.episodes import StepOutcomes, with_keys
from canter.core.errors import EnvError
from canter.core.masks import MASK_KEY, allows
from canter.core.ranks import gather, rank, rank_count
from canter.core.records import INFO, Action, PolicyInput, Steps
from canter.core.seeds import Purpose, draw_keys, episode_seed, generator
from canter.core.structured import opaque
from canter.core.tensors import Tensors, to_tensors, under
from canter.core.trees import assembled
from canter.envs.host.base import HostEnvs
from canter.envs.host.bounds import BoundsWatch
from canter.envs.host.rollout import HostRollout
from canter.envs.host.workers import WorkerEnvs
from canter.envs.multiagent.base import NOT_REPEATED
from canter.networks.policy import Policy

_RESULT_FIELDS = (
    *("reward", "own_reward", "decided", "faulty"),
    *("last", "terminal", "success", "ended_by"),
)
"""The fields that `Steps` takes over from the step buffer unchanged."""


def steps_of(rollout: HostRollout) -> Steps:
    """Return the ticks of the rollout's current block as `Steps`. Most arrays are views."""
    env_info, ticks = rollout.env_info, rollout.ticks
    behaviour, memories = env_info.behaviour, rollout.memories[:, :ticks]
    before, after = rollout.history[:ticks], rollout.history[1 : ticks + 1]

    def policy_input(view: np.ndarray, memory: np.ndarray) -> PolicyInput:
        leaves = {name: view[name] for name in behaviour.observation.leaves}
        return assembled(PolicyInput, observation=leaves, mask=view[MASK_KEY], memory=memory)

    actions, split = after["action"], behaviour.codec.continuous
    continuous, discrete = actions[..., :split], actions[..., split:].astype(np.int32)
    return assembled(
        Steps,
        before=policy_input(before["current"], memories[0]),
        action=assembled(Action, continuous=continuous, discrete=discrete),
        after=policy_input(after["outcome"], memories[1]),
        first=before["age"] == 0,
        extras={INFO + name: after["info"][name] for name in env_info.info},
        opening_extras={},
        final_info=rollout.take_final_info(),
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
        began, request, envs = time.perf_counter(), self._request, self.envs
        rng = generator(self._seed, Purpose.ACTING, request.iteration, rank())
        policy, keys = HostPolicy(request.policy), draw_keys(rng, request.rollout)
        rollout = HostRollout(envs, policy, self._memory, request.policy.policy.memory.recurrent)
        with interruptible():
            if policy.native and isinstance(envs, WorkerEnvs):
                envs.play(rollout, policy.native, keys, request.episode_starts)
            else:
                rollout.play(keys, request.episode_starts)
        history, steps, acting = rollout.history, steps_of(rollout), rollout.acting_seconds
        self._pending = history, rollout.memory
        self._bounds.check(history[1:])
        outcomes = StepOutcomes.of(steps)
        if rank_count() > 1:  # The ranks join their outcomes, which need the same columns for that.
            names = [name for own in gather(list(steps.final_info)) for name in own]
            info = with_keys(outcomes.final_info, names, steps.last.shape)
            outcomes = outcomes._replace(final_info=info)
        return Block(
            steps,
            outcomes,
            seconds={"environment": time.perf_counter() - began - acting, "acting": acting},
            has_masks=bool(history["has_late_mask"].any()),
            has_wrapped_rewards=bool(np.any(steps.reward != steps.own_reward)),
        )

    def commit(self, get_policy: Callable[[], Policy]) -> dict[str, float]:
        history, self._memory = self._pending
        self._committed = opaque(history[-1]).copy().view(history.dtype)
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
