"""Value targets: GAE and n-step returns.

`valid` is `[time, batch]`. Rewards, discounts and values are `[time, batch, stream]`.

Step t leads from row t to row t + 1. A termination is a zero in `discounts`. Any other boundary (a
time limit, padding, an agent that vanished) is a step that is not `valid`: sums stop before it and
bootstrap from the last row that they reached.
"""

import jax
import jax.numpy as jnp


def generalised_advantages(
    rewards: jax.Array,
    discounts: jax.Array,
    values: jax.Array,
    valid: jax.Array,
    trace: jax.Array | float,
) -> jax.Array:
    """Return the advantages by GAE (Schulman et al. 2016, eq. 16), and zero where not `valid`.

    `values` has one more row than `rewards`, `discounts` and the result. `trace` is GAE's lambda: a
    scalar, or one for each step as `[time, batch, 1]`.
    """
    errors = rewards + discounts * values[1:] - values[:-1]

    def back(later: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        error, decay, is_valid = step
        advantage = jnp.where(is_valid[..., None], error + decay * later, 0)
        return advantage, advantage

    steps = (errors, discounts * trace, valid)
    return jax.lax.scan(back, jnp.zeros_like(errors[0]), steps, reverse=True)[1]


def piece_ends(valid: jax.Array, length: int) -> jax.Array:
    """Cut each run of valid steps into pieces of `length`, and flag each piece's last step.

    The result is `bool[time, batch]`. Steps that are not `valid` are flagged too.
    """
    times = jnp.arange(len(valid))[:, None]
    return (times - jax.lax.cummax(jnp.where(valid, -1, times))) % length == 0


def n_step_sums(
    rewards: jax.Array, discounts: jax.Array, valid: jax.Array, length: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The parts of the n-step target `total + discount * V(rows[t + reach])`, for t < `length`.

    The steps from `length` on only supply rewards to the earlier ones, so n is
    `len(rewards) - length + 1`. Returns `total` and `discount`, both `[length, batch, stream]`, and
    `reach`, `int32[length, batch]`, which is less than n where a boundary comes first.
    """
    total, discount = jnp.zeros_like(rewards[:length]), jnp.ones_like(rewards[:length])
    reach, unbroken = jnp.zeros_like(valid[:length], jnp.int32), jnp.ones_like(valid[:length])
    # Unrolled: n is small, and for n = 1 this reduces to the plain one-step target.
    for ahead in range(len(rewards) - length + 1):
        step = slice(ahead, ahead + length)
        unbroken &= valid[step]
        total += jnp.where(unbroken[..., None], discount * rewards[step], 0)
        discount *= jnp.where(unbroken[..., None], discounts[step], 1)
        reach += unbroken
    return total, discount, reach
