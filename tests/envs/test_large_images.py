"""Large images are shrunk as they arrive, and everything that a user touches keeps their size."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from helpers import opened, tiny
from tasks import Quiz

import canter
from canter.core.observations import as_stored
from canter.envs.describe import describe_observation
from canter.envs.settings import EnvSettings


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def leaf_of(space, **settings):
    (leaf,) = describe_observation(space, EnvSettings(**settings), masked=False).leaves.values()
    return leaf


@pytest.mark.parametrize(
    ("space", "stored"),
    [
        (pixels(400, 600, 3), (80, 120, 3)),
        (pixels(3, 210, 161), (3, 105, 80)),
        (pixels(4, 160, 160, 3), (4, 80, 80, 3)),
        (spaces.Box(0, 1, (256, 256)), (85, 85)),
        (pixels(159, 400, 3), (159, 400, 3)),
        (spaces.Box(0, 9, (200, 200), np.uint8), (200, 200)),  # A map of kinds of tile.
        (spaces.Box(0, 1, (200, 200), bool), (200, 200)),
        (spaces.Box(-1, 1, (200, 200)), (200, 200)),
        (pixels(160, 160, 160), (160, 160, 160)),
        (spaces.Dict(desired_goal=pixels(200, 200, 3)), (200, 200, 3)),
    ],
    ids=str,
)
def test_only_large_pictures_are_shrunk(space, stored):
    assert leaf_of(space).shape == stored
    assert not leaf_of(space, image_size=None).full_shape


@pytest.mark.parametrize("factor", [2, 3])
def test_a_pixel_is_the_rounded_mean_of_its_square(factor):
    space = pixels(20 * factor + 1, 30 * factor + 1, 3)
    space.seed(0)
    image, leaf = space.sample(), leaf_of(space, image_size=20)
    means = image[:-1, :-1].reshape(20, factor, 30, factor, 3).mean((1, 3))
    stored = as_stored("eye", leaf, [image])
    assert stored.dtype == np.uint8
    assert (stored == np.floor(means + 0.5)).all()
    assert (leaf.shrunk(jnp.asarray(image)) == stored).all()
    assert (as_stored("eye", leaf, leaf.as_given(stored)) == stored).all()
    with pytest.raises(
        ValueError, match=rf"has shape \(20, 30, 3\), but its space has \({20 * factor + 1},"
    ):
        as_stored("eye", leaf, stored)


def bright_half(space, width_axis):
    """The left or the right half of a noisy image is the brighter one."""

    def ask(rng):
        side = int(rng.integers(2))
        image = np.moveaxis(rng.uniform(0, 0.6, space.shape), width_axis, 0)
        np.array_split(image, 2)[side][...] += 0.4
        return (np.moveaxis(image, 0, width_axis) * space.high).astype(space.dtype), side

    return Quiz(space, spaces.Discrete(2), ask, lambda side, action: action == side)


def camera():
    return bright_half(pixels(41, 63, 3), 1)


def depth():
    return bright_half(spaces.Box(0, 1, (2, 62, 65)), 2)


SETTINGS = tiny(env={"image_size": 20}, learner={"learning_rate": 0.002})


@pytest.mark.slow
@pytest.mark.parametrize("task", [camera, depth])
def test_an_agent_and_its_exports_take_whole_images(task, tmp_path, caplog):
    caplog.set_level("INFO", "canter")
    canter.train(task, steps=1024, out=tmp_path, settings=SETTINGS)
    assert "shrunk" in caplog.text
    agent, env = canter.load(tmp_path), task()
    assert canter.evaluate(agent, task).mean_return == 1
    for target in ("unity", "any"):
        assert agent.export(tmp_path / "model.onnx", target).action == 0
    model = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for seed in range(8):
        image, _ = env.reset(seed=seed)
        action, _ = agent.act(image)
        assert model.run(None, {"observation": image[None]})[0] == action
        assert env.step(action)[1] == 1


@pytest.mark.slow
def test_a_recording_of_shrunk_images_can_be_cloned_without_the_environment(tmp_path, cli):
    canter.train(f"{__file__}:camera", steps=1024, out=tmp_path / "run", settings=SETTINGS)
    cli("record", tmp_path / "run", "--episodes", 40, "--out", tmp_path / "demos")
    clone = canter.train(
        tmp_path / "demos", steps=4096, settings=tiny("bc", env={"image_size": 20})
    )
    assert canter.evaluate(clone, camera).mean_return == 1


class JaxCamera:
    observation_space, action_space = pixels(40, 40, 1), spaces.Discrete(2)

    def reset(self, key):
        return 0, jnp.tile(jnp.uint8([[10, 20], [30, 42]])[..., None], (20, 20, 1))

    def step(self, state, action, key):
        return *self.reset(key), 0.0, True, False, {}


def test_a_jax_environments_images_are_shrunk_too():
    with opened(JaxCamera, count=1, image_size=20) as envs:
        (image,) = envs.reset(jax.random.key(0)[None]).observation.values()
    assert image.shape == (1, 20, 20, 1)
    assert (image == 26).all()
