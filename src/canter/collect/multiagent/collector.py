"""The collector of one behaviour in a scene."""

import logging
import time
import zlib
from collections.abc import Callable, Collection
from contextlib import nullcontext

import numpy as np

from canter.collect.acting_policy import ActingPolicy
from canter.collect.base import PREFIX, Block, Collector, Interruptible, Request
from canter.collect.episodes import StepOutcomes
from canter.collect.multiagent.agent_table import AgentTransitions
from canter.collect.multiagent.group_tracker import GroupTracker
from canter.collect.multiagent.opponents import Opponents
from canter.collect.multiagent.policy_groups import PolicyGroup, PolicyGroups
from canter.collect.multiagent.scene_runner import SceneRunner
from canter.collect.multiagent.step_packer import StepPacker
from canter.core.masks import MASK_KEY
from canter.core.seeds import Purpose, generator
from canter.core.tensors import Tensors, to_tensors, under
from canter.envs.multiagent.base import (
    NOT_REPEATED,
    BehaviourInfo,
    MultiAgentStep,
    training_reward,
)
from canter.envs.multiagent.pettingzoo.env import PettingZooEnv
from canter.networks.policy import Policy
from canter.selfplay.league import RATING
from canter.selfplay.pool import SnapshotPool
from canter.selfplay.settings import SelfPlaySettings

log = logging.getLogger(__name__)

LANE_COUNT = f"{PREFIX}stored"
"""The tensor that holds the number of lanes that the behaviour's tape has grown to."""
_STEPS_TO_APPEAR = 1000
"""After this many steps, check that self-play has two teams and that POCA has groups."""


class MultiAgentCollector(Collector):
    """Collects one behaviour's steps from a `SceneRunner`, which all behaviours share.

    A block ends after the scene has sent observations and before actions are chosen for them. So
    the agents that are waiting get their actions from the updated policy.
    """

    def __init__(
        self,
        runner: SceneRunner,
        info: BehaviourInfo,
        policy: Policy,
        seed: int,
        *,
        copies: int = 1,
        mates: int = 0,
        self_play: SelfPlaySettings | None = None,
        stores_scene: bool = True,
        replay_actions: bool = True,
    ) -> None:
        """Join `runner` as the participant of the behaviour `info`. `seed` is the run's.

        Args:
            copies: The number of copies of the scene. A block has `copies * rollout` decisions.
            mates: How many groupmates each step carries for the critic, as POCA needs.
            stores_scene: Whether this behaviour's `state` includes the scene's own state.
            replay_actions: Whether `restore` replays the unfinished episodes.
        """
        self._runner, self._name, self._lanes = runner, info.name, info.lanes
        self._copies, self._stores_scene, self._replays = copies, stores_scene, replay_actions
        # Behaviours share the run's seed, and must not draw the same exploration noise.
        self._seed = seed + zlib.crc32(self._name.encode())
        self._group_tracker = GroupTracker(policy, mates) if mates else None
        if mates and isinstance(runner.env, PettingZooEnv):
            runner.env.pooled.add(self._name)
        self._packer = StepPacker(policy, self._group_tracker)
        self._groups, self._opponents = PolicyGroups(self._group_of), None
        if self_play:
            runner.league.pools[self._name] = pool = SnapshotPool(self_play, self._seed)
            self._opponents = Opponents(runner.league, pool, self._lanes)
        self._has_asked = self._has_seen_groups = self._has_masks = False
        self._quota = 0
        runner.participants[self._name] = self

    @property
    def is_full(self) -> bool:
        """Whether `collect` can return the requested block without stepping the scene."""
        return self._quota > 0 and self._packer.is_full(self._quota)

    @property
    def episodes_begun(self) -> int:
        """How many episodes the learning agents have begun since the start of the run."""
        return self._learners.agent_table.episode_count

    @property
    def changes_between_blocks(self) -> bool:
        # The games of another self-play behaviour change this one's ratings too.
        return len(self._runner.league.pools) > 1

    def start(self, policy: Policy, episode_starts: np.ndarray | None = None) -> None:
        self._learners = PolicyGroup(ActingPolicy(policy), self._lanes)
        if self._opponents:
            self._opponents.set_latest(policy)
        self._committed = self._bookmark()

    def begin(self, request: Request) -> None:
        super().begin(request)
        self._learners.set_policy(request.policy)
        self._rng = generator(self._seed, Purpose.ACTING, request.iteration)
        self._began = time.perf_counter()
        self._quota = min(request.rollout * self._copies, request.total_steps - request.step)
        if self._opponents:
            self._opponents.set_latest(request.policy.policy)
            if self._quota <= 0:
                self._runner.league.finished.add(self._name)

    def act(self) -> np.ndarray | None:
        if self._opponents:
            self._opponents.swap_if_due()
        actions, table = self._groups.act(self._rng), self._learners.agent_table
        if self._group_tracker and self._has_asked:
            self._group_tracker.note_actions(table)
        self._has_asked = False
        return actions

    def forget(self, copies: Collection[int]) -> None:
        self._groups.forget(copies)

    def observe(self, step: MultiAgentStep) -> AgentTransitions | None:
        if (entries := step.entries.get(self._name)) is None:
            return None
        # Unity sends masks with all discrete actions, so only one that forbids something counts.
        if (masks := entries["seen"][MASK_KEY]).size and not (self._has_masks or masks.all()):
            self._has_masks = not masks[~entries["done"]].all()
        self._packer.note_final_infos(step.final_infos)
        by_group, table = self._groups.receive(entries), self._learners.agent_table
        if self._opponents:
            self._opponents.count(by_group)
        if (transitions := by_group.get(self._learners)) is None or self._quota <= 0:
            return None  # A behaviour that has taken all of its steps only acts.
        self._has_asked, mates = True, None
        if self._group_tracker:
            transitions, mates = self._group_tracker.complete(transitions, entries, table)
        self._packer.add(transitions, len(table.records), mates)
        return transitions

    def collect(self, interruptible: Interruptible = nullcontext) -> Block:
        while not self.is_full:
            self._runner.tick(interruptible)
        elapsed, table = time.perf_counter() - self._began, self._learners.agent_table
        transitions, steps = self._packer.take()
        self._check_teams_and_groups(transitions)
        self._collected = len(transitions.lanes)
        acting, table.acting_seconds = table.acting_seconds, 0.0
        return Block(
            steps,
            StepOutcomes.of(steps),
            seconds={"environment": elapsed - acting, "acting": acting},
            has_masks=self._has_masks,
            has_wrapped_rewards=bool(
                np.any(training_reward(transitions.after) != transitions.after["reward"])
            ),
            transitions=transitions,
        )

    def commit(self, get_policy: Callable[[], Policy]) -> dict[str, float]:
        self._lanes, metrics = max(self._lanes, self._packer.shape[1]), {}
        if opponents := self._opponents:
            before, after = self._request.step, self._request.step + self._collected
            if after >= self._request.total_steps:
                self._runner.league.finished.add(self._name)
            metrics[RATING] = opponents.pool.latest.rating
            metrics["self_play/opposing_ratio"] = opponents.steps / self._collected
            if opponents.after_update(before, after, get_policy()):
                self._drop_requests()
        self._committed = self._bookmark()
        return metrics

    def state(self) -> Tensors:
        # With several behaviours, the others' games have gone on to change the ratings.
        return self._committed() if len(self._runner.env.behaviours) == 1 else self._bookmark()()

    def restart(
        self, tensors: Tensors, policy: Policy, episode_starts: np.ndarray | None = None
    ) -> None:
        self._replays = False
        self.restore(tensors, policy)

    def restore(
        self, tensors: Tensors, policy: Policy, episode_starts: np.ndarray | None = None
    ) -> str | None:
        self._lanes, tensors = int(tensors[LANE_COUNT]), under(PREFIX, tensors)
        self.start(policy)
        table, groups = self._learners.agent_table, [self._learners]
        table.restore(under("roster.", tensors))
        self._packer.shape = tuple(tensors["block"].tolist())
        if self._group_tracker:
            self._group_tracker.restore(under("crews.", tensors), table)
        if self._opponents:
            self._opponents.restore(under("self_play.", tensors), policy)
            groups += self._opponents.groups.values()
        self._groups.known = dict.fromkeys(groups)
        if reason := self._restore_scene(under("scene.", tensors)):
            self._drop_requests()
            self._groups.forget(None)
            if self._stores_scene:
                self._runner.env.reset()
        self._committed = self._bookmark()
        return reason

    def _restore_scene(self, tensors: Tensors) -> str | None:
        """Put the scene back where it was. Returns the reason if that cannot be done."""
        env, is_alone = self._runner.env, len(self._runner.env.behaviours) == 1
        step: MultiAgentStep | str = "Unity cannot be put back in an earlier state"
        if self._stores_scene and tensors:
            step = env.restore(tensors, replays=self._replays and is_alone)
        if not is_alone:
            return "its behaviours were saved at different moments"
        if isinstance(step, str):
            return step
        if (entries := step.entries.get(self._name)) is None:
            return None
        if not self._groups.resume(entries):
            return NOT_REPEATED
        teams = entries["team"].tolist()
        self._has_asked = any(self._group_of(team) is self._learners for team in teams)
        return None

    def _bookmark(self) -> Callable[[], Tensors]:
        """Capture the current state, and return a function that converts it to tensors later.

        The conversion is costly, and is needed only if a checkpoint is written.
        """
        # These keys are names in checkpoints.
        now = {
            "roster": self._learners.agent_table.state(),
            LANE_COUNT.removeprefix(PREFIX): np.array(self._lanes),
            "block": np.array(self._packer.shape),
            "crews": self._group_tracker and self._group_tracker.state(),
        }
        later = {"self_play": self._opponents.bookmark()} if self._opponents else {}
        later |= {"scene": self._runner.env.bookmark()} if self._stores_scene else {}
        return lambda: to_tensors(now | {name: get() for name, get in later.items()}, PREFIX)

    def _group_of(self, team: int) -> PolicyGroup:
        return (self._opponents and self._opponents.group_of(team)) or self._learners

    def _drop_requests(self) -> None:
        """Cancel the pending requests for actions, because the scene is being reset."""
        self._groups.drop_requests()
        self._has_asked = False

    def _check_teams_and_groups(self, transitions: AgentTransitions) -> None:
        """Warn if self-play has only one team, or if POCA has no agent in a group.

        Unity reveals teams and groups only as agents play, so the check runs at `_STEPS_TO_APPEAR`.
        """
        self._has_seen_groups |= bool(transitions.before["group"].any())
        step = self._request.step
        if not step < _STEPS_TO_APPEAR <= step + len(transitions.lanes):
            return
        if self._opponents and len(self._runner.league.teams) < 2:
            log.warning(
                f"All agents of {self._name} are in one team, so self_play has no effect. "
                "Give some another Team Id."
            )
        if self._group_tracker and not self._has_seen_groups:
            log.warning(
                f"No agent of {self._name} is in a group, so POCA is only a slower PPO. "
                "Register them with a SimpleMultiAgentGroup, or use ppo."
            )
