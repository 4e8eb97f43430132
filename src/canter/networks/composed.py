"""A policy that follows the sum of other policies' soft Q-functions (Haarnoja et al. 2018)."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from canter.core.records import PolicyInput, Rows
from canter.core.tensors import static, stored
from canter.core.trees import updated
from canter.networks.layers import Initialiser
from canter.networks.policy import Policy
from canter.networks.sampler import ImplicitDistribution


class ComposedPolicy(Policy):
    """It keeps its parents whole, so each reads an observation as it was trained to."""

    parents: Sequence[Policy] = stored("parent")
    shares: tuple[float, ...] = static()
    """The weight of each parent's Q-function."""

    def __init__(
        self, parents: Sequence[Policy], shares: Sequence[float], rng: Initialiser
    ) -> None:
        super().__init__(parents[0].behaviour, parents[0].settings, rng, "sampler")
        self.actor = updated(self.actor, head=updated(self.actor.head, q=None))
        self.parents, self.shares = list(parents), tuple(shares)

    def __call__(self, policy_input: PolicyInput) -> tuple[Any, jax.Array]:
        own, memory = super().__call__(policy_input)
        return self._with_terms(own, lambda parent: parent(policy_input)[0]), memory

    def over(self, rows: Rows) -> ImplicitDistribution:
        """`[time * batch]`, for a window's rows."""

        def distribution(policy: Policy) -> Any:
            return policy.actor.over(policy.read(rows), rows)

        return self._with_terms(distribution(self), distribution)

    def _with_terms(self, own: Any, distribution: Callable[[Policy], Any]) -> ImplicitDistribution:
        terms = [
            distribution(parent).terms[0]._replace(weight=share)
            for parent, share in zip(self.parents, self.shares, strict=True)
        ]
        return own._replace(terms=terms)
