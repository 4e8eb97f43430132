"""Runs that learn from tables: their agents, folders and exports, and going on in environments."""

import json
import shutil

import gymnasium
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from helpers import tiny
from table_logs import flags

import canter
from canter.core.tensors import to_tensors

pytestmark = pytest.mark.slow

PLANT = {"observation": ["temp", "mode"], "action": ["valve", "fan", "rpm"], "episode": "day"}
SWING = {"observation": ["cos", "sin", "speed"], "action": "torque", "reward": "r", "episode": "e"}


def plant_log():
    """The valve follows the temperature, and the fan and the pump follow the mode."""
    rng = np.random.default_rng(0)
    temp, is_eco = rng.uniform(10, 30, 400), rng.random(400) < 0.5
    return pd.DataFrame(
        {
            "day": np.arange(400) % 10,
            "temp": temp,
            "mode": np.where(is_eco, "eco", "boost"),
            "valve": 100 - 2 * temp,
            "fan": np.where(is_eco, "off", "high"),
            "rpm": np.where(is_eco, 900, 3000),
        }
    )


def swing_log():
    seen = np.random.default_rng(0).uniform(-1, 1, (200, 3))
    columns = dict(zip(SWING["observation"], seen.T, strict=True))
    return columns | {"torque": 0.5 + seen[:, 1], "r": -seen[:, 0], "e": np.arange(200) // 20}


def clone(table, data, steps=512, **arguments):
    settings = tiny("bc", data=data, network={"squash": True})
    return canter.train(table, steps=steps, settings=settings, progress=False, **arguments)


def assert_same_weights(one, other):
    np.testing.assert_equal(to_tensors(one.policy), to_tensors(other.policy))


@pytest.fixture(scope="module")
def plant_run(tmp_path_factory):
    clone(plant_log(), PLANT, 20_000, out=(out := tmp_path_factory.mktemp("plant") / "run"))
    return out


@pytest.fixture(scope="module")
def swing_run(tmp_path_factory):
    clone(swing_log(), SWING, 4096, out=(out := tmp_path_factory.mktemp("swing") / "run"))
    return out


def test_a_loaded_agent_takes_rows_and_answers_in_the_tables_words(plant_run):
    agent, log = canter.load(plant_run / "agent.safetensors"), plant_log()
    action, _ = agent.act({"temp": 20.5, "mode": "eco"})
    assert (action["fan"], action["rpm"]) == ("off", 900)
    assert action["valve"] == pytest.approx(59, abs=2)
    assert agent.act({" Temp": 20.5, "MODE": "Eco", "other": None})[0] == action
    for row in (log.iloc[3], log.iloc[[3]], list(log.itertuples())[3]):
        assert agent.act(row)[0]["fan"] == log.fan[3]
    actions, _ = agent.act_batch(log)
    assert actions["fan"].tolist() == log.fan.tolist()
    assert actions["rpm"].tolist() == log.rpm.tolist()
    swapped = log.assign(fan=log.fan.map({"off": "high", "high": "off"}))
    assert (agent.log_prob(log, log) > agent.log_prob(log, swapped)).all()


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"temp": 20, "mode": "turbo"}, "'mode', 'turbo' is not one of its words.*boost, eco"),
        ({"temp": 20}, "no single entry 'mode'. It needs temp, mode"),
        ({"temp": None, "mode": "eco"}, "in the column 'temp', a value is missing"),
        ({"temp": [1, 2], "mode": "eco"}, r"'temp' has shape \[2\]"),
        (np.zeros(2), "should be a dict of temp, mode"),
    ],
)
def test_an_agent_refuses_a_row_that_it_cannot_read(observation, message, plant_run):
    with pytest.raises(canter.UsageError, match=message):
        canter.load(plant_run).act(observation)


def test_the_export_and_inspect_tell_the_numbering(plant_run, cli):
    assert cli("export", plant_run, "--out", "plant.onnx").code == 0
    columns = json.loads(onnx.load("plant.onnx").metadata_props[0].value)["columns"]
    assert columns["mode"] == {"entry": "observation.mode", "words": {"boost": 0, "eco": 1}}
    assert json.loads(cli("inspect", plant_run, "--json").out)["agent"]["columns"] == columns
    inputs = {"observation.numbers": np.float32([[20]]), "observation.mode": np.int64([0])}
    fan, rpm = onnxruntime.InferenceSession("plant.onnx").run(["action.fan", "action.rpm"], inputs)
    assert (fan[0], rpm[0]) == (columns["fan"]["words"]["high"], 3000)


def test_a_run_from_another_keeps_its_words_and_bounds(plant_run):
    log = plant_log().query("mode == 'eco' and temp < 20")
    agent = clone(log, PLANT, warm_start=plant_run)
    assert agent.behaviour == canter.load(plant_run).behaviour


def test_a_run_from_python_resumes_exactly_in_memory_and_in_a_moved_folder(tmp_path, cli):
    table, steady = swing_log(), {"learner.schedule": "constant"}
    settings = tiny("bc", data=SWING) | steady
    whole, half = (canter.train(table, steps=n, settings=settings) for n in (1024, 512))
    canter.train(table, steps=512, settings=settings, out=tmp_path / "run")
    table["torque"][:] = 0
    assert_same_weights(canter.resume(half, steps=1024), whole)
    shutil.move(tmp_path / "run", tmp_path / "moved")
    assert "demos: canter-table-" in (tmp_path / "moved/config.yaml").read_text()
    assert cli("resume", "moved", "--steps", 1024).code == 0
    assert_same_weights(canter.load(tmp_path / "moved"), whole)


def test_each_seed_keeps_its_table_and_a_replaced_run_does_not(tmp_path):
    clone(swing_log(), SWING, out=tmp_path, seeds=2)
    before = {file.name for file in tmp_path.glob("seed-*/*.arrow")}
    clone(swing_log() | {"r": np.ones(200)}, SWING, out=tmp_path, seeds=2, force=True)
    after = [file.name for file in tmp_path.glob("seed-*/*.arrow")]
    assert len(before) == 1 and len(after) == 2 and not before & set(after)
    assert [x.provenance.step for x in canter.resume(tmp_path, steps=1024)] == [1024, 1024]


def test_a_runs_settings_take_the_bounds_of_another_table(swing_run):
    settings = {"cloning.demos": swing_log() | {"torque": np.linspace(-7, 7, 200)}}
    agent = canter.train(swing_run / "config.yaml", steps=512, settings=settings)
    assert agent.behaviour.action.leaves["action"].high == (7,)


def test_an_environment_gets_the_very_actions_of_the_agent(swing_run, cli):
    agent, env = canter.load(swing_run), gymnasium.make("Pendulum-v1")
    observation, total = env.reset(seed=0)[0], 0
    for _ in range(200):
        observation, reward, *_ = env.step(agent.act(observation)[0])
        total += reward
    result = cli("eval", swing_run, "--set=env.id=Pendulum-v1", "--episodes=1", "--json")
    assert json.loads(result.out)["mean_return"] == pytest.approx(total, rel=1e-4)
    by_name = dict(zip(SWING["observation"], observation, strict=True))
    assert agent.act(by_name)[0] == agent.act(observation)[0]
    cli("record", swing_run, "--set=env.id=Pendulum-v1", "--episodes=1", "--out=swing-v0")
    assert "action: box float32[1] from -2 to 2" in cli("inspect", "swing-v0").out


def test_going_online_keeps_the_bounds_and_the_table(swing_run, tmp_path):
    settings = tiny("sac")
    out = tmp_path / "online"
    agent = canter.train("Pendulum-v1", steps=128, settings=settings, warm_start=swing_run, out=out)
    assert agent.behaviour.action == canter.load(swing_run).behaviour.action
    assert [x.name for x in out.glob("*.arrow")] == [x.name for x in swing_run.glob("*.arrow")]
    assert canter.resume(out, steps=256).provenance.step == 256


def test_a_file_beside_an_environment_takes_its_spaces(tmp_path, cli):
    pd.DataFrame(swing_log()).to_csv(tmp_path / "log.csv")
    words = ["log.csv", "--algo=bc", "--steps=512", "--set=evaluation.every=0", *flags(SWING)]
    assert cli("train", *words, "--set=env.id=Pendulum-v1", "--out=run").code == 0
    assert canter.load("run").behaviour.action.leaves["action"].low == (-2,)
    result = cli("train", *words, "--set=env.id=CartPole-v1")
    assert "3 value(s) where 4 are needed" in result.err


def test_a_replay_needs_the_rewards_named():
    settings = tiny("sac", data=SWING | {"reward": None}) | {"replay.demos": swing_log()}
    with pytest.raises(canter.UsageError, match=r"data\.reward: a replay learns from"):
        canter.train("Pendulum-v1", settings=settings)


def test_an_agent_needs_no_column_that_only_critics_read():
    settings = tiny("bc", data=PLANT, network={"inputs": {"mode": {"critic_only": True}}})
    agent = canter.train(plant_log(), steps=512, settings=settings)
    assert agent.act({"temp": 20})[0] == agent.act({"temp": 20, "mode": "eco"})[0]


def test_a_search_keeps_the_table_beside_its_winner(tmp_path):
    arguments = {"space": {"learner.dropout": [0.0, 0.1]}, "seeds": 2, "workers": 1, "trials": 1}
    arguments |= {"steps": 512, "settings": tiny("bc", data=SWING), "out": tmp_path}
    del arguments["settings"]["evaluation"]
    result = canter.tune(swing_log(), **arguments)
    (copy,) = tmp_path.glob("*.arrow")
    assert f"demos: {copy.name}" in result.file.read_text()
    assert canter.tune(swing_log(), **arguments).scores == result.scores
