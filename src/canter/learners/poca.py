"""MA-POCA (Cohen et al. 2022): PPO's actor, with a critic that sees the whole group."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from canter.core import groups
from canter.core.hyperparameters import traced
from canter.core.records import Action, Batch, Metrics, Rows
from canter.core.settings import Count, setting
from canter.core.trees import merge_leading, updated
from canter.learners.base import Problem, Update
from canter.learners.ppo import ClippedLearner, PPOSettings, value_error
from canter.learners.rollout import Samples
from canter.networks.critic import GroupCritic
from canter.networks.layers import Initialiser
from canter.networks.policy import Policy
from canter.networks.preprocessing import Inputs

_BASELINE_WEIGHT = 0.5


class POCASettings(PPOSettings):
    """The `learner` section of POCA."""

    group_size: Count = setting(
        4, "The most members that the critic sees. By default the largest group at the start.",
        fixed=True, ge=2, le=1024,
    )  # fmt: skip


class POCA(ClippedLearner[GroupCritic]):
    """MA-POCA: PPO for groups of cooperating agents, with a critic that attends to all members.

    An agent's return includes all its group's rewards, even those after the agent has left. Its
    advantage is measured from a counterfactual baseline, which sees the other members' actions.
    """

    Settings = POCASettings
    reads_groups: ClassVar[bool] = True

    settings: POCASettings = traced()

    @classmethod
    def new_critic(cls, problem: Problem, policy: Policy, rng: Initialiser) -> GroupCritic:
        return GroupCritic(policy, problem.streams, rng)

    @property
    def mates(self) -> int:
        return self.settings.group_size - 1

    def values(self, inputs: Inputs, rows: Rows, action: Action | None) -> jax.Array:
        return self.critic.value(self.critic.members(self.policy, rows))

    def baselines(self, inputs: Inputs, rows: Rows) -> jax.Array:
        return _baseline(self.critic, self.critic.members(self.policy, rows), self.policy, rows)

    def update(self, batch: Batch, progress: jax.Array, key: jax.Array) -> Update[Self]:
        # Like the agent's own action, its groupmates' actions are stored in the next row. Move them
        # back to the row in which they were chosen.
        extras = batch.rows.extras
        extras = extras | {groups.ACTION: jnp.roll(extras[groups.ACTION], -1, axis=0)}
        return super().update(
            updated(batch, rows=updated(batch.rows, extras=extras)), progress, key
        )

    def _critic_terms(
        self, critic: GroupCritic, policy: Policy, inputs: Inputs, rows: Rows, samples: Samples
    ) -> tuple[jax.Array, Metrics]:
        assert samples.baseline is not None
        members, clip = critic.members(policy, rows), self.settings.value_clip
        baseline = _baseline(critic, members, policy, rows)
        value_loss, baseline_loss = (
            value_error(new, old, samples.target, clip).mean(-1)
            for new, old in ((critic.value(members), samples.value), (baseline, samples.baseline))
        )
        terms = {"critic/loss": value_loss, "critic/baseline_loss": baseline_loss}
        terms["critic/baseline"] = baseline.sum(-1)
        return value_loss + _BASELINE_WEIGHT * baseline_loss, terms


def _baseline(critic: GroupCritic, members: jax.Array, policy: Policy, rows: Rows) -> jax.Array:
    """Return the counterfactual baseline `[sample, stream]`, given the groupmates' actions."""
    codec = policy.behaviour.codec
    continuous, discrete = jnp.split(
        merge_leading(rows.extras[groups.ACTION]), [codec.continuous], -1
    )
    mates = Action(jnp.clip(continuous, *codec.limits), discrete.astype(jnp.int32))
    return critic.baseline(members, mates, codec.branches)
