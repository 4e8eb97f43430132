"""The native convolution against `lax.conv`: values, derivatives of any kind, and threads."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

from canter.native import convolution as native
from canter.native.convolution import ByteImages, convolve
from canter.networks.convolution import convolve_with_xla


@pytest.fixture(autouse=True)
def kernel_is_built(without_accelerator):
    assert native.is_available(), "Run `make native`, which needs g++ or clang++."


def reference(images, weight, bias, stride, padding, negative_slope):
    images = jnp.pad(images, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    return jax.nn.leaky_relu(convolve_with_xla(images, weight, stride) + bias, negative_slope)


def random_case(seed, batch=None):
    """Arrays and constants, with sizes on both sides of a tile's and a group's."""
    rng = np.random.default_rng(seed)
    kernel, stride, padding = (int(rng.integers(*ends)) for ends in ((1, 6), (1, 5), (0, 3)))
    height, width = rng.integers(kernel, kernel + 14, 2)
    channels, outputs = rng.choice([1, 3, 4, 16, 19]), rng.choice([1, 7, 16, 35, 64])
    images = batch or rng.choice([1, 2, 9, 37]), height, width, channels
    shapes = images, (kernel, kernel, channels, outputs), outputs
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    slope = float(rng.choice([1, 0.01]))
    return arrays, {"stride": stride, "padding": padding, "negative_slope": slope}


def with_gradients(function, *arrays):
    outputs, pull = jax.vjp(function, *arrays)
    return outputs, pull(jnp.cos(jnp.arange(outputs.size, dtype="f")).reshape(outputs.shape))


def assert_same(use, arrays, constants):
    """`use(function, *arrays)` gives the same with the kernel as with `lax.conv`."""
    found, expected = (
        jax.jit(functools.partial(use, functools.partial(function, **constants)))(*arrays)
        for function in (convolve, reference)
    )
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max() + 1e-6)


@pytest.mark.parametrize("seed", range(24))
def test_values_and_gradients_are_those_of_lax_conv(seed):
    assert_same(with_gradients, *random_case(seed))


def forward_mode(function, *arrays):
    return jax.jvp(function, arrays, tuple(map(jnp.cos, arrays)))


def gradient_of_a_gradient(function, *arrays):
    def penalty(*arrays):
        slopes = jax.grad(lambda *x: jnp.sin(function(*x) / 9).sum(), (0, 1, 2))(*arrays)
        return sum(jnp.square(slope).sum() for slope in slopes)

    return jax.grad(penalty, (0, 1, 2))(*arrays)


def mapped_over_images(function, images, weight, bias):
    several = jnp.stack([images, -images], axis=1)
    return jax.vmap(lambda x: with_gradients(function, x, weight, bias), 1)(several)


def mapped_over_filters(function, images, weight, bias):
    several = jnp.stack([weight, -weight])
    return jax.vmap(lambda x: with_gradients(function, images, x, bias))(several)


def in_a_loop(function, images, *filters):
    def looped(images, *filters):
        return jax.lax.map(lambda x: function(x, *filters), jnp.stack([images, -images]))

    return with_gradients(looped, images, *filters)


def on_a_mesh(function, *arrays):
    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], ("lanes",)), jax.P("lanes")
    inner = functools.partial(with_gradients, function)
    return jax.shard_map(inner, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(*arrays)


@pytest.mark.parametrize(
    "use",
    [
        *(forward_mode, gradient_of_a_gradient),
        *(mapped_over_images, mapped_over_filters, in_a_loop, on_a_mesh),
    ],
)
def test_it_works_under_each_transformation(use):
    arrays, constants = random_case(3, batch=3)
    assert_same(use, arrays, constants | {"negative_slope": 0.01})


@pytest.mark.parametrize(("planes", "inner", "padding"), [(1, 3, 0), (4, 1, 1), (2, 3, 2)])
def test_bytes_are_read_as_the_floats_that_they_stand_for(planes, inner, padding):
    rng, channels = np.random.default_rng(0), planes * inner
    values = rng.integers(256, size=(5, planes, 9, 11, inner), dtype=np.uint8)
    centres = rng.uniform(0, 255, (9, 11, channels)).astype(np.float32)
    scales = rng.uniform(0, 0.05, channels).astype(np.float32)
    floats = (np.moveaxis(values, 1, 3).reshape(5, 9, 11, channels) - centres) * scales
    assert (abs(floats) > 2).any()
    filters = rng.standard_normal((3, 3, channels, 5), np.float32), np.ones(5, np.float32)
    found, expected = (
        jax.tree.leaves(
            with_gradients(lambda *x, y=images: convolve(y, *x, 2, padding, 0.01), *filters)
        )
        for images in (ByteImages(values, centres, scales, 2.0), floats.clip(-2, 2))
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert np.array(ours) == approx(np.array(theirs))


@pytest.mark.parametrize("shape", [(2, 8, 8, 4), (8, 8, 3), (2, 2, 8, 3)])
def test_images_that_do_not_fit_the_filters_are_refused(shape):
    with pytest.raises(ValueError, match="images"):
        convolve(np.zeros(shape, "f"), np.zeros((3, 3, 3, 5), "f"), np.zeros(5, "f"), 1, 0, 1)


@pytest.mark.slow
@pytest.mark.system
def test_the_number_of_threads_changes_no_bit(python):
    script = """
import hashlib, jax, numpy as np
from canter.native.convolution import convolve, is_available
assert is_available()
rng = np.random.default_rng(0)
arrays = [rng.standard_normal(x, np.float32) for x in ((70, 20, 20, 16), (4, 4, 16, 32), 32)]
outputs, pull = jax.vjp(lambda *x: convolve(*x, 2, 0, 0.01), *arrays)
print([hashlib.sha256(np.array(x)).hexdigest() for x in (outputs, *pull(outputs))])
"""
    one, five = (python("-c", script, PJRT_NPROC=threads, XLA_FLAGS="") for threads in "15")
    assert one.code == 0, one.err
    assert one.out == five.out
