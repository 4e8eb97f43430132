"""The engine of one behaviour in a scene. It is handed each tick, and steps nothing itself."""

import logging
import time
import zlib
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from canter.collect.acting_policy import ActingPolicy
from canter.collect.episodes import StepOutcomes
from canter.collect.multiagent.agent_table import AgentTransitions
from canter.collect.multiagent.group_tracker import GroupTracker
from canter.collect.multiagent.policy_groups import PolicyGroup, PolicyGroups
from canter.collect.multiagent.step_packer import StepPacker
from canter.core.errors import SettingError
from canter.core.records import Steps
from canter.core.seeds import Purpose, generator
from canter.core.tensors import Tensors, to_tensors, under
from canter.core.trees import to_device
from canter.distributed.layouts import DeviceLayout
from canter.envs.multiagent.base import NOT_REPEATED, training_reward
from canter.envs.multiagent.pettingzoo.env import PettingZooEnv
from canter.experience.store import Store
from canter.selfplay.opponents import Opponents
from canter.selfplay.pool import SnapshotPool
from canter.training.build.parts import JobParts
from canter.training.counters import RATING
from canter.training.engine import Engine, Iteration
from canter.training.interrupts import Interrupts

log = logging.getLogger(__name__)

_GRACE = 1000
"""The steps within which a scene should have shown its teams and groups."""


class SceneEngine(Engine):
    """It learns between a tick and its answer, so an agent that has just asked acts on the result.

    Only an action that spans an update was chosen by older weights.
    """

    def __init__(self, parts: JobParts) -> None:
        super().__init__(parts)
        assert parts.stage
        self.is_deterministic, self._stage = False, parts.stage
        policy, mates = parts.pipeline.policy, parts.pipeline.learner.mates
        self._name = policy.behaviour.name
        # Behaviours share the run's seed, and must not explore in step.
        self._seed = parts.settings.seed + zlib.crc32(self._name.encode())
        self._group_tracker = GroupTracker(policy, mates) if mates else None
        if mates and isinstance(self._stage.scene, PettingZooEnv):
            self._stage.scene.pooled.add(self._name)
        self._packer, self._sides = (
            StepPacker(policy, self._group_tracker),
            PolicyGroups(self._side_of),
        )
        self.rivals = None
        if own := parts.settings.self_play:
            self._stage.league.pools[self._name] = pool = SnapshotPool(own, self._seed)
            self.rivals = Opponents(self._stage.league, pool, self._lane_count)
        self._has_asked = self._has_seen_groups = self._has_noted_wrapped_rewards = False

    def take_stage(self, number: int, step: int) -> None:
        """Act with the weights as they are, which is before this iteration and at this step."""
        share, settings = self._random_share(step) or None, self.settings
        self._side.follow(ActingPolicy(self.policy, share, self.is_deterministic))
        self._rng, self._began = generator(self._seed, Purpose.ACTING, number), time.perf_counter()
        self._quota = min(
            settings.learner.rollout * settings.env.count, settings.total_steps - step
        )
        if self.rivals:
            self.rivals.keep_up(self.policy)
            if self._quota <= 0:
                self.rivals.league.finished.add(self._name)

    def hear(self, arrivals: np.ndarray) -> AgentTransitions | None:
        """The moves that it is to learn from. After its last step it only acts."""
        heard, agent_table = self._sides.hear(arrivals), self._side.agent_table
        if self.rivals:
            self.rivals.count(heard)
        if (transitions := heard.get(self._side)) is None or self._quota <= 0:
            return None
        self._has_asked, company = True, None
        if self._group_tracker:
            transitions, company = self._group_tracker.complete(transitions, arrivals, agent_table)
        self._packer.add(transitions, len(agent_table.standing), company)
        return transitions

    def act(self) -> np.ndarray | None:
        if self.rivals:
            self.rivals.prepare()
        actions = self._sides.act(self._rng)
        if self._group_tracker and self._has_asked:
            self._group_tracker.note(self._side.agent_table, self._side.agent_table.asking)
        self._has_asked = False
        return actions

    def forget(self, copies: Collection[int]) -> None:
        self._sides.forget(copies)

    @property
    def is_due(self) -> bool:
        return self._quota > 0 and self._packer.is_full(self._quota)

    def restore(self, tensors: Tensors, layout: DeviceLayout, step: int) -> str | None:
        self._widen(int(tensors["lanes.stored"]))
        return super().restore(tensors, layout, step)

    def _side_of(self, team: int) -> PolicyGroup:
        return (self.rivals and self.rivals.side_of(team)) or self._side

    def _iterate(
        self, number: int, step: int, episode_starts: Any, interrupts: Interrupts
    ) -> Iteration:
        collected, agent_table = time.perf_counter(), self._side.agent_table
        transitions, own, steps = self._packer.take()
        self._check_company(transitions, step)
        self._note_wrapped_rewards(transitions.after)
        self.is_sound = False
        if steps.first.shape[1] > self._lane_count:
            self._make_room(steps.first.shape[1])
        args = self._update_args(number, step, len(transitions.lanes))
        metrics = self._checked(self._absorb(self._prepared(self._padded(steps)), args), step)
        metrics |= self._review(transitions, step)
        self._settled = self._bookmark()
        acting, agent_table.acting_seconds = agent_table.acting_seconds, 0.0
        seconds = {
            "environment": collected - self._began - acting,
            "acting": acting,
            "updating": time.perf_counter() - collected,
        }
        return Iteration(StepOutcomes.of(own), metrics, seconds)

    def _note_wrapped_rewards(self, arrivals: np.ndarray) -> None:
        is_changed = training_reward(arrivals) != arrivals["reward"]
        if not self._has_noted_wrapped_rewards and is_changed.any():
            self._has_noted_wrapped_rewards = True
            log.info(
                "Wrappers change the reward. The learner trains on the changed reward, and returns "
                "are the game's own."
            )

    def _make_room(self, lanes: int) -> None:
        self._widen(lanes)
        shards, pipelines = self.shards, self.shards.split(self.pipeline)
        self.pipeline = shards.build(lambda n: to_device(pipelines[n].with_lanes(self._width)))
        empty = shards.build(lambda _: self._empty_store())
        self.store = shards.compile(Store.taking_over, (0,))(empty, self.store)

    def _padded(self, steps: Steps) -> Steps:
        """With idle lanes, until every device has as many."""
        idle = self._width * self.shards.count - steps.first.shape[1]

        def pad(leaf: np.ndarray) -> np.ndarray:
            return np.pad(leaf, [(0, 0), (0, idle), *[(0, 0)] * (leaf.ndim - 2)])

        return jax.tree.map(pad, steps) if idle else steps

    def _review(self, transitions: AgentTransitions, before: int) -> dict[str, float]:
        after, total = before + len(transitions.lanes), self.settings.total_steps
        metrics: dict[str, float] = {}
        if tutor := self._stage.tutor:
            metrics |= tutor.review(transitions, self._side.agent_table.episodes, after / total)
        if rivals := self.rivals:
            rivals.league.finished |= {self._name} if after >= total else set()
            metrics[RATING] = rivals.pool.latest.rating
            metrics["self_play/opposing_ratio"] = rivals.steps / len(transitions.lanes)
            if rivals.review(before, after, self.policy):
                self._sides.silence()
                self._has_asked = False
        return metrics

    def _check_company(self, transitions: AgentTransitions, step: int) -> None:
        """A Unity scene shows its teams and its groups only as they play."""
        self._has_seen_groups |= bool(transitions.before["group"].any())
        if not step < _GRACE <= step + len(transitions.lanes):
            return
        if self.rivals and len(self.rivals.league.teams) < 2:
            problem = "it needs two teams, and all agents are in one. Give some another Team Id."
            raise SettingError("self_play", problem)
        if self._group_tracker and not self._has_seen_groups:
            log.warning(
                f"No agent of {self._name} is in a group, so POCA is only a slower PPO. "
                "Register them with a SimpleMultiAgentGroup, or use ppo."
            )

    def _start_lanes(self) -> None:
        self._side = PolicyGroup(ActingPolicy(self.policy), self._lane_count)
        if self.rivals:
            self.rivals.keep_up(self.policy)
        self._settled = self._bookmark()

    def _bookmark(self) -> Callable[[], Tensors]:
        """All that is not the pipeline's, as it stands between a tick and its answer."""
        stage = self._stage
        parts = {
            "roster": self._side.agent_table.snapshot(),
            "stored": np.array(self._lane_count),
            "block": np.array(self._packer.shape),
            "crews": self._group_tracker and self._group_tracker.snapshot(),
            "lessons": stage.tutor and stage.tutor.snapshot(),
        }
        later = {"self_play": self.rivals.bookmark()} if self.rivals else {}
        later |= {"scene": stage.scene.bookmark()} if stage.is_first else {}
        return lambda: to_tensors(parts | {name: get() for name, get in later.items()}, "lanes.")

    def _lane_tensors(self) -> Tensors:
        # With several behaviours, the others' games go on to change the ratings.
        return self._settled() if len(self._stage.scene.roles) == 1 else self._bookmark()()

    def _regroup_lanes(self, tensors: Tensors) -> None:
        self._restore_lanes(tensors, replays=False)

    def _restore_lanes(self, tensors: Tensors, *, replays: bool = True) -> str | None:
        self._start_lanes()
        tensors = under("lanes.", tensors)
        stage, rivals, agent_table = self._stage, self.rivals, self._side.agent_table
        agent_table.restore(under("roster.", tensors))
        self._packer.shape = tuple(tensors["block"].tolist())
        if self._group_tracker:
            self._group_tracker.restore(under("crews.", tensors), agent_table)
        if rivals:
            rivals.restore(under("self_play.", tensors), self.policy)
        if stage.tutor:
            stage.tutor.restore(under("lessons.", tensors))
        self._sides.known = dict.fromkeys([self._side, *(rivals.sides.values() if rivals else ())])
        if reason := self._replay(under("scene.", tensors), replays=replays):
            self._sides.silence()
            self._sides.forget(None)
            self._has_asked = False
            if stage.is_first:
                stage.scene.reset()
        self._settled = self._bookmark()
        return reason

    def _replay(self, tensors: Tensors, *, replays: bool) -> str | None:
        scene, several = self._stage.scene, "its behaviours were saved at different moments"
        is_alone = len(scene.roles) == 1
        if not (self._stage.is_first and tensors):
            return several if not is_alone else "Unity cannot be put back in an earlier state"
        tick = scene.restore(tensors, replays=replays and is_alone and self.settings.env.restore)
        if isinstance(tick, str) or not is_alone:
            return str(tick) if is_alone else several
        if (arrivals := tick.arrivals.get(self._name)) is None:
            return None
        if not self._sides.recognise(arrivals):
            return NOT_REPEATED
        self._has_asked = any(self._side_of(x) is self._side for x in arrivals["team"].tolist())
        return None
