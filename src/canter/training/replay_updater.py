"""A block of updates from a replay: draw, cut windows, relabel, add rewards, update."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import device_count, per_device
from canter.core.errors import SettingError
from canter.core.goals import GoalBatch, GoalRewards
from canter.core.hyperparameters import traced
from canter.core.records import Metrics, Window
from canter.core.repetition import repeat
from canter.core.tensors import static
from canter.core.trees import as_key, take, updated
from canter.experience.demonstrations import Demonstrations
from canter.experience.settings import ReplaySettings
from canter.experience.store import Store, WindowStarts
from canter.experience.tape import Tape
from canter.hindsight.relabelling import Hindsight, Labels
from canter.learners.base import Learner
from canter.maths.schedules import anneal
from canter.rewards.streams import RewardStreams


class UpdateArgs(NamedTuple):
    """What the loop tells the compiled program, as arrays, so that none of it recompiles."""

    progress: jax.Array
    updates: jax.Array
    """How many batches to draw from the replay, if there is one."""
    key: jax.Array
    """Raw, `uint32[2]`."""
    demonstrations: Mapping[str, Demonstrations] = {}
    """By the dotted key of the section that reads them."""
    hyperparameters: jax.Array | None = None
    """The vector from `split_hyperparameters`, or None if the pipeline still holds the values."""

    def key_for(self, use: int) -> jax.Array:
        """For a part beside the learner, which takes `key` as it is."""
        return jax.random.fold_in(as_key(~self.key), use)


class HindsightPlan(NamedTuple):
    """All windows of a block, drawn ahead so that the environment is asked about them at once.

    The windows' axis runs through one update's after another.
    """

    places: WindowStarts
    labels: Labels
    goal_rewards: GoalRewards | None = None


class ReplayUpdater(eqx.Module):
    replay: ReplaySettings = traced()
    batch: int = static()
    updates_per_step: float = static()
    burn_in: int = static()
    sequence: int = static()

    @property
    def trained(self) -> int:
        """The steps of each window that are trained on."""
        return min(self.sequence, self.batch)

    @property
    def length(self) -> int:
        """Those, and their future."""
        return self.trained + self.replay.n_step - 1

    @property
    def windows(self) -> int:
        """In each update, on each device."""
        return per_device(self.batch // self.trained)

    def most_updates(self, decisions: int) -> int:
        """For so many on each device."""
        return math.ceil(decisions * device_count() * self.updates_per_step)

    def plan(
        self, learner: Learner, hindsight: Hindsight, store: Store, updates: int, key: jax.Array
    ) -> tuple[HindsightPlan, GoalBatch]:
        draw_key, goal_key = jax.random.split(key)
        places = hindsight.draw(store, updates * self.windows, self.trained, draw_key)
        lengths = self.trained, self.length
        labels, goal_batch = hindsight.label(
            store, places, lengths, learner.policy, learner.updates, goal_key
        )
        return HindsightPlan(places, labels), goal_batch

    def learn(
        self,
        learner: Learner,
        rewards: RewardStreams,
        store: Store,
        args: UpdateArgs,
        planned: tuple[Hindsight, HindsightPlan] | None = None,
    ) -> tuple[Learner, Store, Metrics]:
        # The tape stays out of the loop's state, where XLA might copy it.
        def step(state: Any, index: jax.Array) -> tuple[Any, Metrics]:
            learner, source = state[0], updated(store, priorities=state[1])
            draw_key, update_key = jax.random.split(jax.random.fold_in(as_key(args.key), index))
            own = planned and (planned[0], self._share(planned[1], index))
            places = own[1].places if own else source.draw(draw_key, self.windows, self.trained)
            window = self._window(learner, source.tape, places, own)
            if places.chance is not None:
                # Every loss is a weighted mean, so the weights need no scale.
                exponents = self.replay.importance, self.replay.final_importance
                exponent = anneal(*exponents, "linear", args.progress)
                importance = jnp.where(places.chance > 0, places.chance**-exponent, 0)
                window = updated(window, weights=window.weights * importance)
            learner, metrics, errors = learner.update(rewards(window), args.progress, update_key)
            return (learner, self._prioritised(source, places, window, errors).priorities), metrics

        state, metrics = repeat(step, (learner, store.priorities), args.updates)
        return state[0], updated(store, priorities=state[1]), metrics

    def _share(self, plan: HindsightPlan, index: jax.Array) -> HindsightPlan:
        def cut(tree: Any, axis: int) -> Any:
            size, slice_of = self.windows, jax.lax.dynamic_slice_in_dim
            return jax.tree.map(lambda x: slice_of(x, index * size, size, axis), tree)

        return HindsightPlan(cut(plan.places, 0), *cut((plan.labels, plan.goal_rewards), 1))

    def _window(
        self,
        learner: Learner,
        tape: Tape,
        places: WindowStarts,
        planned: tuple[Hindsight, HindsightPlan] | None,
    ) -> Window:
        window = tape.window(places.positions, places.lanes, self.length)
        window = updated(window, weights=window.weights[: self.trained])
        if planned:
            hindsight, (_, labels, goal_rewards) = planned
            assert goal_rewards
            window = hindsight.relabelled(window, labels, goal_rewards)
        if not self.burn_in:
            return window
        lead, exists = tape.read(places.positions - self.burn_in, places.lanes, self.burn_in)
        if planned:
            lead = hindsight.with_goals(lead, take(labels, slice(1)))
        return updated(window, rows=learner.burned_in(lead, exists[0], window.rows))

    def _prioritised(
        self, store: Store, places: WindowStarts, window: Window, errors: jax.Array | None
    ) -> Store:
        if store.priorities is None:
            return store
        if errors is None:
            problem = "this learner gives no TD errors to draw by. Use none."
            raise SettingError("replay.priority", problem)
        errors, valid = errors.reshape(self.trained, -1), window.valid[: self.trained]
        return store.with_errors(places, errors, valid, self.replay.priority_exponent)
