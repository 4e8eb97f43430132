"""A behaviour's reward streams. Each has its own weight, discount and value head."""

from collections.abc import Mapping
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import sum_over_devices, weighted_mean
from canter.core.errors import UsageError
from canter.core.records import Batch, Metrics, Steps, Window
from canter.core.tensors import stored
from canter.core.trees import take, updated
from canter.experience.demonstrations import Demonstrations
from canter.experience.tape import Tape
from canter.networks.layers import Initialiser
from canter.rewards.base import Context, Reward, RewardSettings
from canter.rewards.clock import ClockDetector
from canter.rewards.extrinsic import Extrinsic
from canter.rewards.kinds import REWARDS


class RewardStreams(eqx.Module):
    """All reward streams of a behaviour. Calling it turns a `Window` into a learner's `Batch`."""

    streams: dict[str, Reward] = stored("streams")
    clock: ClockDetector | None = stored("clock")
    """Detects a clock in the observation. None if `past_time_limits` is set explicitly."""

    def __init__(
        self,
        settings: Mapping[str, RewardSettings],
        context: Context,
        rng: Initialiser,
        *,
        seeks_clock: bool,
    ) -> None:
        self.streams = {
            name: REWARDS[own.kind].create(own, context, rng)
            for name, own in sorted(settings.items())
        }
        self.clock = ClockDetector(context.behaviour) if seeks_clock else None

    @property
    def names(self) -> list[str]:
        """The streams' names, in the order of the stream axis."""
        return sorted(self.streams)

    def including(
        self, steps: Steps, tape: Tape, demonstrations: Mapping[str, Demonstrations], key: jax.Array
    ) -> tuple[Self, Metrics]:
        """Update each stream's statistics with new `steps`, and train the learned rewards.

        `tape` is the rollout or the replay, and already holds `steps`. Returns the new streams and
        their metrics.
        """
        streams = {}
        metrics: Metrics = {}
        decisions = sum_over_devices(steps.decided.sum())
        for index, name in enumerate(self.names):
            demos, own_key = demonstrations.get(f"rewards.{name}"), jax.random.fold_in(key, index)
            stream = self.streams[name].including(steps)
            streams[name], own = stream.trained(tape, demos, decisions, own_key)
            metrics |= {f"{name}/{metric}": value for metric, value in own.items()}
        if clock := self.clock and self.clock.including(steps):
            metrics["reward/clock"] = clock.has_found_one.astype(jnp.float32)
        return updated(self, streams=streams, clock=clock), metrics | self._raw_size(steps)

    def including_rewards(self, rewards: jax.Array, present: jax.Array) -> Self:
        """Return the streams with the extrinsic normaliser updated by `rewards` where `present`.

        This is for rewards that were not collected. A demonstration or a relabelled goal may have a
        reward that the agent has never received.
        """
        streams = {
            name: x.including_rewards(rewards, present) if isinstance(x, Extrinsic) else x
            for name, x in self.streams.items()
        }
        return updated(self, streams=streams)

    def unnormalised(self) -> Self:
        """Return a copy that neither normalises nor clips the environment's rewards."""
        streams = {
            name: x.unnormalised() if isinstance(x, Extrinsic) else x
            for name, x in self.streams.items()
        }
        return updated(self, streams=streams)

    def with_lanes(self, lanes: int) -> Self:
        """Return the streams with their per-lane state resized."""
        return updated(self, streams={k: x.with_lanes(lanes) for k, x in self.streams.items()})

    def named(self, metrics: Metrics) -> Metrics:
        """Return `metrics` with each key `INDEX/value` renamed to `NAME/value`, by stream."""
        names = {f"{index}/value": f"{name}/value" for index, name in enumerate(self.names)}
        return {names.get(key, key): value for key, value in metrics.items()}

    def __call__(self, window: Window) -> Batch:
        """Return the window as a batch, with each stream's weighted rewards and its discounts."""
        streams = [self.streams[name] for name in self.names]
        rewards = [each.settings.weight * _checked(each, window) for each in streams]
        discounts = jnp.stack([each.discounts(window) for each in streams], -1)
        if self.clock:
            is_episodic = jnp.array([each.is_episodic for each in streams])
            has_run_out = self.clock.has_run_out(take(window.rows, slice(1, None)))
            discounts = jnp.where(has_run_out[..., None] & is_episodic, 0, discounts)
        rows, valid = window.rows, window.valid
        return Batch(
            rows, valid, jnp.stack(rewards, -1), discounts, window.weights, window.imitation
        )

    def _raw_size(self, steps: Steps) -> Metrics:
        """Return the metric `reward/raw_size`: the mean magnitude of nonzero extrinsic rewards.

        The rewards include their weight. The result is empty unless there is an extrinsic stream
        that is not normalised.
        """
        stream = self.streams.get("extrinsic")
        if not isinstance(stream, Extrinsic) or stream.settings.normalize:
            return {}
        sizes = jnp.abs(stream.settings.weight * steps.reward)
        size = weighted_mean(sizes, steps.kept & (sizes > 0))
        return {"reward/raw_size": jnp.where(size > 0, size, jnp.nan)}


def _checked(stream: Reward, window: Window) -> jax.Array:
    rewards = jnp.asarray(stream(window), jnp.float32)
    if rewards.shape != window.valid.shape:
        raise UsageError(
            f"the {stream.settings.kind} reward gave {list(rewards.shape)}, and should give one "
            f"number for each step of the window, {list(window.valid.shape)}."
        )
    return rewards
