"""A replay learner's updates in one iteration: draw windows, relabel, add rewards, update."""

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import device_count, per_device, weighted_mean
from canter.core.errors import SettingError
from canter.core.goals import GoalBatch, GoalRewards
from canter.core.hyperparameters import traced
from canter.core.records import Anchor, Metrics, Window
from canter.core.repetition import repeat
from canter.core.tensors import static
from canter.core.trees import PyTree, Tree, as_key, take, updated
from canter.experience.demonstrations import Demonstrations
from canter.experience.settings import ReplaySettings
from canter.experience.store import Store, WindowStarts
from canter.experience.tape import Tape
from canter.hindsight.relabelling import GoalLabels, Hindsight
from canter.learners.base import Learner
from canter.learners.cloning import demo_windows
from canter.maths.schedules import anneal
from canter.networks.policy import Policy
from canter.networks.shifts import with_shifted_images
from canter.rewards.streams import RewardStreams

_ANCHOR_BOOST, _BOOST_HALF_LIFE = 200, 1500
"""The anchor's weight starts this much higher, and the excess halves in this many gradient steps.

That holds the policy still until the new critics are worth following.
"""


class KeyUse(IntEnum):
    """What a random key is derived for. Other numbers would change every seed's results."""

    MODEL = 0
    STATISTICS = 0  # Only offline learners draw this, and they have no model.
    PLAN = 1
    REWARDS = 2
    CLONING = 3
    SHIFTS = 4
    DEMONSTRATIONS = 5


class UpdateArgs(NamedTuple):
    """The inputs of one iteration's compiled update. All are arrays, so no value recompiles."""

    progress: jax.Array
    """The share of the run's steps that is done, from 0 to 1."""
    updates: jax.Array
    """The number of batches to draw from the replay, if there is one."""
    key: jax.Array
    """The iteration's raw random key, `uint32[2]`."""
    demonstrations: Mapping[str, Demonstrations] = {}
    """Demonstrations by the dotted key of the section that reads them, such as `rewards.gail`."""
    hyperparameters: jax.Array | None = None
    """The vector from `split_hyperparameters`, or None if the pipeline still holds the values."""

    def key_for(self, use: KeyUse) -> jax.Array:
        """Derive a random key for `use`. The learner uses `key` itself."""
        return jax.random.fold_in(as_key(~self.key), use.value)


class HindsightPlan(NamedTuple):
    """The windows and goals of all of an iteration's updates, drawn before the first update.

    The environment can then compute all their rewards in one call. The window axis holds the first
    update's windows, then the second's, and so on.
    """

    starts: WindowStarts
    labels: GoalLabels
    goal_rewards: GoalRewards | None = None


class ReplayUpdater(eqx.Module):
    """Runs a replay learner's updates in a compiled loop. It holds settings and no arrays."""

    replay: ReplaySettings = traced()
    batch: int = static()
    updates_per_step: float = static()
    burn_in: int = static()
    sequence: int = static()

    @property
    def trained(self) -> int:
        """The number of steps in each window that are trained on."""
        return min(self.sequence, self.batch)

    @property
    def length(self) -> int:
        """The steps in a window: the trained ones, plus `n_step - 1` more for their targets."""
        return self.trained + self.replay.n_step - 1

    @property
    def windows(self) -> int:
        """The number of windows that one update draws from one device's replay."""
        return max(per_device(self.batch // self.trained) - self.demo_windows, 1)

    @property
    def demo_windows(self) -> int:
        """The number of further windows that it draws from the demonstrations."""
        share = self.replay.demos and self.replay.demo_share
        return max(round(share * per_device(self.batch // self.trained)), 1) if share else 0

    def most_updates(self, decisions: int) -> int:
        """Return the most updates that can fall due when each device has collected `decisions`."""
        return math.ceil(decisions * device_count() * self.updates_per_step)

    def plan(
        self, learner: Learner, hindsight: Hindsight, store: Store, updates: int, key: jax.Array
    ) -> tuple[HindsightPlan, GoalBatch]:
        """Draw the windows and goals of `updates` updates, with the inputs of `compute_reward`."""
        draw_key, goal_key = jax.random.split(key)
        starts = hindsight.draw(store, updates * self.windows, self.trained, draw_key)
        lengths = self.trained, self.length
        labels, goal_batch = hindsight.label(
            store, starts, lengths, learner.policy, learner.updates, goal_key
        )
        return HindsightPlan(starts, labels), goal_batch

    def learn(
        self,
        learner: Learner,
        rewards: RewardStreams,
        store: Store,
        args: UpdateArgs,
        planned: tuple[Hindsight, HindsightPlan] | None = None,
        anchor: Policy | None = None,
    ) -> tuple[Learner, Store, Metrics]:
        """Run `args.updates` updates. Return the learner, the store and the mean metrics.

        The returned store has updated priorities. With hindsight, the windows and goals come from
        the `HindsightPlan` in `planned`, and are not drawn here. `anchor` is the policy that
        `replay.anchor` keeps the actions near.
        """

        # The tape stays out of the loop's state, where XLA might copy it.
        def step(state: PyTree, index: jax.Array) -> tuple[PyTree, Metrics]:
            learner, source = state[0], updated(store, priorities=state[1])
            draw_key, update_key = jax.random.split(jax.random.fold_in(as_key(args.key), index))
            own = planned and (planned[0], self._share(planned[1], index))
            starts = own[1].starts if own else source.draw(draw_key, self.windows, self.trained)
            window = self._window(learner, source.tape, starts, own)
            if starts.chance is not None:
                # Every loss is a weighted mean, so the weights need no scale.
                exponents = self.replay.importance, self.replay.final_importance
                exponent = anneal(*exponents, "linear", args.progress)
                importance = jnp.where(starts.chance > 0, starts.chance**-exponent, 0)
                window = updated(window, weights=window.weights * importance)
            mixed = self._with_demonstrations(learner, window, args, index)
            batch = rewards(mixed)  # Learned rewards were trained on images without shifts.
            if anchor:
                anchored = self._anchor(anchor, mixed, learner.updates, args.progress)
                batch = updated(batch, anchor=anchored)
            if most := self.replay.shift:
                key = jax.random.fold_in(args.key_for(KeyUse.SHIFTS), index)
                batch = updated(
                    batch, rows=with_shifted_images(batch.rows, learner.policy, most, key)
                )
            learner, metrics, errors = learner.update(batch, args.progress, update_key)
            return (learner, self._prioritised(source, starts, window, errors).priorities), metrics

        state, metrics = repeat(step, (learner, store.priorities), args.updates)
        return state[0], updated(store, priorities=state[1]), metrics

    def _with_demonstrations(
        self, learner: Learner, window: Window, args: UpdateArgs, index: jax.Array
    ) -> Window:
        """Return the replayed windows of update number `index`, followed by demonstrated ones."""
        if not self.demo_windows:
            return window
        demos, key = args.demonstrations["replay"], args.key_for(KeyUse.DEMONSTRATIONS)
        starts, _ = demos.tape.ring.draw(jax.random.fold_in(key, index), self.demo_windows)
        shown = demo_windows(learner, demos, starts, self.length)
        # Importance weights have any scale, and must not change the share.
        usual = weighted_mean(window.weights, window.weights > 0)
        weights = shown.weights[: self.trained] * jnp.where(usual > 0, usual, 1)
        # Demonstrations keep their own goals, and no loss reads hindsight's columns.
        imitation = None if window.imitation is None else jnp.zeros_like(weights)
        shown = updated(shown, weights=weights, imitation=imitation)
        both = (updated(x, rows=updated(x.rows, extras={})) for x in (window, shown))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *both)

    def _anchor(
        self, policy: Policy, window: Window, updates: jax.Array, progress: jax.Array
    ) -> Anchor:
        """Return what `policy` would do in the window, and the weight at this point of the run."""
        rows = take(window.rows, slice(self.trained))
        boost = 1 + _ANCHOR_BOOST * 0.5 ** (updates / _BOOST_HALF_LIFE)
        weight = self.replay.anchor * boost * (1 - progress)
        return Anchor(policy.actor.over(policy.read(rows), rows).mode(), weight)

    def _share(self, plan: HindsightPlan, index: jax.Array) -> HindsightPlan:
        """Return the part of `plan` that belongs to the update with this `index`."""

        def cut(tree: Tree, axis: int) -> Tree:
            size, slice_of = self.windows, jax.lax.dynamic_slice_in_dim
            return jax.tree.map(lambda x: slice_of(x, index * size, size, axis), tree)

        return HindsightPlan(cut(plan.starts, 0), *cut((plan.labels, plan.goal_rewards), 1))

    def _window(
        self,
        learner: Learner,
        tape: Tape,
        starts: WindowStarts,
        planned: tuple[Hindsight, HindsightPlan] | None,
    ) -> Window:
        window = tape.window(starts.positions, starts.lanes, self.length)
        window = updated(window, weights=window.weights[: self.trained])
        if planned:
            hindsight, (_, labels, goal_rewards) = planned
            assert goal_rewards
            window = hindsight.relabelled(window, labels, goal_rewards)
        if not self.burn_in:
            return window
        lead, exists = tape.read(starts.positions - self.burn_in, starts.lanes, self.burn_in)
        if planned:
            lead = hindsight.with_goals(lead, take(labels, slice(1)))
        return updated(window, rows=learner.burned_in(lead, exists[0], window.rows))

    def _prioritised(
        self, store: Store, starts: WindowStarts, window: Window, errors: jax.Array | None
    ) -> Store:
        if store.priorities is None:
            return store
        if errors is None:
            problem = "this learner gives no TD errors to draw by. Use none."
            raise SettingError("replay.priority", problem)
        valid = window.valid[: self.trained]
        errors = errors.reshape(self.trained, -1)[:, : valid.shape[1]]  # The rest are of `demos`.
        return store.with_errors(starts, errors, valid, self.replay.priority_exponent)
