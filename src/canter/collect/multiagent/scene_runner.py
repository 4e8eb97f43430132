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
"""A callback that gets each step of a scene, and each behaviour's transitions to train on."""


class Participant(Protocol):
    """Chooses the actions of one behaviour's agents."""

    def act(self) -> np.ndarray | None:
        """Return actions `[agent, action]` for the agents that await one, or None if none does."""

    def forget(self, copies: Collection[int]) -> None:
        """Drop the unfinished episodes in these copies of the scene, which have restarted."""

    def observe(self, step: MultiAgentStep) -> AgentTransitions | None:
        """Record the behaviour's entries in `step`. Return the transitions to train on, or None."""


class SceneRunner:
    """Steps one multi-agent environment for all of its behaviours."""

    def __init__(self, env: MultiAgentEnv) -> None:
        self.env, self.league = env, League(env)
        self.participants: dict[str, Participant] = {}
        """By behaviour. Every behaviour of the scene must have one before its first step."""
        self.observers: list[StepObserver] = []
        self.on_new_behaviour: Callable[[BehaviourInfo], None] = _refuse
        """Called for each new behaviour, and must add its participant to `participants`.

        In Unity, a new behaviour may appear at any step.
        """

    def admit_behaviours(self) -> None:
        """Call `on_new_behaviour` for each behaviour of the scene that has no participant yet."""
        for info in list(self.env.behaviours.values())[len(self.participants) :]:
            self.on_new_behaviour(info)

    def tick(self, interruptible: Interruptible = nullcontext) -> MultiAgentStep:
        """Send the participants' actions to the scene, and return the scene's next step.

        The step is first passed to the league, the participants and the observers.
        """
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
