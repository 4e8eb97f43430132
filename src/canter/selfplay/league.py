"""Tracking which of a scene's teams is learning, and updating Elo ratings from their games."""

from collections.abc import Iterable
from statistics import fmean

import numpy as np

from canter.core.tensors import Tensors
from canter.envs.multiagent.base import MultiAgentEnv, TeamResult
from canter.selfplay.pool import SnapshotPool

RATING = "self_play/rating"
"""The metric that holds the Elo rating of the policy that is being trained."""


def rating_change(rating: float, opponent: float, points: float, step: float) -> float:
    """Return the change in a player's Elo `rating` after one game.

    `opponent` is the other player's rating. `points` is 1 for a win, 0.5 for a draw and 0 for a
    loss. `step` is Elo's K factor.
    """
    return step * (points - 1 / (1 + 10 ** ((opponent - rating) / 400)))


class League:
    """Lets the teams of a scene take turns to learn, and rates their policies.

    All self-play behaviours of a scene share one league. A behaviour without self-play has no pool
    here, and learns all the time.
    """

    def __init__(self, scene: MultiAgentEnv) -> None:
        self._scene = scene
        self.pools: dict[str, SnapshotPool] = {}
        self.finished: set[str] = set()
        """The behaviours that have taken all their steps."""
        self._learning = -1
        self._steps = self._changed_at = 0

    @property
    def teams(self) -> dict[int, list[str]]:
        """By team, the names of its behaviours that train by self-play."""
        teams = ((team, sorted(x & self.pools.keys())) for team, x in self._scene.teams.items())
        return {team: names for team, names in sorted(teams) if names}

    @property
    def learning(self) -> int:
        """The team that is learning: at first the lowest team that has played, or else -1."""
        if self._learning < 0:
            self._learning = min(self.teams, default=-1)
        return self._learning

    def rate(self, results: Iterable[TeamResult]) -> None:
        """Move the ratings of the learning team and of its opponents by these games' results."""
        for result in results:
            if not (result.is_rated and result.team == self.learning):
                continue
            teams = self.teams
            ours = [self.pools[name] for name in teams[result.team]]
            for team in sorted(teams.keys() - {result.team}):
                opponents = [self.pools[name].opponent(team) for name in teams[team]]
                own, other = (
                    fmean(x.latest.rating for x in ours),
                    fmean(x.rating for x in opponents),
                )
                step = ours[0].settings.rating_step / (len(teams) - 1)
                change = rating_change(own, other, result.points, step)
                for pool in ours:
                    pool.latest.rating += change
                for opponent in opponents:
                    opponent.rating -= change

    def count(self, steps: int, every: int) -> bool:
        """Add learned `steps`, and return whether it has now become another team's turn to learn.

        The turn passes after `every` steps, or when the learning team has taken all its steps.
        Passing the turn resets the scene.
        """
        self._steps += steps
        return (
            self._pass_on()
            if self._steps - self._changed_at >= every
            else self.pass_on_if_finished()
        )

    def pass_on_if_finished(self) -> bool:
        """Pass the turn if the learning team has taken all its steps. Return whether it passed."""
        return self.finished.issuperset(self.teams.get(self.learning, ())) and self._pass_on()

    def _pass_on(self) -> bool:
        able = [team for team, names in self.teams.items() if not self.finished.issuperset(names)]
        following = next((team for team in able if team > self.learning), min(able, default=None))
        if following is None or following == self.learning:
            return False
        self._learning, self._changed_at = following, self._steps
        for pool in self.pools.values():
            pool.opponents.clear()
        self._scene.reset()
        return True

    def snapshot(self) -> Tensors:
        return {"counts": np.array([self._steps, self._changed_at, self.learning])}

    def restore(self, tensors: Tensors) -> None:
        """Restore the step counts and the learning team, unless newer ones are already restored.

        Each behaviour's checkpoint holds a copy, and the copies may be from different steps.
        """
        if tensors["counts"][0] >= self._steps:
            self._steps, self._changed_at, self._learning = tensors["counts"].tolist()
