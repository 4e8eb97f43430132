"""Building the instances of a PettingZoo game, and deciding how many can run and where."""

import logging

from canter.core.errors import CanterError
from canter.core.system.capacity import instances_that_fit
from canter.core.system.machine import core_count
from canter.envs.building.copies import copies_exactly
from canter.envs.checks.independence import (
    behave_differently,
    disturb_each_other,
    global_generators_kept,
)
from canter.envs.errors import blamed_on, close_all
from canter.envs.factory import EnvFactory
from canter.envs.multiagent.pettingzoo.agent_mapping import AgentMapping
from canter.envs.multiagent.pettingzoo.games import Game, game_of
from canter.envs.multiagent.pettingzoo.layers import GameEnv
from canter.envs.multiagent.pettingzoo.stepping import SyncGames, WorkerGames
from canter.envs.multiagent.pettingzoo.trials import map_agents, seconds_to_gain, trial_play
from canter.envs.opening import report_failed_workers, useful_workers

log = logging.getLogger(__name__)


class GameInstances:
    """Builds and owns all instances of a game in one run, for training and for evaluation.

    The second instance to be built is played beside the first. If the two disturb each other, or
    a copy of the user's object differs from the object, only the first instance is ever used.
    """

    def __init__(self, factory: EnvFactory, *, is_contest: bool) -> None:
        self._factory, self._settings, self._is_contest = factory, factory.settings, is_contest
        self._games: list[Game] = []
        self._workers: WorkerGames | None = None
        self._needs_trial = self._settings.check_instances and factory.placement == "unchecked"
        self.is_single = factory.placement == "alone"
        """Whether only the first instance may be played."""

    def open(
        self, count: int, *, may_use_workers: bool, factory: EnvFactory
    ) -> tuple[SyncGames | WorkerGames, AgentMapping]:
        """Return `count` new copies of the game, and the mapping of their agents to behaviours.

        If `is_single` is true, there is only one copy, and it uses the same instance as every other
        scene of the run. `factory` builds the new instances. It is the run's factory, possibly with
        a `render_mode` added.
        """
        self._factory = factory
        settings = self._settings
        workers = settings.asked_workers if may_use_workers else 0
        is_compared = self._factory.is_object or (self._needs_trial and settings.restore)
        if workers and not (is_compared or self.is_single):
            # Such a game may allow no second instance, so none stays open in this process.
            mapping = self._describe(self._take(1))[1]
            close_all([self._games.pop().env])
            return self._start_workers(count, workers), mapping
        local = self._take(min(count, 2))
        if may_use_workers and settings.workers == "auto":
            remote = self._workers_if_faster(count)
        else:
            remote = self._workers_if_possible(count, workers, local[-1]) if workers else None
        if not (remote or self.is_single):
            local += self._take(count - len(local))
        games, mapping = self._describe(local)
        return remote or games, mapping

    def close(self) -> None:
        """End the workers, and close every instance but an object that the user gave."""
        self._end_workers()
        close_all([game.env for game in self._games[self._factory.is_object :]])

    def _take(self, count: int) -> list[Game]:
        taken: list[Game] = []
        for _ in instances_that_fit(count):
            if not (self.is_single and self._games):
                self._build()
            if self.is_single:
                return [self._as_game(self._games[0].env)]
            taken.append(self._games[-1])
        return taken

    def _build(self) -> Game:
        # An unusable instance stays open, since closing it could free what the first needs.
        self._games.append(self._as_game(self._factory.build(fresh=bool(self._games))))
        if len(self._games) == 2 and self._needs_trial and (problem := self._trial(*self._games)):
            self.is_single = True
            log.warning(f"{problem}, so one instance is used, for evaluation too.")
        return self._games[-1]

    def _trial(self, first: Game, second: Game) -> str | None:
        """Test two instances. Returns the reason why both cannot be used, or None if they can."""
        label, is_object, settings = self._factory.label, self._factory.is_object, self._settings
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

    def _workers_if_possible(self, count: int, workers: int, sample: Game) -> WorkerGames | None:
        """Start and return the workers that `env.workers` asks for.

        Warns and returns None if only one instance is allowed, or if a worker's copy of the user's
        object would differ from the object. `sample` is an instance in this process to compare
        with.
        """
        label, is_copied = self._factory.label, self._factory.is_object
        if self.is_single:
            problem = f"{label} can have only one instance, which evaluation may need too"
        elif is_copied and not copies_exactly(sample.env.unwrapped):
            problem = f"a copy of {label} would lose changes. Pass a function that builds the game"
        else:
            remote = self._start_workers(count, workers)
            if not is_copied or self._plays_alike(sample, remote):
                return remote
            problem = f"{label} behaves differently in a worker process"
            self._end_workers()
        log.warning(f"No workers are used, because {problem}.")
        return None

    def _workers_if_faster(self, count: int) -> WorkerGames | None:
        """For `env.workers: auto`, time a step, and start and return workers if they are faster.

        Returns None if they are not, if the game may not be timed, or if workers cannot build the
        same game.
        """
        factory, cores = self._factory, core_count()
        # Timing takes random actions, which `restore: false` forbids, in an extra instance.
        if self.is_single or factory.is_object or not self._settings.restore:
            return None
        if min(cores, count) < 2:
            return None
        with global_generators_kept():
            spare = self._build()
            workers = useful_workers(seconds_to_gain(spare, self._settings), count, cores)
        if not workers:
            return None
        try:
            if self._plays_alike(spare, remote := self._start_workers(count, workers)):
                return remote
            log.info(f"{factory.label} behaves differently in a worker process, so none is used.")
        except CanterError as error:
            report_failed_workers(factory, error)
        self._end_workers()
        return None

    def _start_workers(self, count: int, workers: int) -> WorkerGames:
        self._workers = WorkerGames(self._factory, count, min(workers, count))
        return self._workers

    def _plays_alike(self, sample: Game, remote: WorkerGames) -> bool:
        """Whether a worker builds the same game as this process, as far as a trial shows.

        A worker imports modules afresh, without what the user's script has changed in them.
        """
        settings = self._settings
        is_tried = settings.check_instances and settings.restore
        return not is_tried or not behave_differently(
            trial_play(sample, settings), remote.trial_play
        )

    def _end_workers(self) -> None:
        if self._workers:
            self._workers.close()
        self._workers = None

    def _describe(self, local: list[Game]) -> tuple[SyncGames, AgentMapping]:
        """Return the `local` games as configured `SyncGames`, and the first one's agent mapping."""
        with blamed_on(self._factory.label):
            games = SyncGames(local, self._settings)
            return games, map_agents(local[0], self._settings, is_contest=self._is_contest)

    def _as_game(self, env: GameEnv) -> Game:
        return game_of(env, late_rewards=self._settings.late_rewards)
