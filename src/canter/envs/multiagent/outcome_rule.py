"""Deciding who has won in a Unity scene, which never says where one game ends."""

from collections.abc import Collection, Iterable

import numpy as np

from canter.envs.multiagent.base import TeamResult


class OutcomeRule:
    """ML-Agents' rule for wins and losses: the sign of an agent's last reward decides.

    An agent produces a result when its episode ends and no agent of its POCA group is still
    playing. An episode that a time limit or a NaN ends is a draw, which changes no rating.
    """

    def __init__(self) -> None:
        self._playing: dict[int, tuple[int, int]] = {}
        """The copy and the group of each agent that is playing in a group, by agent id."""

    def results(
        self, step: Iterable[np.ndarray], restarted: Collection[int]
    ) -> tuple[TeamResult, ...]:
        """Update which agents are playing, and return the results that this step decides.

        `step` holds one array of entries for each behaviour. `restarted` lists the copies that were
        reset, whose agents are forgotten.
        """
        if restarted:
            self._playing = {k: x for k, x in self._playing.items() if x[0] not in restarted}
        entries = [
            (each[each["done"]], each[~each["done"] & (each["group"] != 0)]) for each in step
        ]
        ends = [end for done, _ in entries for end in done]
        for end in ends:
            self._playing.pop(int(end["agent"]), None)
        going_on = {group for _, group in self._playing.values()} if ends else set()
        for _, asking in entries:
            agents, *places = (asking[name].tolist() for name in ("agent", "copy", "group"))
            self._playing.update(zip(agents, zip(*places, strict=True), strict=True))
        return tuple(_result(end) for end in ends if end["group"] not in going_on)


def _result(end: np.void) -> TeamResult:
    is_decided = not (end["interrupted"] or end["faulty"])
    sign = np.sign(end["reward"] + end["group_reward"]) if is_decided else 0
    return TeamResult(int(end["team"]), float(sign + 1) / 2, is_rated=is_decided)
