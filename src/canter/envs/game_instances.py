"""Building the instances of a PettingZoo game: all that are asked for, or else only one."""

import logging

from canter.core.capacity import instances_that_fit
from canter.envs.casting import Casting
from canter.envs.copies import copies_exactly
from canter.envs.game_trials import cast_agents, trial_play
from canter.envs.games import Game, game_of
from canter.envs.group import close_all
from canter.envs.independence import behave_differently, disturb_each_other
from canter.envs.source import Source, blamed_on

log = logging.getLogger(__name__)


class GameInstances:
    """The instances of one run. The second to be built is tried against the first."""

    def __init__(self, source: Source, *, is_contest: bool) -> None:
        self._source, self._is_contest = source, is_contest
        self._games: list[Game] = []
        self.is_single = source.placement == "alone"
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

    def cast(self, game: Game) -> Casting:
        with blamed_on(self._source.label):
            return cast_agents(game, self._source.settings, is_contest=self._is_contest)

    def close(self) -> None:
        """All but an object that the user gave."""
        close_all([game.env for game in self._games[self._source.is_object :]])

    def _build(self) -> None:
        # One that proves unusable stays open, since closing it could free what the first needs.
        self._games.append(self._as_game(self._source.build(fresh=bool(self._games))))
        if len(self._games) == 2 and (problem := self._problem(*self._games)):
            self.is_single = True
            log.warning(f"{problem}, so one instance is used, for evaluation too.")

    def _problem(self, first: Game, second: Game) -> str | None:
        label, is_object = self._source.label, self._source.is_object
        settings = self._source.settings
        if not settings.check_instances or self._source.placement != "unchecked":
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
        return game_of(env, late_rewards=self._source.settings.late_rewards)
