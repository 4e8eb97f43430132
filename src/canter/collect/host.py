"""Playing a policy in environments that run on the host."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from canter.collect.acting_policy import ActingPolicy, HostPolicy
from canter.collect.action_log import ActionLog
from canter.collect.base import PREFIX, Block, Collector, Interruptible
from canter.collect.episodes import Episodes, StepOutcomes, was_shortened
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


class _Player:
    """One tick at a time: choose from the board, then step."""

    def __init__(self, envs: HostEnvs, acting_policy: ActingPolicy, memory: np.ndarray) -> None:
        self.memory = memory
        """For the next decision: zero where that opens an episode."""
        self.acting_seconds = 0.0
        self._envs, self._choose = envs, HostPolicy(acting_policy)
        current = envs.records["current"]
        self._observation = {
            name: current[name] for name in envs.env_info.behaviour.observation.leaves
        }
        self._mask = current[MASK_KEY]
        self._action, self._age = envs.records["action"], envs.records["age"]

    def tick(self, key: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        """Returns the memory as the decision left it, also where the episode then ended.

        `masks[lane, choice]` take the place of the board's.
        """
        began, masks = time.perf_counter(), self._mask if masks is None else masks
        chosen = self._choose(self._observation, masks, self.memory, key)
        width = self._action.shape[1]
        self._action[:], memory = chosen[:, :width], chosen[:, width:]
        self.acting_seconds += time.perf_counter() - began
        self._envs.step()
        if memory.size:
            self.memory = np.where(self._age[:, None] > 0, memory, np.float32(0))
        return memory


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
        """Begin the episodes with these `[lane]` numbers, each from `seed` plus its number."""
        records = self.envs.records
        records["idle"], records["episode"] = False, episodes
        records["episode_start"] = 0 if episode_starts is None else episode_starts
        self.envs.reset(seed)
        self._settled = records.copy()

    def collect(self, interruptible: Interruptible = nullcontext) -> Block:
        began, request, records = time.perf_counter(), self._request, self.envs.records
        ticks = request.rollout
        rng = request.rng or generator(self._seed, Purpose.ACTING, request.iteration, rank())
        history = np.empty((ticks + 1, len(records)), records.dtype)
        # As bytes, a tick is logged with one plain copy instead of one for each field.
        history_bytes, buffer_bytes = history.view(np.uint8), records.view(np.uint8)
        history_bytes[0] = buffer_bytes
        kept = request.policy.policy.memory.recurrent
        memory_before, memory_after = np.empty((2, ticks, len(records), kept), np.float32)
        player = _Player(self.envs, request.policy, self._memory)
        with interruptible():
            for tick, key in enumerate(draw_keys(rng, ticks)):
                if request.episode_starts is not None:
                    records["episode_start"] = request.episode_starts[tick]
                memory_before[tick] = player.memory[:, :kept]
                memory_after[tick] = player.tick(key)[:, :kept]
                history_bytes[tick + 1] = buffer_bytes
        self._pending = history, player.memory
        self._bounds.check(history[1:])
        steps, acting = self._as_steps(history, memory_before, memory_after), player.acting_seconds
        return Block(
            steps,
            StepOutcomes.of(steps),
            seconds={"environment": time.perf_counter() - began - acting, "acting": acting},
            has_masks=bool(history["has_late_mask"].any()),
            has_wrapped_rewards=bool(np.any(steps.reward != steps.own_reward)),
        )

    def commit(self, get_policy: Callable[[], Policy]) -> dict[str, float]:
        history, self._memory = self._pending
        self._settled = history[-1].copy()
        if self._logs_actions:
            self._action_log.extend(history[1:]["action"], self._settled["age"])
        return {}

    def state(self) -> Tensors:
        logged = {"actions": self._action_log.pack(), "memory": self._memory}
        return to_tensors(_standing(self._settled) | logged, PREFIX)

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
            self._settled = self.envs.records.copy()
        else:
            self.reset(self._episode_seed, tensors["episode"] + self.envs.lanes, episode_starts)
        return problem

    def _replay(self, snapshot: Tensors, episode_starts: Any) -> str | None:
        if not self.envs.replayable:
            return "a vector environment cannot be put back in an earlier state"
        if not self._logs_actions:
            return "env.restore is off"
        records, ages = self.envs.records, snapshot["age"]
        actions = ActionLog.unpack(snapshot["actions"], ages)
        if actions is None:
            return "their actions were not all recorded"
        self.reset(self._episode_seed, snapshot["episode"], episode_starts)
        masks, codec = records["current"][MASK_KEY], self.envs.env_info.behaviour.codec
        for tick, action in enumerate(actions):
            records["idle"], records["action"] = ages < len(actions) - tick, action
            if masks.size and not (allows(masks, action, codec) | records["idle"]).all():
                return NOT_REPEATED
            self.envs.step()
        found = _standing(records)
        if not all(np.array_equal(value, snapshot[name]) for name, value in found.items()):
            return NOT_REPEATED
        self._action_log.extend(actions, ages)
        return None

    def _as_steps(self, history: np.ndarray, *memories: np.ndarray) -> Steps:
        behaviour = self.envs.env_info.behaviour
        before, after = history[:-1], history[1:]

        def policy_input(view: Any, memory: Any) -> PolicyInput:
            leaves = {name: view[name] for name in behaviour.observation.leaves}
            return assembled(PolicyInput, observation=leaves, mask=view[MASK_KEY], memory=memory)

        continuous, discrete = np.split(after["action"], [behaviour.codec.continuous], axis=-1)
        results: dict[str, Any] = {
            name: after[name]
            for name in ("reward", "own_reward", "decided", "faulty", "last", "terminal", "success")
        }
        results["ended_by"] = after["ended_by"]
        results["extras"] = {INFO + name: after["info"][name] for name in self.envs.env_info.info}
        return assembled(
            Steps,
            opening_extras={},
            before=policy_input(before["current"], memories[0]),
            action=assembled(Action, continuous=continuous, discrete=discrete.astype(np.int32)),
            after=policy_input(after["outcome"], memories[1]),
            first=before["age"] == 0,
            **results,
        )


def _standing(records: np.ndarray) -> Tensors:
    """Where the lanes stand: which episode, how far in, and what they see."""
    current = records["current"]
    seen = {f"current.{name}": current[name] for name in current.dtype.names or ()}
    return {"episode": records["episode"], "age": records["age"], **seen}


def play_on_host(
    envs: HostEnvs,
    acting_policy: ActingPolicy,
    numbers: range,
    seed: int,
    limit: int,
    rng: np.random.Generator,
    watch: Callable[[], None] | None = None,
) -> Episodes:
    """Play the episodes with these `numbers`, one to a lane, for at most `limit` decisions.

    `watch` is called before each.
    """
    records, lanes = envs.records, envs.lanes
    records["episode"] = numbers.start + np.arange(lanes)
    envs.reset(seed)
    player = _Player(
        envs, acting_policy, np.zeros((lanes, acting_policy.policy.memory.size), np.float32)
    )
    returns, lengths = np.zeros(lanes), np.zeros(lanes, int)
    success, faulty, ended = np.full(lanes, -1), np.zeros(lanes, bool), np.zeros(lanes, bool)
    playing = np.arange(lanes) < len(numbers)
    idle, reward, last, age = (records[name] for name in ("idle", "own_reward", "last", "age"))
    terminal = records["terminal"]
    has_late_mask, late_mask = records["has_late_mask"], records["late_mask"]
    idle[:] = ~playing
    for _ in range(limit):
        if watch:
            watch()
        # As in `act`, the policy itself chooses among the actions that a late mask allows.
        masks = late_mask | ~has_late_mask[:, None] if np.count_nonzero(has_late_mask) else None
        player.tick(draw_keys(rng), masks)
        returns += reward * playing
        lengths += playing
        if (over := playing & (last | (age == 0) | records["faulty"])).any():
            success = np.where(over & last, records["success"], success)
            faulty |= over & records["faulty"]
            is_short = was_shortened(envs.env_info, lengths, terminal, records["ended_by"])
            ended |= over & ((last & ~is_short) | faulty)
            playing &= ~over
            idle[:] = ~playing
            if not playing.any():
                break
    return Episodes(*(x[: len(numbers)] for x in (returns, lengths, success, faulty, ~ended)))
