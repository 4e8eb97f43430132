"""Exploration noise that is held for several decisions, and so is correlated in time.

Noise that is drawn anew at each decision cancels out: an agent jitters on the spot, and never finds
a reward that takes a sustained push. Held noise does (Dabney et al. 2021, arXiv 2006.01782).

All randomness in an action comes from one key, so reusing the key holds any kind of noise: a
Gaussian's, a categorical choice's, epsilon-greedy's and the warm-up's. The policy still reacts to
each new observation.
"""

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.tensors import static
from canter.core.trees import as_key

_GOLDEN_RATIO = 0x9E3779B9
"""The golden ratio's fractional part, times 2**32. Its multiples spread evenly over a uint32."""


class HeldNoise(eqx.Module):
    """Gives the random key of any decision. It keeps no state, so a resume has none to restore."""

    seed: jax.Array
    """A raw key, `uint32[2]`, that stays the same throughout a run."""
    strength: jax.Array
    """A scalar from 1, where holds reach `longest`, down to 0, where no noise is held."""
    longest: int = static()
    """No noise is held for more decisions than this."""

    def keys(self, episodes: jax.Array, ages: jax.Array) -> jax.Array:
        """Return the keys `[lane]` for the decision numbered `ages[lane]` in `episodes[lane]`.

        An episode is cut into blocks of `longest` decisions. In each block the key is renewed at
        another interval. The intervals are log-uniform, so as much time is spent in short holds,
        which refine a movement, as in long ones, which reach new states.
        """
        episodes, ages = episodes.astype(jnp.uint32), ages.astype(jnp.uint32)
        block, place = jnp.divmod(ages, self.longest)
        spread = (self.seed[0] + episodes + block) * jnp.uint32(_GOLDEN_RATIO) / 2.0**32
        interval = ((self.longest + 1) ** (spread * self.strength)).astype(jnp.uint32)
        return as_key(self.seed + jnp.stack([episodes, ages - place % interval], axis=-1))
