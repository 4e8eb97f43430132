"""Training all behaviours of a scene at once: each has a loop, which goes on as its steps come."""

import logging
from collections.abc import Callable, Iterable, Mapping

from canter.agent.agent import Agent
from canter.agent.file import read_agent
from canter.collect.multiagent.agent_table import AgentTransitions
from canter.core.masks import MASK_KEY
from canter.envs.multiagent.base import (
    BehaviourInfo,
    MultiAgentEnv,
    MultiAgentStep,
    SceneClosedError,
)
from canter.networks.policy import Policy
from canter.runs.folder import RunFolder
from canter.selfplay.league import League
from canter.training.interrupts import Interrupts
from canter.training.loop import Loop
from canter.training.scene_engine import SceneEngine

log = logging.getLogger(__name__)

Watcher = Callable[[MultiAgentStep, Mapping[str, AgentTransitions]], None]
"""It is shown each tick, and by behaviour the moves that will be learned from."""


class Director:
    """The run ends when every behaviour that has appeared has taken its steps."""

    def __init__(
        self,
        scene: MultiAgentEnv,
        enrol: Callable[[BehaviourInfo], Loop],
        league: League,
        interrupts: Interrupts,
        watch: Watcher | None = None,
    ) -> None:
        self.loops: dict[str, Loop] = {}
        self._league = league
        self._awaited: set[str] = set()
        self._has_told_of_waiting = False
        self._engines: dict[str, SceneEngine] = {}
        self._results: dict[str, Agent] = {}
        self._scene, self._enrol, self._interrupts, self._watch = scene, enrol, interrupts, watch

    def policies(self) -> dict[str, Policy]:
        """By behaviour: its result once that is chosen, and until then its latest policy."""
        latest = {name: engine.policy for name, engine in self._engines.items()}
        return latest | {name: agent.policy for name, agent in self._results.items()}

    def results(self) -> dict[str, Agent]:
        """After `run`, choose each behaviour's result in turn, beside those already chosen."""
        for name, loop in self.loops.items():
            try:
                # A stored comparison may have been played beside other companions.
                self._results[name] = loop.result(afresh=len(self.loops) > 1)
            except BaseException:
                loop.rescue()
                raise
        return self._results

    def wait_for(self, runs: Iterable[RunFolder], total_of: Callable[[str], int]) -> None:
        """Do not end before each of these stored behaviours that has steps left has appeared."""
        stored = (read_agent(run.agent) for run in runs if run.agent.exists())
        steps = {policy.behaviour.name: provenance.step for policy, provenance in stored}
        self._awaited = {name for name, step in steps.items() if 0 < step < total_of(name)}

    def run(self) -> None:
        try:
            try:
                self._enrol_new()
                while not self._is_over():
                    self._tick()
            except SceneClosedError as closed:
                if not self.loops:
                    raise
                log.info(str(closed))
            for loop in self.loops.values():
                loop.end(anyway=self._shares_ratings)
        except BaseException:
            for loop in self.loops.values():
                loop.rescue(anyway=self._shares_ratings)
            raise

    @property
    def _shares_ratings(self) -> bool:
        """Then a behaviour's pool changes also while another is learning."""
        return len(self._league.pools) > 1

    def _is_over(self) -> bool:
        if any(loop.is_stopping for loop in self.loops.values()):
            return True
        appeared = set().union(*self._scene.teams.values())
        if not (appeared and all(self.loops[name].is_finished for name in appeared)):
            return False
        awaited = self._awaited - appeared
        if awaited and not self._has_told_of_waiting:
            self._has_told_of_waiting = True
            log.info(f"Waiting for {', '.join(sorted(awaited))} to appear. Ctrl-C ends the run.")
        return not awaited

    def _tick(self) -> None:
        engines = self._engines
        chosen = {name: engine.act() for name, engine in engines.items()}
        with self._interrupts.allowed():
            self._scene.answer({name: x for name, x in chosen.items() if x is not None})
            tick = self._scene.receive()
        self._enrol_new()
        for engine in engines.values() if tick.restarted else ():
            engine.forget(tick.restarted)
        if self._league.pools:  # Before any opponent is swapped.
            self._league.rate(tick.results)
        self._note_masks(tick)
        heard = {name: engines[name].hear(arrivals) for name, arrivals in tick.arrivals.items()}
        if self._watch:
            self._watch(
                tick, {name: transitions for name, transitions in heard.items() if transitions}
            )
        if self._league.finished:
            self._league.pass_on_if_finished()
        for name, loop in self.loops.items():
            for statistic in tick.statistics:
                loop.ledger.add_statistic(statistic)
            if engines[name].is_due:
                loop.advance()
                engines[name].take_stage(loop.ledger.iterations, loop.ledger.step)
            if tick.has_crashed:
                loop.save()

    def _note_masks(self, tick: MultiAgentStep) -> None:
        for name, arrivals in tick.arrivals.items():
            ledger, masks = self.loops[name].ledger, arrivals["seen"][MASK_KEY]
            if masks.size and not ledger.trained_with_masks and not masks.all():
                ledger.trained_with_masks = not masks[~arrivals["done"]].all()

    def _enrol_new(self) -> None:
        for name, role in list(self._scene.roles.items())[len(self.loops) :]:
            self.loops[name] = loop = self._enrol(role)
            assert isinstance(loop.engine, SceneEngine)
            self._engines[name] = loop.engine
            loop.begin()
            loop.engine.take_stage(loop.ledger.iterations, loop.ledger.step)
