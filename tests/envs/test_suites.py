"""The ids of popular suites, and MiniGrid's missions."""

import importlib
import json
import re
import subprocess
import sys

import gymnasium
import minigrid.core.mission
import mujoco
import numpy as np
import onnxruntime
import pytest
from helpers import collect, opened, tiny

import canter
from canter.core.errors import EnvError, UsageError
from canter.core.observations import as_stored
from canter.envs.building.suites import SUITES, backend_named_by

EXAMPLES = {
    "ALE/Pong-v5": "ale_py",
    "BabyAI-GoToLocal-v0": "minigrid",
    "highway-fast-v0": "highway_env",
    "FetchReach-v4": "gymnasium_robotics",
    "dm_control/cartpole-balance-v0": "dm_control",
}


@pytest.mark.slow
def test_an_id_imports_its_suite_and_no_other():
    pytest.importorskip("dm_control", reason="the dev extra leaves it out from Python 3.13 on")
    script = f"""
import json, sys
from canter.envs.building.registries import look_up
names, modules = {list(EXAMPLES)}, {list(EXAMPLES.values())}
print(json.dumps([[look_up(x).id, [m for m in modules if m in sys.modules]] for x in names]))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    modules = list(EXAMPLES.values())
    expected = [[name, modules[: n + 1]] for n, name in enumerate(EXAMPLES)]
    assert json.loads(output.splitlines()[-1]) == expected


@pytest.mark.parametrize(("name", "module"), EXAMPLES.items())
def test_a_missing_suite_is_named(name, module, monkeypatch):
    monkeypatch.setattr(gymnasium, "registry", {})
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=f"needs {module}, .* pip install"):
        opened(name)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_id_of_a_suite_is_recognised():
    from mujoco_playground import registry

    for suite in SUITES:
        importlib.import_module(package := suite.modules[-1])
        specs = gymnasium.registry.values()
        ids = [x.id for x in specs if str(x.entry_point).startswith(f"{package}.")]
        # Shimmy's adapters are no tasks, and Gymnasium has the ids of mujoco-py's tasks too.
        ids = [x for x in ids if not re.fullmatch(r"GymV.*|[A-Za-z2]+-v[23]", x)]
        assert ids or package == "shimmy"
        assert not [x for x in ids if not (re.match(suite.ids, x) or re.match(suite.may_have, x))]
    assert {backend_named_by(name) for name in registry.ALL_ENVS} == {"playground"}
    plain = {name for x in gymnasium.registry for name in (x, x.rpartition("-v")[0])}
    assert {backend_named_by(name) for name in plain} == {"gymnasium"}


def test_the_users_own_names_win_over_playgrounds(tmp_path, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "PointMass-v0", None)
    (tmp_path / "playground.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert backend_named_by("PointMass") == backend_named_by("playground:make") == "gymnasium"


@pytest.mark.slow
@pytest.mark.parametrize("target", ["FetchReach-v4", lambda: gymnasium.make("FetchPush-v4")])
def test_robotics_on_a_new_mujoco_names_the_fix(target):
    robotics = importlib.import_module("gymnasium_robotics")
    if robotics.__version__ != "1.4.2" or mujoco.mj_versionString().startswith("3.11."):
        pytest.skip("these releases work together")
    with pytest.raises(UsageError, match=r'pip install "mujoco<3\.12"'):
        opened(target)


def test_a_mission_that_never_varies_is_left_out():
    with opened("MiniGrid-DoorKey-5x5-v0") as envs:
        behaviour = envs.env_info.behaviour
    assert list(behaviour.observation.leaves) == ["observation.direction", "observation.image"]
    assert not behaviour.dropped  # A warm start would go on to drop the next task's mission.


@pytest.mark.parametrize("name", ["MiniGrid-Fetch-5x5-N2-v0", "BabyAI-MiniBossLevel-v0"])
def test_a_varying_mission_can_be_read_back(name):
    env = gymnasium.make(name)
    missions = [env.reset(seed=seed)[0]["mission"] for seed in range(30)]
    with opened(name) as envs:
        leaf = envs.env_info.behaviour.observation.leaves["observation.mission"]
    rows = as_stored("mission", leaf, missions)
    read = [" ".join(leaf.words[n - 1] for n in row if n) for row in rows]
    assert read == [mission.replace(",", "") for mission in missions]


class Orders(gymnasium.Env):
    """Both missions have the same words, and only their order tells which action pays."""

    MISSIONS = ("left, not right", "right, not left")
    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Dict(
        mission=minigrid.core.mission.MissionSpace(lambda text: text, [list(MISSIONS)])
    )

    def __init__(self, instead=None):
        self.instead = instead

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        return {"mission": self.instead or self.MISSIONS[self.side]}, {}

    def step(self, action):
        return {"mission": self.MISSIONS[self.side]}, float(action == self.side), True, False, {}


@pytest.mark.slow
def test_an_agent_follows_its_mission(tmp_path):
    canter.train(Orders, steps=1024, out=tmp_path / "run", settings=tiny())
    agent = canter.load(tmp_path / "run")
    assert [agent.act({"mission": text})[0] for text in Orders.MISSIONS] == [0, 1]
    agent.export(file := tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(file)
    (actions,) = session.run(None, {"observation.mission": np.array([[1, 2, 3], [3, 2, 1]])})
    assert actions.tolist() == [0, 1]
    assert b"1 left, 2 not, 3 right" in file.read_bytes()


@pytest.mark.parametrize(
    ("mission", "message"), [("up", "the word 'up'"), ("not not not left", "at most 3")]
)
def test_a_mission_outside_its_space_is_an_error(mission, message):
    with pytest.raises(EnvError, match=message), opened(lambda: Orders(mission)) as envs:
        collect(envs, 1)
