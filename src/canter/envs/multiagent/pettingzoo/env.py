"""Copies of a PettingZoo game as one `MultiAgentEnv`, stepped together."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from canter.core.behaviour import Behaviour
from canter.core.errors import EnvError, setting_hint
from canter.core.masks import allows, as_mask
from canter.core.seeds import SEED_RANGE
from canter.core.settings import Values
from canter.envs.errors import blamed_on
from canter.envs.factory import EnvFactory
from canter.envs.host.sync_envs import native_actions
from canter.envs.multiagent.base import (
    NOT_REPEATED,
    BehaviourInfo,
    MultiAgentStep,
    TeamResult,
    unique_id,
)
from canter.envs.multiagent.pettingzoo.agent_mapping import AgentSlot
from canter.envs.multiagent.pettingzoo.entries import (
    AgentEntry,
    PlacedEntry,
    as_records,
    final_infos,
)
from canter.envs.multiagent.pettingzoo.instances import GameInstances
from canter.envs.multiagent.pettingzoo.rewards import EpisodeRewards
from canter.envs.multiagent.pettingzoo.stepping import GameReply, GameRequest, WorkerGames
from canter.envs.multiagent.pettingzoo.trials import values_of
from canter.envs.starts.samplers import Sampler

log = logging.getLogger(__name__)

_MAX_LOGGED_ACTIONS = 100_000
"""A longer game is not replayed, so that one which never ends cannot fill the memory."""
_MOST_HELD = 32
"""The limit on held-back final entries in one game, unless `possible_agents` is longer."""

_ActionPairs: TypeAlias = Iterator[tuple[np.ndarray, object]]
"""Yields each action in two forms: the flat array that is logged, and the game's own form."""


@dataclass
class _Episode:
    """The game that one copy is playing."""

    number: int
    options: Values
    rewards: EpisodeRewards = field(default_factory=lambda: EpisodeRewards(0, 0, ()))
    asking: list[AgentEntry] = field(default_factory=list)
    """The entries that await an action."""
    action_log: list[np.ndarray] = field(default_factory=list)
    """All agents' actions so far, from which a resume rebuilds the game."""


class PettingZooEnv:
    """The `MultiAgentEnv` of `env.count` copies of a game. Each copy steps once in each `receive`.

    Game `n` is reset with `seed + n`, and copy `c` plays the games `c`, `c + count` and so on.
    An evaluation scene gets the training scene as `beside`, and is closed with that scene. The
    evaluation scene always runs in this process.
    """

    _wants_reset: bool
    _episodes: list[_Episode]

    def __init__(
        self,
        factory: EnvFactory,
        seed: int,
        *,
        is_contest: bool,
        beside: "PettingZooEnv | None" = None,
    ) -> None:
        self.label, self._seed, self._is_contest = factory.label, seed, is_contest
        self._settings, self._beside = factory.settings, beside
        self._is_disturbed = False
        """Whether another scene may have stepped the first copy's instance, which then needs a
        replay."""
        self._instances: GameInstances = (
            beside._instances if beside else GameInstances(factory, is_contest=is_contest)
        )
        try:
            self._copies, self._mapping = self._instances.open(
                factory.settings.count, may_use_workers=beside is None, factory=factory
            )
        except BaseException:
            self.close()
            raise
        if beside:
            beside._is_disturbed = True  # A new instance is tried against the first.
        self.games = self._copies.local
        """The copies of the game, for rendering. Empty if they are in worker processes."""
        self.game_count = self._copies.count
        self.behaviours: dict[str, BehaviourInfo] = {}
        self.teams: dict[int, set[str]] = {}
        self.team_count = self._mapping.team_count
        """How many teams the game's agents form, including teams that have not yet played."""
        self.pooled: set[str] = set()
        """The behaviours whose learner adds groupmates' rewards to each agent's own."""
        most_held = max(self._mapping.listed_count, _MOST_HELD)
        self._most_held = most_held if factory.settings.late_rewards else 0
        self._warnings: set[str] = beside._warnings if beside else set()
        self._list_behaviours()
        self._parameters: dict[str, Sampler] = {}
        self._actions: Mapping[str, np.ndarray] = {}
        self.reset(seed)

    @property
    def has_one_instance(self) -> bool:
        """Whether instances of the game disturb each other, so that only one may be played."""
        return self._instances.is_single

    def receive(self) -> MultiAgentStep:
        if self._beside and self._instances.is_single:
            self._beside._is_disturbed = True
        if self._is_disturbed:
            self._wants_reset, self._is_disturbed = self._wants_reset or not self._rewind(), False
        count, episodes = self.game_count, self._episodes
        restarted = tuple(range(count)) if self._wants_reset else ()
        self._wants_reset = False
        placed: list[PlacedEntry] = []
        results: list[TeamResult] = []
        ended: list[int] = []
        with blamed_on(self.label):
            chosen = {name: self._pairs(name, rows) for name, rows in self._actions.items()}
            requests: list[GameRequest] = [
                (
                    copy,
                    None if restarted else self._take_actions(episode, chosen),
                    (self._seed + episode.number + count) % SEED_RANGE,
                    None,
                )
                for copy, episode in enumerate(episodes)
            ]
            for reply in self._copies.play(requests):
                copy, _, asking, options = reply
                if options is not None:
                    episodes[copy] = self._new_episode(copy, episodes[copy].number + count, options)
                placed += self._credit(reply)
                if not asking:
                    ended.append(copy)
                    results += episodes[copy].rewards.results() if self._is_contest else ()
        return MultiAgentStep(
            self._records(placed),
            restarted,
            results=tuple(results),
            ended_games=tuple(ended),
            final_infos=final_infos(placed),
        )

    def answer(self, actions: Mapping[str, np.ndarray]) -> None:
        self._actions = actions

    def reset(self, seed: int | None = None) -> None:
        self._wants_reset = True
        if seed is not None:
            self._seed, count = seed, self.game_count
            self._episodes = [_Episode(copy - count, {}) for copy in range(count)]

    def set_parameter(self, name: str, sampler: Sampler, seed: int) -> None:
        if self._parameters.get(name) is not sampler:
            self._parameters[name] = sampler
            self._copies.set_parameters(self._parameters)

    def held_rewards(self) -> dict[int, float]:
        return {
            unique_id(copy, slot.number): float(entry.reward)
            for copy, episode in enumerate(self._episodes)
            for slot, entry in episode.rewards.held.items()
        }

    def bookmark(self) -> Callable[[], dict[str, np.ndarray]]:
        marks, wants_reset = [(x, len(x.action_log)) for x in self._episodes], self._wants_reset
        teams = [[team, sorted(names)] for team, names in self.teams.items()]

        def tensors() -> dict[str, np.ndarray]:
            rows = [row for episode, length in marks for row in episode.action_log[:length]]
            episodes = [[episode.number, episode.options, length] for episode, length in marks]
            notes = json.dumps({"episodes": episodes, "wants_reset": wants_reset, "teams": teams})
            actions = np.concatenate([np.zeros(0, np.float32), *rows])
            return {"notes": np.frombuffer(notes.encode(), np.uint8), "actions": actions}

        return tensors

    def restore(self, tensors: dict[str, np.ndarray], *, replays: bool) -> MultiAgentStep | str:
        notes = json.loads(tensors["notes"].tobytes())
        if len(notes["episodes"]) != self.game_count:
            return "the number of games has changed"
        self._is_disturbed = False
        self._episodes = [_Episode(number, options) for number, options, _ in notes["episodes"]]
        self.teams |= {team: set(names) for team, names in notes["teams"]}
        if notes["wants_reset"]:
            return MultiAgentStep({})
        lengths = [length for _, _, length in notes["episodes"]]
        if not replays or max(lengths) >= _MAX_LOGGED_ACTIONS:
            return "their actions are not replayed"
        (name,) = self.behaviours
        width = self._mapping.behaviours[name].codec.width
        chosen = {name: self._pairs(name, np.array(tensors["actions"]).reshape(-1, width))}
        placed = []
        for copy, length in enumerate(lengths):
            if isinstance(asking := self._replay(copy, length, chosen), str):
                return asking
            placed += asking
        self._wants_reset = False
        return MultiAgentStep(self._records(placed))

    def close(self) -> None:
        if not self._beside:
            self._instances.close()

    def _pairs(self, name: str, rows: np.ndarray) -> _ActionPairs:
        behaviour = self._mapping.behaviours[name]
        split = behaviour.codec.continuous
        decoded = behaviour.codec.decode(rows[:, :split], rows[:, split:])
        return zip(rows, native_actions(behaviour.action, decoded), strict=True)

    def _take_actions(
        self, episode: _Episode, chosen: Mapping[str, _ActionPairs]
    ) -> tuple[object, ...]:
        """Return the next action in `chosen` for each agent that must act, and log the actions.

        `chosen` holds an iterator of actions for each behaviour name, and this advances them.
        """
        slots = self._mapping.slots
        pairs = [next(chosen[slots[entry.agent].behaviour]) for entry in episode.asking]
        rows, actions = zip(*pairs, strict=True)
        if len(episode.action_log) < _MAX_LOGGED_ACTIONS:
            episode.action_log += rows
        return actions

    def _new_episode(self, copy: int, number: int, options: Values) -> _Episode:
        return _Episode(number, options, EpisodeRewards(copy, self._most_held, self.pooled))

    def _credit(self, reply: GameReply) -> list[PlacedEntry]:
        """Update a copy's episode from a step or a reset, and return the entries to learn from.

        Final entries may be held back for late rewards: see `EpisodeRewards`.
        """
        copy, entries, asking, options = reply
        if options is not None and not asking:
            raise EnvError(f"{self.label} has no agent that is to act after a reset.")
        episode, slot_of = self._episodes[copy], self._mapping.slots.get
        episode.asking = asking
        placed = [(copy, slot_of(x.agent) or self._add_agent(copy, x), x) for x in entries]
        ready = episode.rewards.credit(placed, is_over=not asking)
        if self._is_contest and options is None:
            episode.rewards.add_to_returns(ready)
        if episode.rewards.has_lost_reward:
            self._warn_once(
                f"{self.label} paid an agent after {self._most_held} others had left since, which "
                "is too late to be counted. List all its agents in possible_agents."
            )
        return ready

    def _add_agent(self, copy: int, entry: AgentEntry) -> AgentSlot:
        return self._mapping.add(entry.agent, self._copies.spaces_of(copy, entry.agent))

    def _rewind(self) -> bool:
        """Replay the first copy's logged actions, and return whether it reached the same state."""
        old = self._episodes[0]
        if not self._settings.restore or len(old.action_log) >= _MAX_LOGGED_ACTIONS:
            return False
        rows = iter(old.action_log)  # Shared, since the behaviours' rows are interleaved.

        def pairs(name: str) -> _ActionPairs:
            return (next(self._pairs(name, row[None])) for row in rows)

        outcome = self._replay(
            0, len(old.action_log), {name: pairs(name) for name in self.behaviours}
        )
        if isinstance(outcome, str):
            return False
        return np.array_equal(values_of(self._episodes[0].asking), values_of(old.asking))

    def _replay(
        self, copy: int, length: int, chosen: Mapping[str, _ActionPairs]
    ) -> list[PlacedEntry] | str:
        """Play a copy's game again from its reset, for `length` actions.

        Returns the entries that then await an action, or else the reason for failing.
        """
        old = self._episodes[copy]
        episode = self._episodes[copy] = self._new_episode(copy, old.number, old.options)
        seed = (self._seed + old.number) % SEED_RANGE
        try:
            with blamed_on(self.label):
                last = self._credit(next(self._copies.play([(copy, None, seed, old.options)])))
                while (taken := len(episode.action_log)) < length and episode.asking:
                    actions = self._take_actions(episode, chosen)
                    # A game that does not repeat itself may now forbid what it once allowed.
                    if not all(map(self._allows, episode.asking, episode.action_log[taken:])):
                        return NOT_REPEATED
                    last = self._credit(next(self._copies.play([(copy, actions, None, None)])))
        except EnvError as error:
            return f"replaying their actions failed ({str(error).splitlines()[-1]})"
        return [x for x in last if not (x[2].terminated or x[2].truncated)] or NOT_REPEATED

    def _allows(self, entry: AgentEntry, action: np.ndarray) -> bool:
        behaviour = self._behaviour_for(self._mapping.slots[entry.agent].behaviour, [entry])
        codec, mask = behaviour.codec, entry.mask if behaviour.masked else None
        return mask is None or bool(allows(as_mask(mask, codec), action, codec))

    def _records(self, placed: list[PlacedEntry]) -> dict[str, np.ndarray]:
        """Pack the entries into records by behaviour, and update `behaviours` and `teams`."""
        self._list_behaviours()
        by_behaviour: dict[str, list[PlacedEntry]] = defaultdict(list)
        for each in placed:
            by_behaviour[each[1].behaviour].append(each)
        for slot in {slot for _, slot, _ in placed}:
            self.teams.setdefault(slot.team, set()).add(slot.behaviour)
        records = {}
        for name, own in by_behaviour.items():
            try:
                behaviour = self._behaviour_for(name, (entry for _, _, entry in own))
                records[name] = as_records(own, behaviour, is_metered=self._copies.is_metered)
            except (ValueError, TypeError) as error:
                raise EnvError(f"{self.label}: {error}.") from None
        return records

    def _behaviour_for(self, name: str, entries: Iterable[AgentEntry]) -> Behaviour:
        """Return the behaviour `name`, as a masked copy if an entry has an unexpected mask.

        The first unexpected mask logs a warning.
        """
        behaviour = self._mapping.behaviours[name]
        is_settled = behaviour.masked or self._settings.masks == "reset"
        if is_settled or not behaviour.codec.branches or all(x.mask is None for x in entries):
            return behaviour
        self._warn_once(
            f"{self.label} has begun to give action masks, which are obeyed. For an agent that "
            f"learns with the masks, train with {setting_hint('env.masks', 'always')}."
        )
        return replace(behaviour, masked=True)

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning(message)

    def _list_behaviours(self) -> None:
        count = self.game_count
        for name in list(self._mapping.behaviours)[len(self.behaviours) :]:
            placement = f"in {count} game{'s' * (count > 1)}"
            if isinstance(self._copies, WorkerGames):
                placement += f" {self._copies.placement}"
            self.behaviours[name] = self._mapping.behaviour_info(name, self.label, count, placement)
