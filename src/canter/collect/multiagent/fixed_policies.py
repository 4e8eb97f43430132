"""Stepping a scene in which no policy learns: for evaluation, and for Unity's `--inference`."""

import functools
from collections.abc import Callable, Collection, Iterator

import numpy as np

from canter.collect.multiagent.agent_table import AgentTransitions
from canter.collect.multiagent.policy_groups import PolicyGroup, PolicyGroups
from canter.collect.multiagent.scene_runner import SceneRunner
from canter.envs.multiagent.base import BehaviourInfo, MultiAgentEnv, MultiAgentStep

SceneTicks = Iterator[tuple[MultiAgentStep, dict[PolicyGroup, AgentTransitions]]]
"""Steps of a scene, each with the transitions that it completed, by `PolicyGroup`."""


def scene_ticks(
    scene: MultiAgentEnv, group_for: Callable[[str, int], PolicyGroup], rng: np.random.Generator
) -> SceneTicks:
    """Step `scene` forever, and yield each step with the transitions that it completed.

    `group_for(behaviour, team)` returns the `PolicyGroup` of those agents, and must return the same
    object for the same arguments. `rng` draws all sampled actions. The dictionary of transitions is
    reused for the next step.
    """
    runner = SceneRunner(scene)
    transitions: dict[PolicyGroup, AgentTransitions] = {}

    def add_participant(info: BehaviourInfo) -> None:
        groups = PolicyGroups(functools.partial(group_for, info.name))
        runner.participants[info.name] = _FixedBehaviour(info.name, groups, rng, transitions.update)

    runner.on_new_behaviour = add_participant
    while True:
        transitions.clear()
        yield runner.tick(), transitions


class _FixedBehaviour:
    """A `Participant` that trains on nothing, and passes its groups' transitions to `report`."""

    def __init__(
        self,
        name: str,
        groups: PolicyGroups,
        rng: np.random.Generator,
        report: Callable[[dict[PolicyGroup, AgentTransitions]], None],
    ) -> None:
        self._name, self._groups, self._rng, self._report = name, groups, rng, report

    def act(self) -> np.ndarray | None:
        return self._groups.act(self._rng)

    def forget(self, copies: Collection[int]) -> None:
        self._groups.forget(copies)

    def observe(self, step: MultiAgentStep) -> None:
        if (entries := step.entries.get(self._name)) is not None:
            self._report(self._groups.receive(entries))
