"""The interface that every reward stream implements, built in or a plugin."""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.behaviour import Behaviour
from canter.core.records import Metrics, Steps, Window
from canter.core.settings import Number, Section, Values, setting
from canter.experience.demonstrations import Demonstrations
from canter.experience.tape import Tape
from canter.networks.inputs import InputSpec, plan_inputs
from canter.networks.layers import Initialiser
from canter.networks.settings import NetworkSettings


class RewardSettings(Section):
    """The keys that every section under `rewards` has."""

    kind: str = setting(..., "The kind of reward. By default the stream's own name.", fixed=True)
    weight: Number = setting(1.0, "The reward scale, applied after any normalisation.", traced=True)
    gamma: Number = setting(0.99, "The discount for each decision.", traced=True, ge=0, le=1)


@dataclass(frozen=True)
class Context:
    """What a reward is built for: the behaviour, the policy's network settings, and the lanes."""

    behaviour: Behaviour
    network: NetworkSettings
    lanes: int

    @property
    def plan(self) -> tuple[InputSpec, ...]:
        """How the policy reads each leaf of the observation."""
        return plan_inputs(self.behaviour, self.network)

    @property
    def action_size(self) -> int:
        """The width of an action as a network's input, with its discrete choices one-hot."""
        return self.behaviour.codec.continuous + sum(self.behaviour.codec.branches)


class Reward(eqx.Module):
    """One reward stream together with all its state, as an immutable pytree.

    Rewards are computed each time that a window is read, so a replay never holds stale ones.
    """

    Settings: ClassVar[type[RewardSettings]] = RewardSettings
    """The schema of the stream's section under `rewards`."""
    replay_defaults: ClassVar[Values] = {}
    """Defaults for that section which apply only with a replay learner."""
    is_episodic: ClassVar[bool] = True
    """Whether the stream's returns stop where an episode terminates."""

    settings: eqx.AbstractVar[RewardSettings]

    @classmethod
    @abc.abstractmethod
    def create(cls, settings: Any, context: Context, rng: Initialiser) -> Self:
        """Build the reward. `rng` is None when stored weights are about to replace the new ones."""

    @abc.abstractmethod
    def __call__(self, window: Window) -> jax.Array:
        """Return each transition's reward `[length, batch]`. The caller applies `weight`."""

    def including(self, steps: Steps) -> Self:
        """Return the reward with its statistics updated by an iteration's newly collected steps."""
        return self

    def with_lanes(self, lanes: int) -> Self:
        """Return the reward with any per-lane state resized, as when a scene gains agents."""
        return self

    def trained(
        self,
        tape: Tape,
        demonstrations: Demonstrations | None,
        decisions: jax.Array,
        key: jax.Array,
    ) -> tuple[Self, Metrics]:
        """Train on `tape`, which is the rollout or the replay. Return the new reward and metrics.

        This is called once in each iteration. `decisions` is the number of decisions that the
        iteration collected.
        """
        return self, {}

    def discounts(self, window: Window) -> jax.Array:
        """Return each step's discount `[length, batch]`: `gamma`, or zero where returns stop."""
        stops = window.rows.terminal[1:] & self.is_episodic
        return jnp.where(stops, 0, jnp.float32(self.settings.gamma))
