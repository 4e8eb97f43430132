"""Keeping every step of an evaluation's episodes, as demonstrations."""

from collections import defaultdict
from collections.abc import Callable

import jax
import numpy as np

from canter.collect.episodes import StepOutcomes
from canter.core.behaviour import Behaviour
from canter.core.recording import Recording
from canter.core.records import INFO, Rows, Steps
from canter.core.trees import PyTree, take, updated
from canter.evaluation.play import PlayedSteps


class EpisodeRecorder:
    """An observer of `play_episodes` that passes each episode to `write`, in the results' order.

    An episode without a single step, such as one that faults at once, is left out.
    """

    def __init__(
        self, behaviour: Behaviour, label: str, write: Callable[[Recording], None]
    ) -> None:
        """`behaviour` describes the observations and actions in the steps."""
        self._behaviour, self._label, self._write = behaviour, label, write
        self._pieces: dict[int, list[Steps]] = defaultdict(list)
        """By lane, the `[time]` steps of its unfinished episode."""
        self._finished: list[tuple[int, list[Steps]]] = []

    def on_steps(self, played: PlayedSteps) -> None:
        steps, outcomes = played.steps, StepOutcomes.of(played.steps)
        # These are not recorded, and only the blocks in which an episode ends may have them.
        steps = updated(steps, own_reward=None, ended_by=None, final_info={})
        kept, ends = np.asarray(steps.kept), outcomes.ends
        numbers = np.cumsum(outcomes.first, axis=0)  # 0 is the episode that a lane was already in.
        for lane in np.flatnonzero((outcomes.decided | outcomes.first).any(0)).tolist():
            for number in range(numbers[-1, lane] + 1):
                if number:
                    self._pieces.pop(lane, None)
                is_own = numbers[:, lane] == number
                if len(times := np.flatnonzero(is_own & kept[:, lane])):
                    self._pieces[lane].append(take(steps, (times, lane)))
                if ends[is_own, lane].any():
                    self._finish(lane)
        for lane in played.given_up.tolist():
            self._finish(lane)

    def on_batch_end(self) -> None:
        for _, pieces in sorted(self._finished, key=lambda episode: episode[0]):
            self._write(self._as_recording(jax.tree.map(lambda *x: np.concatenate(x), *pieces)))
        self._pieces.clear()
        self._finished.clear()

    def _finish(self, lane: int) -> None:
        if pieces := self._pieces.pop(lane, None):
            self._finished.append((lane, pieces))

    def _as_recording(self, steps: Steps) -> Recording:
        """Convert one episode's `[time]` steps to a `Recording`, with one row for each observation.

        The first row holds the initial observation, with a zero action and reward.
        """
        inputs = jax.tree.map(lambda x, y: np.concatenate([x[:1], y]), steps.before, steps.after)
        led = jax.tree.map(
            lambda x: np.insert(x, 0, 0, axis=0), updated(steps, before=None, after=None)
        )
        extras = dict(led.extras)
        if steps.last[-1] and steps.success[-1] >= 0:
            extras.setdefault(INFO + "is_success", led.last & (led.success > 0))
        flags = led.first, led.last, led.terminal
        rows = Rows(inputs, led.action, led.reward, *flags, inputs.memory, extras)
        return episode_recording(self._behaviour, self._label, rows)


def episode_recording(behaviour: Behaviour, label: str, rows: PyTree) -> Recording:
    """Convert the `Rows` of one episode, as `[row]` NumPy arrays, to the environment's form."""
    leaves, seen = behaviour.observation.leaves, rows.policy_input
    return Recording(
        label,
        behaviour.observation.with_image_size(None),
        behaviour.env_action,
        {name: leaves[name].as_given(x) for name, x in seen.observation.items()},
        behaviour.codec.decode(rows.action.continuous, rows.action.discrete),
        rows.reward,
        first=np.arange(len(rows.reward)) == 0,
        terminal=rows.terminal,
        mask=seen.mask if behaviour.masked else None,
        info={name.removeprefix(INFO): column for name, column in rows.extras.items()},
        action_repeat=behaviour.action_repeat,
        dropped=behaviour.dropped,
    )
