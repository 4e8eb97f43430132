"""A policy that samples from the sum of other policies' soft Q-functions (Haarnoja et al. 2018)."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from canter.core.records import Action, PolicyInput, Rows
from canter.core.tensors import static, stored
from canter.core.trees import updated
from canter.networks.layers import Initialiser
from canter.networks.policy import Policy
from canter.networks.sampler import ImplicitDistribution, PairedMLP, QTerm, SamplerHead


class ComposedPolicy(Policy):
    """A sampler for the weighted sum of the Q-functions of several soft Q-learning policies.

    The parent policies are kept whole, so that each normalises and encodes an observation as it
    did in training. The composed policy has no Q-function of its own.
    """

    parents: Sequence[Policy] = stored("parent")
    q_weights: tuple[float, ...] = static()
    """The weight of each parent's Q-function in the sum."""

    def __init__(
        self, parents: Sequence[Policy], q_weights: Sequence[float], rng: Initialiser
    ) -> None:
        super().__init__(parents[0].behaviour, parents[0].settings, rng, parents[0].head_kind)
        self.actor = updated(self.actor, head=updated(self.actor.head, q=None))
        self.parents, self.q_weights = list(parents), tuple(q_weights)

    def __call__(self, policy_input: PolicyInput) -> tuple[Any, jax.Array]:
        """Return an `ImplicitDistribution` for one decision of each lane, and the next memory."""
        return self._distribution_for(policy_input), self.features(policy_input)[1]

    def ties(self, policy_input: PolicyInput, tolerance: float) -> Action:
        return self._distribution_for(policy_input).ties(tolerance)

    def over(self, rows: Rows) -> ImplicitDistribution:
        """The action distribution for each of a window's rows, flattened to `[time * batch]`."""
        memory = rows.policy_input.memory[0]
        return self._distribution(lambda policy: policy.actor.trunk(policy.read(rows), memory)[0])

    def q_functions(self) -> Iterator[tuple[Policy, PairedMLP, float]]:
        """Each parent, with its Q-network and that network's weight in the sum."""
        for parent, weight in zip(self.parents, self.q_weights, strict=True):
            head = parent.actor.head
            assert isinstance(head, SamplerHead) and head.q
            yield parent, head.q, weight

    def _distribution_for(self, policy_input: PolicyInput) -> ImplicitDistribution:
        return self._distribution(lambda policy: policy.features(policy_input)[0])

    def _distribution(self, features_of: Callable[[Policy], jax.Array]) -> ImplicitDistribution:
        head, features = self.actor.head, features_of(self)
        assert isinstance(head, SamplerHead)
        terms = [QTerm(q, features_of(parent), weight) for parent, q, weight in self.q_functions()]
        return ImplicitDistribution(head.sampler, features, head.fixed_noise, terms)
