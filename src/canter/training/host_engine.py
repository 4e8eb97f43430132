"""The engine of environments that run on the host."""

import logging
import time
from typing import Any

import jax
import numpy as np

from canter.collect.acting_policy import ActingPolicy
from canter.collect.episodes import StepOutcomes
from canter.collect.host import HostCollector
from canter.core.errors import setting_hint
from canter.core.ranks import all_lanes, greatest, rank
from canter.core.records import Metrics, Steps
from canter.core.seeds import Purpose, episode_seed, generator
from canter.core.tensors import Tensors, to_tensors, under
from canter.core.trees import updated
from canter.envs.host.base import HostEnvs
from canter.training.build.parts import JobParts
from canter.training.counters import Counters
from canter.training.engine import Engine, Iteration
from canter.training.interrupts import Interrupts
from canter.training.pipeline import Pipeline
from canter.training.replay_updater import UpdateArgs

log = logging.getLogger(__name__)


class HostEngine(Engine):
    _envs: HostEnvs
    _has_noted_wrapped_rewards = False
    _unmasked: Counters | None = None

    def __init__(self, parts: JobParts) -> None:
        super().__init__(parts)
        memory_size, restore = parts.pipeline.policy.memory.size, self.settings.env.restore
        seed = episode_seed(self.settings.seed, Purpose.EPISODES, rank())
        self._collector = HostCollector(self._envs, seed, memory_size, replay_actions=restore)
        self._prepare, self._complete = (
            self.shards.compile(half, (0, 1)) for half in (Pipeline.prepare, Pipeline.complete)
        )

    def watch_for_masks(self, ledger: Counters) -> None:
        """Note in the ledger if an environment that was thought to have no masks gives one."""
        behaviour = self._envs.env_info.behaviour
        if behaviour.codec.branches and not (behaviour.masked or ledger.trained_with_masks):
            self._unmasked = ledger

    def _iterate(
        self, number: int, step: int, episode_starts: Any, interrupts: Interrupts
    ) -> Iteration:
        began = time.perf_counter()
        # With no random actions, a leaner program acts.
        acting_policy = ActingPolicy(self.policy, self._random_share(step) or None)
        rng = generator(self.settings.seed, Purpose.ACTING, number, rank())
        with interrupts.allowed():
            steps = self._collector.collect(
                acting_policy, self.settings.learner.rollout, rng, episode_starts
            )
            prepared = self._prepared(updated(steps, own_reward=None, ended_by=None))
        self._note_wrapped_rewards(steps)
        self._note_late_masks()
        collected = time.perf_counter()
        outcomes = all_lanes(StepOutcomes.of(steps))
        args = self._update_args(number, step, decisions=int(outcomes.decided.sum()))
        self.is_sound = False
        metrics = self._checked(self._learn(prepared, args), step)
        self._collector.commit()
        acting = self._collector.acting_seconds
        seconds = {
            "environment": collected - began - acting,
            "acting": acting,
            "updating": time.perf_counter() - collected,
        }
        return Iteration(outcomes, metrics, seconds)

    def _note_late_masks(self) -> None:
        if self._unmasked is not None and greatest(self._collector.has_late_masks):
            self._unmasked.trained_with_masks, self._unmasked = True, None
            log.warning(
                f"{self._envs.env_info.label} has begun to give action masks, so the agent and its "
                "export now need one. In training a forbidden choice is replaced by the first "
                "allowed one. For an agent that learns with the masks, train with "
                f"{setting_hint('env.masks', 'always')}."
            )

    def _note_wrapped_rewards(self, steps: Steps) -> None:
        if not self._has_noted_wrapped_rewards and np.any(steps.reward != steps.own_reward):
            self._has_noted_wrapped_rewards = True
            log.info(
                "Wrappers change the reward. The learner trains on the changed reward, and returns "
                "are the task's own. RecordEpisodeStatistics marks which reward that is."
            )

    def _learn(self, steps: Any, args: UpdateArgs) -> Metrics:
        if not self.pipeline.hindsight:
            return self._absorb(steps, args)
        # The environment's rules are Python, so they run between two compiled calls.
        pipeline, store, plan, goal_batch, metrics = self._prepare(
            self.pipeline, self.store, steps, args
        )
        asked = self.shards.split(goal_batch)
        goal_rewards = self.shards.join(
            [self._envs.goal_reward_fn(jax.tree.map(np.asarray, x)) for x in asked]
        )
        plan = plan._replace(goal_rewards=goal_rewards)
        self.pipeline, self.store, more = self._complete(pipeline, store, plan, args)
        return metrics | more

    def _start_lanes(self) -> None:
        self._collector.start(self._playing)

    def _restore_lanes(self, tensors: Tensors) -> str | None:
        return self._collector.restore(under("lanes.", tensors), self._playing)

    def _lane_tensors(self) -> Tensors:
        return to_tensors(self._collector.snapshot(), "lanes.")
