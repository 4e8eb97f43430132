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
from canter.networks.body import Body
from canter.networks.heads import Head
from canter.networks.inputs import InputSpec, plan_inputs
from canter.networks.kinds import HEADS
from canter.networks.layers import Initialiser, check_float32
from canter.networks.memory import MemoryLayout, encode_action
from canter.networks.preprocessing import Inputs, Preprocessor
from canter.networks.settings import NetworkSettings
from canter.networks.trunk import Encoders, Trunk


class Actor(eqx.Module):
    """The trunk, hidden layers and head of a policy: the weights that critics do not share."""

    trunk: Trunk = stored("trunk")
    body: Body = stored("body")
    head: Head = stored("head")

    def __call__(self, features: jax.Array, mask: jax.Array) -> ActionDistribution:
        """The action distribution for the trunk's `features[sample, size]`."""
        return self.head(self.body(features), mask)

    def over(self, inputs: Inputs, rows: Rows) -> ActionDistribution:
        """The action distribution for each of a window's rows, flattened to `[time * batch]`.

        `inputs` is `policy.read(rows)`. An LSTM starts from the state stored in the first row.
        """
        features, _ = self.trunk(inputs, rows.policy_input.memory[0])
        return self(features, merge_leading(rows.policy_input.mask))

    def in_training(self, inputs: Inputs, rows: Rows) -> tuple[ActionDistribution, Self]:
        """Like `over`, but any batch norms use the rows' statistics. Also returns the new actor."""
        features, _ = self.trunk(inputs, rows.policy_input.memory[0])
        hidden, body = self.body.in_training(features)
        return self.head(hidden, merge_leading(rows.policy_input.mask)), updated(self, body=body)


class Policy(eqx.Module):
    """A preprocessor, the encoders that critics share, and an actor.

    To act, call the policy. A learner works on windows of rows instead: `read` returns the inputs
    for the actor and for every critic, and `actor.over` returns the action distributions.
    """

    preprocessor: Preprocessor = stored("normaliser")
    shared: Encoders = stored("shared")
    """The encoders whose features the critics read too."""
    actor: Actor = stored("actor")
    behaviour: Behaviour = static()
    settings: NetworkSettings = static()
    head_kind: str = static()
    """The name under which the actor's head is registered. The agent file stores it."""
    memory: MemoryLayout = static()

    def __init__(
        self,
        behaviour: Behaviour,
        settings: NetworkSettings,
        rng: Initialiser,
        head_kind: str = "stochastic",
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
        head_class = HEADS.find(head_kind, "learner.kind")
        body, head = head_class.with_body(trunk.size, trunk.goal_size, codec, settings, rng)
        check_float32(head, f"the {head_kind} head")
        self.actor = Actor(trunk, body, head)
        stacked = seen if behaviour.frame_stack > 1 else ()
        self.memory = MemoryLayout(
            trunk.memory_size, action_size, stacked, settings.frame_padding == "zeros"
        )

    @property
    def seen(self) -> tuple[InputSpec, ...]:
        """The specs of the observation leaves that the actor reads."""
        return tuple(spec for spec in self.preprocessor.plan if not spec.settings.critic_only)

    @property
    def unseen(self) -> frozenset[str]:
        """The names of the `critic_only` leaves, which acting does not need."""
        return frozenset(spec.name for spec in self.preprocessor.plan if spec.settings.critic_only)

    @property
    def weights(self) -> tuple[Encoders, Actor]:
        """The arrays that gradients train: all but the preprocessor's statistics."""
        return self.shared, self.actor

    def needs_float64(self, name: str) -> bool:
        """Whether the leaf `name` varies too little, relative to its offset, for float32."""
        leaf, moments = self.behaviour.observation.leaves[name], self.preprocessor.moments.get(name)
        if not (leaf.offset and moments):
            return False
        divisor = moments.divisor if moments.mean.shape == leaf.shape else moments.divisor.min()
        return bool((np.ravel(divisor) < NARROW * np.abs(leaf.offset)).any())

    def conflict_with(self, other: Behaviour, *, acting_only: bool = False) -> str | None:
        """Why this policy cannot be used with the `other` behaviour's spaces, or None if it can.

        With `acting_only`, the leaves that only critics read are not compared.
        """
        ignored = self.unseen if acting_only else frozenset()
        if conflict := self.behaviour.conflict_with(other, ignored):
            return conflict
        for spec in (spec for spec in self.preprocessor.plan if spec.name not in ignored):
            if spec.would_misread(leaf := other.observation.leaves[spec.name]):
                return (
                    f"{spec.name} would be misread, as it is scaled or laid out by its bounds."
                    f"\n  agent:       {spec.leaf}\n  environment: {leaf}"
                )
        return None

    def with_weights(self, weights: tuple[Encoders, Actor]) -> Self:
        """Return a copy with new `weights`: the shared encoders and the actor."""
        return updated(self, shared=weights[0], actor=weights[1])

    def with_noise(self, noise: jax.Array | float) -> Self:
        """Return a copy whose `GreedyHead` has this exploration `noise`: a deviation or epsilon."""
        noise = noise if isinstance(noise, jax.Array) else filled(noise)
        return updated(self, actor=updated(self.actor, head=updated(self.actor.head, noise=noise)))

    def __call__(self, policy_input: PolicyInput) -> tuple[ActionDistribution, jax.Array]:
        """The action distribution for one decision of each lane, and the next memory.

        The returned memory does not yet hold the action that will be taken. `remember` adds it.
        """
        features, memory = self.features(policy_input)
        return self.actor(features, policy_input.mask), memory

    def ties(self, policy_input: PolicyInput, tolerance: float) -> Action:
        """Return an `Action` of flags: true where rounding could change the most likely action.

        See `Head.ties`.
        """
        hidden = self.actor.body(self.features(policy_input)[0])
        return self.actor.head.ties(hidden, policy_input.mask, tolerance)

    def features(self, policy_input: PolicyInput) -> tuple[jax.Array, jax.Array]:
        """The actor's trunk features `[lane, size]` for one decision, and the next memory."""
        seen = {name: x for name, x in policy_input.observation.items() if name not in self.unseen}
        recurrent, previous_action, observation = self.memory.unpack(policy_input.memory, seen)
        first = jnp.zeros(len(recurrent), bool)  # The memory of a new episode is zero already.
        inputs = self.shared(self.preprocessor(*take((observation, previous_action, first), None)))
        features, recurrent = self.actor.trunk(inputs, recurrent)
        return features, self.memory.pack(recurrent, observation)

    def remember(self, memory: jax.Array, action: Action) -> jax.Array:
        """Return `memory`, from a call of the policy, with `action` as its previous action."""
        return self.memory.with_action(memory, self._as_input(action))

    def read(self, rows: Rows) -> Inputs:
        """Preprocess a window's `[time, batch]` rows, and apply the shared encoders.

        The result is the input of the actor's trunk and of every critic's trunk.
        """
        previous_action = jnp.where(rows.first[..., None], 0, self._as_input(rows.action))
        observation = rows.policy_input.observation
        return self.shared(self.preprocessor(observation, previous_action, rows.first))

    def critic_trunk(self, rng: Initialiser) -> Trunk:
        """A new trunk for a critic, which reads every leaf, the `critic_only` ones included."""
        plan, previous_action = self.preprocessor.plan, self.memory.previous_action
        return Trunk(plan, self.shared, previous_action, self.settings.for_critic, rng)

    def _as_input(self, action: Action) -> jax.Array:
        encoded = encode_action(action, self.behaviour.codec.branches)
        return encoded[..., : self.memory.previous_action]
