"""Running a curriculum: sending its choices to the environments, and episode results back to it."""

from typing import NamedTuple, Protocol

import numpy as np

from canter.collect.episodes import EpisodeTracker
from canter.collect.multiagent.collector import MultiAgentCollector
from canter.config.settings import Settings
from canter.core.ranks import own_lanes
from canter.core.seeds import SEED_RANGE, Purpose, generator
from canter.core.tensors import Tensors, to_tensors, under
from canter.curricula.base import Curriculum, EpisodeResults
from canter.curricula.lessons import Lessons
from canter.envs.multiagent.base import MultiAgentEnv
from canter.training.hooks.base import Hook
from canter.training.job import Iteration, Job


class _Finished(NamedTuple):
    """The episodes that ended in one iteration. Every field is `[episode]`."""

    tickets: np.ndarray
    """The id that the curriculum attached to each episode's start, to match the result to it."""
    returns: np.ndarray
    lengths: np.ndarray
    success: np.ndarray


class _Sender(Protocol):
    """Passes a curriculum's choices on to one kind of environment."""

    prefix: str
    """The prefix of the names of the curriculum's tensors in a checkpoint."""

    def set_up(self, job: Job, tensors: Tensors | None) -> None: ...

    def before_iteration(self, job: Job) -> None: ...

    def finished(self, job: Job, iteration: Iteration) -> _Finished: ...

    def after_iteration(self, job: Job) -> None: ...

    def state(self) -> Tensors: ...


class CurriculumHook(Hook):
    """Passes finished episodes' results to a curriculum, and stores its state in checkpoints."""

    def __init__(self, curriculum: Curriculum, sender: _Sender) -> None:
        self._curriculum, self._sender = curriculum, sender

    def set_up(self, job: Job, checkpoint: Tensors | None) -> None:
        tensors = None if checkpoint is None else under(self._sender.prefix, checkpoint)
        if tensors is not None:
            self._curriculum.restore(tensors)
        self._sender.set_up(job, tensors)

    def before_iteration(self, job: Job) -> None:
        self._sender.before_iteration(job)

    def on_iteration(self, job: Job, iteration: Iteration) -> None:
        assert job.settings.curriculum
        tickets, returns, lengths, success = self._sender.finished(job, iteration)
        succeeded = job.settings.curriculum.successes(returns, success)
        metrics = self._curriculum.record(EpisodeResults(tickets, returns, lengths, succeeded))
        for name, value in metrics.items():
            job.counters.add_metric(name, value)
        self._sender.after_iteration(job)

    def state(self) -> Tensors:
        return to_tensors(self._curriculum.snapshot() | self._sender.state(), self._sender.prefix)


class StartSender:
    """For single-agent environments: draws an episode start for each lane and tick in advance.

    A lane uses a tick's start if its episode ends at that tick. So a reset never calls back into
    Python, and a new lesson compiles nothing.
    """

    prefix = "curriculum."

    def __init__(self, curriculum: Curriculum, settings: Settings) -> None:
        self._curriculum, self._settings, self._lanes = curriculum, settings, settings.env.count
        self._tracker = EpisodeTracker(np.zeros(self._lanes), np.zeros(self._lanes, int))

    def set_up(self, job: Job, tensors: Tensors | None) -> None:
        if tensors is None:
            self._starts, self._tickets = (drawn[0] for drawn in self._draw(0, 0, ticks=1))
        else:
            self._starts, self._tickets, returns, lengths = (
                np.array(tensors[f"lanes.{name}"])
                for name in ("opening", "ticket", "returns", "lengths")
            )
            self._tracker = EpisodeTracker(returns, lengths)
        job.current_starts = own_lanes(self._starts, 0)

    def before_iteration(self, job: Job) -> None:
        counters, ticks = job.counters, self._settings.learner.rollout
        with job.timing("environment"):
            self._drawn = self._draw(counters.iterations + 1, counters.step, ticks)
        job.next_starts = own_lanes(self._drawn[0])

    def finished(self, job: Job, iteration: Iteration) -> _Finished:
        outcomes, lanes = iteration.block.outcomes, np.arange(self._lanes)
        assert outcomes
        # Row 0 is for the episodes that were under way, and row t + 1 for those begun after tick t.
        starts, tickets = (
            np.concatenate([current[None], drawn])
            for current, drawn in zip((self._starts, self._tickets), self._drawn, strict=True)
        )
        used = (outcomes.last | outcomes.faulty) * np.arange(1, len(tickets))[:, None]
        rows = np.maximum.accumulate(np.pad(used, [(1, 0), (0, 0)]))
        tickets = tickets[rows, lanes]
        self._starts, self._tickets = starts[rows[-1], lanes], tickets[-1]
        episodes = self._tracker.add(outcomes)
        ended = tickets[:-1][outcomes.decided & outcomes.last]
        return _Finished(ended, episodes.returns, episodes.lengths, episodes.success)

    def after_iteration(self, job: Job) -> None:
        """Do nothing. The curriculum advances when the next starts are drawn."""

    def state(self) -> Tensors:
        return {
            "lanes.opening": self._starts,
            "lanes.ticket": self._tickets,
            "lanes.returns": self._tracker.returns,
            "lanes.lengths": self._tracker.lengths,
        }

    def _draw(self, counter: int, step: int, ticks: int) -> tuple[np.ndarray, np.ndarray]:
        """Starts `[tick, lane, size]` and their tickets `[tick, lane]`, for all ranks' lanes."""
        seed, progress = self._settings.seed, step / self._settings.total_steps
        self._curriculum.prepare(progress, generator(seed, Purpose.WALKS, counter))
        rng = generator(seed, Purpose.OPENINGS, counter)
        starts, tickets = self._curriculum.draw(ticks * self._lanes, rng)
        return starts.reshape(ticks, self._lanes, -1), tickets.reshape(ticks, self._lanes)


class SamplerSender:
    """For scenes: sends each lesson's samplers to the scene, which draws the parameters itself."""

    prefix = "lanes.lessons."

    def __init__(self, lessons: Lessons, env: MultiAgentEnv, seed: int) -> None:
        self._lessons, self._env, self._seed = lessons, env, seed
        self._first_episode = 0
        """The number of the first episode that began in the current lessons."""
        self._send_samplers()  # Now, since Unity shows its behaviours only after its first reset.

    def set_up(self, job: Job, tensors: Tensors | None) -> None:
        if tensors is not None:
            self._first_episode = int(tensors["since"])
            self._send_samplers()

    def before_iteration(self, job: Job) -> None:
        """Do nothing. The scene already has the samplers."""

    def finished(self, job: Job, iteration: Iteration) -> _Finished:
        assert iteration.block.transitions
        _, before, after = iteration.block.transitions.ended
        tickets = np.where(before["episode"] >= self._first_episode, self._lessons.advances, -1)
        returns = before["return"] + before["group_return"]
        return _Finished(tickets, returns, before["length"], after["success"])

    def after_iteration(self, job: Job) -> None:
        advances, progress = self._lessons.advances, job.counters.step / job.settings.total_steps
        self._lessons.prepare(progress, generator(self._seed, Purpose.WALKS))
        if self._lessons.advances > advances:
            assert isinstance(job.collector, MultiAgentCollector)
            self._first_episode = job.collector.episodes_begun
            self._send_samplers()

    def state(self) -> Tensors:
        return {"since": np.array(self._first_episode)}

    def _send_samplers(self) -> None:
        rng = generator(self._seed, Purpose.OPENINGS, self._lessons.advances)
        for name, sampler in self._lessons.samplers.items():
            self._env.set_parameter(name, sampler, int(rng.integers(SEED_RANGE)))
