"""A run on a Unity game stores the game's package, and its models follow that."""

import shutil
import sys
from pathlib import Path

import onnx
import pytest
from helpers import tiny, write_settings
from players import base_port, block, build_player
from unity_runtimes.games import game, without_noise
from unity_runtimes.trials import differences

import canter
from canter.export import rules

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs sh")]

RUN = Path("results/ppo/3DBall")


@pytest.fixture
def unity(cli, tmp_path):
    def run(package, *flags):
        file = write_settings(tmp_path / "a.yaml", {"behaviors": {"3DBall": block(600)}})
        player = build_player(tmp_path, "--package", package)
        return cli("unity", file, "--env", player, "--base-port", base_port(), *flags)

    return run


def test_the_model_follows_the_game_through_an_upgrade(unity, cli):
    for package, named, flags in (("1.0.8", "1.0 to 1.6", ()), ("2.0.1", "2.x", ["--resume"])):
        result = unity(package, *flags)
        assert result.code == 0, result.err
        assert f"for ML-Agents package {named}" in result.err
        agent = canter.load(RUN)
        assert agent.provenance.unity_package == package
        sensors = [leaf.shape for leaf in agent.behaviour.observation.leaves.values()]
        model = without_noise(onnx.load(RUN.with_suffix(".onnx")))
        played = game(package, model, sensors, agent.behaviour.codec.continuous, ())
        assert differences(agent, played, sensors)[0] < 1e-4
    # A best agent from before the upgrade is exported for today's game too.
    older = agent.provenance.model_copy(update={"unity_package": "1.0.8"})
    canter.Agent(agent.policy, older).save(RUN / "best.safetensors")
    assert "package 2.x." in cli("export", RUN, "--best", "--for", "unity", "--out", "a.onnx").out


def test_a_network_that_the_game_cannot_run_is_refused_before_training(unity, monkeypatch):
    monkeypatch.setitem(rules._ACTIVATIONS, "swish", lambda values: values.op("Hardmax"))
    result = unity("2.0.1")
    assert result.code == 2
    assert "2.x cannot have the operator Hardmax" in result.err
    assert not RUN.exists()


def test_canter_train_stores_the_package_and_warns_at_the_start(tmp_path, caplog):
    player, seen = build_player(tmp_path, "--package", "1.9.1"), []
    settings = tiny(env={"count": 1, "frame_stack": 2, "kwargs": {"port": base_port()}})
    agent = canter.train(
        player, settings=settings, steps=400, callback=lambda _: seen.append(caplog.text)
    )
    assert agent.provenance.unity_package == "1.9.1"
    assert "1.8 and 1.9 cannot have stacked frames" in seen[0]


def test_a_composed_agent_is_exported_for_the_game_of_its_parents(tmp_path):
    player = build_player(tmp_path, "--package", "2.0.1")
    settings = tiny("softq", env={"count": 1, "kwargs": {"port": base_port()}})
    canter.train(player, settings=settings, steps=200, out=tmp_path / "first")
    runs = tmp_path / "first", shutil.copytree(tmp_path / "first", tmp_path / "second")
    composed = canter.compose(runs, updates=1)
    assert composed.export(tmp_path / "a.onnx", "unity").packages == "2.x"
