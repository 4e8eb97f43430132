"""Building the instances of a PettingZoo game: all that are asked for, or else only one."""

import logging

from canter.core.system.capacity import instances_that_fit
from canter.envs.building.copies import copies_exactly
from canter.envs.checks.independence import behave_differently, disturb_each_other
from canter.envs.errors import blamed_on, close_all
from canter.envs.factory import EnvFactory
from canter.envs.multiagent.pettingzoo.agent_mapping import AgentMapping
from canter.envs.multiagent.pettingzoo.games import Game, game_of
from canter.envs.multiagent.pettingzoo.trials import cast_agents, trial_play

log = logging.getLogger(__name__)


class GameInstances:
    """The instances of one run. The second to be built is tried against the first."""

    def __init__(self, factory: EnvFactory, *, is_contest: bool) -> None:
        self._factory, self._is_contest = factory, is_contest
        self._games: list[Game] = []
        self.is_single = factory.placement == "alone"
        """The instances would differ or disturb each other, so only the first is played."""

    def take(self, count: int) -> list[Game]:
        """`count` new games, or else one game that shares the first instance with any others."""
        taken: list[Game] = []
        for _ in instances_that_fit(count):
            if not (self.is_single and self._games):
                self._build()
            if self.is_single:
                return [self._as_game(self._games[0].env)]
            taken.append(self._games[-1])
        return taken

    def cast(self, game: Game) -> AgentMapping:
        with blamed_on(self._factory.label):
            return cast_agents(game, self._factory.settings, is_contest=self._is_contest)

    def close(self) -> None:
        """All but an object that the user gave."""
        close_all([game.env for game in self._games[self._factory.is_object :]])

    def _build(self) -> None:
        # One that proves unusable stays open, since closing it could free what the first needs.
        self._games.append(self._as_game(self._factory.build(fresh=bool(self._games))))
        if len(self._games) == 2 and (problem := self._problem(*self._games)):
            self.is_single = True
            log.warning(f"{problem}, so one instance is used, for evaluation too.")

    def _problem(self, first: Game, second: Game) -> str | None:
        label, is_object = self._factory.label, self._factory.is_object
        settings = self._factory.settings
        if not settings.check_instances or self._factory.placement != "unchecked":
            return None
        if is_object and not copies_exactly(first.env.unwrapped):
            return f"A copy of {label} runs its constructor again, and loses any later change"
        if not settings.restore:  # Hardware takes no actions but those of the run.
            return None
        one, other = (trial_play(game, settings) for game in (first, second))
        modules = (type(env).__module__ for env in (first.env, first.env.unwrapped))
        is_trusted = all(module.startswith("pettingzoo.") for module in modules)
        if not is_trusted and disturb_each_other(one, other, (first.env, second.env)):
            return f"Instances of {label} share state, such as a module's or a class's variables"
        if is_object and behave_differently(one, other):
            return f"A copy of {label} behaves differently from the original"
        return None

    def _as_game(self, env: object) -> Game:
        return game_of(env, late_rewards=self._factory.settings.late_rewards)
