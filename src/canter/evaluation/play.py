"""Playing whole episodes without learning, in any kind of environment."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from canter.collect.acting_policy import ActingPolicy
from canter.collect.episodes import Episodes, EpisodeTracker, StepOutcomes
from canter.core.records import Steps
from canter.envs.env_info import EnvInfo
from canter.evaluation.action_variation import ActionVariation

DEFAULT_LIMIT = 10_000
"""Decisions after which an episode is given up, if the environment declares no limit."""


class PlayedSteps(NamedTuple):
    """A block of steps from an evaluation."""

    steps: Steps
    """As NumPy arrays. `decided` and `first` are false outside the episodes that count.

    If there is no observer, `before` and `after` may be None.
    """
    given_up: np.ndarray = np.zeros(0, int)
    """The indices of the lanes whose unfinished episodes are cut after these steps."""


class EpisodeRunner(Protocol):
    """The part of playing episodes that differs between host, JAX and multi-agent environments."""

    @property
    def env_info(self) -> EnvInfo | None:
        """The environment's spaces and limits, or None in a scene that has no agents yet."""

    @property
    def has_games(self) -> bool:
        """Whether the environment is played in PettingZoo games.

        If so, the `count` of `batches` is a number of games, and each batch is one game.
        """

    def batches(
        self, policy: ActingPolicy, count: int, seed: int, max_steps: int, *, observed: bool
    ) -> Iterator[Iterator[PlayedSteps]]:
        """Play `count` episodes in batches, and yield an iterator over each batch's blocks.

        A *batch* is the set of episodes that are played together after one reset. Each iterator
        must be exhausted before the next is requested. `observed` says whether the caller needs
        observations.
        """


class Observer(Protocol):
    """Receives every block of steps that `play_episodes` plays. It cannot change the results."""

    def on_steps(self, played: PlayedSteps) -> None: ...

    def on_batch_end(self) -> None:
        """Called when the episodes that were played together since one reset are all over.

        Any further steps belong to new episodes, after another reset.
        """


def play_episodes(
    runner: EpisodeRunner,
    policy: ActingPolicy,
    count: int,
    seed: int,
    max_steps: int | None = None,
    observers: Sequence[Observer] = (),
    variation: ActionVariation | None = None,
) -> Episodes:
    """Play `count` episodes, or `count` games if the environment has games, and return the results.

    Episode `i` is reset with `seed + i`. Its sampled actions and a JAX environment's dynamics
    derive from that number too, so the episode does not depend on its lane or its batch. Every
    episode that is begun is counted, because the first ones to finish would be the short ones.

    An episode is cut after `max_steps` decisions: by default the environment's own limit, or else
    `DEFAULT_LIMIT`. The episodes' actions are added to `variation`, if one is given.
    """
    limit, results = episode_limit(runner, max_steps), []
    batches = runner.batches(policy, count, seed, limit, observed=bool(observers))
    for number, batch in enumerate(batches):
        tracker, finished, lanes = EpisodeTracker(), [], []
        for played in batch:
            outcomes = StepOutcomes.of(played.steps)
            finished.append(tracker.add(outcomes, runner.env_info, with_faults=True))
            finished.append(tracker.give_up(played.given_up))
            lanes += [np.nonzero(outcomes.ends)[1], played.given_up]
            if variation:
                variation.add(played.steps)
            for observer in observers:
                observer.on_steps(played)
        for observer in observers:
            observer.on_batch_end()
        if finished:  # A game may go by without any of the policy's agents.
            episodes = Episodes.joined(finished).at(np.argsort(np.hstack(lanes), kind="stable"))
            games = np.full(len(episodes.returns), number) if runner.has_games else None
            results.append(episodes._replace(games=games))
    return Episodes.joined(results)


def episode_limit(runner: EpisodeRunner, max_steps: int | None) -> int:
    """The number of decisions after which `play_episodes` cuts an episode."""
    return max_steps or (runner.env_info and runner.env_info.max_steps) or DEFAULT_LIMIT
