"""The Q-functions of an actor-critic replay learner, with their targets and optimiser."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import max_over_devices, weighted_mean
from canter.core.records import Action, Metrics, Rows, stream_values
from canter.core.tensors import stored
from canter.core.trees import PyTree, blended, filled, updated
from canter.learners.settings import ActorCriticSettings
from canter.learners.transitions import Transitions
from canter.maths.muon import new_optimiser
from canter.maths.optimiser import Adam
from canter.maths.return_distributions import Returns, projected
from canter.networks.critic import QCritic, QInput, action_inputs
from canter.networks.layers import Initialiser
from canter.networks.policy import Policy
from canter.networks.preprocessing import Inputs
from canter.networks.trunk import Encoders, Trunk

_LEAST_BOUND = 1e-12
_LONGEST_HORIZON = 1e4
"""With a discount of 1, returns have no bound. They are then taken to sum this many targets."""


class Bootstrap(NamedTuple):
    """How a learner completes its n-step targets: which action is valued at each bootstrap row."""

    later: Inputs
    """`policy.read(transitions.later)`."""
    continuous: jax.Array
    choices: jax.Array
    bonus: jax.Array
    """`[sample, 1]`: added to each stream's value of the action, such as an entropy bonus."""
    limits: tuple[float, float] | None = None
    """The lowest and the highest target."""


class CriticFit(NamedTuple):
    """The intermediate results of a critic step, which the actor's step reuses."""

    inputs: Inputs
    features: Sequence[jax.Array]
    """The output of each critic's trunk, `[sample, size]`."""
    errors: jax.Array
    """`[sample]`: absolute TD errors, summed over streams and averaged over critics."""
    metrics: Metrics


class Ensemble(eqx.Module):
    """Several Q-functions, their target networks, and one optimiser for them all.

    Only the critics' loss trains the policy's shared encoders, since the actor's gradient makes
    those encoders unstable.
    """

    critics: Sequence[QCritic] = stored("online")
    targets: Sequence[QCritic] = stored("target")
    optimiser: Adam = stored("optimiser")
    bound: jax.Array | None = stored("bound")
    """`[stream]`: the return that a categorical critic's highest atom stands for, or None."""

    def __init__(
        self,
        count: int,
        policy: Policy,
        streams: int,
        settings: ActorCriticSettings,
        rng: Initialiser,
    ) -> None:
        critics = [QCritic(policy, streams, rng, settings.atoms) for _ in range(count)]
        self.critics = self.targets = critics
        weights, kind = (policy.shared, critics), settings.critic_optimiser
        self.optimiser = new_optimiser(kind, weights, settings.max_grad_norm, hidden={"body"})
        self.bound = filled(_LEAST_BOUND, streams) if settings.atoms else None

    @property
    def trunks(self) -> list[Trunk]:
        return [critic.trunk for critic in self.critics]

    def least(
        self, features: Sequence[jax.Array], continuous: jax.Array, choices: jax.Array
    ) -> jax.Array:
        """Return the minimum of the critics' values, `[sample, stream]`.

        `features` holds the outputs of the critics' trunks. If it is shorter than `critics`, the
        later critics are left out.
        """
        values = (q(x, continuous, choices) for q, x in zip(self.critics, features, strict=False))
        least = functools.reduce(jnp.minimum, values)
        return least if self.bound is None else least * self.bound

    def values(
        self, policy: Policy, inputs: Inputs, rows: Rows, action: Action | None
    ) -> jax.Array:
        """Return the minimum of the critics' values of `action`, `[time * batch, stream]`.

        If `action` is None, the policy's most likely action is valued.
        """
        action = policy.actor.over(inputs, rows).mode() if action is None else action
        return self.least(
            self._features(self.critics, inputs, rows), *action_inputs(action, policy)
        )

    def n_step_targets(
        self, policy: Policy, transitions: Transitions, bootstrap: Bootstrap
    ) -> Returns:
        """Return the targets `[sample, stream, atom]`, by the target critic with the least mean."""
        at_ends = self._at_ends(self.targets, transitions, bootstrap)
        taken: Sequence[QInput | None] = [None] * len(at_ends)
        if policy.settings.for_critic.residual:
            taken = self._taken(self.targets, policy, policy.read(transitions.rows), transitions)
        results = map(QCritic.in_training, self.targets, at_ends, taken)
        least = self._in_reward_units(functools.reduce(_lower, (each for each, _ in results)))
        later = least.atoms + bootstrap.bonus[..., None]
        atoms = transitions.total[..., None] + transitions.discount[..., None] * later
        return Returns(jnp.clip(atoms, *(bootstrap.limits or ())), least.probs)

    def fitted(
        self,
        policy: Policy,
        transitions: Transitions,
        bootstrap: Bootstrap,
        rate: jax.Array | float,
    ) -> tuple[Self, Policy, CriticFit]:
        """Take one gradient step towards the n-step targets.

        Returns the new ensemble, the policy with its new shared encoders, and the step's
        intermediate results.
        """
        targets = self.n_step_targets(policy, transitions, bootstrap)
        ensemble = self._with_bound_raised(transitions, bootstrap)
        loss = functools.partial(ensemble._loss, policy, transitions, bootstrap, targets)
        gradient, (critics, fit) = jax.grad(loss, has_aux=True)((policy.shared, ensemble.critics))
        (shared, critics), optimiser = self.optimiser.step((policy.shared, critics), gradient, rate)
        critics = [updated(critic, body=critic.body.constrained()) for critic in critics]
        ensemble = updated(ensemble, critics=critics, optimiser=optimiser)
        return ensemble, updated(policy, shared=shared), fit

    def with_targets_moved(self, tau: float) -> Self:
        """Return the ensemble after a Polyak update of the target networks, at the rate `tau`."""
        return updated(self, targets=blended(self.targets, self.critics, tau))

    def _loss(
        self,
        policy: Policy,
        transitions: Transitions,
        bootstrap: Bootstrap,
        targets: Returns,
        trained: tuple[Encoders, Sequence[QCritic]],
    ) -> tuple[jax.Array, tuple[list[QCritic], CriticFit]]:
        """Return the loss, the critics with their new batch statistics, and the `CriticFit`."""
        (shared, critics), weights = trained, transitions.weights
        inputs = updated(policy, shared=shared).read(transitions.rows)
        taken = self._taken(critics, policy, inputs, transitions)
        at_ends: Sequence[QInput | None] = [None] * len(taken)
        if policy.settings.for_critic.residual:
            at_ends = self._at_ends(critics, transitions, bootstrap)
        results = list(map(QCritic.in_training, critics, taken, at_ends))
        estimates = [self._in_reward_units(estimate) for estimate, _ in results]
        values = jnp.stack([estimate.mean for estimate in estimates], 1)
        errors = values - targets.mean[:, None]
        if self.bound is None:
            losses = jnp.square(errors) / 2
        else:
            shares = Returns(targets.atoms / self.bound[:, None], targets.probs)
            wanted = projected(shares, critics[0].atoms)
            losses = jnp.stack([_cross_entropy(wanted, each.probs) for each in estimates], 1)
        losses = weighted_mean(losses, weights).mean(-1)
        mean, each = losses.mean(), enumerate(losses if len(losses) > 1 else (), 1)
        metrics = {"critic/loss": mean} | {f"critic/loss_{n}": own for n, own in each}
        metrics |= stream_values(weighted_mean(values, weights).mean(0))
        features = [own.features for own in taken]
        fit = CriticFit(inputs, features, jnp.abs(errors).sum(-1).mean(-1), metrics)
        return mean, ([critic for _, critic in results], fit)

    def _with_bound_raised(self, transitions: Transitions, bootstrap: Bootstrap) -> Self:
        """Return the ensemble with a `bound` that no true value of these transitions can pass.

        No return is larger than that of the best or the worst transition, repeated for ever. So the
        atoms cover every value in any units, and never depend on the critics' own estimates.
        The critics' outputs are shares of the bound, so they shrink as it rises. Otherwise one rare
        reward would multiply every value that had been learned.
        """
        if self.bound is None:
            return self
        weights, discount = transitions.weights, transitions.discount
        gain = jnp.abs(transitions.total) + jnp.abs(weighted_mean(bootstrap.bonus, weights))
        for_ever = gain / jnp.maximum(1 - discount, 1 / _LONGEST_HORIZON)
        greatest = max_over_devices(jnp.where(weights[:, None] > 0, for_ever, 0).max(0))
        bound = jnp.maximum(self.bound, greatest)
        factors = jnp.where(self.optimiser.count > 0, self.bound / bound, 1)
        critics, targets = jax.lax.cond(
            (factors < 1).any(),
            lambda both: [[critic.scaled(factors) for critic in each] for each in both],
            lambda both: both,
            [list(self.critics), list(self.targets)],
        )
        return updated(self, critics=critics, targets=targets, bound=bound)

    def _in_reward_units(self, estimate: Returns) -> Returns:
        if self.bound is None:
            return estimate
        return Returns(estimate.atoms * self.bound[:, None], estimate.probs)

    def _taken(
        self, critics: Sequence[QCritic], policy: Policy, inputs: Inputs, transitions: Transitions
    ) -> list[QInput]:
        """Each critic's input for the replayed actions."""
        action = action_inputs(transitions.action, policy)
        return [QInput(x, *action) for x in self._features(critics, inputs, transitions.rows)]

    def _at_ends(
        self, critics: Sequence[QCritic], transitions: Transitions, bootstrap: Bootstrap
    ) -> list[QInput]:
        """Each critic's input for the actions at the bootstrap rows."""
        later, action = bootstrap.later, (bootstrap.continuous, bootstrap.choices)
        pairs = zip(critics, self._memories(transitions.rows), strict=True)
        return [QInput(transitions.end_features(q.trunk, later, x), *action) for q, x in pairs]

    def _features(self, critics: Sequence[QCritic], inputs: Inputs, rows: Rows) -> list[jax.Array]:
        pairs = zip(critics, self._memories(rows), strict=True)
        return [critic.trunk(inputs, memory)[0] for critic, memory in pairs]

    def _memories(self, rows: Rows) -> list[jax.Array]:
        return jnp.split(rows.critic_memory[0], len(self.critics), axis=-1)


def _lower(first: Returns, second: Returns) -> Returns:
    """For each sample and stream, the distribution that has the lower mean."""
    is_first = (first.mean <= second.mean)[..., None]
    lower: PyTree = jax.tree.map(lambda a, b: jnp.where(is_first, a, b), first, second)
    return lower


def _cross_entropy(wanted: jax.Array, probs: jax.Array) -> jax.Array:
    return -(wanted * jnp.log(probs + 1e-18)).sum(-1)
