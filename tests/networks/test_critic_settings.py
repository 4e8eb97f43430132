"""`network.critic` sizes the critics apart from the actor."""

import json
import logging
import shutil

import numpy as np
import pytest
from gymnasium import spaces
from helpers import RIDDLE, WALK, assert_resumes_exactly, new_pipeline, rows, tiny, weights
from manual import ROOT, examples
from safetensors.numpy import load_file

import canter
from canter.agent.file import FORMAT
from canter.core.tensors import to_tensors
from canter.envs.describe import describe
from canter.envs.settings import EnvSettings
from canter.learners.kinds import LEARNERS
from canter.networks.critic import critics_in
from canter.runs.checkpoints import FORMAT as CHECKPOINT

CRITIC = {"hidden": [24, 12], "activation": "elu", "layer_norm": True}
VECTOR, CHOICE = spaces.Box(-1, 1, (3,)), spaces.Discrete(2)


def built(kind, critic, observation=VECTOR, learner=None, **network):
    action = CHOICE if kind == "dqn" else VECTOR
    settings = tiny(kind, network={"critic": critic, **network}, learner=learner or {})
    settings |= {"cloning": {"demos": "unread"}} if kind == "bc" else {}
    return new_pipeline(describe(observation, action, EnvSettings(), masked=False), settings)


def critic_tensors(run):
    newest = max(run.glob("checkpoints/*/state.safetensors"), key=lambda x: int(x.parent.name))
    return {k: x for k, x in load_file(newest).items() if k.startswith("agent.learner.critic.")}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = tmp_path_factory.mktemp("critic")
    settings = tiny(network={"critic": CRITIC}, checkpoint={"every": 1024})
    canter.train(WALK, steps=2048, out=run, settings=settings)
    return run


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("kind", ["ppo", "trpo", "poca", "sac", "td3", "ddpg"])
def test_each_critic_has_the_sizes_asked_for_and_the_actor_keeps_its_own(kind):
    pipeline = built(kind, CRITIC)
    critics = critics_in(pipeline.learner)
    assert len(critics) == {"sac": 4, "td3": 4, "ddpg": 2}.get(kind, 1)
    for critic in critics:
        assert [layer.weight.shape[1] for layer in critic.body.layers] == [24, 12]
        assert [norm.scale.shape for norm in critic.body.norms] == [(24,), (12,)]
        assert critic.body.activation == "elu"
    np.testing.assert_equal(to_tensors(pipeline.policy), to_tensors(built(kind, None).policy))


def test_the_manuals_plugin_learner_gets_the_sizes_with_no_code_of_its_own(monkeypatch):
    monkeypatch.setattr(LEARNERS, "_parts", dict(LEARNERS))
    exec(dict(examples(ROOT / "docs/extending.md"))["a2c.py"], {"__name__": __name__})
    settings = {"learner": {"kind": "a2c"}, "network": {"critic": CRITIC}}
    learner = new_pipeline(describe(VECTOR, VECTOR, EnvSettings(), masked=False), settings).learner
    assert (learner.critic.body.size, learner.policy.actor.body.size) == (12, 64)


def test_what_the_section_leaves_out_is_the_actors():
    entities = spaces.Sequence(VECTOR)
    learner = built("ppo", {"memory": 0, "attention": 8}, entities, memory=6).learner
    trunk, body = learner.critic.trunk, learner.critic.body
    assert (trunk.lstm, trunk.attention.output.bias.size, body.size) == (None, 8, 32)
    assert (learner.critic_memory_size, learner.policy.memory.recurrent) == (0, 12)


@pytest.mark.parametrize(
    ("kind", "critic", "more", "problem"),
    [
        ("dqn", CRITIC, {}, "network.critic: dqn has no critic network to size: its Q-network is"),
        ("softq", CRITIC, {}, "softq has no critic network to size: its Q-network is part"),
        ("bc", CRITIC, {}, "bc has no critic network to size: it imitates"),
        ("trpo", CRITIC, {"learner": {"critic": "linear"}}, "baseline is a regression"),
        ("poca", {"memory": 4}, {}, "network.critic.memory: a group's critic has no LSTM"),
        ("ppo", {"hiden": [4]}, {}, "network.critic.hiden: no such setting. Did you mean 'hidden'"),
        ("ppo", {"hidden": [0]}, {}, "network.critic.hidden.0: should be greater than or equal"),
        (
            "ppo",
            {"hidden": []},
            {"inputs": {"observation": {"goal": True}}},
            "network.critic.hidden: a goal sets the last dense layer",
        ),
    ],
)
def test_a_section_that_cannot_apply_is_refused_with_the_reason(kind, critic, more, problem):
    with pytest.raises(canter.UsageError, match=problem):
        built(kind, critic, **more)


@pytest.mark.slow
def test_a_run_learns_resumes_and_gives_its_critic(run):
    assert canter.evaluate(canter.load(run), WALK).success_rate > 0.7
    # Once every episode succeeds, little variance is left to explain.
    assert max(row["critic/explained_variance"] for row in rows(run)) > 0.3
    assert critic_tensors(run)["agent.learner.critic.body.dense.1.weight"].shape == (24, 12)
    near, far = canter.load_critic(run).values([[0.05, 0.05], [0.9, 0.9]])
    assert near > far
    assert_resumes_exactly(run)


@pytest.mark.slow
def test_the_agent_file_does_not_hold_it_and_inspect_shows_it_for_the_run(run, cli):
    assert "critic" not in FORMAT.read(run / "agent.safetensors")[1]["network"]
    described = json.loads(cli("inspect", run / "agent.safetensors", "--json").out)
    assert "critic" not in described["network"]
    described = json.loads(cli("inspect", run, "--json").out)
    assert CRITIC.items() <= described["settings"]["network"]["critic"].items()


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [{"network.critic": None}, {"network.critic.activation": "relu"}, {"network.critic.memory": 2}],
)
def test_it_cannot_change_on_resume(change, run):
    with pytest.raises(canter.UsageError, match=r"network\.critic.*cannot change on resume"):
        canter.resume(run, settings=change)


def test_a_run_from_before_the_setting_resumes_but_cannot_gain_it(tmp_path):
    canter.train(WALK, steps=128, out=tmp_path, settings=tiny())
    file, config = tmp_path / "checkpoints/128/state.safetensors", tmp_path / "config.yaml"
    tensors, body = CHECKPOINT.read(file)
    del body["fixed"]["network.critic"]
    CHECKPOINT.write(file, tensors, body)
    config.write_text(config.read_text().replace("  critic: null\n", ""))
    # Another activation would fit the stored tensors, so only the check can notice it.
    with pytest.raises(canter.UsageError, match=r"network\.critic: this cannot change on resume"):
        canter.resume(tmp_path, steps=256, settings={"network.critic.activation": "relu"})
    assert canter.resume(tmp_path, steps=256).provenance.step == 256


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "carries_critic"),
    [({}, True), ({"network.critic.activation": "relu"}, False), ({"network.critic": None}, False)],
)
def test_a_warm_start_takes_the_critic_only_at_the_same_sizes(
    change, carries_critic, finished, tmp_path, caplog
):
    settings = tiny(learner={"learning_rate": 1e-12}) | change
    agent = canter.train(WALK, steps=128, out=tmp_path, warm_start=finished, settings=settings)
    name = "agent.learner.critic.body.dense.0.weight"
    old, new = critic_tensors(finished)[name], critic_tensors(tmp_path)[name]
    assert (old.shape == new.shape) == ("network.critic" not in change)
    assert (old.shape == new.shape and np.allclose(old, new)) == carries_critic
    assert ("has another network.critic" in caplog.text) != carries_critic
    name = "actor.body.dense.0.weight"
    assert weights(agent)[name] == weights(canter.load(finished, latest=True))[name]


@pytest.mark.slow
def test_the_banner_names_the_critics_layers(caplog):
    with caplog.at_level(logging.INFO, "canter"):
        canter.train(WALK, steps=128, settings=tiny(network={"critic": CRITIC}))
    assert "swish layers of 32, critics with elu layers of 24x12, rollout" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "actor", "critic"), [("sac", 0, 4), ("ppo", 4, 0)])
def test_the_critics_and_the_actor_may_differ_in_memory(kind, actor, critic, tmp_path):
    network = {"memory": actor, "sequence": 4, "burn_in": 2, "critic": {"memory": critic}}
    settings = tiny(kind, network=network, checkpoint={"every": 128})
    agent = canter.train(RIDDLE, steps=256, out=tmp_path, settings=settings)
    assert (agent.policy.memory.size, agent.policy.settings.window) == (2 * actor, (2, 4))
    assert_resumes_exactly(tmp_path)
