"""Random shifts of replayed images."""

import itertools

import jax
import numpy as np
import pytest
from gymnasium import spaces
from helpers import collect, new_pipeline, opened, tiny
from tasks import Quiz

import canter
from canter.config.env_traits import EnvTraits
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.experience.tape import rows_of
from canter.networks.shifts import with_shifted_images


def shifted_rows(shape, **network):
    """Rows of one random image beside a vector, and the same rows shifted by up to one pixel."""
    space = spaces.Dict(eye=spaces.Box(0, 255, shape, np.uint8), arm=spaces.Box(0, 1, (30,)))
    space.seed(0)
    seen = space.sample()

    def quiz():
        return Quiz(space, spaces.Discrete(2), lambda _: (seen, 0), lambda *_: 0)

    with opened(quiz, count=8) as envs:
        policy = new_pipeline(envs.env_info.behaviour, tiny("dqn", network=network)).policy
        rows = rows_of(collect(envs, 8), 0)[0]
    rows = jax.jit(with_shifted_images, static_argnums=2)(rows, policy, 1, jax.random.key(0))
    assert (rows.policy_input.observation["observation.arm"] == seen["arm"]).all()
    return seen["eye"], np.asarray(rows.policy_input.observation["observation.eye"])


def shifts_in(images, original, axes):
    """The shift `[time, batch]` of each of `images`, numbered from 0 to 8."""
    found = np.full(images.shape[:2], -1)
    for number, shift in enumerate(itertools.product((-1, 0, 1), repeat=2)):
        moved = original
        for axis, pixels in zip(axes, shift, strict=True):
            moved = moved.take(np.arange(moved.shape[axis]) + pixels, axis, mode="clip")
        found[(images == moved).reshape(*found.shape, -1).all(-1)] = number
    return found


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((20, 22), (0, 1)), ((20, 22, 3), (0, 1)), ((3, 20, 22), (1, 2)), ((2, 20, 22, 3), (1, 2))],
)
def test_each_row_is_shifted_along_its_sides_and_filled_from_its_edge(shape, axes):
    original, images = shifted_rows(shape)
    found = shifts_in(images, original, axes)
    assert set(found.ravel()) == set(range(9))
    assert (found[0] != found[1]).any()


def test_a_window_for_an_lstm_has_one_shift():
    original, images = shifted_rows((20, 22), memory=4)
    found = shifts_in(images, original, (0, 1))
    assert (found == found[0]).all()
    assert found.min() >= 0 and len(set(found[0])) > 1


def spot(offset):
    """A dot on the left or on the right, which must be told apart, moved down by `offset`."""

    def ask(rng):
        image, side = np.zeros((12, 12, 1), np.uint8), int(rng.integers(2))
        image[5 + offset, 2 + 7 * side] = 255
        return image, side

    space = spaces.Box(0, 255, (12, 12, 1), np.uint8)
    return Quiz(space, spaces.Discrete(2), ask, lambda side, action: action == side)


@pytest.mark.slow
def test_shifts_teach_positions_that_training_never_showed():
    def score(shift):
        settings = tiny("dqn", replay={"shift": shift}, network={"vision": "flat"})
        agent = canter.train(lambda: spot(0), steps=1500, settings=settings)
        moved = (canter.evaluate(agent, lambda n=n: spot(n), 20) for n in (-2, -1, 1, 2))
        return np.mean([each.mean_return for each in moved])

    assert score(2) == 1
    assert score(0) < 0.95


def test_shifts_are_not_combined_with_a_subtracted_background():
    space = spaces.Box(0, 255, (64, 64), np.uint8)
    with opened(
        lambda: Quiz(space, spaces.Discrete(2), lambda _: (space.sample(), 0), None)
    ) as envs:
        behaviour = envs.env_info.behaviour

    def shift_with(subtracts, **replay):
        layers = SettingLayers()
        network = {"subtract_background": subtracts}
        layers.add({"learner": {"kind": "dqn"}, "network": network, "replay": replay}, "")
        return resolve(layers, EnvTraits(behaviour=behaviour)).replay.shift

    assert (shift_with(False), shift_with(True)) == (4, 0)
    with pytest.raises(canter.UsageError, match="would not match the background"):
        shift_with(True, shift=2)
