"""Distributions over actions. Every array may have any leading axes, written `...`."""

import math
from collections.abc import Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.core.records import Action
from canter.core.tensors import static

MAX_EPSILON = 0.999
"""The cap on epsilon in epsilon-greedy, which keeps the best choice the distribution's mode."""

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_INSIDE_ONE = 1 - 1e-6
_FORBIDDEN = -1e9
"""A logit whose probability is exactly zero. Minus infinity would make `0 * log 0` a NaN."""


class Gaussian(eqx.Module):
    """A diagonal Gaussian over `[..., dimensions]`, passed through tanh if `squashed`."""

    mean: jax.Array
    log_std: jax.Array
    squashed: bool = static()

    def mode(self) -> jax.Array:
        return jnp.tanh(self.mean) if self.squashed else self.mean

    def sample(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A reparameterised sample `[..., dimensions]`, and its log-density `[...]`."""
        noise = jax.random.normal(key, self.mean.shape, self.mean.dtype)
        raw = self.mean + jnp.exp(self.log_std) * noise
        return jnp.tanh(raw) if self.squashed else raw, self._log_densities(raw, noise).sum(-1)

    def log_prob(self, value: jax.Array) -> jax.Array:
        """The log-density `[...]` of `value[..., dimensions]`."""
        return self.log_probs(value).sum(-1)

    def log_probs(self, value: jax.Array) -> jax.Array:
        """The log-density of each dimension of `value`, `[..., dimensions]`."""
        raw = jnp.arctanh(jnp.clip(value, -_INSIDE_ONE, _INSIDE_ONE)) if self.squashed else value
        return self._log_densities(raw, (raw - self.mean) * jnp.exp(-self.log_std))

    def entropy(self) -> jax.Array:
        """The entropy `[...]`, summed over the dimensions."""
        entropies = jnp.broadcast_to(self.log_std + 0.5 + _HALF_LOG_TWO_PI, self.mean.shape)
        if self.squashed:
            # The change that tanh makes has no closed form; Gauss-Hermite quadrature gives it.
            points, weights = np.polynomial.hermite_e.hermegauss(12)
            raw = self.mean[..., None] + jnp.exp(self.log_std)[..., None] * points.astype("f")
            entropies += log_tanh_slope(raw) @ (weights / weights.sum()).astype("f")
        return entropies.sum(-1)

    def kl(self, other: Self) -> jax.Array:
        """KL(self || other), `[...]`. Passing both through tanh does not change the divergence."""
        log_ratio = self.log_std - other.log_std
        distance = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return ((jnp.expm1(2 * log_ratio) + jnp.square(distance)) / 2 - log_ratio).sum(-1)

    def _log_densities(self, raw: jax.Array, noise: jax.Array) -> jax.Array:
        log_densities = -0.5 * jnp.square(noise) - self.log_std - _HALF_LOG_TWO_PI
        return log_densities - log_tanh_slope(raw) if self.squashed else log_densities


def log_tanh_slope(raw: jax.Array) -> jax.Array:
    """log(1 - tanh(raw)^2), in a form that stays finite where tanh rounds to one."""
    return 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))


class Branches(eqx.Module):
    """Independent categorical distributions, one for each branch of a discrete action.

    Branches are padded to the size of the widest, so that all are computed at once.
    """

    log_probs: jax.Array
    """`[..., branch, choice]`. Padding and forbidden choices have probability zero."""
    sizes: tuple[int, ...] = static()
    """The number of choices in each branch."""

    @classmethod
    def from_logits(cls, logits: jax.Array, sizes: Sequence[int], mask: jax.Array) -> Self:
        """Build the distributions from `logits` and an action `mask`, both `[..., sum(sizes)]`.

        A mask of width zero allows every choice.
        """
        return cls(jax.nn.log_softmax(_allowed_by_branch(logits, sizes, mask)), tuple(sizes))

    @classmethod
    def epsilon_greedy(
        cls, values: jax.Array, sizes: Sequence[int], mask: jax.Array, epsilon: jax.Array
    ) -> Self:
        """Build an epsilon-greedy distribution over the Q-values `values[..., sum(sizes)]`.

        Each branch takes its best allowed choice, or with probability `epsilon` a uniformly random
        allowed one.
        """
        best = _is_choice(best_choices(values, sizes, mask), max(sizes, default=1))
        allowed = _allowed_by_branch(jnp.zeros_like(values), sizes, mask) == 0
        epsilon = jnp.minimum(epsilon, MAX_EPSILON)
        uniform = allowed / jnp.maximum(allowed.sum(-1, keepdims=True), 1)
        probs = (1 - epsilon) * best + epsilon * uniform
        return cls(jnp.maximum(jnp.log(probs), _FORBIDDEN), tuple(sizes))

    @property
    def probs(self) -> jax.Array:
        """The probabilities of all branches' choices end to end, `[..., sum(sizes)]`."""
        padded = jnp.exp(self.log_probs)
        parts = [padded[..., branch, :size] for branch, size in enumerate(self.sizes)]
        return jnp.concatenate(parts, -1) if parts else jnp.zeros((*padded.shape[:-2], 0))

    def mode(self) -> jax.Array:
        return jnp.argmax(self.log_probs, -1).astype(jnp.int32)

    def sample(self, key: jax.Array) -> jax.Array:
        return jax.random.categorical(key, self.log_probs).astype(jnp.int32)

    def log_prob(self, choices: jax.Array) -> jax.Array:
        """The joint log-probability `[...]` of `choices[..., branch]`."""
        return self.chosen(choices).sum(-1)

    def chosen(self, choices: jax.Array) -> jax.Array:
        """The log-probability of each branch's choice, `[..., branch]`."""
        # A comparison and a sum have a far cheaper gradient on the CPU than a gather has.
        return jnp.where(_is_choice(choices, self.log_probs.shape[-1]), self.log_probs, 0).sum(-1)

    def entropy(self) -> jax.Array:
        """The entropy `[...]`, summed over the branches."""
        return -(jnp.exp(self.log_probs) * self.log_probs).sum((-2, -1))

    def entropies(self) -> jax.Array:
        """The entropy of each branch, `[..., branch]`."""
        return -(jnp.exp(self.log_probs) * self.log_probs).sum(-1)

    def greatest_entropies(self) -> jax.Array:
        """The entropy of a uniform choice among each branch's allowed ones, `[..., branch]`."""
        return jnp.log((self.log_probs > _FORBIDDEN / 2).sum(-1))

    def kl(self, other: Self) -> jax.Array:
        """KL(self || other), `[...]`. Both distributions must allow the same choices."""
        return (jnp.exp(self.log_probs) * (self.log_probs - other.log_probs)).sum((-2, -1))


def best_choices(values: jax.Array, sizes: Sequence[int], mask: jax.Array) -> jax.Array:
    """The allowed choice with the highest value in each branch, `int32[..., branch]`.

    `values` and `mask` are `[..., sum(sizes)]`. Where the mask forbids a whole branch, as it may at
    a time limit, the mask is ignored.
    """
    allowed = _allowed_by_branch(values, sizes, mask, -jnp.inf)
    if mask.shape[-1]:
        forbids_all = (allowed == -jnp.inf).all(-1, keepdims=True)
        allowed = jnp.where(forbids_all, by_branch(values, sizes, -jnp.inf), allowed)
    return jnp.argmax(allowed, -1).astype(jnp.int32)


def is_tied(scores: jax.Array, tolerance: float) -> jax.Array:
    """Return whether the two highest `scores` along the last axis nearly tie.

    They do if they differ by at most `tolerance` times the largest absolute score. Scores of minus
    infinity are ignored.
    """
    magnitude = jnp.abs(jnp.nan_to_num(scores, neginf=0)).max(-1, keepdims=True)
    return (scores >= scores.max(-1, keepdims=True) - tolerance * magnitude).sum(-1) > 1


def one_hot(choices: jax.Array, sizes: Sequence[int]) -> jax.Array:
    """The one-hot vectors of `choices[..., len(sizes)]` end to end, `float32[..., sum(sizes)]`."""
    branch = np.repeat(np.arange(len(sizes)), sizes)
    option = np.arange(len(branch)) - np.cumsum([0, *sizes])[branch]
    repeated = choices if len(sizes) <= 1 else choices[..., branch]
    return (repeated == option.astype(np.int32)).astype(jnp.float32)


def _is_choice(choices: jax.Array, widest: int) -> jax.Array:
    return choices[..., None] == jnp.arange(widest)


def _allowed_by_branch(
    flat: jax.Array, sizes: Sequence[int], mask: jax.Array, otherwise: float = _FORBIDDEN
) -> jax.Array:
    return by_branch(jnp.where(mask, flat, otherwise) if mask.shape[-1] else flat, sizes, otherwise)


def by_branch(flat: jax.Array, sizes: Sequence[int], padding: float) -> jax.Array:
    """Split `flat[..., sum(sizes)]` into padded branches, `[..., len(sizes), max(sizes)]`."""
    widest = max(sizes, default=1)
    if all(size == widest for size in sizes):
        return flat.reshape(*flat.shape[:-1], len(sizes), widest)
    exists = np.arange(widest) < np.array(sizes)[:, None]
    source = np.cumsum(exists).reshape(exists.shape) - 1
    return jnp.where(exists, flat[..., source], padding)


class ActionDistribution(eqx.Module):
    """The joint distribution of an action's independent continuous and discrete parts."""

    continuous: Gaussian
    discrete: Branches

    def mode(self) -> Action:
        return Action(self.continuous.mode(), self.discrete.mode())

    def sample(self, key: jax.Array) -> Action:
        keys = (key, key)
        if self.continuous.mean.size and self.discrete.log_probs.size:
            # Splitting a key costs as much as a small network does, so it is done only for actions
            # that are both continuous and discrete.
            keys = tuple(jax.random.split(key))
        return Action(self.continuous.sample(keys[0])[0], self.discrete.sample(keys[1]))

    def log_prob(self, action: Action) -> jax.Array:
        return self.continuous.log_prob(action.continuous) + self.discrete.log_prob(action.discrete)

    def part_log_probs(self, action: Action) -> jax.Array:
        """The log-probability of each dimension and branch, `[..., dimensions + branches]`."""
        halves = self.continuous.log_probs(action.continuous), self.discrete.chosen(action.discrete)
        return jnp.concatenate(halves, axis=-1)

    def entropy(self) -> jax.Array:
        return self.continuous.entropy() + self.discrete.entropy()

    def kl(self, other: Self) -> jax.Array:
        return self.continuous.kl(other.continuous) + self.discrete.kl(other.discrete)

    def distance_to(self, action: Action) -> jax.Array:
        """The cloning loss `[...]`: the mode's mean squared error plus the cross-entropy."""
        error = mean_squared_error(self.continuous.mode(), action.continuous)
        return error - self.discrete.log_prob(action.discrete)


def mean_squared_error(continuous: jax.Array, taken: jax.Array) -> jax.Array:
    """The mean over the last axis of the squared difference, or zero if that axis is empty."""
    return jnp.square(continuous - taken).sum(-1) / max(taken.shape[-1], 1)
