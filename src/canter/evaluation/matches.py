"""Scoring a policy against an opponent, as each of its teams in turn."""

import dataclasses
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Mapping

import numpy as np

from canter.collect.episodes import Episodes
from canter.collect.multiagent.fixed_policies import scene_ticks
from canter.core.errors import UsageError
from canter.envs.multiagent.base import MultiAgentEnv
from canter.evaluation.multiagent import Match, NoAgentsError, behaviour_played_by, policy_group
from canter.evaluation.scores import Score
from canter.networks.policy import Policy

log = logging.getLogger(__name__)

_TICKS_TO_APPEAR = 200


def plan_match(
    scene: MultiAgentEnv,
    policy: Policy,
    companions: Mapping[str, Policy],
    opponents: Mapping[str, Policy],
    games: int,
) -> Match:
    """Return a `Match` that divides `games` evenly among the teams that `policy` can play as.

    The scene is first played at random, to discover its teams.
    """
    _discover_teams(scene)
    if len(scene.teams) < 2:
        raise UsageError(f"{scene.label} has only one team, so there is nobody to play against.")
    behaviour = behaviour_played_by(policy, scene, companions)
    teams = sorted(team for team, names in scene.teams.items() if behaviour in names)
    if not teams:
        raise NoAgentsError(scene)
    shares = zip(teams, np.array_split(range(games), len(teams)), strict=True)
    return Match(opponents, [team for team, share in shares for _ in share])


def match_score(match: Match, points: list[float | None], episodes: Episodes, limit: int) -> Score:
    """Return a match's score, from each game's `points` and the evaluated agents' `episodes`.

    A game whose points are None was cut at `limit` steps. It counts as a draw, with a warning.
    """
    games, counts = len(points), Counter(zip(match.teams, points, strict=True))
    by_team = {
        team: (counts[team, 1], counts[team, 0.5] + counts[team, None], counts[team, 0])
        for team in dict.fromkeys(match.teams)
    }
    wins, draws, losses = map(sum, zip(*by_team.values(), strict=True))
    if cut := points.count(None):
        log.warning(
            f"{cut} of {games} games were given up after {limit:,} steps, and count as draws. "
            "evaluation.max_steps sets that limit."
        )
    return dataclasses.replace(
        Score.of(episodes, games),
        success_rate=None,
        wins=wins,
        draws=draws,
        losses=losses,
        by_team=by_team,
        cut=cut,
    )


def _discover_teams(scene: MultiAgentEnv) -> None:
    """Play one game at random, because a scene lists a team only once the team has played."""
    group_for = functools.cache(lambda name: policy_group(None, scene.behaviours[name]))
    ticks = scene_ticks(scene, lambda name, team: group_for(name), np.random.default_rng(0))
    for step, _ in itertools.islice(ticks, _TICKS_TO_APPEAR):
        if step.results and len(scene.teams) > 1:
            return
