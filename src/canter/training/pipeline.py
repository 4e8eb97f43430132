"""The compiled update of an iteration: from one behaviour's collected steps to its new weights."""

from collections.abc import Collection
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.config.settings import Settings, problem_of
from canter.core.behaviour import Behaviour
from canter.core.devices import max_over_devices, weighted_mean
from canter.core.errors import SettingError
from canter.core.goals import GoalBatch, GoalRewardFn
from canter.core.groups import group_columns
from canter.core.hyperparameters import bind, unbind
from canter.core.records import INFO, Metrics, Observation, Rows, Steps, Window
from canter.core.repetition import repeat
from canter.core.seeds import Purpose, generator
from canter.core.tensors import Tensors, from_tensors, static, stored, to_tensors
from canter.core.trees import all_finite, as_key, blended, take, updated
from canter.envs.step_info import InfoLayout
from canter.experience.demonstrations import Demonstrations
from canter.experience.store import Store
from canter.experience.tape import Tape, rows_of
from canter.hindsight.dynamics import Dynamics
from canter.hindsight.endings import Endings
from canter.hindsight.relabelling import Hindsight
from canter.learners.base import Learner
from canter.learners.cloning import Cloner, draw_demonstrated
from canter.learners.kinds import LEARNERS, check_actions, is_offline
from canter.learners.settings import ReplayLearnerSettings
from canter.networks.critic import critics_in
from canter.networks.policy import Policy
from canter.networks.preprocessing import Preprocessor
from canter.rewards.base import Context
from canter.rewards.extrinsic import ExtrinsicSettings
from canter.rewards.streams import RewardStreams
from canter.training.replay_updater import HindsightPlan, KeyUse, ReplayUpdater, UpdateArgs

_OPTIONAL_STATE = ("rewards.clock.", "learner.rate_share")
"""State that a checkpoint may lack, because a resume can switch on the setting that needs it."""
_SATURATED = 0.99
"""A continuous action counts as saturated beyond this share of its bound."""
_STATISTICS_SAMPLE = 1024
"""How many demonstrated observations update the normaliser in each offline iteration."""


def stored_lanes(tensors: Tensors, behaviour: Behaviour) -> int:
    """Return the number of lanes on the first device of a checkpoint.

    In a scene, that number does not follow from `env.count`.
    """
    return len(tensors[f"{behaviour.name}.tape.ring.size"])


class Pipeline(eqx.Module):
    """All that one behaviour learns, as a pytree: its learner, rewards, hindsight and cloning.

    `learn` appends steps to the tape, cuts windows, adds rewards and updates the learner. The
    methods are pure, and work on one device's share of the lanes.
    """

    replay_updater: ReplayUpdater | None
    """None if the learner trains on whole rollouts, or is offline."""
    learner: Learner = stored("learner")
    rewards: RewardStreams = stored("rewards")
    hindsight: Hindsight | None = stored("hindsight")
    cloner: Cloner | None = stored("cloning")
    anchor: Policy | None = stored("anchor")
    """With `replay.anchor`, a slow average of the policy, from the one that the run began with."""
    extras: tuple[tuple[str, jax.ShapeDtypeStruct], ...] = static()
    """The name, shape and type of each further column that the tape must store."""

    @classmethod
    def create(
        cls,
        settings: Settings,
        behaviour: Behaviour,
        info: InfoLayout | None = None,
        *,
        blank: bool = False,
    ) -> Self:
        """Build a pipeline with new weights. A `blank` one has only shapes, for loading into."""
        check_actions(settings.learner.kind, behaviour)
        learning = settings.learner.for_run_of(settings.total_steps)
        kind = LEARNERS[learning.kind]
        rng = None if blank else generator(settings.seed, Purpose.WEIGHTS)
        policy = Policy(behaviour, settings.network, rng, kind.head)
        learner = kind.create(learning, problem_of(settings, behaviour), policy, rng)
        if settings.network.critic and not critics_in(learner):
            problem = f"{learning.kind} has no critic network to size: {kind.why_no_critic}."
            raise SettingError("network.critic", f"{problem} Set this to null.")
        context = Context(behaviour, settings.network, settings.env.count)
        extrinsic = settings.rewards["extrinsic"]
        assert isinstance(extrinsic, ExtrinsicSettings)
        seeks_clock = extrinsic.past_time_limits is None
        rewards = RewardStreams(settings.streams, context, rng, seeks_clock=seeks_clock)
        replay_updater, hindsight, cloner, extras = None, None, None, {}
        if settings.cloning and not is_offline(learning.kind):
            cloner = Cloner(settings.cloning, policy, learning)
        if settings.replay:
            assert isinstance(learning, ReplayLearnerSettings)
            sizes = learning.batch, learning.updates_per_step, *settings.network.window
            replay_updater = ReplayUpdater(settings.replay, *sizes)
        if settings.hindsight and settings.relabels:
            hindsight = Hindsight(settings.hindsight, behaviour, rng, settings.network.normalizer)
            extras = Endings.COLUMNS | {
                INFO + name: jax.ShapeDtypeStruct(entry.shape, jnp.float32)
                for name, entry in (info or {}).items()
            }
        if learner.mates:
            extras |= group_columns(behaviour, policy.memory.recurrent, learner.mates)
        anchor = learner.policy if settings.replay and settings.replay.anchor else None
        parts = learner, rewards, hindsight, cloner, anchor
        return cls(replay_updater, *parts, tuple(extras.items()))

    @property
    def policy(self) -> Policy:
        return self.learner.policy

    @property
    def row_layout(self) -> Rows:
        """One row of the tape, with a shape and a type in place of each array."""
        memories = self.policy.memory.recurrent, self.learner.critic_memory_size
        return Rows.layout(self.policy.behaviour, *memories, dict(self.extras))

    def with_lanes(self, lanes: int) -> Self:
        """Return the pipeline with its per-lane state resized."""
        return updated(
            self, learner=self.learner.with_lanes(lanes), rewards=self.rewards.with_lanes(lanes)
        )

    @property
    def vitals(self) -> Metrics:
        """The metrics `updates` and `finite`, which is false once any device holds NaN or inf."""
        is_bad = max_over_devices((~all_finite(self)).astype(jnp.int32))
        return {"finite": is_bad == 0, "updates": self.learner.updates}

    def empty_store(self, lanes: int, devices: int = 1) -> Store:
        """Return one device's empty tape and indices, if each of `devices` has `lanes` lanes."""
        frames, replay = (
            self.policy.behaviour.frame_stack,
            self.replay_updater and self.replay_updater.replay,
        )
        capacity = -(-replay.size // (lanes * devices)) if replay else frames
        tape = Tape.empty(
            self.row_layout, capacity, lanes, frames, self.policy.memory.pads_with_zeros
        )
        prioritised = bool(replay and replay.priority != "none")
        return Store.empty(tape, prioritised=prioritised, indexed=self.hindsight is not None)

    def learn(
        self,
        store: Store,
        steps: Steps,
        args: UpdateArgs,
        goal_reward_fn: GoalRewardFn | None = None,
    ) -> tuple[Self, Store, Metrics]:
        """Learn from `steps`. Return the new pipeline and store, and metrics with the `vitals`.

        With hindsight, `goal_reward_fn` must be a JAX function. For a Python function, call
        `prepare` and `complete` instead.
        """
        if self.hindsight:
            assert goal_reward_fn
            steps = Endings.annotated(steps, self.hindsight.goals, goal_reward_fn)
            pipeline, store, plan, goal_batch, metrics = self.prepare(store, steps, args)
            plan = plan._replace(goal_rewards=goal_reward_fn(goal_batch))
            pipeline, store, more = pipeline.complete(store, plan, args)
            return pipeline, store, metrics | more
        # An update must see the inputs that acting saw, so the normaliser moves only after it. The
        # first is the exception: a new policy barely reacts to inputs, which may be in any units.
        moved = self.normalising(steps.before.observation, steps.kept).policy.preprocessor
        pipeline = self._with_preprocessor(self.policy.preprocessor.or_else(moved))
        pipeline, store, metrics = bind(pipeline, args.hyperparameters)._learn(store, steps, args)
        pipeline = unbind(pipeline)._with_preprocessor(moved)
        return pipeline, store, metrics | pipeline.vitals

    def _learn(self, store: Store, steps: Steps, args: UpdateArgs) -> tuple[Self, Store, Metrics]:
        if self.replay_updater:
            store = self._appended(store, steps)
            pipeline, metrics = self._after_seeing(steps, store.tape, args)
            learner, store, more = self.replay_updater.learn(
                self.learner, pipeline.rewards, store, args, anchor=self.anchor
            )
        else:
            tape, window = self._rollout(store.tape, steps)
            store = updated(store, tape=tape.resized(store.tape.ring.capacity))
            pipeline, metrics = self._after_seeing(steps, tape, args)
            batch = pipeline.rewards(window)
            learner, more, _ = self.learner.update(batch, args.progress, as_key(args.key))
        pipeline, metrics = pipeline._with_learner(learner, args, metrics | more)
        return pipeline, store, metrics

    def learn_offline(self, args: UpdateArgs, updates: int, batch: int) -> tuple[Self, Metrics]:
        """Update an offline learner `updates` times, each on `batch` demonstrated decisions.

        Returns the new pipeline, and metrics that include the `vitals`.
        """
        demos = args.demonstrations["cloning"]
        key = args.key_for(KeyUse.STATISTICS)
        positions = jax.random.randint(key, (_STATISTICS_SAMPLE,), 0, demos.held_from)
        rows, exists = updated(demos.tape, frames=1).read(positions, 0 * positions, 1)
        pipeline = self.normalising(rows.policy_input.observation, exists)
        pipeline = bind(pipeline, args.hyperparameters)
        # No steps are collected, so there are no statistics to normalise rewards by.
        rewards = pipeline.rewards.unnormalised()

        def step(learner: Learner, index: jax.Array) -> tuple[Learner, Metrics]:
            draw_key, update_key = jax.random.split(jax.random.fold_in(as_key(args.key), index))
            window = draw_demonstrated(learner, demos, batch, draw_key)
            return learner.update(rewards(window), args.progress, update_key)[:2]

        learner, metrics = repeat(step, pipeline.learner, jnp.int32(updates))
        pipeline = unbind(updated(pipeline, learner=learner))
        return pipeline, rewards.named(metrics) | learner.assess(demos) | pipeline.vitals

    def prepare(
        self, store: Store, steps: Steps, args: UpdateArgs
    ) -> tuple[Self, Store, HindsightPlan, GoalBatch, Metrics]:
        """Do the first half of `learn` with hindsight: store `steps`, and draw windows and goals.

        The caller computes the rewards of the returned `GoalBatch`, puts them in the plan's
        `goal_rewards`, and calls `complete`.
        """
        assert self.hindsight and self.replay_updater
        store, updates = (
            self._appended(store, steps),
            self.replay_updater.most_updates(steps.kept.size),
        )
        model_key, plan_key = args.key_for(KeyUse.MODEL), args.key_for(KeyUse.PLAN)
        pipeline = bind(self, args.hyperparameters)
        assert pipeline.hindsight
        hindsight, metrics = pipeline.hindsight.including(steps)
        if hindsight.model:
            # The model trains during the warm-up too, so that its first goals are of use.
            def fit(model: Dynamics, index: jax.Array) -> tuple[Dynamics, Metrics]:
                return model.fitted(store.tape, batch, jax.random.fold_in(model_key, index))

            batch = self.replay_updater.batch
            model, losses = repeat(fit, hindsight.model, jnp.int32(updates))
            hindsight, metrics = updated(hindsight, model=model), metrics | losses
        pipeline = updated(pipeline, hindsight=hindsight)
        pipeline, more = pipeline._after_seeing(steps, store.tape, args)
        pipeline = pipeline.normalising(steps.before.observation, steps.kept)
        plan, goal_batch = self.replay_updater.plan(
            pipeline.learner, hindsight, store, updates, plan_key
        )
        # Networks read both new and played goals, so the normaliser sees as many of each.
        some, goals = take(goal_batch, (slice(1), slice(steps.kept.size))), hindsight.goals
        seen = some.desired | dict(zip(goals.achieved.leaves, some.achieved.values(), strict=True))
        pipeline = pipeline.normalising(seen, some.asked, only=goals.desired.leaves)
        return unbind(pipeline), store, plan, goal_batch, metrics | more

    def complete(
        self, store: Store, plan: HindsightPlan, args: UpdateArgs
    ) -> tuple[Self, Store, Metrics]:
        """Do the second half of `learn` with hindsight: the updates on the planned windows."""
        pipeline = bind(self, args.hyperparameters)
        assert pipeline.hindsight and pipeline.replay_updater and plan.goal_rewards
        new_rewards = plan.goal_rewards.reward
        rewards = pipeline.rewards.including_rewards(new_rewards, new_rewards != 0)
        learner, store, metrics = pipeline.replay_updater.learn(
            pipeline.learner, rewards, store, args, (pipeline.hindsight, plan), self.anchor
        )
        pipeline, metrics = updated(pipeline, rewards=rewards)._with_learner(learner, args, metrics)
        return unbind(pipeline), store, metrics | pipeline.vitals

    def normalising(
        self, observation: Observation, present: jax.Array, only: Collection[str] | None = None
    ) -> Self:
        """Return the pipeline with the policy's normaliser updated by `[time, lane]` observations.

        `present[time, lane]` selects the observations that count. If `only` is given, just those
        observation leaves are updated. Nothing changes if the learner has `holds_normaliser` set.
        """
        preprocessor = self.policy.preprocessor.including(observation, present, only)
        return self if self.learner.holds_normaliser else self._with_preprocessor(preprocessor)

    def restored(self, tensors: Tensors, prefix: str) -> Self:
        """Return the pipeline with the state in the `tensors` whose names start with `prefix`."""
        optional = tuple(prefix + name for name in _OPTIONAL_STATE)
        unseen = {k: x for k, x in to_tensors(self, prefix).items() if k.startswith(optional)}
        return from_tensors(self, unseen | tensors, prefix)

    def seeded(self, store: Store, steps: Steps) -> tuple[Self, Store]:
        """Add demonstrated `steps` to the replay and the statistics, with a memory of zero."""
        zeros = jnp.zeros((*steps.first.shape, self.policy.memory.recurrent))
        before, after = (updated(each, memory=zeros) for each in (steps.before, steps.after))
        store = self._appended(store, updated(steps, before=before, after=after))
        rewards = self.rewards.including_rewards(steps.reward, steps.kept)
        return updated(self, rewards=rewards).normalising(before.observation, steps.kept), store

    def having_read(self, demos: Demonstrations) -> Self:
        """Add the rewards of `demos`, which stay out of the replay, to the reward statistics."""
        rows = demos.tape.rows
        return updated(self, rewards=self.rewards.including_rewards(rows.reward, ~rows.first))

    def _with_preprocessor(self, preprocessor: Preprocessor) -> Self:
        policy = updated(self.policy, preprocessor=preprocessor)
        return updated(self, learner=updated(self.learner, policy=policy))

    def _appended(self, store: Store, steps: Steps) -> Store:
        rows, present = rows_of(steps, self.learner.critic_memory_size)
        store = store.append(rows, present)
        return updated(store, tape=self._with_critic_memory(store.tape, present))

    def _rollout(self, tape: Tape, steps: Steps) -> tuple[Tape, Window]:
        """Append `steps` to a longer copy of `tape`. Return that tape, and the steps' window."""
        rows, present = rows_of(steps, self.learner.critic_memory_size)
        tape = tape.resized(tape.ring.capacity + len(present)).append(rows, present)
        tape = self._with_critic_memory(tape, present)
        return tape, tape.newest(present.sum(0), len(present))

    def _after_seeing(self, steps: Steps, tape: Tape, args: UpdateArgs) -> tuple[Self, Metrics]:
        """Update the reward streams' statistics and models with new `steps`.

        Returns the new pipeline, and metrics of the streams and of the steps' actions and
        observations.
        """
        key = args.key_for(KeyUse.REWARDS)
        rewards, metrics = self.rewards.including(steps, tape, args.demonstrations, key)
        if (codec := self.policy.behaviour.codec).continuous:
            is_at_bound = jnp.abs(steps.action.continuous) > _SATURATED * codec.limits[1]
            metrics["policy/saturated_share"] = weighted_mean(is_at_bound.mean(-1), steps.kept)
        raw_size = self.policy.preprocessor.raw_size(steps.before.observation, steps.kept)
        metrics |= {} if raw_size is None else {"observation/raw_size": raw_size}
        return updated(self, rewards=rewards), metrics

    def _with_learner(
        self, learner: Learner, args: UpdateArgs, metrics: Metrics
    ) -> tuple[Self, Metrics]:
        """Return the pipeline with the updated `learner`, after any cloning steps that are due."""
        metrics, anchor = self.rewards.named(metrics), self.anchor
        if anchor and self.replay_updater:
            kept = (1 - self.replay_updater.replay.anchor_tau) ** args.updates
            anchor = blended(anchor, learner.policy, 1 - kept)
        if not self.cloner:
            return updated(self, learner=learner, anchor=anchor), metrics
        demos, updates = args.demonstrations["cloning"], (self.learner.updates, learner.updates)
        cloner, learner, more = self.cloner.update(
            learner, demos, updates, args.progress, args.key_for(KeyUse.CLONING)
        )
        return updated(self, learner=learner, cloner=cloner, anchor=anchor), metrics | more

    def _with_critic_memory(self, tape: Tape, present: jax.Array) -> Tape:
        """Compute the critics' memory for the new rows. Acting does not run the critics."""
        if not self.learner.critic_memory_size:
            return tape

        def see(memory: jax.Array, row: Rows) -> tuple[jax.Array, jax.Array]:
            memory = self.learner.critic_memory_after(self.policy.read(take(row, None)), memory)
            return memory, memory

        added = present.sum(0)
        rows = tape.newest(added, len(present) - 1).rows
        return tape.with_critic_memory(added, jax.lax.scan(see, rows.critic_memory[0], rows)[1])
