"""The behavioural cloning loss, and its use as an auxiliary update beside another learner."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import per_device, weighted_mean, weighted_means
from canter.core.hyperparameters import is_nonzero, traced
from canter.core.records import Action, Metrics, Rows, Window
from canter.core.repetition import repeat
from canter.core.settings import Count, Number, setting
from canter.core.tensors import stored
from canter.core.trees import PyTree, merge_leading, take, updated
from canter.experience.demonstrations import Demonstrations, DemoSettings
from canter.learners.base import Learner
from canter.learners.settings import LearnerSettings
from canter.maths.optimiser import Adam
from canter.networks.body import Dropout
from canter.networks.policy import Policy
from canter.networks.preprocessing import Inputs

_MOST_ASSESSED = 2048
"""At most this many held-out decisions are scored. A larger set is subsampled evenly."""


class CloningSettings(DemoSettings):
    """The `cloning` section. An offline learner reads only where the demonstrations are."""

    weight: Number = setting(
        1.0, "Cloning's first step size, as a multiple of the learner's.", traced=True, ge=0
    )
    until: Number | None = setting(
        0.5,
        "The share of the run over which `weight` falls to zero. Null keeps it constant.",
        traced=True,
        gt=0,
    )
    updates: Number = setting(
        0.5,
        "Cloning steps for each gradient step of the learner. With a replay, 2.",
        traced=True,
        gt=0,
    )
    batch: Count = setting(128, "Demonstrated decisions in each cloning step.", ge=1)
    q_filter: bool = setting(False, "Clone only actions that the critic prefers to the policy's.")


def demo_windows(learner: Learner, demos: Demonstrations, starts: jax.Array, length: int) -> Window:
    """Return the windows of `length` demonstrated steps that begin at the positions `starts`.

    Demonstrations hold no recurrent state, so the memory starts from zero and is burned in.
    """
    lanes, (burn_in, _) = jnp.zeros_like(starts), learner.policy.settings.window

    def with_memory(rows: Rows) -> Rows:
        sizes = learner.policy.memory.recurrent, learner.critic_memory_size
        own, critics = (jnp.zeros((*rows.first.shape, size)) for size in sizes)
        return updated(
            rows, policy_input=updated(rows.policy_input, memory=own), critic_memory=critics
        )

    window = demos.tape.window(starts, lanes, length)
    rows = with_memory(window.rows)
    if burn_in:
        lead, exists = demos.tape.read(starts - burn_in, lanes, burn_in)
        # The tape's first row starts an episode, which resets the memory. So burn-in rows from
        # before the start of the tape have no effect.
        rows = learner.burned_in(with_memory(lead), exists[-1], rows)
    return updated(window, rows=rows)


def draw_demonstrated(
    learner: Learner, demos: Demonstrations, batch: int, key: jax.Array
) -> Window:
    """Sample windows that hold about `batch` demonstrated decisions in all.

    A step in the held-out part of the demonstrations has a weight of zero.
    """
    length = min(learner.policy.settings.window[1], batch)
    starts = jax.random.randint(
        key, (per_device(batch // length),), 1 - length, demos.held_from - 1
    )
    starts = jnp.maximum(starts, 0)
    window = demo_windows(learner, demos, starts, length)
    is_open = starts + jnp.arange(1, length + 1)[:, None] < demos.held_from
    return updated(window, weights=window.weights * is_open)


def cloning_terms(
    policy: Policy,
    inputs: Inputs,
    rows: Rows,
    action: Action,
    valid: jax.Array,
    dropout: Dropout | None = None,
) -> dict[str, jax.Array]:
    """Return each step's cloning losses and accuracy by name, each `[time * batch]`.

    `action[time * batch]` was taken in the `rows`, and `inputs` is `policy.read(rows)`.

    `loss` is the squared error of the most likely continuous action, plus the cross-entropy of the
    discrete choices. `width_loss` fits the Gaussian's standard deviation to that error, and trains
    no other weights. `accuracy` is whether every discrete branch is predicted correctly. All three
    are zero where a step is not `valid`.
    """
    actor = policy.actor
    action = updated(action, continuous=action.continuous.clip(*policy.behaviour.codec.limits))
    features, _ = actor.trunk(inputs, rows.policy_input.memory[0])
    hidden, mask = actor.body(features, dropout), merge_leading(rows.policy_input.mask)
    distribution, held = actor.head(hidden, mask), actor.head(jax.lax.stop_gradient(hidden), mask)
    gaussian = updated(held.continuous, mean=jax.lax.stop_gradient(held.continuous.mean))
    terms = {
        "loss": distribution.distance_to(action),
        "width_loss": -gaussian.log_prob(action.continuous),
        "accuracy": (distribution.discrete.mode() == action.discrete).all(-1),
    }
    return {name: jnp.where(valid.ravel(), term, 0) for name, term in terms.items()}


def window_terms(
    policy: Policy, rows: Rows, valid: jax.Array, dropout: Dropout | None = None
) -> dict[str, jax.Array]:
    """Return the `cloning_terms` of a window's transitions, given its `[time + 1, batch]` rows."""
    decided = take(rows, slice(-1))
    return cloning_terms(policy, policy.read(decided), decided, _actions(rows), valid, dropout)


def cloning_metrics(
    policy: Policy, prefix: str, terms: dict[str, jax.Array], weights: jax.Array
) -> Metrics:
    """Return the mean loss of `cloning_terms` and, with discrete actions, the mean accuracy."""
    names = ["loss", *["accuracy"] * bool(policy.behaviour.codec.branches)]
    return weighted_means({prefix + name: terms[name] for name in names}, weights.ravel())


def held_out_metrics(learner: Learner, demos: Demonstrations) -> Metrics:
    """Return the cloning loss and accuracy on the held-out rows, or NaN if there are none."""
    length, rows = learner.policy.settings.window[1], demos.tape.ring.capacity
    count = -(-min(rows, _MOST_ASSESSED) // length)
    stride = jnp.maximum((rows - demos.held_from) / count, length)
    starts = demos.held_from + (stride * jnp.arange(count)).astype(jnp.int32)
    window = demo_windows(learner, demos, starts, length)
    terms = window_terms(learner.policy, window.rows, window.valid)
    metrics = cloning_metrics(learner.policy, "cloning/held_out_", terms, window.weights)
    return {name: jnp.where(window.valid.any(), x, jnp.nan) for name, x in metrics.items()}


def dropout_of(share: float, key: jax.Array) -> Dropout | None:
    """Return a dropout that zeroes this `share` of each layer's units, or None if that is zero."""

    def dropout(layer: int, units: jax.Array) -> jax.Array:
        is_kept = jax.random.bernoulli(jax.random.fold_in(key, layer), 1 - share, units.shape)
        return units * is_kept / (1 - share)

    return dropout if is_nonzero(share) else None


def _actions(rows: Rows) -> Action:
    return merge_leading(take(rows.action, slice(1, None)))


class Cloner(eqx.Module):
    """Takes cloning steps on a learner's policy, between the learner's own updates.

    The cloner has its own optimiser, so any learner can be combined with cloning.
    """

    optimiser: Adam = stored("optimiser")
    settings: CloningSettings = traced()
    learner_settings: LearnerSettings = traced()

    def __init__(
        self, settings: CloningSettings, policy: Policy, learner_settings: LearnerSettings
    ) -> None:
        self.optimiser = Adam(policy.weights)
        self.settings, self.learner_settings = settings, learner_settings

    def update(
        self,
        learner: Learner,
        demos: Demonstrations,
        updates: tuple[jax.Array, jax.Array],
        progress: jax.Array,
        key: jax.Array,
    ) -> tuple[Self, Learner, Metrics]:
        """Take the cloning steps that are due, and return the new cloner, learner and metrics.

        `updates` is the learner's count of gradient steps before and after this iteration.
        """
        settings, until = self.settings, self.settings.until
        weight = jnp.float32(
            settings.weight * (1 if until is None else jnp.maximum(1 - progress / until, 0))
        )
        before, after = (jnp.floor(settings.updates * count).astype(jnp.int32) for count in updates)

        def step(
            state: tuple[Self, Policy], index: jax.Array
        ) -> tuple[tuple[Self, Policy], Metrics]:
            cloner, current = state[0], updated(learner, policy=state[1])
            window = draw_demonstrated(
                current, demos, settings.batch, jax.random.fold_in(key, index)
            )
            return cloner._stepped(current, window, weight * self.learner_settings.base_rate)

        (cloner, policy), metrics = repeat(
            step, (self, learner.policy), (after - before) * (weight > 0)
        )
        return cloner, updated(learner, policy=policy), metrics | {"cloning/weight": weight}

    def _stepped(
        self, learner: Learner, window: Window, rate: jax.Array
    ) -> tuple[tuple[Self, Policy], Metrics]:
        policy, weights, metrics = learner.policy, window.weights.ravel(), {}
        is_kept = window.valid.ravel()
        if self.settings.q_filter:
            is_kept &= _is_better(learner, window.rows)
            metrics = weighted_means({"cloning/kept_share": is_kept}, weights)

        def loss(trained: PyTree) -> jax.Array:
            terms = window_terms(policy.with_weights(trained), window.rows, is_kept)
            return weighted_mean(terms["loss"], weights)

        metrics["cloning/loss"], gradient = jax.value_and_grad(loss)(policy.weights)
        trained, optimiser = self.optimiser.step(policy.weights, gradient, rate)
        return (updated(self, optimiser=optimiser), policy.with_weights(trained)), metrics


def _is_better(learner: Learner, rows: Rows) -> jax.Array:
    """Return whether the critic values each demonstrated action above the policy's own action.

    This is the Q-filter of Nair et al. 2018.
    """
    decided = take(rows, slice(-1))
    inputs = learner.policy.read(decided)
    demonstrated, own = (
        learner.values(inputs, decided, action) for action in (_actions(rows), None)
    )
    assert demonstrated is not None and own is not None
    return demonstrated.sum(-1) > own.sum(-1)
