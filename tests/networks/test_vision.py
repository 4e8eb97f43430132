"""Images: how they are laid out, convolved, stored and learned from."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from helpers import new_pipeline, new_policy, opened, restless_agent, tiny
from pytest import approx
from riddle import picture
from safetensors.numpy import load_file
from tasks import Quiz

import canter
from canter.core.tensors import to_tensors
from canter.experience.tape import row_bytes
from canter.networks.convolution import convolve_by_product, convolve_with_xla, max_pool
from canter.networks.kinds import ENCODERS


def assert_same_with_gradients(ours, theirs, *arguments):
    found, pull = jax.vjp(ours, *arguments)
    expected, pull_expected = jax.vjp(theirs, *arguments)
    assert np.array(found) == approx(np.array(expected), abs=1e-3)
    cotangent = np.random.default_rng(1).standard_normal(found.shape, np.float32)
    for gradient, reference in zip(pull(cotangent), pull_expected(cotangent), strict=True):
        assert np.array(gradient) == approx(np.array(reference), abs=1e-3)


@pytest.mark.parametrize(("kernel", "stride"), [(8, 4), (4, 2), (3, 1), (3, 2), (2, 3), (1, 1)])
def test_the_convolution_and_its_gradients_are_those_of_lax_conv(kernel, stride):
    rng = np.random.default_rng(0)
    assert_same_with_gradients(
        jax.jit(lambda images, weight: convolve_by_product(images, weight, stride)),
        jax.jit(lambda images, weight: convolve_with_xla(images, weight, stride)),
        rng.standard_normal((2, 13, 18, 3), np.float32),
        rng.standard_normal((kernel, kernel, 3, 5), np.float32),
    )


def test_pooling_and_its_gradient_are_those_of_reduce_window():
    def native(images):
        return jax.lax.reduce_window(
            images, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "VALID"
        )

    images = np.random.default_rng(0).standard_normal((2, 9, 12, 3), np.float32)
    assert_same_with_gradients(lambda images: max_pool(images, 3, 2), native, images)


def behaviour_of(space, **env):
    with opened(
        lambda: Quiz(space, spaces.Discrete(2), lambda _: (space.sample(), 0), None), **env
    ) as envs:
        return envs.env_info.behaviour


def seen_by_the_encoder(space, value, **network):
    policy = new_policy(behaviour_of(space), normalize=False, **network)
    inputs = policy.preprocessor({"observation": value[None, None]}, None, None)
    return np.array(inputs.unencoded["observation"].prepared(value[None])[0])


PICTURE = np.random.default_rng(0).integers(256, size=(20, 24, 3), dtype=np.uint8)
LAYOUTS = {
    "bytes, channels last": (255, PICTURE),
    "bytes, channels first": (255, PICTURE.transpose(2, 0, 1)),
    "floats to 1": (1, PICTURE / np.float32(255)),
    "floats to 255": (255, PICTURE.astype(np.float32)),
}


@pytest.mark.parametrize(("high", "value"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_encoder_sees_one_picture_the_same_in_every_layout(high, value):
    space = spaces.Box(0, high, value.shape, value.dtype)
    assert seen_by_the_encoder(space, value) == approx(PICTURE / 255, rel=1e-5)


def test_the_guess_at_a_layout_can_be_overridden():
    value = np.random.default_rng(0).uniform(0, 9, (6, 6, 8)).astype(np.float32)
    inputs = {"observation": {"channels": "first", "scale": 9}}
    seen = seen_by_the_encoder(spaces.Box(0, 9, value.shape), value, inputs=inputs)
    assert seen == approx(value.transpose(1, 2, 0) / 9, rel=1e-5)


@pytest.mark.parametrize("kind", ["simple", "nature", "resnet", "match3"])
def test_an_image_that_is_too_small_is_refused_with_what_fits(kind):
    least = ENCODERS[kind].smallest_side
    network = {"vision": kind, "inputs": {"observation": "image"}}
    policy = new_policy(behaviour_of(spaces.Box(0, 1, (least, 40, 1))), **network)
    assert policy.actor.trunk.size > 0
    with pytest.raises(canter.UsageError, match=rf"{kind} needs at least {least} .* Use .*flat"):
        new_policy(behaviour_of(spaces.Box(0, 1, (least - 1, 40, 1))), **network)


def test_a_replay_holds_each_frame_once_as_bytes_however_many_are_stacked():
    behaviour = behaviour_of(spaces.Box(0, 255, (84, 84), np.uint8), frame_stack=4)
    pipeline = new_pipeline(behaviour, tiny("dqn"), blank=True)
    assert pipeline.policy.preprocessor.plan[0].shape == (84, 84, 4)
    assert 84 * 84 <= row_bytes(pipeline.row_layout) < 84 * 84 + 16


def halves(side):
    """Which half is lit? The mean brightness is the same either way."""

    def ask(rng):
        bit = int(rng.integers(2))
        noise = rng.integers(100, size=(side, side), dtype=np.uint8)
        return (noise + 100 * picture(2 * bit - 1, side))[..., None], bit

    space = spaces.Box(0, 255, (side, side, 1), np.uint8)
    return lambda: Quiz(space, spaces.Discrete(2), ask, lambda bit, action: action == bit)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "shared"), [*((kind, True) for kind in ENCODERS.built_in), ("simple", False)]
)
def test_each_encoder_is_trained_and_sees(kind, shared, tmp_path):
    task = halves(max(ENCODERS[kind].smallest_side, 6))
    network = {"vision": kind, "shared_encoder": shared, "activation": "relu"}
    settings = tiny(network=network, learner={"learning_rate": 0.001, "epochs": 2})
    agent = canter.train(task, steps=3072, out=tmp_path, settings=settings)
    assert canter.evaluate(canter.load(tmp_path), task, episodes=40).mean_return == 1

    start, end = (load_file(tmp_path / f"checkpoints/{n}/state.safetensors") for n in (0, 3072))
    filters = [name for name in start if start[name].ndim == 4 and ".learner." in name]
    assert not any(np.array_equal(start[name], end[name]) for name in filters)
    in_policy = sum(tensor.ndim == 4 for tensor in to_tensors(agent.policy).values())
    assert len(filters) == in_policy * (1 if shared else 2)
    assert bool(filters) == (kind != "flat")


@pytest.mark.slow
def test_images_taken_in_blocks_give_the_same_features_and_gradients(monkeypatch):
    policy = new_policy(behaviour_of(spaces.Box(0, 255, (20, 20, 1), np.uint8)), vision="resnet")
    images = np.random.default_rng(0).integers(256, size=(1, 5, 20, 20, 1), dtype=np.uint8)
    inputs = policy.preprocessor({"observation": images}, None, np.zeros((1, 5), bool))

    def results():
        total = lambda encoders: (encoders(inputs).leaves["observation"] ** 2).mean()  # noqa: E731
        return jax.device_get(jax.tree.leaves(jax.jit(jax.value_and_grad(total))(policy.shared)))

    whole = results()
    monkeypatch.setattr("canter.networks.trunk._BLOCK_VALUES", 2 * 20 * 20)
    for found, expected in zip(results(), whole, strict=True):
        assert found == approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("shape", "frames"),
    [((22, 21), 3), ((22, 21, 3), 2), ((3, 22, 21), 2), ((2, 22, 21, 3), 1), ((2, 3, 22, 21), 2)],
)
@pytest.mark.parametrize("subtracts", [False, True])
def test_the_native_kernel_reads_bytes_in_any_layout_as_jax_does(
    shape, frames, subtracts, monkeypatch
):
    space, network = spaces.Box(0, 255, shape, np.uint8), {"subtract_background": subtracts}
    policy = restless_agent(space, spaces.Discrete(2), frames=frames, **network).policy
    stack = (frames,) * (frames > 1)
    images = np.random.default_rng(0).integers(256, size=(1, 3, *stack, *shape), dtype=np.uint8)

    def features():
        inputs = policy.preprocessor({"observation": images}, None, np.zeros((1, 3), bool))
        return policy.shared(inputs).leaves["observation"]

    assert "u8[3," in (program := str(jax.make_jaxpr(features)()))
    assert "canter_convolve" in program
    found = np.array(jax.jit(lambda: features())())
    monkeypatch.setattr("canter.native.convolution.is_available", lambda: False)
    assert found == approx(np.array(jax.jit(lambda: features())()), abs=1e-4)


@pytest.mark.parametrize("unit", [1, 1e-6])
def test_with_the_background_subtracted_only_what_moves_is_seen(unit):
    frames = np.repeat(np.float32(unit * PICTURE / 255)[None, None], 256, axis=0)
    frames[np.arange(256), 0, 5, np.arange(256) // 11] += unit  # A dot crosses the sixth row.
    network = {"subtract_background": True, "inputs": {"observation": "image"}}
    policy = new_policy(behaviour_of(spaces.Box(0, 2 * unit, PICTURE.shape)), **network)
    observation = {"observation": frames}
    preprocessor = policy.preprocessor.including(observation, np.ones((256, 1), bool))
    leaf = preprocessor(observation, None, None).unencoded["observation"]
    seen = np.array(leaf.prepared(frames[0]))[0]
    assert (seen[5, 0] > 9).all()
    assert np.delete(seen, 5, axis=0) == approx(0, abs=1e-3)


def test_the_actor_and_the_critic_share_an_encoders_dense_layer():
    behaviour = behaviour_of(spaces.Box(0, 255, (28, 28), np.uint8))
    pipeline = new_pipeline(behaviour, tiny(network={"image_features": 7, "hidden": []}))
    weights = to_tensors(pipeline.learner).items()
    matrices = [x.shape for name, x in weights if name.endswith("weight") and x.ndim == 2]
    assert [shape for shape in matrices if shape[0] != 7] == [(2 * 2 * 32, 7)]


def test_an_agent_refuses_pictures_on_another_scale():
    policy = new_policy(behaviour_of(spaces.Box(0, 255, (20, 20, 1), np.uint8)))
    assert policy.conflict_with(behaviour_of(spaces.Box(0, 255, (20, 20, 1)))) is None
    for low in (0, -1):
        assert "misread" in policy.conflict_with(behaviour_of(spaces.Box(low, 1, (20, 20, 1))))


def test_an_encoder_with_no_image_to_read_is_refused():
    with pytest.raises(canter.UsageError, match=r"network\.vision: nothing here is taken for an"):
        new_policy(behaviour_of(spaces.Box(0, 255, (4, 4, 3), np.uint8)), vision="nature")


@pytest.mark.slow
def test_pqn_learns_from_a_camera_with_its_defaults_for_one():
    task, settings = halves(64), {"evaluation": {"every": 0}, "learner": {"rollout": 16}}
    agent = canter.train(task, algo="pqn", steps=4096, settings=settings)
    assert agent.policy.settings.subtract_background
    assert canter.evaluate(agent, task, episodes=40).mean_return == 1
