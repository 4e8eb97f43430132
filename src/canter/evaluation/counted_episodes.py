"""Choosing which agents' episodes in a scene are scored, and cutting those that never end."""

import sys
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from canter.collect.acting_policy import ActingPolicy
from canter.collect.multiagent.agent_table import PATIENCE, AgentTransitions
from canter.collect.multiagent.policy_groups import PolicyGroup
from canter.collect.multiagent.step_packer import StepPacker
from canter.core.trees import updated
from canter.envs.multiagent.base import MultiAgentEnv, MultiAgentStep, entry_dtype
from canter.evaluation.play import PlayedSteps

_BLOCK_STEPS = 256


class CountedEpisodes:
    """Selects the episodes that count towards a score, and packs their transitions into blocks.

    One instance serves from one reset of the scene to the next. An episode is *admitted*, and so
    counts, at the agent's first observation. It is over when the agent is done, has a fault, has
    made `limit` decisions or has long sent no entry. In the last two cases it is *given up*, which
    means cut. An episode that is lost when a Unity player crashes is dropped, and a later one
    counts in its place.
    """

    def __init__(self, policy: ActingPolicy, lanes: int, limit: int, wanted: int | None) -> None:
        """`wanted` is how many episodes count, in the order in which they begin. None means all."""
        self.policy, self.group = policy, PolicyGroup(policy, lanes)
        self.finished = 0
        """How many counted episodes have ended or been given up."""
        self._table, self._packer = self.group.agent_table, StepPacker(policy.policy)
        self._entry_dtype = entry_dtype(policy.policy.behaviour)
        self._limit, self._wanted = limit, wanted or sys.maxsize
        self._open: set[int] = set()
        """The numbers of the counted episodes that are under way."""
        self._numbers_seen = 0
        """How many of the agent table's episodes have been either admitted or skipped."""
        self._ticks = self._last_news = 0
        """The ticks so far, and the latest tick that had an entry for an evaluated agent."""
        self._is_admitting = True

    @property
    def is_complete(self) -> bool:
        return self.finished >= self._wanted

    def stop_admitting(self) -> None:
        """Admit no new episodes, so that the scene can be reset when the counted ones are over."""
        self._is_admitting = False

    def is_stuck(self, scene: MultiAgentEnv) -> bool:
        """Whether admission has stopped, and every agent with an unfinished episode has left.

        Only counted episodes are considered. If none is unfinished, the answer is also true.
        """
        if self._is_admitting:
            return False
        held = scene.held_rewards()
        return all(agent in held for agent in self._open_lanes())

    def add(
        self,
        step: MultiAgentStep,
        by_group: Mapping[PolicyGroup, AgentTransitions],
        scene: MultiAgentEnv,
    ) -> Iterator[PlayedSteps]:
        """Record one tick's transitions of all policy groups, and yield any completed blocks.

        No new episode is admitted at a `step` that ends a game. Episodes that have reached the
        limit, or whose agents have long sent no entry, are cut.
        """
        self._ticks += 1
        self._packer.note_final_infos(step.final_infos)
        if (transitions := by_group.get(self.group)) is not None:
            self._last_news = self._ticks
            self._pack(transitions)
            if self._table.episode_count > self._numbers_seen and not step.ended_games:
                self._admit()
        if self._ticks > self._limit and self._numbers_seen:
            yield from self._give_up_overdue(by_group.values(), scene)
        if self._packer.is_full(_BLOCK_STEPS):
            yield from self.flush()

    def give_up_all(self, scene: MultiAgentEnv) -> Iterator[PlayedSteps]:
        """Cut every unfinished counted episode, and yield the remaining steps as blocks.

        The last block lists the lanes of those episodes in `given_up`.
        """
        return self._give_up(self._open_lanes(), scene.held_rewards())

    def flush(self) -> Iterator[PlayedSteps]:
        """Yield the block of the steps that are packed so far, if there are any."""
        if self._packer.count:
            yield PlayedSteps(self._packer.take()[1])

    def _pack(self, transitions: AgentTransitions) -> None:
        numbers = transitions.before["episode"]
        if not self._open.issuperset(numbers.tolist()):
            transitions = transitions.at(np.isin(numbers, list(self._open)))
        self._packer.add(transitions, len(self._table.records))
        ended = transitions.before["episode"][transitions.after["done"] | transitions.faulty]
        self._open.difference_update(ended.tolist())
        self.finished += len(ended)

    def _admit(self) -> None:
        """Admit episodes that have just begun, and forget those that the agent table dropped."""
        numbers = self._table.records["episode"][list(self._table.lanes.values())]
        self._open.intersection_update(numbers.tolist())
        new = range(self._numbers_seen, self._table.episode_count)
        if self._is_admitting:
            self._open.update(new[: self._wanted - self.finished - len(self._open)])
        self._numbers_seen = new.stop

    def _open_lanes(self) -> dict[int, int]:
        """By agent id, the lane of each counted episode that is under way."""
        numbers = self._table.records["episode"].tolist()
        return {k: lane for k, lane in self._table.lanes.items() if numbers[lane] in self._open}

    def _give_up_overdue(
        self, latest: Iterable[AgentTransitions], scene: MultiAgentEnv
    ) -> Iterator[PlayedSteps]:
        """Cut counted episodes that are at the limit, or whose agents have long sent no entry.

        Admission stops if any episode is cut, or if any agent in the `latest` transitions has
        reached the limit, even an agent that is not evaluated.
        """
        table, held = self._table, scene.held_rewards()
        is_at_limit = table.records["length"] >= self._limit
        is_silent = table.silent_ticks + self._ticks - self._last_news > max(self._limit, PATIENCE)
        overdue = {
            agent: lane
            for agent, lane in self._open_lanes().items()
            if is_at_limit[lane] or (is_silent[lane] and agent not in held)
        }
        yield from self._give_up(overdue, held)
        if overdue or any(
            (x.before["length"][~x.after["done"]] >= self._limit).any() for x in latest
        ):
            self.stop_admitting()

    def _give_up(
        self, lane_by_agent: Mapping[int, int], held: Mapping[int, float]
    ) -> Iterator[PlayedSteps]:
        """Cut these agents' episodes, and yield the blocks that hold their last steps.

        `held` has, by agent id, the final rewards that the scene still holds for agents that have
        left. Each such agent gets one more step, which carries that reward. The scene also
        withholds the final observation, so the step repeats the previous observation.
        """
        if not lane_by_agent:
            return
        yield from self.flush()
        records, lanes = self._table.records, np.array(list(lane_by_agent.values()))
        entries = np.zeros(len(lanes), self._entry_dtype)
        entries["seen"] = records["seen"][lanes]
        entries["reward"] = [held.get(agent, 0) for agent in lane_by_agent]
        self._packer.add(AgentTransitions(lanes, records[lanes], entries), len(records))
        has_step = np.zeros(len(records), bool)
        has_step[lanes] = [agent in held for agent in lane_by_agent]
        has_step &= ~records["faulty"]
        steps = self._packer.take()[1]
        self._open.difference_update(records["episode"][lanes].tolist())
        self.finished += len(lanes)
        yield PlayedSteps(updated(steps, decided=steps.decided & has_step), lanes)
