"""One behaviour's way from fresh steps to new weights: append, cut windows, add rewards, update."""

from typing import NamedTuple, Self

import equinox as eqx
import jax

from canter.core.behaviour import Behaviour
from canter.core.records import Metrics, Rows, Steps
from canter.core.seeds import Purpose, generator
from canter.core.tensors import static, stored
from canter.core.trees import all_finite, as_key, updated
from canter.experience.settings import ReplaySettings
from canter.experience.tape import Tape, rows_of
from canter.learners.base import Learner
from canter.learners.kinds import LEARNERS
from canter.learners.repetition import repeat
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


class Pipeline(eqx.Module):
    learner: Learner = stored("learner")
    rewards: RewardStreams = stored("rewards")
    replay: ReplaySettings | None = static()
    batch: int = static()

    @classmethod
    def create(cls, settings: Settings, behaviour: Behaviour, *, blank: bool = False) -> Self:
        """With fresh weights, or if `blank` with shapes alone, to load a checkpoint into."""
        rng = None if blank else generator(settings.seed, Purpose.WEIGHTS)
        rewards = RewardStreams(settings.rewards, settings.env.count)
        policy = Policy(behaviour, settings.network, rng)
        kind = LEARNERS[settings.learner.kind]
        learner = kind.create(settings.learner, policy, len(rewards.names), rng)
        return cls(learner, rewards, settings.replay, settings.learner.batch)

    @property
    def policy(self) -> Policy:
        return self.learner.policy

    @property
    def row_layout(self) -> Rows:
        return Rows.layout(self.policy.behaviour, self.policy.memory_size)

    def absorb(
        self, tape: Tape | None, steps: Steps, orders: Orders
    ) -> tuple[Self, Tape | None, Metrics]:
        """Learn from `steps`. `tape` is the replay, or None for an on-policy learner.

        The metrics include `finite`, which is false once the state holds a NaN or an infinity.
        """
        rewards, key = self.rewards.including(steps), as_key(orders.key)
        rows, present = rows_of(steps, continuing=tape is not None)
        if tape is None:
            rollout = Tape.empty(self.row_layout, *present.shape).append(rows, present)
            learner, metrics = self.learner.update(rewards(rollout.whole()), orders.progress, key)
        else:
            tape = tape.append(rows, present)
            learner, metrics = self._replay(tape, rewards, orders)
        # Only now may the normaliser move: an update must see the inputs that acting saw.
        preprocessor = learner.policy.preprocessor.including(steps.before.observation, steps.kept)
        learner = updated(learner, policy=updated(learner.policy, preprocessor=preprocessor))
        pipeline = updated(self, learner=learner, rewards=rewards)
        return pipeline, tape, metrics | {"finite": all_finite(pipeline)}

    def _replay(
        self, tape: Tape, rewards: RewardStreams, orders: Orders
    ) -> tuple[Learner, Metrics]:
        assert self.replay
        length = self.replay.n_step

        def step(learner: Learner, index: jax.Array) -> tuple[Learner, Metrics]:
            sample_key, update_key = jax.random.split(jax.random.fold_in(as_key(orders.key), index))
            batch = rewards(tape.sample(sample_key, self.batch, length))
            return learner.update(batch, orders.progress, update_key)

        return repeat(step, self.learner, orders.updates)
