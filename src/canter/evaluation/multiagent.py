"""Stepping a scene for `play_episodes`, and choosing the policy that each of its agents follows."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from canter.collect.acting_policy import ActingPolicy
from canter.collect.multiagent.agent_table import PATIENCE
from canter.collect.multiagent.fixed_policies import SceneTicks, scene_ticks
from canter.collect.multiagent.policy_groups import PolicyGroup
from canter.core.behaviour import Behaviour
from canter.core.errors import UsageError
from canter.core.seeds import SEED_RANGE, Purpose, generator
from canter.envs.env_info import EnvInfo
from canter.envs.multiagent.base import BehaviourInfo, MultiAgentEnv
from canter.envs.multiagent.pettingzoo.env import PettingZooEnv
from canter.evaluation.counted_episodes import CountedEpisodes
from canter.evaluation.play import PlayedSteps
from canter.networks.policy import Policy
from canter.networks.settings import NetworkSettings

_MOST_EMPTY_GAMES = 200
"""After so many games in a row without an evaluated agent, the evaluation is given up."""


class NoAgentsError(UsageError):
    """A scene has shown no agent that the evaluated policy can play."""

    def __init__(self, scene: MultiAgentEnv) -> None:
        super().__init__(f"{scene.label} has no agents that this one can play.")


class Match(NamedTuple):
    """Whom an evaluated policy plays against."""

    opponents: Mapping[str, Policy]
    """By behaviour. If this is empty, the opponents act at random."""
    teams: Sequence[int]
    """For each game, the team that the evaluated policy plays as."""


class SceneEpisodeRunner:
    """Plays a scene that has a single copy, and scores the episodes of one behaviour's agents.

    In PettingZoo, each batch of `batches` is one game. Unity has no games, so the first `count`
    agent episodes to begin are scored, or in a match the first `count` results. The scene is reset
    when an agent has reached the limit on decisions and no scored episode is left to finish.
    """

    def __init__(
        self,
        scene: MultiAgentEnv,
        companions: Callable[[], Mapping[str, Policy]] = dict,
        match: Match | None = None,
    ) -> None:
        """`companions` returns other behaviours' policies. Any without one acts at random."""
        self.has_games, self.match = isinstance(scene, PettingZooEnv), match
        self.points: list[float | None] = []
        """The evaluated team's points in each game of the latest match.

        1 is a win, 0.5 a draw and 0 a loss. None marks a game that was cut.
        """
        self._scene, self._companions = scene, companions

    @property
    def env_info(self) -> EnvInfo | None:
        # All behaviours of a scene have the same limits.
        return next((info.env_info for info in self._scene.behaviours.values()), None)

    def batches(
        self, policy: ActingPolicy, count: int, seed: int, max_steps: int, *, observed: bool
    ) -> Iterator[Iterator[PlayedSteps]]:
        scene, match, companions = self._scene, self.match, self._companions()
        lanes = max((info.lanes for info in scene.behaviours.values()), default=1)
        self.points, played, episodes = [], 0, 0
        skipped = skipped_in_row = 0  # Games without an evaluated agent, which do not count.
        while played < count:
            team = match.teams[played] if match else None
            wanted = match.teams[played:count].count(team) if match else count - played
            counted = CountedEpisodes(
                policy, lanes, max_steps, None if self.has_games or match else wanted
            )
            own_seed = (seed + played + skipped) % SEED_RANGE
            scene.reset(own_seed)
            lineup = _Lineup(scene, counted, companions, match.opponents if match else {}, team)
            ticks = scene_ticks(scene, lineup.group_for, generator(own_seed, Purpose.EVALUATION))
            yield self._play(ticks, counted, team, wanted, max_steps)
            episodes += counted.finished
            if self.has_games and (match or counted.finished):
                played, skipped_in_row = played + 1, 0
            elif self.has_games:
                skipped, skipped_in_row = skipped + 1, skipped_in_row + 1
                if skipped_in_row >= _MOST_EMPTY_GAMES:
                    raise NoAgentsError(scene)
            else:
                played = len(self.points) if match else episodes
        if not episodes:
            raise NoAgentsError(scene)

    def _play(
        self,
        ticks: SceneTicks,
        counted: CountedEpisodes,
        team: int | None,
        wanted: int,
        limit: int,
    ) -> Iterator[PlayedSteps]:
        """Play one game, or in Unity at most `wanted` episodes or results of `team`."""
        scene, waits_for_game = self._scene, bool(self.has_games or self.match)
        points: list[float | None] = []
        waited = 0  # Ticks since the latest result, or since the latest step of a counted agent.
        for step, transitions in ticks:
            yield from counted.add(step, transitions, scene)
            points += (news := [result.points for result in step.results if result.team == team])
            if step.ended_games or len(points) >= wanted or counted.is_complete:
                break
            waited = 0 if (news if waits_for_game else counted.group in transitions) else waited + 1
            # In a turn-based game, each agent's decision may take a tick of its own.
            turns = sum(info.lanes for info in scene.behaviours.values()) if waits_for_game else 1
            if waited > max(limit * turns, PATIENCE):
                if not (self.has_games or counted.group.agent_table.episode_count):
                    raise NoAgentsError(scene)
                counted.stop_admitting()
            if counted.is_stuck(scene):
                yield from counted.give_up_all(scene)
                points.append(None)
                break
        yield from counted.flush()
        if self.match:  # A team that sat the game out has drawn.
            self.points += (points or [0.5])[:wanted]


class _Lineup:
    """Decides which policy each agent follows, from one reset of a scene to the next."""

    def __init__(
        self,
        scene: MultiAgentEnv,
        counted: CountedEpisodes,
        companions: Mapping[str, Policy],
        opponents: Mapping[str, Policy],
        team: int | None,
    ) -> None:
        """All teams other than `team` are opponents. With None, there are no opponents."""
        self._scene, self._counted, self._team = scene, counted, team
        self._companions, self._opponents = companions, opponents
        self._groups: dict[tuple[str, bool], PolicyGroup] = {}

    def group_for(self, behaviour: str, team: int) -> PolicyGroup:
        if (key := (behaviour, self._team not in (None, team))) not in self._groups:
            self._groups[key] = self._new_group(*key)
        return self._groups[key]

    def _new_group(self, behaviour: str, is_opponent: bool) -> PolicyGroup:
        scene, counted, opponents = self._scene, self._counted, self._opponents
        evaluated, info = counted.policy, scene.behaviours[behaviour]
        if is_opponent:
            if behaviour not in opponents and len(opponents) > 1:
                names = ", ".join(opponents)
                raise UsageError(f"there is no agent for {behaviour}, only for {names}.")
            policy = opponents.get(behaviour) or next(iter(opponents.values()), None)
        elif behaviour != behaviour_played_by(evaluated.policy, scene, self._companions):
            policy = self._companions.get(behaviour)
        elif counted.group not in self._groups.values():
            return counted.group
        else:  # Unity shows the policy's own behaviour only now. It counts from the next reset on.
            counted.stop_admitting()
            policy = evaluated.policy
        return policy_group(policy, info, deterministic=evaluated.deterministic)


def behaviour_played_by(
    policy: Policy, scene: MultiAgentEnv, companions: Mapping[str, Policy]
) -> str | None:
    """Return the name of the scene's behaviour that `policy` plays, or None if none fits yet.

    That is the policy's own name if the scene has it, and otherwise the first behaviour that the
    policy fits and that has no companion. Raises a `UsageError` if the policy does not fit the
    behaviour of its own name, or the scene's only behaviour.
    """
    own = policy.behaviour.name
    for name in (
        [own] if own in scene.behaviours else [x for x in scene.behaviours if x not in companions]
    ):
        conflict = policy.conflict_with(scene.behaviours[name].env_info.behaviour, acting_only=True)
        if not conflict:
            return name
        if name == own or len(scene.behaviours) == 1:
            raise UsageError(f"this agent cannot play {name}: {conflict}")
    return None


def policy_group(
    policy: Policy | None, info: BehaviourInfo, *, deterministic: bool = False
) -> PolicyGroup:
    """A group of one behaviour's agents that follows `policy`, or with None acts at random."""
    if policy is None:
        return PolicyGroup(_random_policy(info.env_info.behaviour), info.lanes)
    if conflict := policy.conflict_with(info.env_info.behaviour, acting_only=True):
        raise UsageError(f"the agent for {info.name} cannot play it: {conflict}")
    return PolicyGroup(ActingPolicy(policy, deterministic=deterministic), info.lanes)


@functools.lru_cache(maxsize=32)
def _random_policy(behaviour: Behaviour) -> ActingPolicy:
    """A policy that draws uniformly from the allowed actions."""
    network = NetworkSettings(hidden=(), normalize=False)
    policy = Policy(behaviour, network, np.random.default_rng(0))
    return ActingPolicy(jax.device_put(policy), jax.device_put(np.float32(1)))
