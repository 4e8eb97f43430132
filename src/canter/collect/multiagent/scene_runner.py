"""Stepping a scene, and passing each step on to the agents of every behaviour."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from typing import Protocol

import numpy as np

from canter.collect.base import Interruptible
from canter.collect.multiagent.agent_table import AgentTransitions
from canter.envs.multiagent.base import BehaviourInfo, MultiAgentEnv, MultiAgentStep
from canter.selfplay.league import League

StepObserver = Callable[[MultiAgentStep, Mapping[str, AgentTransitions]], None]
"""Is called with each step of a scene, and by behaviour the transitions that will be trained on."""


class Participant(Protocol):
    """Chooses the actions of one behaviour's agents."""

    def act(self) -> np.ndarray | None:
        """`[agent, action]` for the agents that asked in the latest step, or None if none did."""

    def forget(self, copies: Collection[int]) -> None:
        """Drop the unfinished episodes in these copies of the scene, which have restarted."""

    def observe(self, step: MultiAgentStep) -> AgentTransitions | None:
        """Take in the behaviour's part of a step, and return the transitions to train on."""


class SceneRunner:
    """Steps one multi-agent environment for all of its behaviours."""

    def __init__(self, env: MultiAgentEnv) -> None:
        self.env, self.league = env, League(env)
        self.participants: dict[str, Participant] = {}
        """By behaviour. Every behaviour of the scene must have one before its first step."""
        self.observers: list[StepObserver] = []
        self.on_new_behaviour: Callable[[BehaviourInfo], None] = _refuse
        """Has to add a participant for the behaviour. Unity may show a new one at any step."""

    def admit_behaviours(self) -> None:
        """Call `on_new_behaviour` for each behaviour of the scene that has no participant yet."""
        for info in list(self.env.behaviours.values())[len(self.participants) :]:
            self.on_new_behaviour(info)

    def tick(self, interruptible: Interruptible = nullcontext) -> MultiAgentStep:
        """Answer the agents that asked in the latest step, and pass on and return the next step."""
        participants, league = self.participants, self.league
        actions = {name: participant.act() for name, participant in participants.items()}
        with interruptible():
            self.env.answer({name: x for name, x in actions.items() if x is not None})
            step = self.env.receive()
        self.admit_behaviours()
        for participant in participants.values() if step.restarted else ():
            participant.forget(step.restarted)
        if league.pools:  # The results belong to the opponents that played, so rate before a swap.
            league.rate(step.results)
        observed = {name: participant.observe(step) for name, participant in participants.items()}
        for observer in self.observers:
            observer(step, {name: x for name, x in observed.items() if x})
        if league.finished:
            league.pass_on_if_finished()
        return step


def _refuse(info: BehaviourInfo) -> None:
    raise LookupError(f"nothing plays the behaviour {info.name}")
