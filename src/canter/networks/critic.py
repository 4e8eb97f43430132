"""Value networks. Each gives one value for each reward stream."""

from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core import groups
from canter.core.errors import SettingError
from canter.core.records import Action, Rows
from canter.core.tensors import static, stored
from canter.core.trees import PyTree, merge_leading, updated
from canter.maths.distributions import one_hot
from canter.maths.return_distributions import Returns, scaled_logits, unit_atoms
from canter.networks.attention import Attention
from canter.networks.body import Body, new_body
from canter.networks.layers import Dense, Initialiser
from canter.networks.memory import encode_action
from canter.networks.policy import Policy
from canter.networks.preprocessing import Inputs
from canter.networks.trunk import Trunk

_OBSERVED, _ACTED = "seeing", "acting"
"""The stored names of `GroupCritic`'s two attention inputs: members without and with actions."""


class Critic(eqx.Module):
    """A state-value network V(s), with its own trunk and one output for each reward stream."""

    trunk: Trunk = stored("trunk")
    body: Body = stored("body")
    head: Dense = stored("head")

    def __init__(self, policy: Policy, streams: int, rng: Initialiser) -> None:
        self.trunk = policy.critic_trunk(rng)
        self.body = new_body(self.trunk.size, policy.settings.for_critic, rng, self.trunk.goal_size)
        self.head = Dense(self.body.size, streams, rng)

    def __call__(self, features: jax.Array) -> jax.Array:
        """The values `[sample, stream]` for the trunk's `features[sample, size]`."""
        return self.head(self.body(features))

    def over(self, inputs: Inputs, rows: Rows) -> jax.Array:
        """Return the values `[time * batch, stream]` of a window's rows.

        `inputs` is `policy.read(rows)`. An LSTM starts from the state stored in the first row.
        """
        return self(self.trunk(inputs, rows.critic_memory[0])[0])


class QInput(NamedTuple):
    """The arguments of a `QCritic`."""

    features: jax.Array
    continuous: jax.Array
    choices: jax.Array


class QCritic(eqx.Module):
    """An action-value network Q(s, a), with its own trunk and a value for each reward stream.

    The action's continuous vector is an input. Each discrete choice has an output of its own.

    With `atoms`, the critic is categorical: it outputs a distribution over that many values from -1
    to 1. Its owner decides what return the value 1 stands for.
    """

    trunk: Trunk = stored("trunk")
    body: Body = stored("body")
    head: Dense = stored("head")
    streams: int = static()
    branches: int = static()
    atoms: int = static()
    """The number of atoms, or 1 if the critic outputs only the mean."""

    def __init__(
        self, policy: Policy, streams: int, rng: Initialiser, atoms: int | None = None
    ) -> None:
        codec = policy.behaviour.codec
        self.streams, self.branches, self.atoms = streams, len(codec.branches), atoms or 1
        self.trunk = policy.critic_trunk(rng)
        inputs = self.trunk.size + codec.continuous
        self.body = new_body(inputs, policy.settings.for_critic, rng, self.trunk.goal_size)
        outputs = streams * self.atoms * max(sum(codec.branches), 1)
        self.head = Dense(self.body.size, outputs, rng, gain=0.01 if atoms else 1.0)

    def __call__(self, features: jax.Array, continuous: jax.Array, choices: jax.Array) -> jax.Array:
        """The values `[sample, stream]` of actions, for the trunk's `features[sample, size]`.

        `continuous` is `[sample, dimensions]`, and `choices` is as `over_choices` describes.
        """
        hidden = self.body(jnp.concatenate([features, continuous], axis=-1))
        return self._returns(hidden, choices).mean

    def in_training(self, given: QInput, beside: QInput | None) -> tuple[Returns, Self]:
        """Return the estimates `[sample, stream, atom]` of `given`, and the new critic.

        Any batch norms use the statistics of `given` and `beside` together. Replayed actions and
        the policy's own differ, and their values are comparable only if both are normalised alike
        (Bhatt et al. 2024).
        """
        parts = [jnp.concatenate([x.features, x.continuous], -1) for x in (given, beside) if x]
        hidden, body = self.body.in_training(jnp.concatenate(parts))
        return self._returns(hidden[: len(given.features)], given.choices), updated(self, body=body)

    def scaled(self, factors: jax.Array) -> Self:
        """Return a categorical critic whose values are about `factors[stream]` times this one's."""
        matrices, offsets = jax.vmap(lambda factor: scaled_logits(factor, self.atoms))(factors)
        rows = jnp.concatenate([self.head.weight, self.head.bias[None]])
        old = rows.reshape(len(rows), self.streams, -1, self.atoms)
        new = jnp.einsum("rsca,sab->rscb", old, matrices).at[-1].add(offsets[:, None])
        rows = new.reshape(rows.shape)
        return updated(self, head=updated(self.head, weight=rows[:-1], bias=rows[-1]))

    def _returns(self, hidden: jax.Array, choices: jax.Array) -> Returns:
        outputs = self.head(hidden)
        if self.atoms > 1:
            outputs = jax.nn.softmax(outputs.reshape(-1, self.atoms))
        if self.branches:
            by_choice = outputs.reshape(len(hidden), self.streams, -1, self.atoms).swapaxes(2, 3)
            by_choice = by_choice.reshape(len(hidden), self.streams * self.atoms, -1)
            outputs = over_choices(by_choice, choices, self.branches)
        outputs = outputs.reshape(len(hidden), self.streams, self.atoms)
        if self.atoms == 1:
            return Returns(outputs, jnp.ones_like(outputs))
        return Returns(jnp.broadcast_to(unit_atoms(self.atoms), outputs.shape), outputs)


def action_inputs(action: Action, policy: Policy) -> tuple[jax.Array, jax.Array]:
    """Return an action as a `QCritic` takes it: the continuous vector, and the choices one-hot.

    The vector is clipped to the action space, as it was when the environment received it.
    """
    codec = policy.behaviour.codec
    return jnp.clip(action.continuous, *codec.limits), one_hot(action.discrete, codec.branches)


def over_choices(values: jax.Array, choices: jax.Array, branches: int) -> jax.Array:
    """Reduce `values[sample, stream, choice]` to the value of an action, `[sample, stream]`.

    `choices[sample, choice]` weights the choices: one-hot in each branch, to value one action, or a
    policy's probabilities, to get the expected value. The branches' values are averaged, because a
    table of joint actions would grow exponentially with the number of branches.
    """
    return (values * choices[:, None]).sum(-1) / branches


class GroupCritic(eqx.Module):
    """POCA's centralised critic, which attends over a group's members (Cohen et al. 2022).

    The critic has no LSTM. For each member it reads the newest frame and the state of the policy's
    LSTM.
    """

    trunk: Trunk = stored("trunk")
    attention: Attention = stored("attention")
    body: Body = stored("body")
    head: Dense = stored("head")

    def __init__(self, policy: Policy, streams: int, rng: Initialiser) -> None:
        if policy.settings.critic_overrides.get("memory"):
            raise SettingError(
                "network.critic.memory",
                "a group's critic has no LSTM, and reads the state of each member's policy. "
                "Remove this, and use network.memory.",
            )
        settings, codec = policy.settings.for_critic, policy.behaviour.codec
        without_memory = settings.model_copy(update={"memory": 0})
        self.trunk = Trunk(policy.preprocessor.plan, policy.shared, 0, without_memory, rng)
        size = self.trunk.size + policy.memory.recurrent
        widths = {_OBSERVED: size, _ACTED: size + codec.continuous + sum(codec.branches)}
        self.attention = Attention(widths, 0, settings.attention, rng)
        self.body = new_body(settings.attention + 1, settings, rng)
        self.head = Dense(self.body.size, streams, rng)

    def members(self, policy: Policy, rows: Rows) -> jax.Array:
        """Return the features of each member of each row's POCA group.

        The shape is `[time * batch, member, features + 1]`. The row's own agent is member 0. The
        last column is 1 for a member that is present.
        """
        rows, frames = merge_leading(rows), policy.behaviour.frame_stack

        def joined(own: jax.Array, mates: jax.Array) -> jax.Array:
            return jnp.concatenate([own[:, None], mates], axis=1)

        observation = {}
        for name, own in rows.policy_input.observation.items():
            seen = joined(own[:, -1] if frames > 1 else own, rows.extras[groups.SEEN + name])
            observation[name] = jnp.repeat(seen[:, :, None], frames, 2) if frames > 1 else seen
        is_present = joined(~rows.extras[groups.HAS_LEFT], rows.extras[groups.PRESENT])
        inputs = policy.preprocessor(observation, jnp.zeros((*is_present.shape, 0)), is_present)
        features = self.trunk(policy.shared(inputs), jnp.zeros(0))[0].reshape(*is_present.shape, -1)
        memory = joined(rows.policy_input.memory, rows.extras[groups.MEMORY])
        return jnp.concatenate([features, memory, is_present[..., None]], axis=-1)

    def value(self, members: jax.Array) -> jax.Array:
        """The group's value `[sample, stream]`, from its `members` without their actions."""
        width = len(self.attention.embeddings[_ACTED].weight) + 1
        return self._evaluate(members, jnp.zeros((len(members), 0, width)))

    def baseline(self, members: jax.Array, mates: Action, branches: tuple[int, ...]) -> jax.Array:
        """The counterfactual baseline `[sample, stream]` of member 0.

        This is the group's value given the actions of the `mates`, but not the action of member 0.
        """
        acted = members[:, 1:, :-1], encode_action(mates, branches), members[:, 1:, -1:]
        return self._evaluate(members[:, :1], jnp.concatenate(acted, axis=-1))

    def _evaluate(self, observed: jax.Array, acted: jax.Array) -> jax.Array:
        summary = self.attention({_OBSERVED: observed, _ACTED: acted}, observed[:, 0, :0])
        # Attention averages, which hides the number of members.
        present = jnp.concatenate([observed[..., -1], acted[..., -1]], axis=1)
        share = 2 * present.mean(1, keepdims=True) - 1
        return self.head(self.body(jnp.concatenate([summary, share], axis=-1)))


def critics_in(tree: PyTree) -> list[Critic | QCritic | GroupCritic]:
    """The critic networks anywhere inside `tree`, such as a learner. Target networks count too."""
    kinds = (Critic, QCritic, GroupCritic)
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]
