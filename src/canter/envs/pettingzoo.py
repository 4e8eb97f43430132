"""Copies of a PettingZoo environment as one scene, stepped together in this process."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from canter.core.behaviour import Behaviour
from canter.core.errors import EnvError
from canter.core.masks import MASK_KEY, as_mask, check_open
from canter.core.records import UNKNOWABLE
from canter.core.seeds import SEED_RANGE
from canter.core.spaces import as_stored
from canter.envs.board import success_of
from canter.envs.casting import Casting, Seat, mask_of
from canter.envs.games import Entry, Game, game_of
from canter.envs.group import close_all, native_actions
from canter.envs.samplers import Sampler
from canter.envs.scene import Result, Role, Tick, arrival_dtype, blank_faults
from canter.envs.source import Source, blamed_on

_LONGEST_TRAIL = 100_000

Heard = list[tuple[int, Seat, Entry]]
"""Entries, each with its copy."""


@dataclass
class _Episode:
    number: int
    options: dict[str, Any]
    trail: list[np.ndarray] = field(default_factory=list)
    """Its actions so far, from which a resume rebuilds it."""
    returns: dict[Seat, float] = field(default_factory=lambda: defaultdict(float))
    arrears: dict[Seat, Any] = field(default_factory=dict)
    """For each agent that has had an entry: what it was paid before its first move, until that."""

    def with_arrears(self, seat: Seat, entry: Entry) -> Entry:
        if seat in self.arrears or entry.terminated or entry.truncated:
            owed, self.arrears[seat] = self.arrears.get(seat), 0
            return entry._replace(reward=entry.reward + owed) if owed else entry
        self.arrears[seat] = entry.reward
        return entry._replace(reward=0)


class GameScene:
    """Episode `n` is reset with the seed plus `n`. Copy `c` plays `c`, `c + count` and so on."""

    _wants_reset: bool
    _episodes: list[_Episode]

    def __init__(self, source: Source, seed: int, *, fresh: bool, is_contest: bool) -> None:
        self.label, self._seed, self._is_contest = source.label, seed, is_contest
        self._borrowed = int(source.is_object and not fresh)
        self.games: list[Game] = []
        try:
            for number in range(source.settings.count):
                self.games.append(game_of(source.build(fresh=fresh or number > 0)))
            with blamed_on(self.label):
                entries = self.games[0].start(0, None)
                has_masks = any(MASK_KEY in (entry.info or {}) for entry in entries)
                self._casting = Casting(self.games[0].env, source.settings, has_masks, is_contest)
        except BaseException:
            self.close()
            raise
        self.roles: dict[str, Role] = {}
        self.teams: dict[int, set[str]] = {}
        self.team_count = self._casting.team_count
        """With those that have not played."""
        self._list_roles()
        self._parameters: dict[str, Sampler] = {}
        self._actions: Mapping[str, np.ndarray] = {}
        self.reset(seed)

    def receive(self) -> Tick:
        heard: Heard = []
        results: list[Result] = []
        restarted = tuple(range(len(self.games))) if self._wants_reset else ()
        self._wants_reset = False
        with blamed_on(self.label):
            chosen = {name: self._pairs(name, rows) for name, rows in self._actions.items()}
            for copy, game in enumerate(self.games):
                if not restarted:
                    heard += self._step(copy, chosen, results)
                if restarted or not game.asking:
                    heard += self._start(copy, self._episodes[copy].number + len(self.games))
        return Tick(self._arrivals(heard), restarted, results=tuple(results))

    def answer(self, actions: Mapping[str, np.ndarray]) -> None:
        self._actions = actions

    def reset(self, seed: int | None = None) -> None:
        self._wants_reset = True
        if seed is not None:
            self._seed, count = seed, len(self.games)
            self._episodes = [_Episode(copy - count, {}) for copy in range(count)]

    def set_parameter(self, name: str, sampler: Sampler, seed: int) -> None:
        self._parameters[name] = sampler

    def bookmark(self) -> Callable[[], dict[str, np.ndarray]]:
        marks, wants_reset = [(x, len(x.trail)) for x in self._episodes], self._wants_reset

        teams = [[team, sorted(names)] for team, names in self.teams.items()]

        def tensors() -> dict[str, np.ndarray]:
            trails = [row for episode, length in marks for row in episode.trail[:length]]
            notes = [[episode.number, episode.options, length] for episode, length in marks]
            text = json.dumps(
                {"episodes": notes, "wants_reset": wants_reset, "teams": teams}
            ).encode()
            actions = np.concatenate([np.zeros(0, np.float32), *trails])
            return {"notes": np.frombuffer(text, np.uint8), "actions": actions}

        return tensors

    def restore(self, tensors: dict[str, np.ndarray], *, replays: bool) -> Tick | str:
        notes = json.loads(tensors["notes"].tobytes())
        self._episodes = [_Episode(number, options) for number, options, _ in notes["episodes"]]
        self.teams |= {team: set(names) for team, names in notes["teams"]}
        if notes["wants_reset"]:
            return Tick({})
        lengths = [length for _, _, length in notes["episodes"]]
        if not replays or max(lengths) >= _LONGEST_TRAIL:
            return "their actions are not replayed"
        (name,) = self.roles
        rows = np.array(tensors["actions"]).reshape(-1, self.roles[name].task.behaviour.codec.width)
        chosen, heard = {name: self._pairs(name, rows)}, []
        try:
            with blamed_on(self.label):
                for copy, (old, length) in enumerate(
                    zip(list(self._episodes), lengths, strict=True)
                ):
                    last = self._start(copy, old.number, old.options)
                    while len(self._episodes[copy].trail) < length and self.games[copy].asking:
                        last = self._step(copy, chosen, [])
                    heard += [x for x in last if not (x[2].terminated or x[2].truncated)]
        except EnvError as error:
            return f"replaying their actions failed ({str(error).splitlines()[-1]})"
        self._wants_reset = False
        return Tick(self._arrivals(heard))

    def close(self) -> None:
        close_all([game.env for game in self.games[self._borrowed :]])

    def _pairs(self, name: str, rows: np.ndarray) -> Any:
        """An iterator over each action as it is stored, and as the environment takes it."""
        behaviour = self._casting.behaviours[name]
        continuous, discrete = np.split(rows, [behaviour.codec.continuous], axis=1)
        decoded = behaviour.codec.decode(continuous, discrete)
        return zip(rows, native_actions(behaviour.action, decoded), strict=True)

    def _start(self, copy: int, number: int, options: dict[str, Any] | None = None) -> Heard:
        seed = (self._seed + number) % SEED_RANGE
        if options is None:
            rng = np.random.default_rng(seed) if self._parameters else None
            options = {k: x.draw(1, rng).item() for k, x in sorted(self._parameters.items())}  # type: ignore[arg-type]
        self._episodes[copy] = _Episode(number, options)
        entries = self.games[copy].start(seed, options)
        if not self.games[copy].asking:
            raise EnvError(f"{self.label} has no agent that is to act after a reset.")
        seated = [(self._casting.seat(entry.agent), entry) for entry in entries]
        return [(copy, seat, self._episodes[copy].with_arrears(seat, x)) for seat, x in seated]

    def _step(self, copy: int, chosen: Mapping[str, Any], results: list[Result]) -> Heard:
        game, episode, seat_of = self.games[copy], self._episodes[copy], self._casting.seat
        pairs = [next(chosen[seat_of(entry.agent).behaviour]) for entry in game.asking]
        if len(episode.trail) < _LONGEST_TRAIL:
            episode.trail += (row for row, _ in pairs)
        heard = [(copy, seat_of(x.agent), x) for x in game.step([action for _, action in pairs])]
        heard = [(copy, seat, episode.with_arrears(seat, entry)) for _, seat, entry in heard]
        if self._is_contest:
            for _, seat, entry in heard:
                episode.returns[seat] += float(entry.reward)
            results += () if game.asking else _results(episode.returns)
        return heard

    def _arrivals(self, heard: Heard) -> dict[str, np.ndarray]:
        self._list_roles()
        by_behaviour: dict[str, Heard] = defaultdict(list)
        for each in heard:
            by_behaviour[each[1].behaviour].append(each)
        for seat in {seat for _, seat, _ in heard}:
            self.teams.setdefault(seat.team, set()).add(seat.behaviour)
        try:
            return {
                k: _as_arrivals(x, self._casting.behaviours[k]) for k, x in by_behaviour.items()
            }
        except (ValueError, TypeError) as error:
            raise EnvError(f"{self.label}: {error}.") from None

    def _list_roles(self) -> None:
        for name in list(self._casting.behaviours)[len(self.roles) :]:
            self.roles[name] = self._casting.role(name, self.label)


def _results(returns: Mapping[Seat, float]) -> list[Result]:
    """Each team's mean return, against the best of the others'."""
    teams: dict[int, list[float]] = defaultdict(list)
    for seat, earned in returns.items():
        teams[seat.team].append(earned)
    means = {team: sum(each) / len(each) for team, each in sorted(teams.items())}
    bests = {own: max((x for team, x in means.items() if team != own), default=0) for own in means}
    return [Result(k, 0.5 + 0.5 * (x > bests[k]) - 0.5 * (x < bests[k])) for k, x in means.items()]


def _as_arrivals(heard: Sequence[tuple[int, Seat, Entry]], behaviour: Behaviour) -> np.ndarray:
    arrivals: Any = np.zeros(len(heard), arrival_dtype(behaviour))
    copies, seats, entries = zip(*heard, strict=True)
    numbers, _, teams, groups = zip(*seats, strict=True)
    _, observations, rewards, terminated, truncated, infos, _ = zip(*entries, strict=True)
    arrivals["copy"], arrivals["team"], arrivals["reward"] = copies, teams, rewards
    arrivals["agent"] = arrivals["copy"] * 2**32 + numbers
    arrivals["group"] = (arrivals["copy"] * 2**32 + groups) * np.sign(groups)
    has_ended = np.array(terminated, bool)
    arrivals["done"] = is_done = has_ended | np.array(truncated, bool)
    arrivals["interrupted"], arrivals["success"] = is_done & ~has_ended, -1
    for index in np.flatnonzero(is_done):
        success = success_of(infos[index] or {})
        arrivals["success"][index] = (
            success if success >= 0 or entries[index].is_last else UNKNOWABLE
        )
    parts, seen = [behaviour.observation.split(x) for x in observations], arrivals["seen"]
    for name, leaf in behaviour.observation.leaves.items():
        seen[name] = as_stored(name, leaf, [each[name] for each in parts])
    if behaviour.masked:
        seen[MASK_KEY] = _masks(list(map(mask_of, observations, infos)), behaviour)
        check_open(seen[MASK_KEY][~is_done], behaviour.codec.branches)
    blank_faults(arrivals, behaviour)
    return arrivals


def _masks(masks: Sequence[Any], behaviour: Behaviour) -> Any:
    size = behaviour.mask_size
    if all(isinstance(mask, np.ndarray) and mask.shape == (size,) for mask in masks):
        return masks
    return [np.ones(size, bool) if x is None else as_mask(x, behaviour.codec) for x in masks]
