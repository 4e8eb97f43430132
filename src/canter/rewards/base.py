"""What a reward stream is."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.behaviour import Behaviour
from canter.core.records import Metrics, Steps, Window
from canter.core.settings import Number, Section, setting
from canter.experience.demonstrations import Demonstrations
from canter.experience.tape import Tape
from canter.networks.inputs import InputSpec, plan_inputs
from canter.networks.layers import Initialiser
from canter.networks.settings import NetworkSettings


class RewardSettings(Section):
    kind: str = setting(..., "What pays it. By default the stream's own name.", fixed=True)
    weight: Number = setting(1.0, "The reward scale, applied after any normalisation.", traced=True)
    gamma: Number = setting(0.99, "The discount for each decision.", traced=True, ge=0, le=1)


@dataclass(frozen=True)
class Context:
    """What a reward is built for."""

    behaviour: Behaviour
    network: NetworkSettings
    lanes: int

    @property
    def plan(self) -> tuple[InputSpec, ...]:
        return plan_inputs(self.behaviour, self.network)

    @property
    def action_size(self) -> int:
        """With its choices one-hot."""
        return self.behaviour.codec.continuous + sum(self.behaviour.codec.branches)


class Reward(eqx.Module):
    """A reward with all its state. It is asked as a window is read, so it is never stale."""

    Settings: ClassVar[type[RewardSettings]] = RewardSettings
    replay_defaults: ClassVar[Mapping[str, Any]] = {}
    """What suits it beside a replay learner."""
    is_episodic: ClassVar[bool] = True
    """Whether its values stop where an episode terminates."""

    settings: eqx.AbstractVar[Any]

    @classmethod
    @abc.abstractmethod
    def create(cls, settings: Any, context: Context, rng: Initialiser) -> Self: ...

    @abc.abstractmethod
    def __call__(self, window: Window) -> jax.Array:
        """`[length, batch]`: what the step from each row to the next earns, before `weight`."""

    def including(self, steps: Steps) -> Self:
        """Once it has seen an iteration's fresh steps."""
        return self

    def with_lanes(self, lanes: int) -> Self:
        """In a scene, their number grows with that of the agents."""
        return self

    def trained(
        self,
        tape: Tape,
        demonstrations: Demonstrations | None,
        decisions: jax.Array,
        key: jax.Array,
    ) -> tuple[Self, Metrics]:
        """Once it has learned from the rollout or the replay, after so many fresh `decisions`."""
        return self, {}

    def discounts(self, window: Window) -> jax.Array:
        stops = window.rows.terminal[1:] & self.is_episodic
        return jnp.where(stops, 0, jnp.float32(self.settings.gamma))
