"""A PettingZoo game's own rewards, read beneath the wrappers that may change them."""

import abc
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from canter.core.errors import UsageError, setting_hint
from canter.envs.kinds import is_kind
from canter.envs.multiagent.pettingzoo.layers import GameEnv, is_parallel
from canter.envs.wrappers.layers import Overrides


class RewardPair(NamedTuple):
    """One reward in two versions: the game's own, and the one after all of its wrappers.

    Pairs add up like numbers, and `float(pair)` is the game's own reward.
    """

    own: float
    wrapped: float

    @classmethod
    def of(cls, reward: "Reward") -> "RewardPair":
        return reward if isinstance(reward, RewardPair) else cls(reward, reward)

    def __add__(self, other: "Reward") -> "RewardPair":  # type: ignore[override]
        own, wrapped = self.of(other)
        return RewardPair(self.own + own, self.wrapped + wrapped)

    def __radd__(self, other: "Reward") -> "RewardPair":
        return self + other

    def __bool__(self) -> bool:
        return bool(self.own or self.wrapped)

    def __float__(self) -> float:
        return float(self.own)


Reward: TypeAlias = float | RewardPair
"""An entry's reward, which is a pair in a game that has a `GameMeter`."""


class GameMeter(abc.ABC):
    """Adds up each agent's rewards beneath the wrappers that may change them.

    `layers` are the game's wrappers, outermost first, and then the game. The meter overrides the
    `step` of `layers[depth]`, which an outer wrapper may call many times in one of its own steps.
    """

    def __init__(self, layers: Sequence[GameEnv], depth: int, overrides: Overrides) -> None:
        self._outermost, self._layer = layers[0], layers[depth]
        self._shares_turns = not any(map(is_parallel, layers[: depth + 1]))
        self._step, self._has_stepped = overrides.get(self._layer, "step"), False
        self._unpaid: dict[Hashable, float] = defaultdict(float)
        self._known: set[Hashable] = set()
        overrides.set(self._layer, "step", self._measure)

    def restart(self) -> None:
        """Start counting after a reset. Steps that a wrapper took in its reset are not counted."""
        self._unpaid.clear()
        self._known.clear()
        self._has_stepped = False

    def pair(self, agent: Hashable, wrapped: Reward) -> RewardPair:
        """Return a `RewardPair` of the agent's accumulated own reward and the reward `wrapped`.

        The accumulated reward is reset to zero. Raises a `UsageError` if a wrapper has added or
        renamed the agent.
        """
        assert not isinstance(wrapped, RewardPair)
        if agent not in self._known:
            layer = self._layer
            if agent not in getattr(layer, "possible_agents", (agent,)):
                raise self._refusal(f"a wrapper adds or renames the agent {agent}")
            self._known.add(agent)
        return RewardPair(self._unpaid.pop(agent, 0.0), wrapped)

    def owed_beside(self, playing: Iterable[Hashable]) -> list[Hashable]:
        """Return the agents that have played, are not in `playing`, and have a reward pending.

        A reward is pending until `pair` has returned it.
        """
        return [k for k, x in self._unpaid.items() if x and k in self._known and k not in playing]

    def check(self, *, is_over: bool) -> None:
        """After a step, raise a `UsageError` if the wrappers hide which agent earned a reward."""
        if is_over and not self._has_stepped:
            raise self._refusal("a wrapper does not call the `step` of the game that it wraps")
        has_turn = self._shares_turns and not is_over
        if has_turn and self._outermost.agent_selection != self._layer.agent_selection:
            raise self._refusal("a wrapper changes whose turn it is")

    def _refusal(self, cause: str) -> UsageError:
        return UsageError(
            f"the own rewards of {type(self._layer.unwrapped).__name__} cannot be read, because "
            f"{cause}. If returns should add up the rewards that its wrappers give, use "
            f"{setting_hint('env.scored_reward', 'wrapped')}."
        )

    @abc.abstractmethod
    def _measure(self, action: object) -> object:
        """Call the overridden `step`, add up each agent's reward, and return the step's result."""


class _ParallelMeter(GameMeter):
    """Reads the rewards that a parallel game's `step` returns."""

    def _measure(self, action: object) -> object:
        result, self._has_stepped = self._step(action), True
        for agent, reward in result[1].items():
            self._unpaid[agent] += float(reward)
        return result


class _TurnMeter(GameMeter):
    """Reads a turn-based game's reward dicts after each move, before a wrapper can edit them."""

    def restart(self) -> None:
        super().restart()
        self._unpaid.update(self._tables()[1])

    def _measure(self, action: object) -> object:
        layer = self._layer
        if action is None:  # It only removes an agent that has ended.
            return self._step(action)
        mover, table = layer.agent_selection, layer.rewards
        old_rewards, old_totals = self._tables()
        result, self._has_stepped = self._step(action), True
        rewards, totals = self._tables()
        for agent in rewards | totals:
            reward, before = rewards.get(agent, 0.0), old_totals.get(agent, 0.0)
            if agent not in totals:  # It has left, and its entry may be from an earlier move.
                is_new = layer.rewards is not table or reward != old_rewards.get(agent)
                reward = reward if is_new else 0.0
            elif totals[agent] != before + reward:  # A mover's total starts again from zero.
                reward = totals[agent] - (0.0 if agent == mover else before)
            self._unpaid[agent] += reward
        return result

    def _tables(self) -> list[dict[Hashable, float]]:
        """Return copies of the game's `rewards` and `_cumulative_rewards`, each by agent."""
        tables = self._layer.rewards, self._layer._cumulative_rewards
        return [{agent: float(x) for agent, x in table.items()} for table in tables]


def find_meter(layers: Sequence[GameEnv], overrides: Overrides) -> GameMeter | None:
    """Return a meter for the game's own rewards, or None if no wrapper may change rewards.

    `layers` are the game's wrappers, outermost first, and then the game. The meter adds itself to
    `overrides`.
    """
    changing = [n for n, layer in enumerate(layers[:-1]) if _may_change_rewards(layer)]
    if not changing:
        return None
    depth = len(layers) - 1
    if is_parallel(layers[depth]):
        return _ParallelMeter(layers, depth, overrides)
    # The penalty for an illegal move counts as the game's own, though a wrapper returns it.
    for n in reversed(range(changing[-1] + 1, depth)):
        if is_parallel(layers[n]):
            break
        depth = n if is_kind(layers[n], "TerminateIllegalWrapper") else depth
    return _TurnMeter(layers, depth, overrides)


def _may_change_rewards(wrapper: GameEnv) -> bool:
    """True for any wrapper from outside PettingZoo, and for PettingZoo's reward wrappers."""
    module = type(wrapper).__module__
    return not module.startswith("pettingzoo.") or "reward" in module
