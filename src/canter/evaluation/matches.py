"""Playing a policy against an opponent, from each of its seats in turn."""

import functools
import logging
from collections import Counter
from collections.abc import Container, Mapping

import numpy as np

from canter.collect.acting_policy import ActingPolicy
from canter.collect.multiagent.agent_table import AgentTransitions
from canter.collect.multiagent.policy_groups import MultiAgentPlayer, PolicyGroup
from canter.core.errors import UsageError
from canter.core.seeds import Purpose, generator
from canter.envs.multiagent.base import BehaviourInfo, MultiAgentEnv
from canter.evaluation.multiagent import fitting_side, random_side
from canter.evaluation.multiagent_episodes import Outcome, finished, given_up, is_past, longest_wait
from canter.evaluation.scores import DEFAULT_LIMIT, Score
from canter.networks.policy import Policy

log = logging.getLogger(__name__)

_TICKS_TO_APPEAR = 200


class Match:
    """Both sides are policies by behaviour. Where the opponent has none at all, it is random."""

    def __init__(
        self,
        scene: MultiAgentEnv,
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
        rng, by_team, cut = generator(seed, Purpose.EVALUATION), {}, 0
        outcomes: list[Outcome] = []
        for team, share in zip(seats, np.array_split(range(games), len(seats)), strict=True):
            if len(share):
                self._scene.reset(seed + int(share[0]))
                points, own = self._play(team, len(share), rng)
                by_team[team] = points[1], points[0.5] + points[None], points[0]
                outcomes, cut = outcomes + own, cut + points[None]
        wins, draws, losses = map(sum, zip(*by_team.values(), strict=True))
        returns, faults = [x.earned for x in outcomes], sum(x.faulty for x in outcomes)
        if cut:
            log.warning(
                f"{cut} of {games} games were given up after {self._limit:,} steps, and count as "
                "draws. evaluation.max_steps sets that limit."
            )
        if faults:
            log.warning(f"NaN or infinity ended {faults} of the agent's episodes.")
        mean, deviation = (float(x(returns or [0])) for x in (np.mean, np.std))
        record = wins, draws, losses, by_team
        return Score(games, mean, deviation, None, returns, faults, *record, cut=cut)

    def seats(self, behaviour: str) -> list[int]:
        """The teams in which it plays, which one game at random shows."""
        rng = np.random.default_rng(0)
        scene, side_for = self._scene, functools.cache(lambda x: random_side(scene.behaviours[x]))
        play = MultiAgentPlayer(scene, lambda role, team: side_for(role.name), rng)
        for _ in range(_TICKS_TO_APPEAR):
            if play.tick()[0].results and len(scene.teams) > 1:
                break
        if len(scene.teams) < 2:
            raise UsageError(
                f"{scene.label} has only one team, so there is nobody to play against."
            )
        return sorted(
            team for team, x in scene.teams.items() if behaviour in x or len(scene.behaviours) == 1
        )

    def _play(
        self, own: int, games: int, rng: np.random.Generator
    ) -> tuple[Counter[float | None], list[Outcome]]:
        """How often the team got each number of points (None for a game that was given up), and
        its agents' episodes."""

        @functools.cache
        def side_for(name: str, is_ours: bool) -> PolicyGroup:
            side = self._side(self._scene.behaviours[name], self._ours if is_ours else self._theirs)
            if is_ours:
                ours[side] = {}
            return side

        ours: dict[PolicyGroup, dict[int, Outcome]] = {}
        play = MultiAgentPlayer(
            self._scene, lambda role, team: side_for(role.name, team == own), rng
        )
        points: list[float | None] = []
        idle = 0
        while len(points) < games:
            tick, heard = play.tick()
            news = [result.points for result in tick.results if result.team == own]
            points += news
            for side in ours.keys() & heard.keys():
                for number, outcome in finished(heard[side]).items():
                    ours[side].setdefault(number, outcome)
            idle = 0 if news else idle + 1
            if idle >= self._limit and self._is_endless(heard, ours, idle):
                held = self._scene.held_rewards()
                for side, found in ours.items():
                    for number, outcome in given_up(side.agent_table, held).items():
                        found.setdefault(number, outcome)
                points, idle = [*points, None], 0
                self._scene.reset()
        return Counter(points[:games]), [x for found in ours.values() for x in found.values()]

    def _is_endless(
        self, heard: Mapping[PolicyGroup, AgentTransitions], ours: Container[PolicyGroup], idle: int
    ) -> bool:
        """The limit counts an agent's decisions, of which a turn-based game has few to a tick."""
        return (
            is_past(
                self._limit, (transitions for side, transitions in heard.items() if side in ours)
            )
            or is_past(self._limit + 1, heard.values())
            or idle > longest_wait(self._scene, self._limit, for_game=True)
        )

    def _side(self, role: BehaviourInfo, policies: Mapping[str, Policy]) -> PolicyGroup:
        if not policies:
            return random_side(role)
        if role.name not in policies and len(policies) > 1:
            raise UsageError(f"there is no agent for {role.name}, only for {', '.join(policies)}.")
        policy = policies.get(role.name) or next(iter(policies.values()))
        return fitting_side(ActingPolicy(policy, deterministic=self._deterministic), role)
