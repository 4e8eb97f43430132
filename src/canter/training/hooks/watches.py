"""Watching a job's iterations for things that the user should know about the environment."""

import logging
import math
from collections import deque

from canter.core.errors import RunError, setting_hint
from canter.core.ranks import greatest, rank, rank_count
from canter.envs.jax.jax_envs import JaxEnvs
from canter.training.build.learner_advice import expected_step_interval, slow_steps_advice
from canter.training.hooks.base import Hook
from canter.training.job import Iteration, Job

log = logging.getLogger(__name__)


class FaultWatch(Hook):
    """Stops a job in which too many recent steps gave NaN or infinity. A resume counts afresh."""

    WINDOW = 1000
    LIMIT = 0.05

    def on_start(self, job: Job) -> None:
        self._has_warned = job.counters.faults > 0
        self._blocks: deque[tuple[int, int]] = deque()
        self._steps = self._faults = 0

    def on_iteration(self, job: Job, iteration: Iteration) -> None:
        if not (outcomes := iteration.block.outcomes):
            return
        label = job.parts.env_info.label
        self._blocks.append((iteration.steps, int(outcomes.faulty.sum())))
        self._steps += self._blocks[-1][0]
        self._faults += self._blocks[-1][1]
        while self._steps - self._blocks[0][0] >= self.WINDOW:
            steps, faults = self._blocks.popleft()
            self._steps, self._faults = self._steps - steps, self._faults - faults
        if self._faults and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{label} gave NaN or infinity. Each such step is dropped, ends its "
                "episode, and is counted in the metric `faults`."
            )
        # Measured against a full window, so that one early fault does not end the run.
        if self._faults > self.LIMIT * max(self._steps, self.WINDOW):
            raise RunError(
                f"{label} gave NaN or infinity in {self._faults:,} of the last "
                f"{self._steps:,} steps, over the limit of {self.LIMIT:.0%}. "
                "The simulation is unstable: check its time step and the range of its actions."
            )


class GoalRewardWatch(Hook):
    """Checks that a goal environment's `step` returns the same rewards as its `compute_reward`.

    The first mismatch logs a warning. If more than half of `WINDOW` steps mismatch, the job fails,
    unless `env.check_goal_rewards` is off.
    """

    WINDOW = 1000

    def __init__(self) -> None:
        self._has_warned, self._steps, self._mismatched = False, 0, 0.0

    def on_iteration(self, job: Job, iteration: Iteration) -> None:
        share = iteration.metrics.get("hindsight/mismatched_share", math.nan)
        if math.isnan(share):
            return
        label = job.parts.env_info.label
        if share and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{label} paid a reward that its compute_reward does not give, so steps "
                "with new goals are paid by another rule. Check for wrappers that change rewards "
                "or goals. If it reads `info` that only some steps have, set hindsight.info."
            )
        self._steps += iteration.steps
        self._mismatched += share * iteration.steps
        if self._steps < self.WINDOW:
            return
        if job.settings.env.check_goal_rewards and self._mismatched > self._steps / 2:
            raise RunError(
                f"in {self._mismatched:,.0f} of the last {self._steps:,} steps, {label} paid "
                "a reward that its compute_reward does not give, so hindsight would learn from two "
                "different rewards. Remove the wrapper that changes rewards or goals, or make the "
                "same change in compute_reward. If the difference is intended, give "
                f"{setting_hint('env.check_goal_rewards', False)}."
            )
        self._steps, self._mismatched = 0, 0.0


class LateMaskWatch(Hook):
    """Marks the agent as one that needs action masks, once the environment first gives a mask."""

    def on_iteration(self, job: Job, iteration: Iteration) -> None:
        env_info, counters = job.parts.env_info, job.counters
        can_be_late = env_info.behaviour.codec.branches and not isinstance(job.parts.envs, JaxEnvs)
        if counters.trained_with_masks or not (can_be_late and greatest(iteration.block.has_masks)):
            return
        counters.trained_with_masks = True
        if not job.options.runner:  # A scene's agents choose within a mask whenever it comes.
            log.warning(
                f"{env_info.label} has begun to give action masks, so the agent and its "
                "export now need one. In training a forbidden choice is replaced by the first "
                "allowed one. For an agent that learns with the masks, train with "
                f"{setting_hint('env.masks', 'always')}."
            )


class RewardWrapperWatch(Hook):
    """Logs once that wrappers change the learner's reward, while returns use the original one."""

    def __init__(self) -> None:
        self._has_told = False

    def on_iteration(self, job: Job, iteration: Iteration) -> None:
        is_told = self._has_told or job.parts.env_info.behaviour.atari  # The first lines say so.
        if iteration.block.has_wrapped_rewards and not is_told:
            self._has_told = True
            own = "task's own. RecordEpisodeStatistics marks which reward that is"
            log.info(
                "Wrappers change the reward. The learner trains on the changed reward, and returns "
                + ("are the game's own." if job.options.runner else f"are the {own}.")
            )


class SlowStepWatch(Hook):
    """Times the steps of an early rollout, unless the run's first lines already had a timing."""

    TIMED_ITERATION = 2
    """The first iteration may include the environment's start-up."""

    def on_iteration(self, job: Job, iteration: Iteration) -> None:
        if job.counters.iterations != self.TIMED_ITERATION or job.options.runner or rank():
            return
        if iteration.steps and expected_step_interval(job.parts) is None:
            seconds = iteration.block.seconds.get("environment", 0)
            if advice := slow_steps_advice(job.parts, seconds * rank_count() / iteration.steps):
                log.info(f"{job.parts.env_info.label}: {advice}.")
