"""Tapes, transitions and agents' steps that are built by hand, so that their values are known."""

import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from helpers import collect, new_pipeline, new_policy, opened, tiny
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pytest import approx

from canter.collect.acting_policy import ActingPolicy
from canter.collect.multiagent.policy_groups import PolicyGroup
from canter.collect.multiagent.step_packer import StepPacker
from canter.core.records import Action, PolicyInput, Rows
from canter.core.trees import updated
from canter.envs.describe import describe
from canter.envs.multiagent.base import entry_dtype
from canter.envs.settings import EnvSettings
from canter.experience.store import Store
from canter.experience.tape import Tape, rows_of
from canter.learners.transitions import Transitions

LANES, BLOCK = 3, 6
append = jax.jit(Tape.append)
store_append = jax.jit(Store.append)
blocks = st.lists(arrays(bool, (2, BLOCK, LANES), fill=st.nothing()), min_size=1, max_size=5)


def tagged(tags, first):
    """Rows whose observation and reward are both their tag."""
    empty = np.zeros((*tags.shape, 0), np.float32)
    policy_input = PolicyInput({"observation": tags}, empty.astype(bool), empty)
    return Rows(
        policy_input, Action(empty, empty.astype(np.int32)), tags, first, first, first, empty
    )


def block_tags(number):
    return np.arange(BLOCK * LANES, dtype=np.float32).reshape(BLOCK, LANES) + 100 * number + 1


def filled(capacity, history):
    """A tape and its model, in which each lane is a list of (tag, first)."""
    tape = Tape.empty(tagged(np.float32(0), np.False_), capacity, LANES)
    model = [collections.deque(maxlen=capacity) for _ in range(LANES)]
    for number, (present, first) in enumerate(history):
        tags = block_tags(number)
        tape = append(tape, tagged(tags, first), present)
        for time, lane in np.argwhere(present):
            model[lane].append((tags[time, lane], first[time, lane]))
    return tape, [list(lane) for lane in model]


KEY = jax.random.key(0)


def two_windows(task, kind, **learner):
    """A learner whose weights are all zero, and two-step transitions from steps 0 and 2.

    Each step pays 2 and gamma is 0.5. The second meets the time limit after one step, so the
    targets are `3 + V / 4` and `2 + V / 2`.
    """
    rewards = {"extrinsic": {"gamma": 0.5, "weight": 2, "normalize": False}}
    settings = tiny(kind, env={"count": 1}, learner=learner, rewards=rewards)
    with opened(task, count=1) as envs:
        steps, pipeline = (
            collect(envs, 3),
            new_pipeline(envs.env_info.behaviour, settings, blank=True),
        )

    @jax.jit
    def transitions(pipeline, steps):
        tape = Tape.empty(pipeline.row_layout, 6, 1).append(*rows_of(steps))
        window = tape.window(jnp.array([0, 2]), jnp.array([0, 0]), length=2)
        return Transitions.of(pipeline.rewards(updated(window, weights=window.weights[:1])))

    return pipeline.learner, transitions(pipeline, steps)


def from_ends(values):
    return approx(np.array([3, 2]) + np.array([0.25, 0.5]) * np.array(values), rel=1e-5)


def having(learner, where, *values):
    return eqx.tree_at(where, learner, [jnp.array(value, jnp.float32) for value in values])


BEHAVIOUR = describe(
    spaces.Box(-99, 99, (1,)), spaces.Box(-1, 1, (1,)), EnvSettings(), masked=False
)


class Stage:
    def __init__(self, policy=None):
        policy = policy or new_policy(BEHAVIOUR)
        self.group, self.packer = PolicyGroup(ActingPolicy(policy), 2), StepPacker(policy)
        self.agent_table, self.rng = self.group.agent_table, np.random.default_rng(0)

    def tick(self, *entries):
        """Each is an agent, what it sees and is paid, and any flags."""
        arrivals = np.zeros(len(entries), entry_dtype(BEHAVIOUR))
        for arrival, (agent, value, *flags) in zip(arrivals, entries, strict=True):
            arrival["agent"], arrival["reward"], arrival["seen"]["observation"] = (
                agent,
                value,
                value,
            )
            for flag in flags:
                arrival[flag] = True
        self.packer.add(self.agent_table.receive(arrivals), len(self.agent_table.records))
        return self.group.act(self.rng)

    def transitions(self):
        """What each began with, saw next, and was: first, last, terminal."""
        self.steps = steps = self.packer.take()[1]
        seen = (x.observation["observation"][..., 0] for x in (steps.before, steps.after))
        columns = (x[steps.kept].tolist() for x in (*seen, steps.first, steps.last, steps.terminal))
        return sorted(zip(*columns, strict=True))


def as_entries(*entries):
    arrivals = np.zeros(len(entries), entry_dtype(BEHAVIOUR))
    for arrival, entry in zip(arrivals, entries, strict=True):
        arrival["seen"]["observation"] = entry.pop("seen", 0)
        for name, value in ({"group": 1} | entry).items():
            arrival[name] = value
    return arrivals
