"""Deciding whether a relabelled step terminates its episode.

A termination that came from reaching the original goal is dropped with that goal. Any other
termination, such as a crash, stays.
"""

from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import sum_over_devices
from canter.core.goals import GoalBatch, GoalRewardFn, GoalRewards, Goals
from canter.core.records import INFO, Steps
from canter.core.tensors import stored
from canter.core.trees import filled, updated

_EVIDENCE = 10
"""Goals count as terminal if `Endings.ended` is over this many times `Endings.went_on`.

Rounding can put a step on the wrong side of a goal's threshold, so one exception proves nothing.
"""


class Endings(eqx.Module):
    """Learns from played steps whether reaching a goal terminates an episode.

    This matters only if the environment has no `compute_terminated`. A goal then counts as reached
    if the step's reward is at least the reward for being exactly on the goal. Until some collected
    step reaches its goal, a goal with a positive reward is assumed to be terminal, since values
    would otherwise grow beyond that one reward.
    """

    COLUMNS: ClassVar = {
        "goal.reached": jax.ShapeDtypeStruct((), bool),
        "goal.reward": jax.ShapeDtypeStruct((), jnp.float32),
        "goal.best_reward": jax.ShapeDtypeStruct((), jnp.float32),
    }

    ended: jax.Array = stored("ended")
    """The number of steps that reached their goal and terminated."""
    went_on: jax.Array = stored("went_on")
    """The number of steps that reached their goal and did not terminate."""

    def __init__(self) -> None:
        self.ended = self.went_on = filled(0)

    @staticmethod
    def annotated(steps: Steps, goals: Goals, goal_reward_fn: GoalRewardFn) -> Steps:
        """Return `steps`, of NumPy or JAX arrays, with the `COLUMNS` added to their extras.

        The columns hold whether each step reached its original goal, the step's reward from
        `goal_reward_fn`, and the reward for being exactly on the goal. If `goal_reward_fn` also
        returns terminations, the third column is not needed, and repeats the second.
        """
        seen, info = steps.after.observation, info_in(steps.extras)
        achieved = goals.achieved_in(seen)
        real = goal_reward_fn(GoalBatch(achieved, goals.desired_in(seen), info, steps.kept))
        reached, best = real.terminated, real.reward
        if reached is None:
            best = goal_reward_fn(GoalBatch(achieved, achieved, info, steps.kept)).reward
            is_reported = steps.last & (steps.success >= 0)
            reached = (is_reported & (steps.success > 0)) | (~is_reported & (real.reward >= best))
        columns = dict(zip(Endings.COLUMNS, (reached, real.reward, best), strict=True))
        return updated(steps, extras=steps.extras | columns)

    def including(self, steps: Steps) -> Self:
        """Return the counts updated with new `steps`, which must come from `annotated`."""
        reached = steps.extras["goal.reached"] & steps.kept
        counts = (reached & steps.terminal).sum(), (reached & ~steps.terminal).sum()
        ended, went_on = sum_over_devices(counts)
        return updated(self, ended=self.ended + ended, went_on=self.went_on + went_on)

    def terminal(
        self, was: jax.Array, extras: dict[str, jax.Array], goal_rewards: GoalRewards
    ) -> jax.Array:
        """Return whether each step terminates under its new goal.

        `goal_rewards` were computed for the new goals. `was` is whether the step terminated when it
        was played, and `extras` holds its `COLUMNS`.
        """
        if goal_rewards.terminated is not None:
            return goal_rewards.terminated | (was & ~extras["goal.reached"])
        ends = (goal_rewards.reward >= extras["goal.best_reward"]) | (was & ~extras["goal.reached"])
        is_final = jnp.where(
            self.ended + self.went_on > 0,
            self.ended > _EVIDENCE * self.went_on,
            extras["goal.best_reward"] > 0,
        )
        return jnp.where(is_final, ends, was)


def info_in(extras: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Return the columns of `extras` that came from the environment's `info`, by `info` key."""
    return {name.removeprefix(INFO): x for name, x in extras.items() if name.startswith(INFO)}
