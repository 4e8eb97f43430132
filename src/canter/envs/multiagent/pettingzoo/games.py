"""One PettingZoo environment, parallel or turn-based, as a stream of its agents' entries."""

import abc
import functools
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from canter.core.masks import MASK_KEY
from canter.envs.masks.readers import METHOD, mask_in
from canter.envs.multiagent.pettingzoo.layers import game_layers, is_parallel
from canter.envs.multiagent.pettingzoo.masks import MaskOf, find_masks
from canter.envs.multiagent.pettingzoo.meters import GameMeter, RewardPair, find_meter
from canter.envs.settings import EnvSettings
from canter.envs.wrappers.layers import Overrides

_MASK_KEYS = (MASK_KEY, METHOD)
_INFO_KEYS = frozenset([*_MASK_KEYS, "is_success", "success"])
_NUMBERS = (int, float, np.generic)


class AgentEntry(NamedTuple):
    """What a game tells one agent. An entry shares no array with the game."""

    agent: Hashable
    observation: Any
    """None for a reward to an agent that is not in the game."""
    reward: Any
    """All that the agent has earned since its last entry, on whoever's turn.

    In a game with a meter this is a `RewardPair`.
    """
    terminated: bool
    truncated: bool
    info: Any
    """Only the success flag and the mask. A mask that `find_masks` read is under `METHOD`."""
    is_last: bool = False
    """The game is over for all agents."""

    @property
    def mask(self) -> Any:
        """From the observation or else the info, or None if neither has one."""
        if isinstance(self.observation, dict) and MASK_KEY in self.observation:
            return self.observation[MASK_KEY]
        return mask_in(self.info, _MASK_KEYS) if self.info else None


class Game(abc.ABC):
    """An episode is over when no agent is `asking` for an action.

    With `late_rewards`, an agent that is paid while it is not in the game gets an entry too.
    """

    def __init__(self, env: Any, *, late_rewards: bool) -> None:
        self.env, self._late_rewards = env, late_rewards
        self.asking: list[AgentEntry] = []
        self.starts = 0
        self.on_step: Callable[[], None] | None = None
        self.meter: GameMeter | None = None
        self._mask_of: MaskOf | None = None
        self._reset_env, self._step_env = env.reset, env.step

    def look_inside(self, settings: EnvSettings) -> None:
        """From the next reset on, read the masks and own rewards that entries would not show."""
        layers, overrides = game_layers(self.env), Overrides()
        if settings.masks != "reset":
            self._mask_of = find_masks(layers, overrides)
        if settings.scored_reward == "task":
            self.meter = find_meter(layers, overrides)
        if overrides:
            self._reset_env = functools.partial(overrides.call, self.env, "reset")
            self._step_env = functools.partial(overrides.call, self.env, "step")

    def start(self, seed: int, options: dict[str, Any] | None) -> list[AgentEntry]:
        self.starts += 1
        # A copy, because a game may pop its options, and a resume needs them again.
        given = {"options": dict(options)} if options else {}
        entries = self._start({"seed": seed} | given)
        if self.meter:
            self.meter.restart()
            entries = self._with_own_rewards(entries, self.meter)
        return self._noted(entries)

    def step(self, actions: Sequence[Any]) -> list[AgentEntry]:
        """Takes one action for each agent that is `asking`."""
        if not self.meter:
            return self._noted(self._step(actions))
        entries = self._noted(self._with_own_rewards(self._step(actions), self.meter))
        self.meter.check(is_over=not self.asking)
        return entries

    def _noted(self, entries: list[AgentEntry]) -> list[AgentEntry]:
        if self._mask_of:
            entries = [_with_mask(entry, self._mask_of) for entry in entries]
        self.asking = [entry for entry in entries if not (entry.terminated or entry.truncated)]
        return entries if self.asking else [AgentEntry._make((*x[:-1], True)) for x in entries]

    def _with_own_rewards(self, entries: list[AgentEntry], meter: GameMeter) -> list[AgentEntry]:
        entries = [x._replace(reward=RewardPair(meter.take(x.agent), x.reward)) for x in entries]
        # A wrapper may have dropped a late reward.
        owed = meter.owed_beside(self.env.agents) if self._late_rewards else ()
        return entries + [_payment(agent, RewardPair(meter.take(agent), 0)) for agent in owed]

    @abc.abstractmethod
    def _start(self, arguments: dict[str, Any]) -> list[AgentEntry]: ...

    @abc.abstractmethod
    def _step(self, actions: Sequence[Any]) -> list[AgentEntry]: ...


class ParallelGame(Game):
    def _start(self, arguments: dict[str, Any]) -> list[AgentEntry]:
        seen, infos = self._reset_env(**arguments)
        return [_entry(x, seen[x], 0, False, False, infos.get(x)) for x in self.env.agents]

    def _step(self, actions: Sequence[Any]) -> list[AgentEntry]:
        before = {entry.agent: entry.observation for entry in self.asking}
        seen, rewards, ended, cut, infos = self._step_env(dict(zip(before, actions, strict=True)))
        present = dict.fromkeys(self.env.agents)
        agents = before | present
        entries = [
            _entry(
                agent,
                seen[agent] if agent in seen or agent in present else before[agent],
                rewards.get(agent, 0),
                # An agent that leaves with neither flag has terminated.
                ended.get(agent) or not (agent in present or cut.get(agent)),
                cut.get(agent, False),
                infos.get(agent),
            )
            for agent in agents
        ]
        if self._late_rewards and not rewards.keys() <= agents.keys():
            entries += [_payment(k, x) for k, x in rewards.items() if k not in agents and x]
        if self.on_step:
            self.on_step()
        return entries


class TurnGame(Game):
    def _start(self, arguments: dict[str, Any]) -> list[AgentEntry]:
        self._reset_env(**arguments)
        self._latest: dict[Hashable, AgentEntry] = {}
        """The latest entry of each agent that has had a turn and has not ended."""
        self._gone: dict[Hashable, None] = {}
        return self._until_a_turn([])

    def _step(self, actions: Sequence[Any]) -> list[AgentEntry]:
        if self._gone and self._late_rewards:
            payments = self._move(actions[0])
        else:
            self._step_env(actions[0])
            payments = []
        if self.on_step:
            self.on_step()
        return self._until_a_turn(payments)

    def _until_a_turn(self, entries: list[AgentEntry]) -> list[AgentEntry]:
        env, ended = self.env, set()
        while agents := env.agents:
            entry = _entry(env.agent_selection, *env.last())
            if not (entry.terminated or entry.truncated):
                self._latest[entry.agent] = entry
                for agent in self._latest:
                    if agent not in agents:
                        return [*entries, *self._removed(agents), entry]
                return [*entries, entry]
            if entry.agent in ended:
                raise RuntimeError(f"{entry.agent} has ended, and step(None) does not remove it")
            ended.add(entry.agent)
            self._latest.pop(entry.agent, None)
            entries.append(entry)
            self._step_env(None)
            self._gone[entry.agent] = None
        return [*entries, *self._removed(())]

    def _removed(self, agents: Sequence[Hashable]) -> list[AgentEntry]:
        """Final entries for the agents that the game has removed with no last turn."""
        entries = []
        for agent in [x for x in self._latest if x not in agents] if self._late_rewards else ():
            is_cut = self.env.truncations.get(agent) and not self.env.terminations.get(agent)
            reward, info = self.env._cumulative_rewards.get(agent, 0), self.env.infos.get(agent)
            seen = self._latest.pop(agent).observation
            entries.append(_entry(agent, seen, reward, not is_cut, bool(is_cut), info))
            self._gone[agent] = None
        return entries

    def _move(self, action: Any) -> list[AgentEntry]:
        """Make a move, and give what the move pays to agents that have left.

        `last()` never shows such a reward, so it is read from the game's two tables of rewards.
        """
        env = self.env
        table, before = getattr(env, "rewards", {}), self._rewards_of_gone()
        self._step_env(action)
        is_rebuilt, payments = getattr(env, "rewards", table) is not table, []
        for agent, (reward, total) in self._rewards_of_gone().items():
            # A value that merely stays in a table is left over from an earlier step.
            if agent in before and (is_rebuilt or (reward, total) != before[agent]):
                paid = reward or (total - before[agent][1] if total else 0)
                payments += [_payment(agent, paid)] if paid else []
        return payments

    def _rewards_of_gone(self) -> dict[Hashable, tuple[float, float]]:
        """For each agent that has left, its latest reward and its cumulative one."""
        env = self.env
        rewards, totals = getattr(env, "rewards", {}), getattr(env, "_cumulative_rewards", {})
        gone = (agent for agent in self._gone if agent not in env.agents)
        return {x: (float(rewards.get(x, 0)), float(totals.get(x, 0))) for x in gone}


def game_of(env: Any, *, late_rewards: bool = True) -> Game:
    return (ParallelGame if is_parallel(env) else TurnGame)(env, late_rewards=late_rewards)


def _entry(
    agent: Hashable, observation: Any, reward: Any, terminated: bool, truncated: bool, info: Any
) -> AgentEntry:
    """Copied at once, because the game may write into the same arrays at its next call."""
    is_plain = not info or _INFO_KEYS.isdisjoint(info)
    kept = None if is_plain else {key: _copied(info[key]) for key in _INFO_KEYS if key in info}
    seen = observation.copy() if type(observation) is np.ndarray else _copied(observation)
    reward = reward.copy() if type(reward) is np.ndarray else reward
    # Twice as quick as `Entry(...)`, which counts in a game whose step takes a few microseconds.
    return tuple.__new__(AgentEntry, (agent, seen, reward, terminated, truncated, kept, False))


def _with_mask(entry: AgentEntry, mask_of: MaskOf) -> AgentEntry:
    if entry.terminated or entry.truncated or entry.mask is not None:
        return entry
    if (mask := mask_of(entry.agent)) is None:
        return entry
    return entry._replace(info={**(entry.info or {}), METHOD: _copied(mask)})


def _payment(agent: Hashable, reward: Any) -> AgentEntry:
    return _entry(agent, None, reward, True, False, None)


def _copied(value: Any) -> Any:
    """Several times quicker than `copy.deepcopy`, and it leaves objects of other types alone."""
    if type(value) is dict:
        return {k: x.copy() if type(x) is np.ndarray else _copied(x) for k, x in value.items()}
    if isinstance(value, _NUMBERS):
        return value
    if type(value) is np.ndarray:
        return value.copy()
    if isinstance(value, Mapping):
        return _copied(dict(value))
    if isinstance(value, list | tuple | deque):
        return [_copied(part) for part in value]
    return np.asarray(value).copy() if hasattr(value, "__array__") else value
