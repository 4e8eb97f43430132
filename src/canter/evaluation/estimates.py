"""Judging a policy with no environment, from episodes that it was not trained on."""

from dataclasses import asdict, dataclass

import jax
import jax.numpy as jnp
import numpy as np

from canter.core.trees import take
from canter.evaluation.fqe import LoggedSteps, estimated_returns, longest_horizon
from canter.experience.demonstrations import Demonstrations
from canter.networks.critic import action_inputs
from canter.networks.policy import Policy

_MOST_ROWS, _MOST_FEATURES = 2**18, 2**26
"""At most this many held-out rows are used, with at most this many features in all."""
_ROWS_AT_ONCE = 1024
_STARTS_IN_ONE_EPISODE = 100


@dataclass(frozen=True)
class Estimate:
    """What logged episodes say about a policy. Both returns are discounted by `gamma`."""

    episodes: int
    gamma: float
    estimated_return: float
    """The policy's return from the episodes' starts, by fitted Q evaluation."""
    logged_return: float
    """The return that the log itself earned from those starts, in as many steps."""
    action_distance: float | None
    """The root mean square of the policy's continuous actions minus the logged ones.

    It is a share of each dimension's range, and None if no action is continuous.
    """
    action_disagreement: float | None
    """The share of discrete choices that the policy makes otherwise. None if there are none."""

    @property
    def metrics(self) -> dict[str, float]:
        """The estimate under the names that a run's metrics give it."""
        values = self.as_dict()
        return {f"eval/{k}": x for k, x in values.items() if k not in ("episodes", "gamma")}

    def as_dict(self) -> dict[str, float]:
        """Return what `canter eval --json` prints: the fields that are not None."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def __str__(self) -> str:
        lines = [
            f"estimated return {self.estimated_return:.4g}, where the log earned "
            f"{self.logged_return:.4g}, both discounted by {self.gamma:g}, from "
            f"{self.episodes:,} episode{'s' * (self.episodes != 1)}"
        ]
        if self.action_distance is not None:
            lines += [f"actions differ from the log's by {self.action_distance:.0%} of their range"]
        if self.action_disagreement is not None:
            lines += [f"{self.action_disagreement:.0%} of the choices differ from the log's"]
        return "\n  ".join(lines)


class Estimator:
    """Estimates policies from the held-out rows of `demos`, at the discount `gamma`."""

    def __init__(self, demos: Demonstrations, gamma: float) -> None:
        self._demos, self._gamma = demos, gamma
        self._first = np.asarray(demos.tape.rows.first)[:, 0]
        lengths = np.diff(np.flatnonzero(self._first), append=len(self._first)) - 1
        self._longest = int(min(lengths.max(), longest_horizon(gamma)))

    def estimate(self, policy: Policy) -> Estimate:
        """Judge the policy's most likely actions. The same policy always gets the same result."""
        steps = self._seen_by(policy)
        first = self._first[int(self._demos.held_from) :][: len(steps.reward)]
        sources, (starts, lengths) = np.flatnonzero(~first[1:]), _starts(first)
        # Where the log's episode terminated, another policy's might have gone on.
        has_ended = np.asarray(steps.terminal)[starts + lengths]
        horizons = np.where(has_ended, self._longest, np.minimum(lengths, self._longest))
        rewards, counts = np.asarray(steps.reward, float), np.minimum(lengths, horizons)
        discounts = self._gamma ** np.arange(counts.max())
        logged = [
            rewards[at + 1 :][:n] @ discounts[:n] for at, n in zip(starts, counts, strict=True)
        ]
        differences = np.asarray(steps.chosen)[sources] - np.asarray(steps.taken)[sources + 1]
        codec = policy.behaviour.codec
        continuous, choices = np.split(differences, [codec.continuous], axis=1)
        return Estimate(
            episodes=1 + int(first[1:].sum()),
            gamma=self._gamma,
            estimated_return=float(
                estimated_returns(steps, sources, starts, horizons, self._gamma).mean()
            ),
            logged_return=float(np.mean(logged)),
            # A policy's range is 2 wide.
            action_distance=float(np.sqrt(np.square(continuous).mean()) / 2)
            if codec.continuous
            else None,
            action_disagreement=float((choices > 0).sum(1).mean() / len(codec.branches))
            if codec.branches
            else None,
        )

    def _seen_by(self, policy: Policy) -> LoggedSteps:
        """Run the policy along the held-out rows, in order, so that it has its memory."""
        start, end = int(self._demos.held_from), self._demos.tape.ring.capacity
        count = min(end - start, _MOST_ROWS, _MOST_FEATURES // policy.actor.trunk.size)
        memory, parts = jnp.zeros((1, policy.memory.recurrent)), []
        for position in range(start, start + count, _ROWS_AT_ONCE):
            part, memory = _read(policy, self._demos, jnp.int32(position), memory)
            parts.append(part)
        return take(jax.tree.map(lambda *x: np.concatenate(x), *parts), slice(count))


@jax.jit
def _read(
    policy: Policy, demos: Demonstrations, position: jax.Array, memory: jax.Array
) -> tuple[LoggedSteps, jax.Array]:
    rows, _ = demos.tape.read(position[None], jnp.zeros(1, jnp.int32), _ROWS_AT_ONCE)
    features, memory = policy.actor.trunk(policy.read(rows), memory)
    rows = take(rows, np.s_[:, 0])
    actions = policy.actor(features, rows.policy_input.mask).mode(), rows.action
    chosen, taken = (jnp.concatenate(action_inputs(x, policy), -1) for x in actions)
    return LoggedSteps(features, chosen, taken, rows.reward, rows.terminal), memory


def _starts(first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that returns are counted from, and how many logged steps follow each.

    These are the episodes' first rows. A log of one continuous process has just one, which would
    say little, so there they are spread over the first half of the rows.
    """
    starts = np.append(0, np.flatnonzero(first[1:]) + 1)
    ends = np.append(starts[1:], len(first)) - 1
    if len(starts) == 1:
        starts = np.unique(np.linspace(0, ends[0] // 2, _STARTS_IN_ONE_EPISODE, dtype=int))
    lengths = ends - starts
    return starts[lengths > 0], lengths[lengths > 0]
