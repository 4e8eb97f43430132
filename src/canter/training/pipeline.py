"""One behaviour's way from fresh steps to new weights."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.behaviour import Behaviour
from canter.core.goals import Judge, Questions
from canter.core.records import INFO, Metrics, Rows, Steps
from canter.core.seeds import Purpose, generator
from canter.core.tensors import static, stored
from canter.core.trees import all_finite, as_key, take, updated
from canter.envs.infos import InfoLayout
from canter.experience.store import Store
from canter.experience.tape import Tape, rows_of
from canter.hindsight.endings import Endings
from canter.hindsight.relabelling import Hindsight
from canter.learners.base import Learner, Problem
from canter.learners.kinds import LEARNERS, check_actions
from canter.learners.repetition import repeat
from canter.networks.policy import Policy
from canter.rewards.streams import RewardStreams
from canter.training.replaying import Orders, Plan, Replaying
from canter.training.settings import Settings


def problem_of(settings: Settings, behaviour: Behaviour) -> Problem:
    streams, relabels = len(settings.rewards.names), settings.relabels
    return Problem(behaviour, settings.network, settings.env.count, streams, relabels)


class Pipeline(eqx.Module):
    learner: Learner = stored("learner")
    rewards: RewardStreams = stored("rewards")
    hindsight: Hindsight | None = stored("hindsight")
    replaying: Replaying | None = static()
    extras: tuple[tuple[str, jax.ShapeDtypeStruct], ...] = static()

    @classmethod
    def create(
        cls,
        settings: Settings,
        behaviour: Behaviour,
        info: InfoLayout | None = None,
        *,
        blank: bool = False,
    ) -> Self:
        """With fresh weights, or if `blank` with shapes alone, to load a checkpoint into."""
        check_actions(settings.learner.kind, behaviour)
        kind, learning = LEARNERS[settings.learner.kind], settings.learner
        rng = None if blank else generator(settings.seed, Purpose.WEIGHTS)
        policy = Policy(behaviour, settings.network, rng, kind.head)
        learner = kind.create(learning, problem_of(settings, behaviour), policy, rng)
        rewards = RewardStreams(settings.rewards, settings.env.count)
        replaying, hindsight, extras = None, None, {}
        if settings.replay:
            replaying = Replaying(settings.replay, learning, *settings.network.window)  # type: ignore[arg-type]
        if settings.hindsight and settings.relabels:
            hindsight = Hindsight(settings.hindsight, behaviour, rng)
            extras = Endings.COLUMNS | {
                INFO + name: jax.ShapeDtypeStruct(entry.shape, jnp.float32)
                for name, entry in (info or {}).items()
            }
        return cls(learner, rewards, hindsight, replaying, tuple(extras.items()))

    @property
    def policy(self) -> Policy:
        return self.learner.policy

    @property
    def row_layout(self) -> Rows:
        memories = self.policy.memory.recurrent, self.learner.critic_memory_size
        return Rows.layout(self.policy.behaviour, *memories, dict(self.extras))

    def empty_store(self, lanes: int) -> Store:
        frames, replay = self.policy.behaviour.frame_stack, self.replaying and self.replaying.replay
        capacity = -(-replay.size // lanes) if replay else frames
        tape = Tape.empty(self.row_layout, capacity, lanes, frames)
        prioritised = bool(replay and replay.priority != "none")
        return Store.empty(tape, prioritised=prioritised, indexed=self.hindsight is not None)

    def absorb(
        self, store: Store, steps: Steps, orders: Orders, judge: Judge | None = None
    ) -> tuple[Self, Store, Metrics]:
        """Learn from `steps`. With hindsight it takes a `judge` that can be compiled.

        The metrics include `finite`, which is false once the state holds a NaN or an infinity.
        """
        if self.hindsight:
            assert judge
            steps = Endings.annotated(steps, self.hindsight.goals, judge)
            pipeline, store, plan, questions, metrics = self.prepare(store, steps, orders)
            plan = plan._replace(verdict=judge(questions))
            pipeline, store, more = pipeline.complete(store, plan, orders)
            return pipeline, store, metrics | more
        pipeline = updated(self, rewards=self.rewards.including(steps))
        if self.replaying:
            store = self._appended(store, steps)
            result = self.replaying.learn(self.learner, pipeline.rewards, store, orders)
        else:
            result = pipeline._from_rollout(store, steps, orders)
        learner, store, metrics = result
        # Only now may the normaliser move: an update must see the inputs that acting saw.
        pipeline = updated(pipeline, learner=learner)._normalising(
            steps.before.observation, steps.kept
        )
        return pipeline, store, metrics | {"finite": all_finite(pipeline)}

    def prepare(
        self, store: Store, steps: Steps, orders: Orders
    ) -> tuple[Self, Store, Plan, Questions, Metrics]:
        """With hindsight, all of `absorb` that comes before the environment's verdict."""
        assert self.hindsight and self.replaying
        store, updates = self._appended(store, steps), self.replaying.most_updates(steps.kept.size)
        model_key, plan_key = jax.random.split(as_key(~orders.key))
        hindsight, metrics = self.hindsight.including(steps)
        if hindsight.model:
            # It learns through the warm-up too, so that its first goals are of use.
            def fit(model: Any, index: jax.Array) -> Any:
                return model.fitted(store.tape, batch, jax.random.fold_in(model_key, index))

            batch = self.replaying.learner.batch
            model, losses = repeat(fit, hindsight.model, jnp.int32(updates))
            hindsight, metrics = updated(hindsight, model=model), metrics | losses
        pipeline = updated(self, rewards=self.rewards.including(steps), hindsight=hindsight)
        pipeline = pipeline._normalising(steps.before.observation, steps.kept)
        plan, questions = self.replaying.plan(pipeline.learner, hindsight, store, updates, plan_key)
        # New goals are inputs as much as real ones are, so as many of them count.
        some, goals = take(questions, (slice(1), slice(steps.kept.size))), hindsight.goals
        seen = some.desired | dict(zip(goals.achieved.leaves, some.achieved.values(), strict=True))
        pipeline = pipeline._normalising(seen, some.asked, only=goals.desired.leaves)
        return pipeline, store, plan, questions, metrics

    def complete(self, store: Store, plan: Plan, orders: Orders) -> tuple[Self, Store, Metrics]:
        """The rest of it, once the plan has that verdict."""
        assert self.hindsight and self.replaying
        learner, store, metrics = self.replaying.learn(
            self.learner, self.rewards, store, orders, (self.hindsight, plan)
        )
        pipeline = updated(self, learner=learner)
        return pipeline, store, metrics | {"finite": all_finite(pipeline)}

    def _normalising(self, observation: Any, present: jax.Array, only: Any = None) -> Self:
        preprocessor = self.policy.preprocessor.including(observation, present, only)
        policy = updated(self.policy, preprocessor=preprocessor)
        is_held = self.learner.holds_normaliser
        return self if is_held else updated(self, learner=updated(self.learner, policy=policy))

    def _from_rollout(
        self, store: Store, steps: Steps, orders: Orders
    ) -> tuple[Learner, Store, Metrics]:
        rows, present = rows_of(steps, self.learner.critic_memory_size)
        kept = store.tape.ring.capacity
        tape = store.tape.resized(kept + len(present)).append(rows, present)
        tape = self._with_critic_memory(tape, present)
        batch = self.rewards(tape.newest(present.sum(0), len(present)))
        learner, metrics, _ = self.learner.update(batch, orders.progress, as_key(orders.key))
        return learner, updated(store, tape=tape.resized(kept)), metrics

    def _appended(self, store: Store, steps: Steps) -> Store:
        rows, present = rows_of(steps, self.learner.critic_memory_size)
        store = store.append(rows, present)
        return updated(store, tape=self._with_critic_memory(store.tape, present))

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
