"""One interface to a PettingZoo environment, whether that is parallel or turn-based."""

import abc
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence

from canter.core.errors import SettingError
from canter.core.settings import Values
from canter.envs.describe import action_codec
from canter.envs.final_info import floats_in
from canter.envs.masks.readers import METHOD
from canter.envs.multiagent.pettingzoo.entries import (
    FINAL_NUMBERS,
    AgentEntry,
    copied,
    late_reward,
    new_entry,
)
from canter.envs.multiagent.pettingzoo.layers import GameEnv, game_layers, is_parallel
from canter.envs.multiagent.pettingzoo.masks import MaskOf, find_masks
from canter.envs.multiagent.pettingzoo.meters import GameMeter, Reward, find_meter
from canter.envs.settings import EnvSettings
from canter.envs.wrappers.action_repeat import is_allowed
from canter.envs.wrappers.layers import Overrides


class Game(abc.ABC):
    """A PettingZoo environment whose resets and steps return a list of `AgentEntry`.

    If `late_rewards` is true, an agent that gets a reward while it is not in the game gets an entry
    too.
    """

    def __init__(self, env: GameEnv, *, late_rewards: bool) -> None:
        self.env, self._late_rewards = env, late_rewards
        self.asking: list[AgentEntry] = []
        """The latest entries of the agents that must act next. Empty once the game is over."""
        self.on_step: Callable[[], None] | None = None
        """Called after each step of `env`, which is the moment to render a frame."""
        self.meter: GameMeter | None = None
        self._mask_of: MaskOf | None = None
        self._max_steps: int | None = None
        self._action_repeat = 1
        self.codec_of = functools.cache(lambda agent: action_codec(env.action_space(agent)))
        """Returns the `ActionCodec` of an agent's action space."""
        self._reset_env, self._step_env = env.reset, env.step

    def configure(self, settings: EnvSettings) -> None:
        """From the next reset on, apply the settings for masks, scores, limits and repeats."""
        self._max_steps, self._action_repeat = settings.max_steps, settings.action_repeat
        layers, overrides = game_layers(self.env), Overrides()
        self._mask_of = None if settings.masks == "reset" else find_masks(layers, overrides)
        if settings.scored_reward == "task":
            self.meter = find_meter(layers, overrides)
        if overrides:
            self._reset_env = functools.partial(overrides.call, self.env, "reset")
            self._step_env = functools.partial(overrides.call, self.env, "step")

    def start(self, seed: int, options: Values | None) -> list[AgentEntry]:
        """Reset the environment, and return the first entries."""
        # A copy, because a game may pop its options, and a resume needs them again.
        given = {"options": dict(options)} if options else {}
        entries = self._start({"seed": seed} | given)
        if self.meter:
            self.meter.restart()
        return self._finish(self._with_own_rewards(entries))

    def step(self, actions: Sequence[object]) -> list[AgentEntry]:
        """Apply one action for each entry in `asking`, and return the entries that follow."""
        decided = self.asking
        entries = self._step_once(actions) if self._action_repeat == 1 else self._repeat(actions)
        if self._max_steps and self.asking and self._count(decided) >= self._max_steps:
            return self._truncate(entries)
        return entries

    def _step_once(self, actions: Sequence[object]) -> list[AgentEntry]:
        if not self.meter:
            return self._finish(self._step(actions))
        entries = self._finish(self._with_own_rewards(self._step(actions)))
        self.meter.check(is_over=not self.asking)
        return entries

    def _repeat(self, actions: Sequence[object]) -> list[AgentEntry]:
        """Hold the actions for `action_repeat` steps, and add up each agent's rewards.

        An agent that ends drops out while the others go on. All agents decide again as soon as a
        new agent joins, or a mask forbids an action that is being held.
        """
        held = {entry.agent: action for entry, action in zip(self.asking, actions, strict=True)}
        ended: list[AgentEntry] = []
        earned: dict[Hashable, Reward] = {}
        for steps_left in reversed(range(self._action_repeat)):
            entries = [
                x._replace(reward=earned.pop(x.agent, 0.0) + x.reward)
                for x in self._step_once([held[x.agent] for x in self.asking])
            ]
            held = {x.agent: held[x.agent] for x in self.asking if self._may_repeat(x, held)}
            if not (steps_left and held and len(held) == len(self.asking)):
                break
            ended += [x for x in entries if x.agent not in held]
            earned = {x.agent: x.reward for x in entries if x.agent in held}
        return ended + entries

    def _may_repeat(self, entry: AgentEntry, held: Mapping[Hashable, object]) -> bool:
        if entry.agent not in held or (mask := entry.mask) is None:
            return entry.agent in held
        codec = self.codec_of(entry.agent)
        return not codec.branches or is_allowed(held[entry.agent], mask, codec)

    def _truncate(self, entries: list[AgentEntry]) -> list[AgentEntry]:
        """End the game for all agents, as its own time limit would."""
        entries = entries + self._with_own_rewards(self._waiting_entries())
        return self._finish([x if x.terminated else self._truncated(x) for x in entries])

    def _truncated(self, entry: AgentEntry) -> AgentEntry:
        numbers = {FINAL_NUMBERS: floats_in(self._infos.get(entry.agent))}
        return entry._replace(truncated=True, info=numbers | (entry.info or {}))

    def _finish(self, entries: list[AgentEntry]) -> list[AgentEntry]:
        """Return the entries with masks added, and set `asking` to the entries that are not done.

        If every entry is done, the game is over, and all are marked `is_last`.
        """
        if self._mask_of:
            entries = [_with_mask(entry, self._mask_of) for entry in entries]
        self.asking = [entry for entry in entries if not (entry.terminated or entry.truncated)]
        return entries if self.asking else [AgentEntry._make((*x[:-1], True)) for x in entries]

    def _with_own_rewards(self, entries: list[AgentEntry]) -> list[AgentEntry]:
        """Return the entries with each reward as a `RewardPair`, or unchanged if there is no meter.

        An entry is added for each agent that has left and still has a reward in the meter.
        """
        if not (meter := self.meter):
            return entries
        entries = [x._replace(reward=meter.pair(x.agent, x.reward)) for x in entries]
        # A wrapper may have dropped a late reward.
        owed = meter.owed_beside(self.env.agents) if self._late_rewards else ()
        return entries + [late_reward(agent, meter.pair(agent, 0)) for agent in owed]

    @property
    @abc.abstractmethod
    def _infos(self) -> Mapping[Hashable, object]:
        """Each agent's `info` after the latest step."""

    @abc.abstractmethod
    def _start(self, arguments: Values) -> list[AgentEntry]: ...

    @abc.abstractmethod
    def _step(self, actions: Sequence[object]) -> list[AgentEntry]: ...

    @abc.abstractmethod
    def _count(self, decided: list[AgentEntry]) -> int:
        """Count one decision for the agents in `decided`. Returns the count `max_steps` limits."""

    @abc.abstractmethod
    def _waiting_entries(self) -> list[AgentEntry]:
        """Return an entry for each agent that is still in the game, but whose turn it is not."""


class ParallelGame(Game):
    """A `ParallelEnv`: every agent acts at every step, and `max_steps` limits those steps."""

    @property
    def _infos(self) -> Mapping[Hashable, object]:
        return self._latest_infos

    def _start(self, arguments: Values) -> list[AgentEntry]:
        self._decisions = 0
        seen, infos = self._reset_env(**arguments)
        return [new_entry(x, seen[x], 0, False, False, infos.get(x)) for x in self.env.agents]

    def _step(self, actions: Sequence[object]) -> list[AgentEntry]:
        before = {entry.agent: entry.observation for entry in self.asking}
        seen, rewards, ended, cut, infos = self._step_env(dict(zip(before, actions, strict=True)))
        self._latest_infos, present = infos, dict.fromkeys(self.env.agents)
        agents = before | present
        entries = [
            new_entry(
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
            entries += [late_reward(k, x) for k, x in rewards.items() if k not in agents and x]
        if self.on_step:
            self.on_step()
        return entries

    def _count(self, decided: list[AgentEntry]) -> int:
        self._decisions += 1
        return self._decisions

    def _waiting_entries(self) -> list[AgentEntry]:
        return []


class TurnGame(Game):
    """An `AECEnv`: one agent acts at a time, and `max_steps` limits the moves of each agent."""

    @property
    def _infos(self) -> Mapping[Hashable, object]:
        return self.env.infos

    def configure(self, settings: EnvSettings) -> None:
        if settings.action_repeat > 1:
            raise SettingError(
                "env.action_repeat",
                f"{type(self.env.unwrapped).__name__} is played in turns, and the other agents' "
                "moves change what a repeated move would mean. Remove this setting, or give the "
                "game's parallel form if all its agents really act at once.",
            )
        super().configure(settings)

    def _start(self, arguments: Values) -> list[AgentEntry]:
        self._reset_env(**arguments)
        self._latest: dict[Hashable, AgentEntry] = {}
        """The latest entry of each agent that has had a turn and has not ended."""
        self._gone: dict[Hashable, None] = {}
        self._moves: Counter[Hashable] = Counter()
        return self._until_a_turn([])

    def _step(self, actions: Sequence[object]) -> list[AgentEntry]:
        if self._gone and self._late_rewards:
            payments = self._move(actions[0])
        else:
            self._step_env(actions[0])
            payments = []
        if self.on_step:
            self.on_step()
        return self._until_a_turn(payments)

    def _count(self, decided: list[AgentEntry]) -> int:
        self._moves[decided[0].agent] += 1
        return self._moves[self.asking[0].agent]

    def _waiting_entries(self) -> list[AgentEntry]:
        env = self.env
        totals, ended = env._cumulative_rewards, env.terminations
        return [
            new_entry(x, env.observe(x), totals[x], ended[x], False, env.infos.get(x))
            for x in env.agents
            if x != self.asking[0].agent
        ]

    def _until_a_turn(self, entries: list[AgentEntry]) -> list[AgentEntry]:
        """Step past the agents that have ended, until an agent must act or the game is over.

        Returns `entries`, then the final entries of the agents that ended, and then the entry of
        the agent that must act, if there is one.
        """
        env, ended = self.env, set()
        while agents := env.agents:
            entry = new_entry(env.agent_selection, *env.last())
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
            entries.append(new_entry(agent, seen, reward, not is_cut, bool(is_cut), info))
            self._gone[agent] = None
        return entries

    def _move(self, action: object) -> list[AgentEntry]:
        """Step the game, and return entries for the rewards of agents that have already left.

        `last()` never returns such a reward, so it is read from the game's `rewards` and
        `_cumulative_rewards`.
        """
        env = self.env
        table, before = getattr(env, "rewards", {}), self._rewards_of_gone()
        self._step_env(action)
        is_rebuilt, payments = getattr(env, "rewards", table) is not table, []
        for agent, (reward, total) in self._rewards_of_gone().items():
            # A value that merely stays in a table is left over from an earlier step.
            if agent in before and (is_rebuilt or (reward, total) != before[agent]):
                paid = reward or (total - before[agent][1] if total else 0)
                payments += [late_reward(agent, paid)] if paid else []
        return payments

    def _rewards_of_gone(self) -> dict[Hashable, tuple[float, float]]:
        """For each agent that has left, its latest reward and its cumulative reward."""
        env = self.env
        rewards, totals = getattr(env, "rewards", {}), getattr(env, "_cumulative_rewards", {})
        gone = (agent for agent in self._gone if agent not in env.agents)
        return {x: (float(rewards.get(x, 0)), float(totals.get(x, 0))) for x in gone}


def game_of(env: GameEnv, *, late_rewards: bool = True) -> Game:
    """Return `env` as a `ParallelGame` or a `TurnGame`, whichever matches its API."""
    return (ParallelGame if is_parallel(env) else TurnGame)(env, late_rewards=late_rewards)


def _with_mask(entry: AgentEntry, mask_of: MaskOf) -> AgentEntry:
    if entry.terminated or entry.truncated or entry.mask is not None:
        return entry
    if (mask := mask_of(entry.agent)) is None:
        return entry
    return entry._replace(info={**(entry.info or {}), METHOD: copied(mask)})
