"""Scoring a policy in a scene, where an episode is that of one agent."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from canter.collect.acting_policy import ActingPolicy
from canter.collect.episodes import Episodes
from canter.collect.multiagent.agent_table import AgentTable
from canter.collect.multiagent.policy_groups import MultiAgentPlayer, PolicyGroup
from canter.core.errors import UsageError
from canter.core.seeds import Purpose, generator
from canter.envs.multiagent.base import BehaviourInfo, MultiAgentEnv
from canter.evaluation.multiagent_episodes import (
    Outcome,
    as_episodes,
    finished,
    given_up,
    is_past,
    longest_wait,
)
from canter.evaluation.scores import DEFAULT_LIMIT, Scorer
from canter.networks.policy import Policy
from canter.networks.settings import NetworkSettings

Companions = Callable[[], Mapping[str, Policy]]
"""The policies of a scene's behaviours, by name."""


class SceneEvaluator(Scorer):
    """The policy plays each behaviour that it fits and that has no companion. The rest are random.

    The first episodes to begin are counted, since the first to end would be the short ones.
    A scene in which an agent plays past the limit is restarted once no counted episode is in play.
    """

    def __init__(self, scene: MultiAgentEnv, max_steps: int | None, companions: Companions) -> None:
        super().__init__(max_steps or DEFAULT_LIMIT)
        self._scene, self._companions = scene, companions

    def _play(self, acting_policy: ActingPolicy, episodes: int, seed: int) -> Episodes:
        policy, side = acting_policy.policy, PolicyGroup(acting_policy, 1)
        others = {k: x for k, x in self._companions().items() if k != policy.behaviour.name}

        @functools.cache
        def side_for(name: str) -> PolicyGroup:
            role = self._scene.behaviours[name]
            if name in others:
                return fitting_side(
                    ActingPolicy(others[name], deterministic=acting_policy.deterministic), role
                )
            if name == policy.behaviour.name or not side.agent_table.episodes:
                if not (
                    conflict := policy.conflict_with(role.env_info.behaviour, acting_only=True)
                ):
                    return side
                if name == policy.behaviour.name or len(self._scene.behaviours) == 1:
                    raise UsageError(f"this agent cannot play {name}: {conflict}")
            return random_side(role)

        self._scene.reset(seed)
        rng = generator(seed, Purpose.EVALUATION)
        play = MultiAgentPlayer(self._scene, lambda role, team: side_for(role.name), rng)
        return self._first_episodes(play, side, episodes)

    def _first_episodes(self, play: MultiAgentPlayer, side: PolicyGroup, count: int) -> Episodes:
        found: dict[int, Outcome] = {}
        scene, agent_table, wanted = self._scene, side.agent_table, count
        idle = begun_before = 0  # Ticks with no news of the side, and episodes before a restart.
        while len(found) < count:
            heard = play.tick()[1]
            idle = 0 if side in heard else idle + 1
            is_overdue = is_past(self._limit, heard.values())
            is_idle = idle > longest_wait(scene, self._limit, for_game=False)
            if is_idle and agent_table.episodes == begun_before:
                raise UsageError(f"{scene.label} has no agents that this one can play.")
            news = finished(heard[side], self._limit) if side in heard else {}
            abandoned = self._abandoned(agent_table, idle, is_overdue=is_overdue)
            for number, outcome in (abandoned | news).items():
                if number < wanted:
                    found.setdefault(number, outcome)
            is_stuck = (is_overdue or is_idle or abandoned) and agent_table.episodes > begun_before
            if (is_stuck or agent_table.episodes >= wanted) and found.keys() >= _below(
                wanted, agent_table
            ):
                if agent_table.episodes >= wanted:
                    wanted += count - len(found)  # A restart has cut the others off.
                if is_stuck and len(found) < count:
                    scene.reset()
                    idle, begun_before = 0, agent_table.episodes
        return as_episodes(found[number] for number in sorted(found))

    def _abandoned(
        self, agent_table: AgentTable, idle: int, *, is_overdue: bool
    ) -> dict[int, Outcome]:
        """The episodes of agents that wait for a game which does not end, or have fallen silent."""
        silences = agent_table.silences + idle
        usual = longest_wait(self._scene, self._limit, for_game=False)
        if not (is_overdue or (silences > usual).any()):
            return {}
        held = self._scene.held_rewards()
        for_held = -1 if is_overdue else longest_wait(self._scene, self._limit, for_game=True)
        episodes = zip(
            agent_table.agents, silences, given_up(agent_table, held).items(), strict=True
        )
        return dict(
            episode
            for agent, silence, episode in episodes
            if silence > (for_held if agent in held else usual)
        )


def fitting_side(acting_policy: ActingPolicy, role: BehaviourInfo) -> PolicyGroup:
    if conflict := acting_policy.policy.conflict_with(role.env_info.behaviour, acting_only=True):
        raise UsageError(f"the agent for {role.name} cannot play it: {conflict}")
    return PolicyGroup(acting_policy, role.lanes)


def random_side(role: BehaviourInfo) -> PolicyGroup:
    network = NetworkSettings(hidden=(), normalize=False)
    policy = Policy(role.env_info.behaviour, network, np.random.default_rng(0))
    return PolicyGroup(ActingPolicy(policy, np.float32(1)), role.lanes)  # type: ignore[arg-type]


def _below(limit: int, agent_table: AgentTable) -> set[int]:
    """The numbers below `limit` of the episodes in play."""
    return {number for number in agent_table.playing["episode"].tolist() if number < limit}
