"""The earlier versions of one behaviour's policy, which serve as its opponents."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from canter.core.seeds import Purpose, generator
from canter.core.tensors import Tensors, from_tensors, to_tensors
from canter.core.trees import to_device
from canter.networks.policy import Policy
from canter.selfplay.settings import SelfPlaySettings


@dataclass(eq=False)
class RatedPolicy:
    """A policy and its Elo rating."""

    rating: float
    policy: Policy | None = None
    """None stands for the policy that is being trained."""


class SnapshotPool:
    """One behaviour's latest snapshots, and which policy each opposing team is playing."""

    def __init__(self, settings: SelfPlaySettings, seed: int) -> None:
        self.settings, self._seed = settings, seed
        self.latest = RatedPolicy(settings.initial_rating)
        self.snapshots: deque[RatedPolicy] = deque(maxlen=settings.window)
        self.opponents: dict[int, RatedPolicy] = {}
        """By team, the policy that the team is playing."""
        self._opposing_steps = self._draws = 0

    def add_snapshot(self, policy: Policy) -> None:
        self.snapshots.append(RatedPolicy(self.latest.rating, to_device(policy)))

    def opponent(self, team: int) -> RatedPolicy:
        """The policy that this team plays. It is drawn when the team has none."""
        if team not in self.opponents:
            rng = generator(self._seed, Purpose.OPPONENTS, self._draws)
            self._draws += 1
            is_latest = rng.random() < self.settings.latest_share
            snapshot = self.snapshots[int(rng.integers(len(self.snapshots)))]
            self.opponents[team] = self.latest if is_latest else snapshot
        return self.opponents[team]

    def count_opposing(self, steps: int) -> None:
        """Count the opponents' steps, and redraw all opponents every `swap_every` steps.

        An opponent may therefore change in the middle of an episode.
        """
        self._opposing_steps += steps
        if self._opposing_steps >= self.settings.swap_every:
            self._opposing_steps = 0
            self.opponents.clear()

    def bookmark(self) -> Callable[[], Tensors]:
        """Capture the pool's state, and return a function that converts it to checkpoint tensors.

        An opponent that has dropped out of the window is stored too, before the snapshots.
        """
        gone = [x for x in self.opponents.values() if x.policy and x not in self.snapshots]
        rated = [self.latest, *gone, *self.snapshots]
        numbers = {
            "ratings": np.array([each.rating for each in rated], np.float64),
            "opponents": np.array(
                [(k, rated.index(x)) for k, x in self.opponents.items()], np.int64
            ),
            "counts": np.array([self._opposing_steps, self._draws, len(self.snapshots)]),
        }
        return lambda: numbers | to_tensors([each.policy for each in rated], "policy.")

    def restore(self, tensors: Tensors, template: Policy) -> None:
        rated = [
            RatedPolicy(
                rating, to_device(from_tensors(template, tensors, f"policy.{n}.")) if n else None
            )
            for n, rating in enumerate(tensors["ratings"].tolist())
        ]
        self._opposing_steps, self._draws, kept = tensors["counts"].tolist()
        self.latest, self.snapshots = rated[0], deque(rated[-kept:], self.settings.window)
        self.opponents = {team: rated[index] for team, index in tensors["opponents"].tolist()}
