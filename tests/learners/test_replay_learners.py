"""SAC, TD3 and DQN: targets worked by hand, and probes whose true values are known."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from by_hand import KEY, from_ends, having, two_windows
from gymnasium import spaces
from helpers import TASKS, rows, tiny
from pytest import approx
from safetensors.numpy import load_file
from tasks import UNIT, Counter, Quiz

import canter
from canter.learners.transitions import Transitions
from canter.maths.distributions import best_choices


class Ladder(Counter):
    """With three choices, of which the last is never allowed."""

    action_space = spaces.Discrete(3)

    def action_masks(self):
        return [True, True, False]


def target_biases(learner):
    return [critic.head.bias for critic in learner.ensemble.targets]


def mean_targets(learner, transitions):
    bootstrap = learner.bootstrap(transitions, KEY)
    return np.ravel(learner.ensemble.n_step_targets(learner.policy, transitions, bootstrap).mean)


def test_the_soft_target_takes_the_lesser_critic_and_sums_n_steps():
    sac, transitions = two_windows(Counter, "sac", temperature=0.5)
    sac = having(sac, target_biases, [7], [4])
    _, log_prob = sac.policy.actor(np.zeros((2, 1)), np.zeros((2, 0))).continuous.sample(KEY)
    assert mean_targets(sac, transitions) == from_ends(4 - 0.5 * log_prob)


@pytest.mark.slow
def test_the_discrete_soft_target_is_an_expectation_over_allowed_choices():
    sac, transitions = two_windows(Ladder, "sac", temperature=0.5)
    sac = having(sac, target_biases, [2, 6, 1000], [9, 9, 1000])
    assert mean_targets(sac, transitions) == from_ends(4 + 0.5 * math.log(2))


def test_the_double_q_target_is_picked_online_among_allowed_choices():
    dqn, transitions = two_windows(Ladder, "dqn")
    biases = lambda dqn: [a.head.logits.bias for a in (dqn.policy.actor, dqn.target.actor)]  # noqa: E731
    dqn = having(dqn, biases, [1, 2, 1000], [50, 8, 1000])
    assert np.ravel(dqn.targets(transitions)) == from_ends(8)


def sloped(td3):
    """Its first target critic gives `5 + action`, and the second 100."""

    def parts(td3):
        first, second = td3.ensemble.targets
        layer = first.body.layers[0]
        return [layer.weight, layer.bias, first.head.weight, second.head.bias]

    first_unit = np.eye(32)[0]
    return having(
        td3, parts, np.outer([0, 1], first_unit), 5 * first_unit, first_unit[:, None], [100]
    )


def test_the_td3_target_takes_the_target_actor_with_clipped_noise():
    td3, transitions = two_windows(Counter, "td3", target_noise=1000, target_noise_clip=0.25)
    td3 = having(sloped(td3), lambda td3: [td3.target_actor.head.mean.bias], [math.atanh(0.5)])
    signs = np.sign(np.ravel(jax.random.normal(KEY, (2, 1))))
    assert mean_targets(td3, transitions) == from_ends(5.5 + 0.25 * signs)


def test_ddpg_has_one_critic_no_target_noise_and_can_clip_its_targets():
    ddpg, transitions = two_windows(Counter, "ddpg", target_clip=[0, 5.5])
    ddpg = having(ddpg, target_biases, [8])
    assert mean_targets(ddpg, transitions) == approx([5, 5.5])


def quiz(action_space, mark):
    return lambda: Quiz(UNIT, action_space, lambda rng: (0.0, rng), mark)


@pytest.mark.slow
def test_the_action_penalty_holds_the_actor_back():
    # The actor maximises `a - 2 a^2`.
    settings = tiny("ddpg", learner={"action_penalty": 2, "action_noise": 0.3})
    agent = canter.train(quiz(UNIT, lambda _, action: action[0]), steps=3000, settings=settings)
    assert agent.act([0.0])[0] == approx([0.25], abs=0.05)


@pytest.mark.slow
def test_exploration_has_its_noise_and_its_share_of_random_actions():
    actions = []
    recorder = quiz(UNIT, lambda _, action: actions.append(action[0]) or 0)
    learner = {"warmup": 0, "learning_rate": 0, "action_noise": 0.05, "random_share": 0.25}
    canter.train(recorder, steps=2000, settings=tiny("td3", learner=learner))
    is_far = np.abs(actions) > 0.2
    assert is_far.mean() == approx(0.25 * 0.8, abs=0.04)
    assert np.array(actions)[~is_far].std() == approx(0.056, abs=0.008)


@pytest.mark.slow
def test_epsilon_falls_over_its_share_of_the_run(tmp_path):
    learner = {"warmup": 0, "exploration": 0.5, "final_epsilon": 0.2, "rollout": 32}
    canter.train(Ladder, steps=512, out=tmp_path, settings=tiny("dqn", learner=learner))
    assert [row["policy/epsilon"] for row in rows(tmp_path)] == approx([1, 0.6, 0.2, 0.2])


@pytest.mark.slow
def test_dqn_learns_the_true_values(tmp_path):
    settings = tiny(
        "dqn",
        env={"kwargs": {"terminated": True}},
        learner={"tau": 1, "target_every": 50},
        rewards={"extrinsic": {"gamma": 0.9}},
    )
    canter.train(Ladder, steps=4000, out=tmp_path, settings=settings)
    values = canter.load_critic(tmp_path).values([[0], [1], [2]], mask=[[1, 1, 0]] * 3)
    assert values == approx([2.71, 1.9, 1], abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dqn", "sac"])
def test_a_forbidden_choice_is_never_made_and_a_closed_end_is_harmless(kind):
    # The doors assert that no locked one is chosen, warm-up included.
    agent = canter.train(f"{TASKS}:Doors", steps=2000, settings=tiny(kind))
    assert canter.evaluate(agent, f"{TASKS}:Doors", episodes=40).mean_return == 1
    log_probs = agent.log_prob(np.zeros((4, 1)), [2, 3, 4, 5], mask=[[1, 0, 1, 0]] * 4)
    assert np.exp(log_probs[[1, 3]]).tolist() == [0, 0]
    assert np.exp(log_probs).sum() == approx(1)


@pytest.mark.slow
def test_each_branch_has_its_own_temperature(tmp_path):
    # One branch pays ten times as much, so it needs ten times the temperature to stay as open.
    task = quiz(spaces.MultiDiscrete([2, 2]), lambda _, action: action[0] + 0.1 * action[1])
    learner = {"target_entropy_share": 0.7, "updates_per_step": 1, "schedule": "linear"}
    agent = canter.train(task, steps=5000, out=tmp_path, settings=tiny("sac", learner=learner))
    actions, _ = agent.act_batch(np.zeros((4000, 1)), deterministic=False)
    assert actions.mean(0) == approx([0.81, 0.81], abs=0.06)  # 0.7 bits each.
    last = rows(tmp_path)[-1]
    assert last["policy/temperature_0"] > 4 * last["policy/temperature_1"]


@pytest.mark.slow
def test_importance_weights_undo_the_bias_of_priorities(tmp_path):
    """A rare payout has a large error and is drawn often, which alone would inflate its value."""
    lottery = quiz(spaces.Discrete(1), lambda rng, _: rng.random() < 0.1)
    replay = {"priority": "td", "priority_exponent": 1, "size": 20_000}
    settings = tiny("dqn", replay=replay, learner={"updates_per_step": 0.5})
    canter.train(lottery, steps=4000, out=tmp_path, settings=settings)
    # Without the weights it settles at 0.25, where 0.1 (1 - v)^2 = 0.9 v^2.
    assert canter.load_critic(tmp_path).values([[0]]) == approx([0.1], abs=0.04)


@pytest.mark.slow
def test_priorities_spend_updates_on_large_errors(tmp_path):
    lottery = quiz(spaces.Discrete(1), lambda rng, _: rng.random() < 0.02)
    drawn = []

    def spy(batch):
        jax.debug.callback(lambda rewards: drawn.append(rewards.mean()), batch.rewards)
        return of(batch)

    of = Transitions.of
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Transitions, "of", spy)
        replay = {"priority": "td", "priority_exponent": 1, "size": 5000, "n_step": 1}
        canter.train(lottery, steps=2000, settings=tiny("dqn", replay=replay))
    assert np.mean(drawn[-200:]) > 0.1


@pytest.mark.slow
def test_a_warm_start_levels_dqns_target_and_lets_its_policy_act(tmp_path):
    settings = tiny(
        "dqn", learner={"warmup": 0, "exploration": 0.5, "final_epsilon": 0.2, "rollout": 32}
    )
    canter.train(Ladder, steps=128, out=tmp_path / "old", settings=settings)
    start = tmp_path / "old/agent.safetensors"
    canter.train(
        Ladder, steps=128, seed=1, out=tmp_path / "new", warm_start=start, settings=settings
    )
    new = load_file(tmp_path / "new/checkpoints/0/state.safetensors")
    name = "actor.head.logits.weight"
    assert np.array_equal(new[f"agent.learner.target.{name}"], load_file(start)[name])
    assert new["agent.learner.policy.actor.head.noise"] == approx(0.05)


def test_a_mask_that_allows_nothing_does_not_pick_the_first_choice():
    values, mask = jnp.array([1, 5, 3, 2, 9.0]), jnp.array([0, 0, 0, 1, 0], bool)
    assert best_choices(values, (3, 2), mask).tolist() == [1, 0]
