"""Scoring a policy in a scene, where an episode is that of one agent."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from canter.agent.evaluation import DEFAULT_LIMIT, Scorer
from canter.collect.chooser import Chooser
from canter.collect.episodes import Episodes
from canter.collect.roster import Moves
from canter.collect.sides import Performance, Side
from canter.core.errors import UsageError
from canter.core.seeds import Purpose, generator
from canter.envs.scene import Role, Scene
from canter.networks.policy import Policy
from canter.networks.settings import NetworkSettings

Companions = Callable[[], Mapping[str, Policy]]
"""The policies of a scene's behaviours, by name."""


class SceneEvaluator(Scorer):
    """The policy plays each behaviour that it fits and that has no companion. The rest are random.

    The first episodes to begin are counted, since the first to end would be the short ones.
    """

    def __init__(self, scene: Scene, max_steps: int | None, companions: Companions) -> None:
        super().__init__(max_steps or DEFAULT_LIMIT)
        self._scene, self._companions = scene, companions

    def _play(self, chooser: Chooser, episodes: int, seed: int) -> Episodes:
        policy, side = chooser.policy, Side(chooser, 1)
        others = {k: x for k, x in self._companions().items() if k != policy.behaviour.name}

        @functools.cache
        def side_for(name: str) -> Side:
            role = self._scene.roles[name]
            if name in others:
                return fitting_side(
                    Chooser(others[name], deterministic=chooser.deterministic), role
                )
            if name == policy.behaviour.name or not side.roster.episodes:
                if not (conflict := policy.conflict_with(role.task.behaviour, acting_only=True)):
                    return side
                if name == policy.behaviour.name or len(self._scene.roles) == 1:
                    raise UsageError(f"this agent cannot play {name}: {conflict}")
            return random_side(role)

        self._scene.reset(seed)
        rng = generator(seed, Purpose.EVALUATION)
        play = Performance(self._scene, lambda role, team: side_for(role.name), rng)
        return self._first_episodes(play, side, episodes)

    def _first_episodes(self, play: Performance, side: Side, count: int) -> Episodes:
        found: dict[int, tuple[float, int, int, bool, bool]] = {}
        roster, wanted, idle = side.roster, count, 0
        while len(found) < count:
            moves = play.tick()[1].get(side)
            idle = 0 if moves else idle + 1
            if idle > self._limit:
                raise UsageError(f"{self._scene.label} has no agents that this one can play.")
            for number, result in _results(moves, self._limit) if moves else ():
                if number < wanted:
                    found.setdefault(number, result)
            if roster.episodes >= wanted and set(found) >= _below(wanted, roster.playing):
                wanted += count - len(found)  # A restart has cut the others off.
        return Episodes(*map(np.array, zip(*(found[key] for key in sorted(found)), strict=True)))


def fitting_side(chooser: Chooser, role: Role) -> Side:
    if conflict := chooser.policy.conflict_with(role.task.behaviour, acting_only=True):
        raise UsageError(f"the agent for {role.name} cannot play it: {conflict}")
    return Side(chooser, role.lanes)


def random_side(role: Role) -> Side:
    network = NetworkSettings(hidden=(), normalize=False)
    policy = Policy(role.task.behaviour, network, np.random.default_rng(0))
    return Side(Chooser(policy, np.float32(1)), role.lanes)  # type: ignore[arg-type]


def _results(moves: Moves, limit: int) -> list[tuple[int, tuple[float, int, int, bool, bool]]]:
    """The number of each episode that is over, with its fields of `Episodes`."""
    before, after = moves.before, moves.after
    is_over = after["done"] | after["faulty"]
    columns = (
        before["return"] + before["group_return"],
        before["length"],
        np.where(after["done"], after["success"], -1),
        after["faulty"],
        ~is_over,
    )
    (places,) = np.nonzero(is_over | (before["length"] >= limit))
    return [(int(before["episode"][n]), tuple(x[n] for x in columns)) for n in places]


def _below(limit: int, playing: np.ndarray) -> set[int]:
    return set(playing["episode"][playing["episode"] < limit].tolist())
