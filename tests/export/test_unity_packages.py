"""Each ML-Agents package gets a model that acts as the agent does, when that package plays it."""

import dataclasses
import functools
import json

import numpy as np
import onnx
import pytest
from pytest import approx
from unity_runtimes.barracuda import RefusedError
from unity_runtimes.games import BARRACUDA, game, without_noise
from unity_runtimes.trials import CAMERA, ENTITIES, GRID, RAYS, differences, unity_agent

import canter
from canter.core.errors import UsageError
from canter.export import rules
from canter.networks.policy import Policy
from canter.unity.model_formats import model_format

PACKAGES = [*BARRACUDA, "3.0.0"]
GOAL = {"inputs": {"0": {"goal": True}}}
AGENTS = {
    "vectors": ("1.0", [RAYS, (3,)], 2, (), {"layer_norm": True, "activation": "gelu"}),
    "masks": ("1.0", [RAYS], 0, (3, 4), {"activation": "swish"}),
    "camera": ("1.0", [(17, 16, 3)], 1, (), {"vision": "resnet"}),
    "grid": ("1.0", [GRID], 0, (4,), {"inputs": {"0": {"kind": "vector"}}}),
    "tiny grid": ("1.0", [(3, 2, 2)], 2, (), {"residual": True}),
    "memory": ("1.0", [RAYS], 2, (), {"memory": 5}),
    "entities": ("1.8", [ENTITIES], 2, (), {}),
    "all of 1.0": ("1.0", [(2,), CAMERA, RAYS, GRID], 0, (3, 4), {"memory": 5} | GOAL),
    "hybrid": ("1.7", [RAYS], 2, (3, 2), {}),
    "all of 1.8": ("1.8", [(2,), CAMERA, ENTITIES, GRID, (3, 2)], 2, (3, 4), {"memory": 5} | GOAL),
    "frames": ("2.0", [CAMERA, ENTITIES], 2, (3, 2), {"frames": 2, "previous_action": True}),
}
"""The first package that can run each, its sensors, continuous actions, branches and network."""


@functools.cache
def agent_of(name):
    _, *spec, network = AGENTS[name]
    return unity_agent("3.0.0", *spec, **network)


@pytest.fixture
def exported(tmp_path):
    def export(agent, package):
        agent.export(tmp_path / "model.onnx", "unity", package=package)
        return onnx.load(tmp_path / "model.onnx")

    return export


def playing(name, package, model):
    return game(package, without_noise(model), *AGENTS[name][1:4])


@pytest.mark.slow
@pytest.mark.parametrize("package", PACKAGES)
def test_a_wholly_masked_branch_is_open_as_in_training(package, exported):
    played = playing("masks", package, exported(agent_of("masks"), package))
    seen = [np.random.default_rng(0).standard_normal((20, *RAYS), np.float32)]
    closed, opened = (played.decide(seen, np.tile([0, 1, 1, *[x] * 4], (20, 1)))[1] for x in (0, 1))
    assert opened[:, 1].any()
    assert closed.tolist() == opened.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENTS)
def test_every_package_plays_its_model_as_the_agent_acts(name, exported):
    agent, (since, sensors, *_) = agent_of(name), AGENTS[name]
    models = functools.cache(lambda format: exported(agent, ".".join(map(str, format.since))))
    for package in PACKAGES:
        if package < since:
            with pytest.raises(UsageError, match=r"cannot have .* upgrade the game"):
                exported(agent, package)
            continue
        model = models(model_format(package))
        onnx.checker.check_model(model, full_check=True)
        played = playing(name, package, model)
        assert differences(agent, played, sensors, steps=3) == approx((0, 0), abs=1e-5), package
        if package in BARRACUDA:
            assert played.engine.warnings == played.engine.hazards == []


@pytest.mark.slow
def test_the_deterministic_box_gives_the_most_likely_action(exported):
    agent, spec = agent_of("hybrid"), AGENTS["hybrid"][1:4]
    model = exported(agent, "2.2.1")
    gap, others = differences(agent, game("2.2.1", model, *spec), spec[0], deterministic=True)
    assert gap < 1e-5
    assert others == 0
    assert min(differences(agent, game("2.0.1", model, *spec), spec[0], deterministic=True)) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("package", ["1.0.8", "1.9.1"])
def test_package_1_draws_from_the_agents_probabilities(package, exported):
    agent, seen, allowed = agent_of("masks"), np.ones((4, *RAYS)), np.ones((4, 7), bool)
    allowed[:, 1] = False
    played = game(package, exported(agent, package), *AGENTS["masks"][1:4])
    played.decide([seen], allowed)
    first, second = played.log_probs
    expected = agent.log_prob((seen,), (np.array([[2, n] for n in range(4)]),), mask=allowed)
    assert first[0, 2] + second[0] == approx(expected, abs=1e-5)
    assert np.exp(first[0, 1]) < 1e-20


# A model for package 3 is the graph that release 0.1.0 wrote for every game.


@pytest.mark.slow
def test_package_1_refuses_a_model_for_package_3(exported):
    with pytest.raises(RefusedError, match="its version is 3"):
        playing("hybrid", "1.9.1", exported(agent_of("hybrid"), "3"))


@pytest.mark.slow
def test_package_2_scrambles_the_entities_of_a_model_for_package_3(exported):
    played = playing("entities", "2.0.1", exported(agent_of("entities"), "3"))
    assert differences(agent_of("entities"), played, [ENTITIES])[0] > 0.05


@pytest.mark.slow
def test_package_2_loses_the_memory_of_a_model_for_package_3_that_has_a_camera(exported):
    agent, sensors = agent_of("all of 1.0"), AGENTS["all of 1.0"][1]
    played = playing("all of 1.0", "2.0.1", exported(agent, "3"))
    assert played.engine.warnings
    assert differences(agent, played, sensors, steps=1) == (0, 0)
    assert played.memories["recurrent_in"].shape[1] == 1 < agent.policy.memory.size


@pytest.mark.slow
def test_package_1_is_fed_the_sensors_that_only_the_critic_reads(exported):
    sensors, hidden = [(2,), GRID, RAYS, (5, 5, 1)], {"critic_only": True}
    agent = unity_agent("1.0.8", sensors, 2, (), inputs={"0": hidden, "1": hidden})
    played = game("1.0.8", without_noise(exported(agent, None)), sensors, 2, ())
    assert differences(agent, played, sensors, steps=1)[0] < 1e-5


def test_package_1_cannot_skip_a_dropped_sensor(exported):
    agent = unity_agent("1.9.1", [RAYS], 2, ())
    behaviour = dataclasses.replace(agent.behaviour, dropped=("1",))
    policy = Policy(behaviour, agent.policy.settings, np.random.default_rng(0))
    with pytest.raises(UsageError, match=r"1\.8 and 1\.9 cannot have a dropped sensor"):
        exported(canter.Agent(policy, agent.provenance), None)


def test_an_operator_that_barracuda_lacks_is_refused(exported, monkeypatch, tmp_path):
    monkeypatch.setitem(rules._ACTIVATIONS, "tanh", lambda values: values.op("Sin"))
    with pytest.raises(UsageError, match=r"1\.0 to 1\.6 cannot have the operator Sin"):
        exported(unity_agent("1.0.8", [RAYS], 2, (), activation="tanh"), None)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("version", "packages"),
    [
        ("1", "1.0 to 1.6"),
        ("1.6.0-preview", "1.0 to 1.6"),
        ("1.7.2", "1.7"),
        ("1.8", "1.8 and 1.9"),
        ("2.x", "2.x"),
        ("2.3.0-exp.3", "2.x"),
        ("3.0.0-exp.1", "3 and later"),
        ("10.1", "3 and later"),
    ],
)
def test_a_version_selects_its_format(version, packages):
    assert model_format(version).packages == packages


@pytest.mark.slow
def test_the_command_follows_the_agents_package_unless_it_is_given_one(cli, tmp_path):
    def export(file, *flags, code=0):
        result = cli("export", file, "--out", "model.onnx", *flags)
        assert result.code == code, result.err
        return result.out + result.err

    policy = agent_of("hybrid").policy
    for name, package in (("game", "2.0.1"), ("other", None)):
        provenance = agent_of("hybrid").provenance.model_copy(update={"unity_package": package})
        canter.Agent(policy, provenance).save(tmp_path / name)
    assert "for ML-Agents package 2.x." in (said := export("game", "--for", "unity"))
    assert "--package" not in said
    assert "for ML-Agents package 3 and later." in (said := export("other", "--for", "unity"))
    assert "--package 2.0.1" in said
    assert "package 1.7." in export("game", "--for", "unity", "--package", "1.7.2")
    described = json.loads(cli("inspect", "model.onnx", "--json").out)
    assert (described["packages"], described["unity_problems"]) == ("1.7", [])
    for version in ("0.30.0", "", "release_19"):
        assert "not a version" in export("game", "--for", "unity", "--package", version, code=2)
    assert "Add --for unity" in export("game", "--package", "2", code=2)
