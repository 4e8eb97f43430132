"""Finding out, in short episodes, whether instances of an environment are alike and independent.

An environment may be random in ways that no seed controls. So a difference counts only if a value
is the same in every one of many control runs, and another in every one of as many test runs.
Instances that agree at once cost one run of each kind.

If playing changes a variable that both instances refer to, the test is stricter: it plays longer
episodes to their end, and a noisy value counts if no test run is within the control runs' range.
"""

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from canter.envs.building.copies import LARGE_BYTES
from canter.envs.checks.variables import Contents, Variable, variables_of
from canter.envs.errors import attempt


class Frame(NamedTuple):
    """Everything that an instance returns from one reset or step, as numbers to compare."""

    values: np.ndarray
    """`[n]`: the observations, rewards and done flags. The size may change from step to step."""
    is_last: bool
    """Whether an episode has just ended."""


Play = Callable[[int], Iterator[Frame]]
"""Resets one instance with this seed, then steps it without end, with allowed actions that follow
from the seed. Each `next` makes one call to the instance."""

_Trace = list[np.ndarray]
"""The `values` of each frame of one run."""
_Seeder = Callable[[int], None]

_LEAST_FRAMES = 12
_SHORT, _LONG = (300, 0.05), (5000, 0.5)
"""The most frames and the most seconds that a short and a long run may take."""
_SECONDS_TO_CONFIRM = 3.0
_NAN, _MISSING = 3.1e38, -3.1e38
"""Stand-ins for NaN and for an absent value, which can be compared and ordered."""
_GENERATORS: dict[type, Callable[[int], object]] = {
    np.random.Generator: np.random.default_rng,
    np.random.RandomState: np.random.RandomState,
    random.Random: random.Random,
}
_RESTARTS = (1, 2, 3, 5, 9)
"""The indices of the first instance's frames before which the second instance is reset."""
_IS_TEST = [bit == "1" for bit in "01101001100101101100011100100110"]
"""The order of control and test runs. It has no period that a cycle of episodes could match."""
_BROAD_RUNS = 8
"""After this many runs, only the earliest difference is tested further, so later runs are short."""


def disturb_each_other(first: Play, second: Play, envs: Sequence[object] = ()) -> bool:
    """Whether stepping or resetting the instance `second` changes the results of `first`.

    `envs` are the two environment objects, if they are in this process. They are searched for
    variables that they share.
    """
    ours, theirs = [variables_of([env], LARGE_BYTES) for env in envs] or [{}, {}]
    shared = [variable for identity, variable in ours.items() if identity in theirs]
    private = [variable for identity, variable in ours.items() if identity not in theirs]
    with global_generators_kept(), _own_generators_seeded(first, private) as seeded:
        return _is_disturbed(seeded, second, shared)


@contextlib.contextmanager
def _own_generators_seeded(play: Play, variables: Sequence[Variable]) -> Iterator[Play]:
    """Yield a version of `play` that also seeds the random generators held in `variables`.

    Their noise could otherwise hide shared state. The original generators are restored on exit.
    """
    found = [(each, each.read()) for each in variables if not isinstance(each, Contents)]
    generators = [(variable, value) for variable, value in found if type(value) in _GENERATORS]

    def seeded(seed: int) -> Iterator[Frame]:
        for number, (variable, generator) in enumerate(generators):
            variable.write(_GENERATORS[type(generator)](seed + number))
        return play(seed)

    try:
        yield seeded
    finally:
        for variable, generator in generators:
            variable.write(generator)


def _is_disturbed(first: Play, second: Play, shared: Sequence[Variable]) -> bool:
    def accompanied(seed: int) -> Iterator[Frame]:
        """The frames of `first`, with a step or a reset of `second` after each."""
        own, other = first(seed), second(seed)
        for index in itertools.count():
            frame = next(own)
            # A failure of the second instance is not a disturbance of the first.
            with attempt("Playing the second instance"):
                if index + 1 in _RESTARTS:
                    next(other := second(seed + 1000 * (index + 1)))
                next(other)
            yield frame

    before = [(variable, variable.read()) for variable in shared]
    expected, has_ended = _first_trace(first, *_SHORT)
    if _differ(first, accompanied, expected):
        return True
    changed = [variable for variable, value in before if not variable.holds(value)]
    if not changed:
        return False
    if not has_ended:
        expected, has_ended = _first_trace(first, *_LONG)
    if _differ(first, accompanied, expected, allows_noise=True):
        return True
    # If no episode could be played to its end, shared per-episode state is assumed to be harmful.
    return not has_ended and _hold_episode_state(first, changed)


def behave_differently(first: Play, second: Play) -> bool:
    """Whether two instances give different results for the same seed and actions."""
    with global_generators_kept():
        return _differ(first, second, _first_trace(first, *_SHORT)[0], test_is_steady=True)


def _hold_episode_state(play: Play, variables: Sequence[Variable]) -> bool:
    """Whether steps change one of the variables, and a reset puts its value back."""
    _trace(play, 1)
    at_reset = [(variable, variable.read()) for variable in variables]
    _trace(play, _LEAST_FRAMES)
    moved = [(variable, value) for variable, value in at_reset if not variable.holds(value)]
    _trace(play, 1)
    return any(variable.holds(value) for variable, value in moved)


def _differ(
    control: Play,
    test: Play,
    like: _Trace,
    *,
    test_is_steady: bool = False,
    allows_noise: bool = False,
) -> bool:
    """Whether some value always differs between runs of `control` and runs of `test`.

    `like` is one earlier run of `control`, which sets the length and the shapes to compare. If it
    is empty, that run failed, which training will report, and the result is False. If
    `test_is_steady` is true, a value counts only if it is also the same in every test run. If
    `allows_noise` is true, a value may vary between control runs, provided that no test run falls
    within its range.
    """
    if not like or np.array_equal(_values(like, like), _values(_trace(test, len(like)), like)):
        return False
    seeders = _unseeded_generators(control)
    frame_of = np.repeat(np.arange(len(like)), [len(values) for values in like])
    expected = low = high = _values(_trace(control, len(like), seeders), like)
    # The test values that are nearest to `expected`, on either side.
    below, above = np.full_like(expected, -np.inf), np.full_like(expected, np.inf)
    suspect, found = np.ones(len(expected), bool), None
    deadline = time.perf_counter() + _SECONDS_TO_CONFIRM
    for number, is_test in enumerate([True, *_IS_TEST]):
        if not suspect.any():
            return False
        is_late = allows_noise and time.perf_counter() > deadline
        if number > _BROAD_RUNS and (exact := suspect & (low == high)).any():
            early = frame_of <= frame_of[exact][0]
            if is_late and (low == high)[early].all():  # With no noise, more runs add nothing.
                return True
            suspect &= early
        trace = _trace(test if is_test else control, frame_of[suspect][-1] + 1, seeders)
        values = _values(trace, like)
        if is_test:
            below = np.where(values < expected, np.maximum(below, values), below)
            above = np.where(values >= expected, np.minimum(above, values), above)
            found = values if found is None else found
            suspect &= (values == found) | (not test_is_steady)
        else:
            low, high = np.minimum(low, values), np.maximum(high, values)
        suspect &= (below < low) & (high < above) & ((low == high) | allows_noise)
        if is_late:  # Only a difference that is wider than the noise is worth more time.
            suspect &= np.minimum(low - below, above - high) > high - low
    return bool(suspect.any())


def _first_trace(play: Play, most_frames: int, seconds: float) -> tuple[_Trace, bool]:
    """Play with seed 0 until an episode ends, or `most_frames` or `seconds` is reached.

    Returns the trace, and whether an episode ended. If the instance raises, returns `([], True)`.
    """
    trace: _Trace = []
    has_ended, deadline = False, np.inf
    with attempt("A trial run"):
        for frame in itertools.islice(play(0), most_frames):
            trace.append(frame.values)
            has_ended |= frame.is_last
            deadline = min(deadline, time.perf_counter() + seconds)
            if len(trace) >= _LEAST_FRAMES and (has_ended or time.perf_counter() > deadline):
                break
        return trace, has_ended
    return [], True


def _trace(play: Play, length: int, seeders: Sequence[_Seeder] = ()) -> _Trace:
    """The first `length` frames of a run with seed 0, or fewer if the instance raises an error.

    Before each frame, the `seeders` seed their global generators with the frame's index.
    """
    trace: _Trace = []
    with attempt("A trial run"):
        frames = play(0)
        for index in range(length):
            for seed_with in seeders:
                seed_with(index)
            trace.append(next(frames).values)
    return trace


def _values(trace: _Trace, like: _Trace) -> np.ndarray:
    """Return all frames of `trace` as one flat array, with the layout of the trace `like`.

    A frame that is absent, or has another shape than in `like`, is filled with `_MISSING`.
    """
    frames = [
        values
        if values is not None and values.shape == model.shape
        else np.full(model.shape, _MISSING)
        for values, model in itertools.zip_longest(trace, like)
    ]
    return np.nan_to_num(
        np.concatenate(frames, dtype=np.float64), nan=_NAN, posinf=1e39, neginf=-1e39
    )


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
    """Restore NumPy's and Python's global random state on exit, so a trial changes no result."""
    states = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])
