"""Scoring a policy in a scene, where an episode is that of one agent."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from canter.agent.evaluation import DEFAULT_LIMIT, Scorer
from canter.agent.scene_episodes import (
    Outcome,
    as_episodes,
    finished,
    given_up,
    is_past,
    longest_wait,
)
from canter.collect.chooser import Chooser
from canter.collect.episodes import Episodes
from canter.collect.roster import Roster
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
    A scene in which an agent plays past the limit is restarted once no counted episode is in play.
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
        found: dict[int, Outcome] = {}
        scene, roster, wanted = self._scene, side.roster, count
        idle = begun_before = 0  # Ticks with no news of the side, and episodes before a restart.
        while len(found) < count:
            heard = play.tick()[1]
            idle = 0 if side in heard else idle + 1
            is_overdue = is_past(self._limit, heard.values())
            is_idle = idle > longest_wait(scene, self._limit, for_game=False)
            if is_idle and roster.episodes == begun_before:
                raise UsageError(f"{scene.label} has no agents that this one can play.")
            news = finished(heard[side], self._limit) if side in heard else {}
            abandoned = self._abandoned(roster, idle, is_overdue=is_overdue)
            for number, outcome in (abandoned | news).items():
                if number < wanted:
                    found.setdefault(number, outcome)
            is_stuck = (is_overdue or is_idle or abandoned) and roster.episodes > begun_before
            if (is_stuck or roster.episodes >= wanted) and found.keys() >= _below(wanted, roster):
                if roster.episodes >= wanted:
                    wanted += count - len(found)  # A restart has cut the others off.
                if is_stuck and len(found) < count:
                    scene.reset()
                    idle, begun_before = 0, roster.episodes
        return as_episodes(found[number] for number in sorted(found))

    def _abandoned(self, roster: Roster, idle: int, *, is_overdue: bool) -> dict[int, Outcome]:
        """The episodes of agents that wait for a game which does not end, or have fallen silent."""
        silences = roster.silences + idle
        usual = longest_wait(self._scene, self._limit, for_game=False)
        if not (is_overdue or (silences > usual).any()):
            return {}
        held = self._scene.held_rewards()
        for_held = -1 if is_overdue else longest_wait(self._scene, self._limit, for_game=True)
        episodes = zip(roster.agents, silences, given_up(roster, held).items(), strict=True)
        return dict(
            episode
            for agent, silence, episode in episodes
            if silence > (for_held if agent in held else usual)
        )


def fitting_side(chooser: Chooser, role: Role) -> Side:
    if conflict := chooser.policy.conflict_with(role.task.behaviour, acting_only=True):
        raise UsageError(f"the agent for {role.name} cannot play it: {conflict}")
    return Side(chooser, role.lanes)


def random_side(role: Role) -> Side:
    network = NetworkSettings(hidden=(), normalize=False)
    policy = Policy(role.task.behaviour, network, np.random.default_rng(0))
    return Side(Chooser(policy, np.float32(1)), role.lanes)  # type: ignore[arg-type]


def _below(limit: int, roster: Roster) -> set[int]:
    """The numbers below `limit` of the episodes in play."""
    return {number for number in roster.playing["episode"].tolist() if number < limit}
