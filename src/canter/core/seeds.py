"""All randomness derives from the run's seed, a purpose and a counter.

Nothing is drawn from a shared generator, so evaluation, checkpoints, the number of workers and the
clock cannot change a result, and a checkpoint needs no generator state.
"""

from enum import IntEnum

import numpy as np

SEED_RANGE = 2**31
"""Environment seeds stay below this, because many simulators keep theirs in a C int."""


class Purpose(IntEnum):
    """What a random number generator is used for.

    The values are mixed into the seed, so changing one would change every run's results. `OPENINGS`
    draws the starts of episodes, and `WALKS` the random walks of a reverse curriculum.
    """

    WEIGHTS = 0
    EPISODES = 1
    ACTING = 2
    LEARNING = 3
    EVALUATION = 4
    OPENINGS = 5
    WALKS = 6
    OPPONENTS = 7
    HELD_NOISE = 8


def generator(seed: int, purpose: Purpose, counter: int = 0, rank: int = 0) -> np.random.Generator:
    """A fresh NumPy generator that depends only on the arguments."""
    use = (purpose, counter, rank) if rank else (purpose, counter)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=use))


def episode_seed(seed: int, purpose: Purpose, rank: int = 0) -> int:
    """The environment seed of episode 0. Episode `n` gets this plus `n`."""
    return int(generator(seed, purpose, rank=rank).integers(SEED_RANGE))


def draw_keys(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Raw JAX keys, `uint32[*shape, 2]`. Drawing them on the host saves a compiled call."""
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)
