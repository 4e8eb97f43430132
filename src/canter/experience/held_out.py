"""Choosing the demonstrated episodes that an offline learner does not train on."""

from typing import NamedTuple

import numpy as np

_TOLERANCE = 3
"""Whole episodes are held out if they come within this factor of the share that was asked for."""


class Split(NamedTuple):
    """An order of a recording's episodes in which the held-out ones come last."""

    held_from: int
    """The position of the first held-out row, in the new order."""
    held_steps: int = 0
    """The number of transitions from there on."""
    starts: np.ndarray = np.zeros(1, int)
    """`[episode]`: the position at which each episode starts, in the new order."""
    origins: np.ndarray = np.zeros(1, int)
    """`[episode]`: the row of the recording at which that episode starts."""

    def rows(self, positions: np.ndarray) -> np.ndarray:
        """Return the recording's rows that come to lie at `positions`."""
        episodes = np.searchsorted(self.starts, positions, "right") - 1
        return positions + self.origins[episodes] - self.starts[episodes]


def last_episodes(first: np.ndarray, share: float) -> Split:
    """Hold out about `share` of the rows, from the end. `first` flags each episode's first row.

    Whole episodes are held out, because neighbouring steps are nearly alike. An episode is split
    only if there is no other episode.
    """
    wanted, starts = round((1 - share) * len(first)), np.flatnonzero(first)
    steps_before = starts - np.arange(len(starts))
    edges = starts[(steps_before > 0) & (steps_before < len(first) - len(starts))]
    is_whole = len(edges) and share
    held_from = int(edges[np.abs(edges - wanted).argmin()]) if is_whole else max(wanted, 2)
    return Split(held_from, int((~first[held_from + 1 :]).sum()))


def random_episodes(first: np.ndarray, share: float) -> Split:
    """Like `last_episodes`, but draw the episodes from anywhere in the recording.

    The draw does not depend on the run's seed, so all runs on one recording hold out the same
    episodes. If whole episodes would be far too much or too little, the last one is split.
    """
    origins, count = np.flatnonzero(first), len(first)
    order = np.random.default_rng(0).permutation(len(origins))
    lengths = np.diff(origins, append=count)[order]
    starts = np.cumsum(lengths) - lengths
    shuffled = np.zeros_like(first)
    shuffled[starts] = True
    held_from = last_episodes(shuffled, share).held_from
    if not share / _TOLERANCE <= 1 - held_from / count <= share * _TOLERANCE:
        held_from = max(round((1 - share) * count), 2)
    return Split(held_from, int((~shuffled[held_from + 1 :]).sum()), starts, origins[order])
