"""The policy: everything between a raw observation and an action."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError
from canter.core.offsets import NARROW
from canter.core.records import Action, PolicyInput, Rows
from canter.core.tensors import static, stored
from canter.core.trees import filled, merge_leading, take, updated
from canter.maths.distributions import ActionDistribution
from canter.networks.body import MLP
from canter.networks.heads import HEADS, GreedyHead, HeadKind, StochasticHead
from canter.networks.inputs import InputSpec, plan_inputs
from canter.networks.layers import Initialiser
from canter.networks.memory import MemoryLayout, encode_action
from canter.networks.preprocessing import Inputs, Preprocessor
from canter.networks.sampler import SamplerHead
from canter.networks.settings import NetworkSettings
from canter.networks.trunk import Encoders, Trunk


class Actor(eqx.Module):
    """The part of a policy that no critic reads."""

    trunk: Trunk = stored("trunk")
    body: MLP = stored("body")
    head: StochasticHead | GreedyHead | SamplerHead = stored("head")

    def __call__(self, features: jax.Array, mask: jax.Array) -> ActionDistribution:
        """From the trunk's `features[sample, size]`."""
        return self.head(self.body(features), mask)

    def over(self, inputs: Inputs, rows: Rows) -> ActionDistribution:
        """`[time * batch]`, for a window's `rows` and their `inputs`, from its stored memory."""
        features, _ = self.trunk(inputs, rows.policy_input.memory[0])
        return self(features, merge_leading(rows.policy_input.mask))


class Policy(eqx.Module):
    """Acting calls it. A learner takes the steps apart: `read`, then the trunk, then the actor."""

    preprocessor: Preprocessor = stored("normaliser")
    shared: Encoders = stored("shared")
    """The encoders whose features the critics read too."""
    actor: Actor = stored("actor")
    behaviour: Behaviour = static()
    settings: NetworkSettings = static()
    head_kind: HeadKind = static()
    memory: MemoryLayout = static()

    def __init__(
        self,
        behaviour: Behaviour,
        settings: NetworkSettings,
        rng: Initialiser,
        head_kind: HeadKind = "stochastic",
    ) -> None:
        codec = behaviour.codec
        if settings.squash and codec.unbounded:
            raise SettingError(
                "network.squash",
                "a squashed policy needs finite action bounds, and "
                f"{', '.join(codec.unbounded[:5])} has none. "
                "Bound the action space, or use ppo or trpo without squashing.",
            )
        self.behaviour = behaviour
        self.settings = settings
        self.head_kind = head_kind
        self.preprocessor = Preprocessor(plan_inputs(behaviour, settings), settings.normalizer)
        seen = self.seen
        self.shared = Encoders(seen if settings.shared_encoder else (), rng)
        action_size = (codec.continuous + sum(codec.branches)) * settings.previous_action
        trunk = Trunk(seen, self.shared, action_size, settings, rng)
        if head_kind == "sampler":
            head = SamplerHead(trunk.size, trunk.goal_size, codec.continuous, settings, rng)
            self.actor = Actor(trunk, MLP(trunk.size, NetworkSettings(hidden=()), rng), head)
        else:
            body = MLP(trunk.size, settings, rng, trunk.goal_size)
            self.actor = Actor(trunk, body, HEADS[head_kind](body.size, codec, settings, rng))
        stacked = seen if behaviour.frame_stack > 1 else ()
        self.memory = MemoryLayout(trunk.memory_size, action_size, stacked)

    @property
    def seen(self) -> tuple[InputSpec, ...]:
        """How it reads each leaf that acting needs."""
        return tuple(each for each in self.preprocessor.plan if not each.settings.critic_only)

    @property
    def unseen(self) -> frozenset[str]:
        """The leaves that are for the critic only, which acting does not need."""
        return frozenset(each.name for each in self.preprocessor.plan if each.settings.critic_only)

    @property
    def weights(self) -> tuple[Encoders, Actor]:
        """All that gradients train."""
        return self.shared, self.actor

    def needs_float64(self, name: str) -> bool:
        """Whether a raw observation of this leaf loses what the policy reads, if made float32."""
        leaf, moments = self.behaviour.observation.leaves[name], self.preprocessor.moments.get(name)
        if not (leaf.offset and moments):
            return False
        divisor = moments.divisor if moments.mean.shape == leaf.shape else moments.divisor.min()
        return bool((np.ravel(divisor) < NARROW * np.abs(leaf.offset)).any())

    def conflict_with(self, other: Behaviour, *, acting_only: bool = False) -> str | None:
        """Why these weights cannot serve in another environment, or None if they can."""
        ignored = self.unseen if acting_only else frozenset()
        if conflict := self.behaviour.conflict_with(other, ignored):
            return conflict
        for each in (each for each in self.preprocessor.plan if each.name not in ignored):
            if each.would_misread(leaf := other.observation.leaves[each.name]):
                return (
                    f"{each.name} would be misread, as it is scaled or laid out by its bounds."
                    f"\n  agent:       {each.leaf}\n  environment: {leaf}"
                )
        return None

    def with_weights(self, weights: tuple[Encoders, Actor]) -> Self:
        return updated(self, shared=weights[0], actor=weights[1])

    def with_noise(self, noise: jax.Array | float) -> Self:
        """With this much exploration in its greedy head."""
        noise = noise if isinstance(noise, jax.Array) else filled(noise)
        return updated(self, actor=updated(self.actor, head=updated(self.actor.head, noise=noise)))

    def __call__(self, policy_input: PolicyInput) -> tuple[ActionDistribution, jax.Array]:
        """What to do in `[lane]` situations, and a memory for `remember` to complete."""
        seen = {name: x for name, x in policy_input.observation.items() if name not in self.unseen}
        recurrent, previous_action, observation = self.memory.unpack(policy_input.memory, seen)
        first = jnp.zeros(len(recurrent), bool)  # The memory of a new episode is zero already.
        inputs = self.shared(self.preprocessor(*take((observation, previous_action, first), None)))
        features, recurrent = self.actor.trunk(inputs, recurrent)
        return self.actor(features, policy_input.mask), self.memory.pack(recurrent, observation)

    def remember(self, memory: jax.Array, action: Action) -> jax.Array:
        """The memory for the next decision, once this one's action is known."""
        return self.memory.with_action(memory, self._as_input(action))

    def read(self, rows: Rows) -> Inputs:
        """What every trunk is given for a window's `[time, batch]` rows."""
        previous_action = jnp.where(rows.first[..., None], 0, self._as_input(rows.action))
        observation = rows.policy_input.observation
        return self.shared(self.preprocessor(observation, previous_action, rows.first))

    def critic_trunk(self, rng: Initialiser) -> Trunk:
        """A new trunk that reads every leaf, after the shared encoders."""
        plan, previous_action = self.preprocessor.plan, self.memory.previous_action
        return Trunk(plan, self.shared, previous_action, self.settings, rng)

    def _as_input(self, action: Action) -> jax.Array:
        encoded = encode_action(action, self.behaviour.codec.branches)
        return encoded[..., : self.memory.previous_action]
