"""Copies of a PettingZoo environment as one scene, stepped together in this process."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from canter.core.behaviour import Behaviour
from canter.core.errors import EnvError, setting_hint
from canter.core.masks import allows, as_mask
from canter.core.seeds import SEED_RANGE, Purpose, generator
from canter.envs.errors import blamed_on
from canter.envs.factory import EnvFactory
from canter.envs.host.sync_envs import native_actions
from canter.envs.multiagent.base import NOT_REPEATED, BehaviourInfo, MultiAgentStep, TeamResult
from canter.envs.multiagent.pettingzoo.entries import Heard, as_arrivals, unique_id
from canter.envs.multiagent.pettingzoo.games import AgentEntry
from canter.envs.multiagent.pettingzoo.instances import GameInstances
from canter.envs.multiagent.pettingzoo.rewards import EpisodeRewards
from canter.envs.multiagent.pettingzoo.trials import values_of
from canter.envs.starts.samplers import Sampler

log = logging.getLogger(__name__)

_LONGEST_TRAIL = 100_000
_MOST_HELD = 32
"""How many agents that have left can still be paid, in a game that lists fewer agents."""

Actions = Mapping[str, Iterator[tuple[np.ndarray, Any]]]
"""By behaviour, each action as it is stored and as the environment takes it."""


@dataclass
class _Episode:
    number: int
    options: dict[str, Any]
    rewards: EpisodeRewards = field(default_factory=lambda: EpisodeRewards(0, 0, ()))
    trail: list[np.ndarray] = field(default_factory=list)
    """The actions so far, from which a resume rebuilds the episode."""


class PettingZooEnv:
    """Episode `n` is reset with the seed plus `n`. Copy `c` plays `c`, `c + count` and so on."""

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
        """A scene for evaluation is opened `beside` that for training, which closes both."""
        self.label, self._seed, self._is_contest = factory.label, seed, is_contest
        self._settings, self._beside, self._is_disturbed = factory.settings, beside, False
        self._instances: GameInstances = (
            beside._instances if beside else GameInstances(factory, is_contest=is_contest)
        )
        try:
            self.games = self._instances.take(factory.settings.count)
            with blamed_on(self.label):
                for game in self.games:
                    game.look_inside(factory.settings)
            self._agent_mapping = self._instances.cast(self.games[0])
        except BaseException:
            self.close()
            raise
        self._is_metered = any(game.meter for game in self.games)
        if beside:
            beside._is_disturbed = True  # A new instance is tried against the first.
        self.roles: dict[str, BehaviourInfo] = {}
        self.teams: dict[int, set[str]] = {}
        self.team_count = self._agent_mapping.team_count
        """With those that have not played."""
        self.pooled: set[str] = set()
        """The behaviours whose learner pays each agent its groupmates' rewards too."""
        most_held = max(len(getattr(self.games[0].env, "possible_agents", ())), _MOST_HELD)
        self._most_held = most_held if factory.settings.late_rewards else 0
        self._warnings: set[str] = beside._warnings if beside else set()
        self._list_roles()
        self._parameters: dict[str, Sampler] = {}
        self._actions: Mapping[str, np.ndarray] = {}
        self.reset(seed)

    def receive(self) -> MultiAgentStep:
        heard: Heard = []
        results: list[TeamResult] = []
        ended: list[int] = []
        if self._beside and self._instances.is_single:
            self._beside._is_disturbed = True
        if self._is_disturbed:
            self._wants_reset, self._is_disturbed = self._wants_reset or not self._rewind(), False
        restarted = tuple(range(len(self.games))) if self._wants_reset else ()
        self._wants_reset, seat_of = False, self._agent_mapping.seat
        with blamed_on(self.label):
            chosen = {name: self._pairs(name, rows) for name, rows in self._actions.items()}
            for copy, game in enumerate(self.games):
                if not restarted:
                    pairs = [next(chosen[seat_of(x.agent).behaviour]) for x in game.asking]
                    heard += self._step(copy, pairs, results)
                    if not game.asking:
                        ended.append(copy)
                if restarted or not game.asking:
                    heard += self._start(copy, self._episodes[copy].number + len(self.games))
        return MultiAgentStep(
            self._arrivals(heard), restarted, results=tuple(results), ended_games=tuple(ended)
        )

    def answer(self, actions: Mapping[str, np.ndarray]) -> None:
        self._actions = actions

    def reset(self, seed: int | None = None) -> None:
        self._wants_reset = True
        if seed is not None:
            self._seed, count = seed, len(self.games)
            self._episodes = [_Episode(copy - count, {}) for copy in range(count)]

    def set_parameter(self, name: str, sampler: Sampler, seed: int) -> None:
        self._parameters[name] = sampler

    def held_rewards(self) -> dict[int, float]:
        return {
            unique_id(copy, seat.number): float(entry.reward)
            for copy, episode in enumerate(self._episodes)
            for seat, entry in episode.rewards.held.items()
        }

    def bookmark(self) -> Callable[[], dict[str, np.ndarray]]:
        marks, wants_reset = [(x, len(x.trail)) for x in self._episodes], self._wants_reset

        teams = [[team, sorted(names)] for team, names in self.teams.items()]

        def tensors() -> dict[str, np.ndarray]:
            action_log = [row for episode, length in marks for row in episode.trail[:length]]
            notes = [[episode.number, episode.options, length] for episode, length in marks]
            text = json.dumps(
                {"episodes": notes, "wants_reset": wants_reset, "teams": teams}
            ).encode()
            actions = np.concatenate([np.zeros(0, np.float32), *action_log])
            return {"notes": np.frombuffer(text, np.uint8), "actions": actions}

        return tensors

    def restore(self, tensors: dict[str, np.ndarray], *, replays: bool) -> MultiAgentStep | str:
        notes = json.loads(tensors["notes"].tobytes())
        if len(notes["episodes"]) != len(self.games):
            return "the number of games has changed"
        self._is_disturbed = False
        self._episodes = [_Episode(number, options) for number, options, _ in notes["episodes"]]
        self.teams |= {team: set(names) for team, names in notes["teams"]}
        if notes["wants_reset"]:
            return MultiAgentStep({})
        lengths = [length for _, _, length in notes["episodes"]]
        if not replays or max(lengths) >= _LONGEST_TRAIL:
            return "their actions are not replayed"
        (name,) = self.roles
        rows = np.array(tensors["actions"]).reshape(
            -1, self.roles[name].env_info.behaviour.codec.width
        )
        chosen, heard = {name: self._pairs(name, rows)}, []
        for copy, length in enumerate(lengths):
            if isinstance(asking := self._replay(copy, length, chosen), str):
                return asking
            heard += asking
        self._wants_reset = False
        return MultiAgentStep(self._arrivals(heard))

    def close(self) -> None:
        if not self._beside:
            self._instances.close()

    def _rewind(self) -> bool:
        """Put the first game back where it was, after another scene has played it."""
        game, trail = self.games[0], self._episodes[0].trail
        if not self._settings.restore or len(trail) >= _LONGEST_TRAIL:
            return False
        rows, expected = iter(trail), values_of(game.asking)

        def actions(name: str) -> Iterator[tuple[np.ndarray, Any]]:
            return (next(self._pairs(name, row[None])) for row in rows)

        outcome = self._replay(0, len(trail), {name: actions(name) for name in self.roles})
        return not isinstance(outcome, str) and np.array_equal(values_of(game.asking), expected)

    def _pairs(self, name: str, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
        """Each action as it is stored, and as the environment takes it."""
        behaviour = self._agent_mapping.behaviours[name]
        split = behaviour.codec.continuous
        decoded = behaviour.codec.decode(rows[:, :split], rows[:, split:])
        return zip(rows, native_actions(behaviour.action, decoded), strict=True)

    def _replay(self, copy: int, length: int, chosen: Actions) -> Heard | str:
        """Play a copy's episode again for `length` actions. Gives who then asks, or why not."""
        game, old, agent_mapping = self.games[copy], self._episodes[copy], self._agent_mapping
        try:
            with blamed_on(self.label):
                last = self._start(copy, old.number, old.options)
                while len(self._episodes[copy].trail) < length and game.asking:
                    names = [agent_mapping.seat(entry.agent).behaviour for entry in game.asking]
                    pairs = [next(chosen[name]) for name in names]
                    # A game that does not repeat itself may now forbid what it once allowed.
                    for entry, name, (row, _) in zip(game.asking, names, pairs, strict=True):
                        behaviour = self._behaviour_for(name, [entry])
                        codec, mask = behaviour.codec, entry.mask if behaviour.masked else None
                        if mask is not None and not allows(as_mask(mask, codec), row, codec):
                            return NOT_REPEATED
                    last = self._step(copy, pairs, [])
        except EnvError as error:
            return f"replaying their actions failed ({str(error).splitlines()[-1]})"
        asking = [x for x in last if not (x[2].terminated or x[2].truncated)]
        return asking or NOT_REPEATED

    def _start(self, copy: int, number: int, options: dict[str, Any] | None = None) -> Heard:
        seed = (self._seed + number) % SEED_RANGE
        options = self._draw_parameters(seed) if options is None else options
        rewards = EpisodeRewards(copy, self._most_held, self.pooled)
        self._episodes[copy] = _Episode(number, options, rewards)
        entries = self.games[copy].start(seed, options)
        if not self.games[copy].asking:
            raise EnvError(f"{self.label} has no agent that is to act after a reset.")
        heard = [(copy, self._agent_mapping.seat(entry.agent), entry) for entry in entries]
        return rewards.credit(heard, is_over=False)

    def _draw_parameters(self, seed: int) -> dict[str, Any]:
        if not self._parameters:
            return {}
        # A game makes its own generator with `default_rng(seed)`, and would draw the same numbers.
        is_separate = self._settings.parameter_seed == "separate"
        rng = generator(seed, Purpose.OPENINGS) if is_separate else np.random.default_rng(seed)
        return {name: x.draw(1, rng).item() for name, x in sorted(self._parameters.items())}

    def _step(
        self, copy: int, pairs: list[tuple[np.ndarray, Any]], results: list[TeamResult]
    ) -> Heard:
        game, episode, seat_of = self.games[copy], self._episodes[copy], self._agent_mapping.seat
        rows, actions = zip(*pairs, strict=True)
        if len(episode.trail) < _LONGEST_TRAIL:
            episode.trail += rows
        heard = [(copy, seat_of(entry.agent), entry) for entry in game.step(actions)]
        ready = episode.rewards.credit(heard, is_over=not game.asking)
        if self._is_contest:
            episode.rewards.add_to_returns(ready)
            results += () if game.asking else episode.rewards.results()
        if episode.rewards.has_lost_reward:
            self._warn_once(
                f"{self.label} paid an agent after {self._most_held} others had left since, which "
                "is too late to be counted. List all its agents in possible_agents."
            )
        return ready

    def _arrivals(self, heard: Heard) -> dict[str, np.ndarray]:
        self._list_roles()
        by_behaviour: dict[str, Heard] = defaultdict(list)
        for each in heard:
            by_behaviour[each[1].behaviour].append(each)
        for seat in {seat for _, seat, _ in heard}:
            self.teams.setdefault(seat.team, set()).add(seat.behaviour)
        try:
            return {
                k: as_arrivals(
                    x, self._behaviour_for(k, (y[2] for y in x)), is_metered=self._is_metered
                )
                for k, x in by_behaviour.items()
            }
        except (ValueError, TypeError) as error:
            raise EnvError(f"{self.label}: {error}.") from None

    def _behaviour_for(self, name: str, entries: Iterable[AgentEntry]) -> Behaviour:
        """With masks if these entries have one that the game had not shown at the start."""
        behaviour = self._agent_mapping.behaviours[name]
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

    def _list_roles(self) -> None:
        for name in list(self._agent_mapping.behaviours)[len(self.roles) :]:
            self.roles[name] = self._agent_mapping.role(name, self.label, len(self.games))
