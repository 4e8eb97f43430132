"""The rate of the Nature CNN's convolutions, beside that of a plain matrix product.

One pass is the three layers with their activations, forward and backward, on 256 byte images. As in
an update, several passes are one compiled call, and so are several products.
"""

import statistics
import time
from collections.abc import Callable

import jax
import numpy as np
from harness import print_header, print_row

from canter.core.system.runtime import configure_jax
from canter.native.convolution import ByteImages
from canter.networks.encoders import Nature

BATCH, SIDE, FRAMES, PRODUCT_SIDE, REPEATS = 256, 84, 4, 1536, 4


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - began


def operations_of(encoder: Nature) -> float:
    """The floating-point operations of one pass. The first layer needs no gradient of its input."""
    side, total = SIDE, 0
    for index, layer in enumerate(encoder.layers):
        side = (side - len(layer.weight)) // layer.stride + 1
        total += 2 * BATCH * side**2 * layer.weight.size * (3 if index else 2)
    return total


def main() -> None:
    configure_jax()
    rng = np.random.default_rng(0)
    encoder = jax.device_put(Nature((SIDE, SIDE, FRAMES), rng))
    values = rng.integers(256, size=(REPEATS, BATCH, FRAMES, SIDE, SIDE, 1), dtype=np.uint8)
    matrix = rng.standard_normal((PRODUCT_SIDE, PRODUCT_SIDE), np.float32) / PRODUCT_SIDE**0.5
    values, matrix = jax.device_put((values, matrix))

    @jax.jit
    def passes(encoder: Nature, values: jax.Array) -> Nature:
        gradient = jax.grad(lambda encoder, images: encoder(images).sum())
        return jax.lax.map(lambda x: gradient(encoder, ByteImages(x, 0.0, 1 / 255, 1.0)), values)

    @jax.jit
    def products(matrix: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, REPEATS, lambda _, so_far: so_far @ matrix, matrix)

    works = lambda: passes(encoder, values), lambda: products(matrix)
    rounds = [[seconds_of(work) / REPEATS for work in works] for _ in range(10)][1:]
    ours, plain = map(statistics.median, zip(*rounds, strict=True))
    rates = operations_of(encoder) / ours / 1e9, 2 * PRODUCT_SIDE**3 / plain / 1e9
    print_header("One pass, ms", "Its GFLOP/s", "A product's GFLOP/s", "Share")
    print_row([f"{1000 * ours:.0f}", *(f"{x:.0f}" for x in rates), f"{rates[0] / rates[1]:.0%}"])


if __name__ == "__main__":
    main()
