"""Finding out, in short episodes, whether instances of an environment are alike and independent.

An environment may be random in ways that no seed controls. So a difference counts only if a value
is the same in every one of many control runs, and another in every one of as many test runs.
Instances that agree at once cost one run of each kind.
"""

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np


class Frame(NamedTuple):
    """What an instance shows after a reset or a step."""

    values: np.ndarray
    """`[n]`: its observations, rewards and flags. The size may change from step to step."""
    is_last: bool
    """Whether an episode has just ended."""


Play = Callable[[int], Iterator[Frame]]
"""Resets one instance with this seed, then steps it without end, with allowed actions that follow
from the seed. Each `next` makes one call to the instance."""

_Trace = list[np.ndarray]
_Seeder = Callable[[int], None]

_LEAST_FRAMES, _MOST_FRAMES, _SECONDS = 12, 300, 0.05
_RESTARTS = (1, 2, 3, 5, 9)
"""The frames before which the other instance begins a new episode."""
_IS_TEST = [bit == "1" for bit in "01101001100101101100011100100110"]
"""The order of control and test runs. It has no period that a cycle of episodes could match."""
_BROAD_RUNS = 8
"""After this many, only the earliest difference is followed up, which keeps the runs short."""


def disturb_each_other(first: Play, second: Play) -> bool:
    """Whether playing `second` changes what happens in `first`."""

    def accompanied(seed: int) -> Iterator[Frame]:
        own, other = first(seed), second(seed)
        for index in itertools.count():
            frame = next(own)
            # A failure of the second is not a disturbance of the first.
            with contextlib.suppress(Exception, SystemExit):
                if index + 1 in _RESTARTS:
                    next(other := second(seed + 1000 * (index + 1)))
                next(other)
            yield frame

    return _differ(first, accompanied, test_is_steady=False)


def behave_differently(first: Play, second: Play) -> bool:
    """Whether the two give other results for the same seed and actions."""
    return _differ(first, second, test_is_steady=True)


def _differ(control: Play, test: Play, *, test_is_steady: bool) -> bool:
    """False also if `control` fails by itself: the run will say how."""
    with global_generators_kept():
        expected = _first_trace(control)
        if not expected or _agreement(expected, _trace(test, len(expected))).all():
            return False
        seeders = _unseeded_generators(control)
        expected = _trace(control, len(expected), seeders)
        found = _trace(test, len(expected), seeders)
        suspect = ~_agreement(expected, found)
        frame_of = np.repeat(np.arange(len(expected)), [len(values) for values in expected])
        for number, is_test in enumerate(_IS_TEST):
            if not suspect.any():
                return False
            if number == _BROAD_RUNS:
                suspect &= frame_of == frame_of[suspect][0]
            trace = _trace(test if is_test else control, frame_of[suspect][-1] + 1, seeders)
            suspect &= _agreement(expected, trace) != is_test
            if is_test and test_is_steady:
                suspect &= _agreement(found, trace, like=expected)
        return bool(suspect.any())


def _first_trace(play: Play) -> _Trace:
    """To the end of an episode if that comes soon, since shared state may show only there."""
    trace: _Trace = []
    has_ended, deadline = False, np.inf
    try:
        for frame in itertools.islice(play(0), _MOST_FRAMES):
            trace.append(frame.values)
            has_ended |= frame.is_last
            deadline = min(deadline, time.perf_counter() + _SECONDS)
            if len(trace) >= _LEAST_FRAMES and (has_ended or time.perf_counter() > deadline):
                break
    except (Exception, SystemExit):
        return []
    return trace


def _trace(play: Play, length: int, seeders: Sequence[_Seeder] = ()) -> _Trace:
    """It ends early where the instance fails. `seeders` are called before each frame."""
    trace: _Trace = []
    with contextlib.suppress(Exception, SystemExit):
        frames = play(0)
        for index in range(length):
            for seed_with in seeders:
                seed_with(index)
            trace.append(next(frames).values)
    return trace


def _agreement(one: _Trace, other: _Trace, like: _Trace | None = None) -> np.ndarray:
    """A flag for each value of `like`, by default of `one`: whether the two traces agree on it."""
    flags: list[np.ndarray] = [np.zeros(0, bool)]
    for index, model in enumerate(one if like is None else like):
        ours, theirs = (trace[index] if index < len(trace) else model[:0] for trace in (one, other))
        if ours.shape == theirs.shape == model.shape:
            flags.append((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)))
        else:
            flags.append(np.full(model.shape, np.array_equal(ours, theirs)))
    return np.concatenate(flags)


def _unseeded_generators(play: Play) -> list[_Seeder]:
    """The `seed` functions of the global generators that a reset does not seed.

    Instances that merely draw from a global generator do each other no harm, and seeding it takes
    that noise out of a comparison. An instance that seeds it does change the others' episodes.
    """
    seeders: list[_Seeder] = [np.random.seed, random.seed]
    draws = []
    for seed in (1, 2):
        for seed_with in seeders:
            seed_with(seed)
        _trace(play, 1)
        draws.append((np.random.random(), random.random()))
    return [seeder for seeder, *pair in zip(seeders, *draws, strict=True) if pair[0] != pair[1]]


@contextlib.contextmanager
def global_generators_kept() -> Iterator[None]:
    """Put NumPy's and Python's global generators back, so that a trial changes no result."""
    states = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])
