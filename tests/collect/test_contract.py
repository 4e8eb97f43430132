"""What every collector promises, checked on one script of episodes in each kind of environment."""

import itertools
from contextlib import ExitStack, closing
from types import SimpleNamespace

import episode_script
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from episode_script import BREAKS, LENGTH, TRUNCATES, Scripted
from helpers import new_policy, opened
from players import base_port, build_player

from canter.collect.acting_policy import ActingPolicy
from canter.collect.base import Request
from canter.collect.dataset import DatasetCollector
from canter.collect.episodes import EpisodeTracker
from canter.collect.held_noise import HeldNoise
from canter.collect.host import HostCollector
from canter.collect.jax import JaxCollector
from canter.collect.multiagent.collector import MultiAgentCollector
from canter.collect.multiagent.scene_runner import SceneRunner
from canter.core.trees import updated
from canter.distributed.shards import Shards
from canter.envs.describe import describe
from canter.envs.factory import EnvFactory
from canter.envs.jax.jax_envs import JaxEnvs
from canter.envs.multiagent.opening import open_scene
from canter.envs.settings import EnvSettings

COUNT, ROLLOUT, SEED = 2, 43, 0
"""The rollout is no multiple of an episode's length, so that blocks end within episodes."""


class JaxScripted:
    observation_space, action_space = episode_script.OBSERVATIONS, episode_script.ACTIONS

    def reset(self, key):
        state = jnp.array([0, jax.random.randint(key, (), 0, 3), jax.random.normal(key)])
        return state, state

    def step(self, state, action, key):
        age, ending, _ = state = state + jnp.array([1, 0, action[0]])
        seen = jnp.where((age == 2) & (ending == BREAKS), state.at[2].set(np.nan), state)
        is_over, is_cut = age == LENGTH, ending == TRUNCATES
        return state, seen, 1.0, is_over & ~is_cut, is_over & is_cut, {}


def single_agent(target, **settings):
    def open_collector(stack, folder):
        envs = stack.enter_context(opened(target, COUNT, **settings))
        policy = new_policy(envs.env_info.behaviour)
        if isinstance(envs, JaxEnvs):
            return JaxCollector(envs, SEED, 0, Shards(jax.devices()[0])), policy
        return HostCollector(envs, SEED, 0), policy

    return open_collector


def vector(mode):
    return single_agent(
        lambda: gymnasium.vector.SyncVectorEnv([Scripted] * COUNT, autoreset_mode=mode)
    )


def in_scene(stack, **settings):
    factory = EnvFactory.find(EnvSettings(**{"count": COUNT, "workers": 0} | settings))
    scene = stack.enter_context(closing(open_scene(factory, SEED)))
    if factory.is_unity:  # A player names its behaviours only in its first step.
        scene.receive()
        scene.reset()
    (info,) = scene.behaviours.values()
    policy = new_policy(info.env_info.behaviour)
    return MultiAgentCollector(SceneRunner(scene), info, policy, SEED, copies=COUNT), policy


def game(name, **settings):
    return lambda stack, folder: in_scene(stack, id=f"{episode_script.__file__}:{name}", **settings)


def unity(stack, folder):
    player = build_player(folder, "--scene=script")
    return in_scene(stack, id=f"unity:{player}", count=1, kwargs={"port": base_port()})


def dataset(stack, folder):
    spaces = episode_script.OBSERVATIONS, episode_script.ACTIONS
    return DatasetCollector(), new_policy(describe(*spaces, EnvSettings(), masked=False))


KINDS = {
    "host": single_agent(Scripted),
    "workers": single_agent(f"{episode_script.__file__}:Scripted", workers=2),
    **{f"vector {mode}": vector(mode) for mode in ("NextStep", "SameStep", "Disabled")},
    "jax": single_agent(JaxScripted),
    "parallel game": game("ScriptedParallel"),
    "game in workers": game("ScriptedParallel", workers=2),
    "turn-based game": game("ScriptedTurns"),
    "unity": unity,
    "dataset": dataset,
}
MARKS = {
    "workers": [pytest.mark.slow],
    "game in workers": [pytest.mark.slow],
    "unity": [pytest.mark.slow],
}
_SESSIONS = {}


def on_kinds(*, without=()):
    kinds = [pytest.param(x, marks=MARKS.get(x, ())) for x in KINDS if x not in without]
    return pytest.mark.parametrize("collecting", kinds, indirect=True)


on_every_kind, on_environments = on_kinds(), on_kinds(without=["dataset"])


@pytest.fixture
def collecting(request, tmp_path):
    """Three iterations of a collector, and the last one again from a restored collector."""

    def collect(iteration):
        collector.begin(Request(ActingPolicy(policy), ROLLOUT, iteration))
        return collector.collect()

    if (kind := request.param) not in _SESSIONS:
        done = SimpleNamespace(kind=kind, blocks=[])
        with ExitStack() as stack:
            collector, policy = KINDS[kind](stack, tmp_path)
            collector.start(policy)
            for iteration in range(3):
                done.saved = {name: np.array(x) for name, x in collector.state().items()}
                done.blocks.append(collect(iteration))
                done.uncommitted = {name: np.array(x) for name, x in collector.state().items()}
                collector.commit(lambda: policy)
            done.committed = collector.state()
        with ExitStack() as stack:
            collector, policy = KINDS[kind](stack, tmp_path)
            done.restart_reason = collector.restore(done.saved, policy)
            done.resumed = collect(2)
        _SESSIONS[kind] = done
    return _SESSIONS[kind]


def lane_histories(*blocks):
    """For each lane that decided, a record for each of its decisions, in order."""
    names = "before", "after", "reward", "first", "last", "terminal", "faulty", "action"
    histories = {}
    for steps in (block.steps for block in blocks):
        seen = (next(iter(x.observation.values())) for x in (steps.before, steps.after))
        columns = *seen, *(getattr(steps, name) for name in names[2:-1]), steps.action.continuous
        for place in zip(*np.nonzero(steps.decided), strict=True):
            values = (column[place].tolist() for column in columns)
            step = SimpleNamespace(**dict(zip(names, values, strict=True)))
            histories.setdefault(place[1], []).append(step)
    return histories


def all_steps(collecting):
    return [step for lane in lane_histories(*collecting.blocks).values() for step in lane]


def are_equal(some, others):
    return some.keys() == others.keys() and all(np.array_equal(some[x], others[x]) for x in some)


@on_every_kind
def test_a_block_has_the_steps_that_were_asked_for(collecting):
    for block in collecting.blocks:
        if collecting.kind == "dataset":
            assert (block.steps, block.outcomes) == (None, None)
            continue
        count, asked = block.steps.decided.sum(), COUNT * ROLLOUT
        assert {leaf.shape[:2] for leaf in jax.tree.leaves(block.steps)} == {block.steps.last.shape}
        assert (block.outcomes.decided == block.steps.decided).all()
        if block.transitions:  # A scene's block ends with a whole tick, of at most four agents.
            assert asked <= count == len(block.transitions.lanes) < asked + 4
        elif collecting.kind == "vector NextStep":  # A reset takes a tick of its own.
            assert block.steps.decided.size == asked
            assert (block.steps.decided[1:] == ~block.steps.last[:-1]).all()
        else:
            assert count == asked


@on_environments
def test_each_step_starts_where_the_lanes_previous_one_ended_unless_it_is_first(collecting):
    for history in lane_histories(*collecting.blocks).values():
        assert history[0].first
        for previous, step in itertools.pairwise(history):
            assert step.first == (previous.last or previous.faulty)
            assert step.first or step.before == previous.after


@on_environments
def test_an_episode_ends_with_its_final_observation_and_not_the_next_ones_first(collecting):
    kept = [step for step in all_steps(collecting) if not step.faulty]
    for step in kept:
        assert step.after[:2] == [step.before[0] + 1, step.before[1]]
        assert (step.reward, step.last) == (1, step.after[0] == LENGTH)
    assert any(step.last for step in kept)


@on_environments
def test_only_the_tasks_own_end_is_terminal(collecting):
    endings = {(x.after[1] == TRUNCATES, x.terminal) for x in all_steps(collecting) if x.last}
    assert endings == {(True, False), (False, True)}
    assert not any(step.terminal for step in all_steps(collecting) if not step.last)


@on_environments
def test_a_fault_is_marked_blanked_and_never_a_proper_end(collecting):
    steps = all_steps(collecting)
    assert all(step.faulty for step in steps if step.before[:2] == [1, BREAKS])
    assert {(step.before[1], step.last) for step in steps if step.faulty} == {(BREAKS, False)}
    for block in collecting.blocks:
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(block.steps))


@on_environments
def test_returns_and_lengths_start_anew_after_a_fault(collecting):
    """An agent of a scene plays on after a fault, and so has two sound steps left."""
    tracker, lengths = EpisodeTracker(), set()
    for block in collecting.blocks:
        episodes = tracker.add(block.outcomes)
        assert episodes.returns.tolist() == episodes.lengths.tolist()
        lengths.update(episodes.lengths.tolist())
        if block.transitions:  # Lessons and Unity's summaries read these totals.
            ended = block.transitions.ended.before
            assert sorted(ended["return"]) == sorted(ended["length"]) == sorted(episodes.returns)
    assert lengths == ({LENGTH, 2} if collecting.blocks[0].transitions else {LENGTH})


@on_every_kind
def test_only_a_committed_block_changes_the_state(collecting):
    assert are_equal(collecting.uncommitted, collecting.saved)
    assert are_equal(collecting.committed, collecting.saved) == (collecting.kind == "dataset")
    assert all(name.startswith("lanes.") for name in collecting.committed)


@on_every_kind
def test_a_restored_collector_repeats_the_next_block_or_says_why_episodes_restart(collecting):
    if collecting.kind.startswith(("vector", "unity")):
        assert "cannot be put back" in collecting.restart_reason
        firsts = [history[0] for history in lane_histories(collecting.resumed).values()]
        assert {(step.first, step.before[0]) for step in firsts} == {(True, 0)}
    else:
        assert collecting.restart_reason is None
        if collecting.kind != "dataset":
            assert lane_histories(collecting.resumed) == lane_histories(collecting.blocks[2])


@pytest.mark.parametrize("kind", ["host", "vector SameStep", "jax", "turn-based game"])
def test_held_noise_lasts_across_blocks_and_ends_with_its_episode(kind, tmp_path):
    # Nearly every interval is longer than an episode.
    held = HeldNoise(np.array([1, 2], np.uint32), np.float32(1), longest=2**20)
    with ExitStack() as stack:
        collector, policy = KINDS[kind](stack, tmp_path)
        policy = jax.tree.map(np.zeros_like, policy)  # Its action is then the noise alone.
        policy = updated(policy, preprocessor=new_policy(policy.behaviour).preprocessor)
        collector.start(policy)
        blocks, step = [], 0
        for iteration in range(12):
            collector.begin(Request(ActingPolicy(policy, held_noise=held), 5, iteration, step))
            blocks.append(collector.collect().steps)
            collector.commit(lambda: policy)
            step += int(blocks[-1].decided.sum())
    within, across = [], []
    for lane in range(COUNT):
        taken = [
            (x.action.continuous[tick, lane, 0], x.last[tick, lane], x.first[tick, lane])
            for x in blocks
            for tick in np.flatnonzero(x.kept[:, lane])
        ]
        for (before, has_ended, _), (noise, _, is_first) in itertools.pairwise(taken):
            within += [noise == before] * (not is_first)
            across += [noise == before] * bool(has_ended)
    assert np.mean(within) > 0.8
    assert across and not any(across)
