"""Playing a policy against an opponent, from each of its seats in turn."""

import functools
from collections import Counter
from collections.abc import Mapping

import numpy as np

from canter.agent.evaluation import DEFAULT_LIMIT, Score
from canter.agent.scene_evaluation import fitting_side, random_side
from canter.collect.chooser import Chooser
from canter.collect.sides import Performance, Side
from canter.core.errors import UsageError
from canter.core.seeds import Purpose, generator
from canter.envs.scene import Role, Scene
from canter.networks.policy import Policy

_TICKS_TO_APPEAR = 200


class Match:
    """Both sides are policies by behaviour. Where the opponent has none at all, it is random."""

    def __init__(
        self,
        scene: Scene,
        ours: Mapping[str, Policy],
        theirs: Mapping[str, Policy],
        max_steps: int | None,
        *,
        deterministic: bool,
    ) -> None:
        self._scene, self._ours, self._theirs = scene, ours, theirs
        self._limit, self._deterministic = max_steps or DEFAULT_LIMIT, deterministic

    def score(self, seats: list[int], games: int, seed: int) -> Score:
        """The games are shared out among these teams."""
        rng, by_team, returns = generator(seed, Purpose.EVALUATION), {}, []
        for team, share in zip(seats, np.array_split(range(games), len(seats)), strict=True):
            if len(share):
                self._scene.reset(seed + int(share[0]))
                points, earned = self._play(team, len(share), rng)
                by_team[team] = points[1], points[0.5], points[0]
                returns += earned
        wins, draws, losses = map(sum, zip(*by_team.values(), strict=True))
        mean, deviation = (float(x(returns or [0])) for x in (np.mean, np.std))
        return Score(games, mean, deviation, None, returns, 0, wins, draws, losses, by_team)

    def seats(self, behaviour: str) -> list[int]:
        """The teams in which it plays, which one game at random shows."""
        rng = np.random.default_rng(0)
        scene, side_for = self._scene, functools.cache(lambda x: random_side(scene.roles[x]))
        play = Performance(scene, lambda role, team: side_for(role.name), rng)
        for _ in range(_TICKS_TO_APPEAR):
            if play.tick()[0].results and len(scene.teams) > 1:
                break
        if len(scene.teams) < 2:
            raise UsageError(
                f"{scene.label} has only one team, so there is nobody to play against."
            )
        return sorted(
            team for team, x in scene.teams.items() if behaviour in x or len(scene.roles) == 1
        )

    def _play(self, own: int, games: int, rng: np.random.Generator) -> tuple[Counter, list[float]]:
        @functools.cache
        def side_for(name: str, is_ours: bool) -> Side:
            side = self._side(self._scene.roles[name], self._ours if is_ours else self._theirs)
            ours.extend([side] * is_ours)
            return side

        ours: list[Side] = []
        play = Performance(self._scene, lambda role, team: side_for(role.name, team == own), rng)
        points: list[float] = []
        returns, idle = [], 0
        while len(points) < games:
            tick, heard = play.tick()
            news = [result.points for result in tick.results if result.team == own]
            points += news
            for ended in (heard[side].ended.before for side in ours if side in heard):
                returns += (ended["return"] + ended["group_return"]).tolist()
            idle = 0 if news else idle + 1
            if idle >= self._limit:  # A game that never ends is a draw.
                points, idle = [*points, 0.5], 0
                self._scene.reset()
        return Counter(points[:games]), returns

    def _side(self, role: Role, policies: Mapping[str, Policy]) -> Side:
        if not policies:
            return random_side(role)
        if role.name not in policies and len(policies) > 1:
            raise UsageError(f"there is no agent for {role.name}, only for {', '.join(policies)}.")
        policy = policies.get(role.name) or next(iter(policies.values()))
        return fitting_side(Chooser(policy, deterministic=self._deterministic), role)
