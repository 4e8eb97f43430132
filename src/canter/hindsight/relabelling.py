"""Relabelling replayed windows with new goals, and with those goals' rewards and terminations."""

from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.behaviour import Behaviour
from canter.core.devices import weighted_mean
from canter.core.goals import GoalBatch, GoalRewards, Goals
from canter.core.hyperparameters import is_nonzero, traced
from canter.core.records import Metrics, Observation, Rows, Steps, Window
from canter.core.tensors import static, stored
from canter.core.trees import Tree, merge_leading, select, take, updated
from canter.experience.store import Store, WindowStarts
from canter.experience.tape import Tape
from canter.hindsight.dynamics import Dynamics
from canter.hindsight.endings import Endings, info_in
from canter.hindsight.imagination import imagined_goals
from canter.hindsight.settings import HindsightSettings
from canter.hindsight.strategies import goal_positions, uniform_between
from canter.maths.moments import Normalizer
from canter.networks.layers import Initialiser
from canter.networks.policy import Policy

_LEAST_CHANCE = 0.05
"""The sampling weight of a step after which the achieved goal never moves.

A step after which the achieved goal moves by the mean distance, or more, has a weight of 1.
"""


class GoalLabels(NamedTuple):
    """The goals of some replayed windows. In a window, the rows of one episode share a goal."""

    goals: Observation
    """`[row, window, ...]`: the desired goal of each row."""
    is_new: jax.Array
    """`bool[row, window]`: whether the goal replaces the one that was played."""
    is_trained: jax.Array
    """`bool[trained, window]`: whether the step counts in the loss.

    It is false for a step that comes after the row whose achieved goal became its new goal.
    """


class Hindsight(eqx.Module):
    """Relabels replayed windows with goals that were achieved (Andrychowicz et al. 2017).

    `draw` picks the windows and `label` their goals. Once the environment has computed the rewards
    of those goals, `relabelled` rewrites each window.
    """

    endings: Endings = stored("endings")
    model: Dynamics | None = stored("model")
    settings: HindsightSettings = traced()
    behaviour: Behaviour = static()

    def __init__(
        self,
        settings: HindsightSettings,
        behaviour: Behaviour,
        rng: Initialiser,
        normalizer: Normalizer,
    ) -> None:
        self.endings = Endings()
        has_model = settings.strategy == "model"
        self.model = Dynamics(settings.model, behaviour, rng, normalizer) if has_model else None
        self.settings = settings
        self.behaviour = behaviour

    @property
    def goals(self) -> Goals:
        """Where the achieved and the desired goal are in the observation."""
        return Goals.of(self.behaviour.observation)

    def including(self, steps: Steps) -> tuple[Self, Metrics]:
        """Return a copy with its termination counts and model statistics updated, and metrics.

        `steps` are newly collected, and must come from `Endings.annotated`.
        """
        model, metrics = self.model.including(steps) if self.model else (None, {})
        if self.behaviour.action_repeat == 1:
            slack = 1e-4 * jnp.abs(steps.reward).max()
            agrees = jnp.isclose(steps.extras["goal.reward"], steps.reward, rtol=1e-3, atol=slack)
            metrics["hindsight/mismatched_share"] = weighted_mean(1.0 - agrees, steps.kept)
        return updated(self, endings=self.endings.including(steps), model=model), metrics

    def draw(self, store: Store, count: int, length: int, key: jax.Array) -> WindowStarts:
        """Sample `count` windows, preferring steps after which the achieved goal still moves.

        Until a robot has learned to reach an object, nearly all steps move nothing, and their new
        goals teach the robot only to keep away (Zhao and Tresp 2018).
        """
        assert store.episodes
        if self.settings.candidates == 1:
            return store.draw(key, count, length)
        (draw_key, pick_key), tape = jax.random.split(key), store.tape
        starts = store.draw(draw_key, self.settings.candidates * count, length)
        _, ends = store.episodes.extent(tape.ring, starts.positions, starts.lanes)
        here, there = (self._achieved_at(tape, x, starts.lanes) for x in (starts.positions, ends))
        gaps = [jnp.abs(here[k].astype(float) - there[k]).reshape(len(ends), -1) for k in here]
        moves = jnp.concatenate(gaps, axis=1).sum(1).reshape(count, -1)
        sums = jnp.cumsum(jnp.clip(moves / (moves.mean() + 1e-20), _LEAST_CHANCE, 1), axis=1)
        picks = (sums[:, :-1] < jax.random.uniform(pick_key, (count, 1)) * sums[:, -1:]).sum(1)
        return take(starts, jnp.arange(count) * self.settings.candidates + picks)

    def label(
        self,
        store: Store,
        starts: WindowStarts,
        lengths: tuple[int, int],
        policy: Policy,
        updates: jax.Array,
        key: jax.Array,
    ) -> tuple[GoalLabels, GoalBatch]:
        """Choose goals for the windows at `starts`. Also return the inputs of `compute_reward`.

        `lengths` holds the number of steps in a window that are trained on, and its total number of
        steps. `updates` is the learner's count of gradient steps, with which the `cut` strategy's
        lookahead grows.
        """
        trained, length = lengths
        window = updated(store.tape, frames=1).window(starts.positions, starts.lanes, length)
        rows, times = window.rows, jnp.arange(length + 1)[:, None]
        coin_key, goal_key = jax.random.split(key)
        positions = starts.positions + times[:trained]
        # A goal is drawn for every trained row. All rows of one episode in a window then use the
        # goal of the first of those rows.
        goals, until = self._draw(store, positions, starts.lanes, policy, updates, goal_key)
        is_new = jax.random.bernoulli(coin_key, self.settings.share, positions.shape)
        goals, until, is_new = _spread((goals, until, is_new), rows.first)
        goals = select(is_new, goals, self.goals.desired_in(rows.policy_input.observation))
        labels = GoalLabels(goals, is_new, (positions < until[:trained]) | ~is_new[:trained])
        after = take((rows.policy_input.observation, goals, rows.extras, is_new), slice(1, None))
        achieved, info = self.goals.achieved_in(after[0]), info_in(after[2])
        return labels, GoalBatch(achieved, after[1], info, window.valid & after[3])

    def relabelled(self, window: Window, labels: GoalLabels, goal_rewards: GoalRewards) -> Window:
        """Return `window` with the goals in `labels`, and those goals' rewards and terminations."""
        rows, is_new = self.with_goals(window.rows, labels), labels.is_new[1:]
        extras, reward, terminal = take((rows.extras, rows.reward, rows.terminal), slice(1, None))
        if self.behaviour.action_repeat > 1:
            # The stored reward is summed over the repeats of an action, and no such sum is known
            # for a new goal. So that both are comparable, the original goal also gets the reward of
            # a single step.
            reward = extras["goal.reward"]
        new = goal_rewards.reward, self.endings.terminal(terminal, extras, goal_rewards)
        reward, terminal = select(is_new, new, (reward, terminal))
        rows = updated(
            rows, reward=rows.reward.at[1:].set(reward), terminal=rows.terminal.at[1:].set(terminal)
        )
        imitation = None
        if self.model and is_nonzero(self.model.settings.imitation):
            imitation = self.model.settings.imitation * labels.is_new[: len(window.weights)]
        return Window(rows, window.valid, window.weights * labels.is_trained, imitation)

    def with_goals(self, rows: Rows, labels: GoalLabels) -> Rows:
        """Return `rows` with the desired goals from `labels`, wherever `labels.is_new` is true.

        If `labels` has only one row, that row applies to all `rows`.
        """
        seen = dict(rows.policy_input.observation)
        for name, goal in labels.goals.items():
            goal = goal[:, :, None] if self.behaviour.frame_stack > 1 else goal
            seen[name] = select(labels.is_new, goal, seen[name])
        return updated(rows, policy_input=updated(rows.policy_input, observation=seen))

    def _draw(
        self,
        store: Store,
        positions: jax.Array,
        lanes: jax.Array,
        policy: Policy,
        updates: jax.Array,
        key: jax.Array,
    ) -> tuple[Observation, jax.Array]:
        """Return a new goal for each step at `positions[trained, window]`, and a limit for each.

        The limit is a tape position. Only the steps that start before it are trained on that goal.
        """
        assert store.episodes
        strategy, ring = self.settings.strategy, store.tape.ring
        start, end = store.episodes.extent(ring, positions, lanes)
        if strategy == "random":
            found, lanes = (x.reshape(positions.shape) for x in ring.draw(key, positions.size))
            return self._achieved_at(store.tape, found + 1, lanes), end
        if self.model:
            branch_key, model_key = jax.random.split(key)
            found = uniform_between(positions + 1, jnp.minimum(end, positions[-1] + 1), branch_key)
            rows, _ = store.tape.read(found.ravel(), jnp.tile(lanes, len(found)), 1)
            goals = imagined_goals(self.model, policy, merge_leading(rows), model_key)
            return {k: x.reshape(*found.shape, *x.shape[1:]) for k, x in goals.items()}, found
        lookahead = updates / self.settings.cut_updates
        found = goal_positions(strategy, positions, (start, end), lookahead, key)
        return self._achieved_at(store.tape, found, lanes), end if strategy == "episode" else found

    def _achieved_at(self, tape: Tape, positions: jax.Array, lanes: jax.Array) -> Observation:
        achieved = self.goals.achieved_in(tape.rows.policy_input.observation)
        return take(achieved, (tape.ring.locate(positions, lanes)[0], lanes))


def _spread(drawn: Tree, first: jax.Array) -> Tree:
    """Expand `drawn[trained, window]` to all rows of the windows, with one value per episode.

    Each row gets the value of the earliest row of its episode in that window.
    """
    trained, count = jax.tree.leaves(drawn)[0].shape[:2]
    if trained == 1:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (len(first), *x.shape[1:])), drawn)
    owners = jax.lax.cummax(jnp.where(first, jnp.arange(len(first))[:, None], 0))
    return take(drawn, (jnp.minimum(owners, trained - 1), jnp.arange(count)))
