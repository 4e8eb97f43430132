"""What an encoder is."""

import abc

import equinox as eqx
import jax


class Encoder(eqx.Module):
    """Turns one leaf of the observation into a vector.

    It is built as `Encoder(shape, rng, **options)`, from the shape of one preprocessed value and
    an `Initialiser`. Its arrays are trained and saved, so they must be float32; every other
    field must be `static`.
    """

    @abc.abstractmethod
    def __call__(self, values: jax.Array) -> jax.Array:
        """From `float32[batch, *shape]` to `[batch, features]`."""
