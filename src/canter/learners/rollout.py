"""A rollout as on-policy learners read it: decisions with their advantages, in sequences."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import per_device, weighted_mean
from canter.core.records import Action, Batch, Metrics, Rows, stream_values
from canter.core.tensors import static
from canter.core.trees import PyTree, indices_where, merge_leading, take
from canter.learners.base import Learner
from canter.learners.minibatches import Minibatches
from canter.learners.settings import RolloutLearnerSettings
from canter.maths.distributions import ActionDistribution
from canter.maths.moments import explained_variance, standardise
from canter.maths.returns import generalised_advantages, piece_ends

_BLOCK = 256
"""How many rows pass through the networks at once. This bounds the memory that images take."""


LogProb = Callable[[ActionDistribution, Action], jax.Array]


class Samples(NamedTuple):
    """A rollout's decisions along one axis, with the estimates made before the update."""

    action: Action
    log_prob: jax.Array
    advantage: jax.Array
    """`[sample]`: summed over streams, and standardised over the rollout."""
    value: jax.Array
    """`[sample, stream]`: the critic's estimate."""
    target: jax.Array
    """`[sample, stream]`: the lambda-return that the critic is trained towards."""
    baseline: jax.Array | None = None
    """`[sample, stream]`: the baseline of the advantage, or None if the baseline is `value`."""


class Minibatch(NamedTuple):
    """Some sequences of a rollout: their rows, their samples, and the samples' weights."""

    rows: Rows
    """`[time, sequence]`: the rows in which the decisions were made."""
    samples: Samples
    """`[time * sequence]`: the decisions made in those rows."""
    weights: jax.Array
    """`[time * sequence]`: zero for padding."""


class Rollout(eqx.Module):
    """An on-policy learner's training data: decisions with advantages, cut into sequences.

    For a policy without memory, a sequence is one decision. An episode's final observation is left
    out, since no action is chosen there and the memory is reset after it. So a sequence continues
    from one episode into the next, and padding is rare.
    """

    rows: Rows
    """`[row * lane]`: all rows of the batch, flattened."""
    samples: Samples
    """`[row * lane]`: one sample for each row. Only the samples at `places` are real decisions."""
    places: jax.Array
    """`int32[decision, lane]`: the index in `rows` of each lane's decisions, in order."""
    counts: jax.Array
    """`int32[lane]`: the number of decisions in each lane."""
    metrics: Metrics
    """The critic's mean values and explained variance, before it trains on this rollout."""
    burn_in: int = static()
    length: int = static()
    """The number of decisions in a sequence."""

    @classmethod
    def of(
        cls,
        batch: Batch,
        learner: Learner,
        settings: RolloutLearnerSettings,
        log_prob_of: LogProb = ActionDistribution.log_prob,
        trace: jax.Array | float | None = None,
    ) -> Self:
        """Compute the values, log-probabilities and GAE advantages of a collected `batch`.

        Computing these here for the whole rollout, and not while acting, keeps acting cheap.
        """
        valid, rows = batch.valid, merge_leading(batch.rows)
        ticks, lanes = valid.shape
        # The action that was chosen in a row is stored in the next one.
        action = merge_leading(jax.tree.map(lambda x: jnp.roll(x, -1, axis=0), batch.rows.action))
        used = (jnp.where(valid.any(1), jnp.arange(ticks), 0).max() + 2) * lanes
        assess = functools.partial(_assess, learner, log_prob_of)
        values, baselines, log_prob = _in_blocks(lambda part: assess(*part), (rows, action), used)
        values = values.reshape(ticks + 1, lanes, -1)
        trace = settings.gae_lambda if trace is None else trace
        if settings.horizon:
            trace = jnp.where(piece_ends(valid, settings.horizon)[..., None], 0, trace)
        advantages = generalised_advantages(batch.rewards, batch.discounts, values, valid, trace)
        values, targets = values[:-1], values[:-1] + advantages
        if baselines is not None:
            baselines = baselines.reshape(ticks + 1, lanes, -1)[:-1]
            advantages = targets - baselines
        advantages = standardise(advantages.sum(-1), valid)
        estimates = merge_leading((advantages, values, targets, baselines))
        most = ticks // 2  # The window has room for an episode to open before each decision.
        times = jax.vmap(lambda lane: indices_where(lane, most), 1, 1)(valid)
        explained = explained_variance(values.sum(-1), targets.sum(-1), valid)
        burn_in, length = learner.policy.settings.window
        return cls(
            rows=rows,
            samples=Samples(action, log_prob, *estimates),
            places=times * lanes + jnp.arange(lanes),
            counts=valid.sum(0, dtype=jnp.int32),
            metrics=stream_values(weighted_mean(merge_leading(values), valid.ravel()))
            | {"critic/explained_variance": explained},
            burn_in=burn_in,
            length=min(length, most, settings.batch),
        )

    def shuffle(self, settings: RolloutLearnerSettings, key: jax.Array) -> Minibatches:
        """Shuffle the sequences' indices into minibatches of about `settings.batch` decisions."""
        usable = self._usable
        size = per_device(settings.batch // self.length)
        return Minibatches.shuffle(usable, len(usable), size, settings.epochs, key)

    def whole(self, learner: Learner) -> Minibatch:
        """Return the whole rollout as one minibatch."""
        return self.take(learner, jnp.arange(len(self._usable)), self._usable)

    def take(self, learner: Learner, sequences: jax.Array, counted: jax.Array) -> Minibatch:
        """Return a minibatch of the sequences whose indices are in `sequences`.

        Where `counted` is false, the sequence is padding and has a weight of zero.
        """
        starts, lanes = jnp.divmod(sequences, len(self.counts))
        times = starts * self.length + jnp.arange(self.length)[:, None]
        places = self.places.at[times, lanes].get(mode="clip")
        rows = take(self.rows, places)
        if self.burn_in:
            earlier = times[0] + jnp.arange(-self.burn_in, 0)[:, None]
            lead = take(self.rows, self.places[jnp.maximum(earlier, 0), lanes])
            rows = learner.burned_in(lead, earlier[0] >= 0, rows)
        weights = counted & (times < self.counts[lanes]) if self.length > 1 else counted
        return Minibatch(rows, take(self.samples, places.ravel()), weights.ravel())

    @property
    def _usable(self) -> jax.Array:
        starts = jnp.arange(0, len(self.places), self.length)
        return (starts[:, None] < self.counts).ravel()


def _assess(
    learner: Learner, log_prob_of: LogProb, rows: Rows, action: Action
) -> tuple[jax.Array | None, jax.Array | None, jax.Array]:
    """Return the values, baselines and log-probabilities of flat `rows`.

    Each row stores the LSTM state from before its observation, so the rows need not be in order.
    """
    rows, policy = take(rows, None), learner.policy
    inputs = policy.read(rows)
    log_prob = log_prob_of(policy.actor.over(inputs, rows), action)
    return learner.values(inputs, rows, None), learner.baselines(inputs, rows), log_prob


def _in_blocks(function: Callable[[PyTree], PyTree], samples: PyTree, used: jax.Array) -> PyTree:
    """Return `function(samples)`, computed `_BLOCK` samples at a time.

    Only the blocks that cover the first `used` samples are computed. The other results are zero.
    """
    total = len(jax.tree.leaves(samples)[0])
    size, function = min(_BLOCK, total), jax.jit(function)

    def block(start: jax.Array) -> PyTree:
        return function(
            jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), samples)
        )

    def fill(index: jax.Array, results: PyTree) -> PyTree:
        # If a block would run past the end of the array, JAX shifts the read and the write back by
        # the same amount, so the two stay aligned.
        start = index * size
        write = lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0)  # noqa: E731
        return jax.tree.map(write, results, block(start))

    shapes = jax.eval_shape(block, jnp.zeros((), jnp.int32))
    zeros = jax.tree.map(lambda x: jnp.zeros((total, *x.shape[1:]), x.dtype), shapes)
    return jax.lax.fori_loop(0, -(-used // size), fill, zeros)
