"""One behaviour's way from fresh steps to new weights: append, cut windows, add rewards, update."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError
from canter.core.records import Metrics, Rows, Steps, Window
from canter.core.seeds import Purpose, generator
from canter.core.tensors import static, stored
from canter.core.trees import all_finite, as_key, take, updated
from canter.experience.settings import ReplaySettings
from canter.experience.store import Places, Store
from canter.experience.tape import Tape, rows_of
from canter.learners.base import Learner, Problem
from canter.learners.kinds import LEARNERS, check_actions
from canter.learners.repetition import repeat
from canter.maths.schedules import anneal
from canter.networks.policy import Policy
from canter.rewards.streams import RewardStreams
from canter.training.settings import Settings


class Orders(NamedTuple):
    """What the loop tells the compiled program, as arrays, so that none of it recompiles."""

    progress: jax.Array
    updates: jax.Array
    """How many batches to draw from the replay, if there is one."""
    key: jax.Array
    """Raw, `uint32[2]`."""


def problem_of(settings: Settings, behaviour: Behaviour) -> Problem:
    return Problem(behaviour, settings.network, settings.env.count, len(settings.rewards.names))


class Pipeline(eqx.Module):
    learner: Learner = stored("learner")
    rewards: RewardStreams = stored("rewards")
    replay: ReplaySettings | None = static()
    batch: int = static()

    @classmethod
    def create(cls, settings: Settings, behaviour: Behaviour, *, blank: bool = False) -> Self:
        """With fresh weights, or if `blank` with shapes alone, to load a checkpoint into."""
        check_actions(settings.learner.kind, behaviour)
        kind = LEARNERS[settings.learner.kind]
        rng = None if blank else generator(settings.seed, Purpose.WEIGHTS)
        policy = Policy(behaviour, settings.network, rng, kind.head)
        learner = kind.create(settings.learner, problem_of(settings, behaviour), policy, rng)
        rewards = RewardStreams(settings.rewards, settings.env.count)
        return cls(learner, rewards, settings.replay, settings.learner.batch)

    @property
    def policy(self) -> Policy:
        return self.learner.policy

    @property
    def row_layout(self) -> Rows:
        policy = self.policy
        return Rows.layout(
            policy.behaviour, policy.memory.recurrent, self.learner.critic_memory_size
        )

    def empty_store(self, lanes: int) -> Store:
        frames, replay = self.policy.behaviour.frame_stack, self.replay
        capacity = -(-replay.size // lanes) if replay else frames
        tape = Tape.empty(self.row_layout, capacity, lanes, frames)
        return Store.empty(tape, prioritised=bool(replay and replay.priority != "none"))

    def absorb(self, store: Store, steps: Steps, orders: Orders) -> tuple[Self, Store, Metrics]:
        """Learn from `steps`.

        The metrics include `finite`, which is false once the state holds a NaN or an infinity.
        """
        pipeline = updated(self, rewards=self.rewards.including(steps))
        rows, present = rows_of(steps, self.learner.critic_memory_size)
        learn = pipeline._from_replay if self.replay else pipeline._from_rollout
        learner, store, metrics = learn(store, rows, present, orders)
        # Only now may the normaliser move: an update must see the inputs that acting saw.
        preprocessor = learner.policy.preprocessor.including(steps.before.observation, steps.kept)
        learner = updated(learner, policy=updated(learner.policy, preprocessor=preprocessor))
        pipeline = updated(pipeline, learner=learner)
        return pipeline, store, metrics | {"finite": all_finite(pipeline)}

    def _from_rollout(
        self, store: Store, rows: Rows, present: jax.Array, orders: Orders
    ) -> tuple[Learner, Store, Metrics]:
        kept = store.tape.ring.capacity
        tape = store.tape.resized(kept + len(present)).append(rows, present)
        tape = self._with_critic_memory(tape, present)
        batch = self.rewards(tape.newest(present.sum(0), len(present)))
        learner, metrics, _ = self.learner.update(batch, orders.progress, as_key(orders.key))
        return learner, updated(store, tape=tape.resized(kept)), metrics

    def _from_replay(
        self, store: Store, rows: Rows, present: jax.Array, orders: Orders
    ) -> tuple[Learner, Store, Metrics]:
        replay = self.replay
        assert replay
        store = store.append(rows, present)
        store = updated(store, tape=self._with_critic_memory(store.tape, present))
        length = min(self.policy.settings.window[1], self.batch)

        # The tape stays out of the loop's state, where XLA might copy it.
        def step(state: Any, index: jax.Array) -> tuple[Any, Metrics]:
            learner, source = state[0], updated(store, priorities=state[1])
            draw_key, update_key = jax.random.split(jax.random.fold_in(as_key(orders.key), index))
            places = source.draw(draw_key, self.batch // length, length)
            window = self._window(learner, source.tape, places, length, orders.progress)
            learner, metrics, errors = learner.update(
                self.rewards(window), orders.progress, update_key
            )
            if source.priorities is not None:
                if errors is None:
                    problem = "this learner gives no TD errors to draw by. Use none."
                    raise SettingError("replay.priority", problem)
                errors, valid = errors.reshape(length, -1), window.valid[:length]
                source = source.with_errors(places, errors, valid, replay.priority_exponent)
            return (learner, source.priorities), metrics

        state, metrics = repeat(step, (self.learner, store.priorities), orders.updates)
        return state[0], updated(store, priorities=state[1]), metrics

    def _window(
        self, learner: Learner, tape: Tape, places: Places, length: int, progress: jax.Array
    ) -> Window:
        """`length` transitions to train on, with their future, burn-in and importance weights."""
        assert self.replay
        window = tape.window(places.positions, places.lanes, length + self.replay.n_step - 1)
        rows, weights = window.rows, window.weights[:length]
        if burn_in := self.policy.settings.window[0]:
            lead, exists = tape.read(places.positions - burn_in, places.lanes, burn_in)
            rows = learner.burned_in(lead, exists[0], rows)
        if places.chance is not None:
            # Every loss is a weighted mean, so the weights need no scale.
            exponent = anneal(self.replay.importance, 1.0, "linear", progress)
            weights *= jnp.where(places.chance > 0, places.chance**-exponent, 0)
        return Window(rows, window.valid, weights)

    def _with_critic_memory(self, tape: Tape, present: jax.Array) -> Tape:
        """Critics do not act, so what they remember is worked out here, for the new rows."""
        if not self.learner.critic_memory_size:
            return tape

        def see(memory: jax.Array, row: Rows) -> tuple[jax.Array, jax.Array]:
            memory = self.learner.critic_memory_after(self.policy.read(take(row, None)), memory)
            return memory, memory

        added = present.sum(0)
        rows = tape.newest(added, len(present) - 1).rows
        return tape.with_critic_memory(added, jax.lax.scan(see, rows.critic_memory[0], rows)[1])
