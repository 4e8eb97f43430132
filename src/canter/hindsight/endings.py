"""Whether a step ends its episode under a new goal.

An ending that the old goal explains goes with that goal. Any other is a crash, and stays.
"""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import sum_over_devices
from canter.core.goals import GoalBatch, GoalRewardFn, GoalRewards, Goals
from canter.core.records import INFO, Steps
from canter.core.tensors import stored
from canter.core.trees import filled, updated

_EVIDENCE = 10
"""Rounding can put a step on the wrong side of a goal's edge, so one exception proves nothing."""


class Endings(eqx.Module):
    """Without `compute_terminated`, a goal is reached where it pays as much as being on it does.

    Whether that ends an episode is learned from the steps that are played. Until one reaches its
    goal, a goal that pays is taken to end it: values would otherwise outgrow the one reward.
    """

    COLUMNS: ClassVar = {
        "goal.reached": jax.ShapeDtypeStruct((), bool),
        "goal.reward": jax.ShapeDtypeStruct((), jnp.float32),
        "goal.best_reward": jax.ShapeDtypeStruct((), jnp.float32),
    }

    ended: jax.Array = stored("ended")
    went_on: jax.Array = stored("went_on")

    def __init__(self) -> None:
        self.ended = self.went_on = filled(0)

    @staticmethod
    def annotated(steps: Steps, goals: Goals, goal_reward_fn: GoalRewardFn) -> Steps:
        """With `COLUMNS` among their extras. For NumPy's arrays and for JAX's."""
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
        reached = steps.extras["goal.reached"] & steps.kept
        counts = (reached & steps.terminal).sum(), (reached & ~steps.terminal).sum()
        ended, went_on = sum_over_devices(counts)
        return updated(self, ended=self.ended + ended, went_on=self.went_on + went_on)

    def terminal(
        self, was: jax.Array, extras: dict[str, jax.Array], goal_rewards: GoalRewards
    ) -> jax.Array:
        """For steps with these `extras`, given the `goal_rewards` on their new goals."""
        if goal_rewards.terminated is not None:
            return goal_rewards.terminated | (was & ~extras["goal.reached"])
        ends = (goal_rewards.reward >= extras["goal.best_reward"]) | (was & ~extras["goal.reached"])
        is_final = jnp.where(
            self.ended + self.went_on > 0,
            self.ended > _EVIDENCE * self.went_on,
            extras["goal.best_reward"] > 0,
        )
        return jnp.where(is_final, ends, was)


def info_in(extras: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(INFO): x for name, x in extras.items() if name.startswith(INFO)}
