"""Minari datasets: recording them, reading them, and fitting them to an environment."""

import json

import gymnasium
import minari
import numpy as np
import pytest
from demo_tasks import Pier, diver
from gymnasium import spaces
from helpers import DEMO_TASKS, JAX_TASKS, RIDDLE, TASKS, WALK, demonstrate, opened, tiny
from pytest import approx
from riddle import Riddle
from tasks import Quiz

import canter
from canter.demos.finding import read_recording
from canter.demos.fitting import rows_for
from canter.experience.demonstrations import Demonstrations, DemoSettings
from canter.experience.held_out import last_episodes

PIER = f"{DEMO_TASKS}:Pier"


def read(path):
    return read_recording(DemoSettings(demos=str(path)))


def rows_in(env, path):
    with opened(env) as envs:
        return rows_for(envs.env_info.behaviour, read(path), {})


@pytest.fixture(scope="module")
def dives(tmp_path_factory):
    return demonstrate(tmp_path_factory.mktemp("datasets"), Pier(), diver)


@pytest.mark.slow
@pytest.mark.parametrize("target", [WALK, f"{JAX_TASKS}:JaxWalk", f"{TASKS}:walk_vector"])
def test_minari_loads_the_episodes_that_an_evaluation_plays(target, cli, tmp_path, monkeypatch):
    canter.train(target, steps=1, out="run", settings=tiny())
    assert cli("record", "run", "--episodes", 6, "--seed", 3, "--out", "sets/walk-v1").code == 0
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))
    dataset, agent = minari.load_dataset("walk-v1"), canter.load("run")
    assert (dataset.spec.dataset_id, dataset.total_episodes) == ("walk-v1", 6)
    for episode in dataset:
        assert episode.actions == approx(agent.act_batch(episode.observations[:-1])[0], abs=1e-6)
        assert (episode.terminations | episode.truncations).tolist().index(True) == len(episode) - 1
        assert episode.terminations[-1] == episode.infos["is_success"][-1]
    returns = [episode.rewards.sum() for episode in dataset]
    if target == WALK:  # A JAX environment's noise depends on how its lanes are batched.
        scored = json.loads(cli("eval", "run", "--episodes", 6, "--seed", 3, "--json").out)
        assert returns == approx(scored["returns"])
    described = json.loads(cli("inspect", "walk-v1", "--json").out)
    assert (described["steps"], described["episodes"]) == (dataset.total_steps, 6)
    assert described["mean_return"] == approx(np.mean(returns))


@pytest.mark.slow
def test_a_recording_can_be_played_again_in_the_environment_that_minari_recovers(cli):
    settings = tiny(env={"max_steps": 7, "kwargs": {"g": 3}})
    canter.train("Pendulum-v1", steps=1, out="run", settings=settings)
    cli("record", "run", "--episodes", 1, "--sample", "--out", "set")
    dataset = minari.MinariDataset("set/data")
    env, episode = dataset.recover_environment(), dataset[0]
    env.reset(seed=0)
    steps = [env.step(action) for action in episode.actions]
    assert np.array([step[0] for step in steps]) == approx(episode.observations[1:])
    assert [step[3] for step in steps] == [False] * 6 + [True]

    assert "Replace it with --force" in cli("record", "run", "--out", "set").err
    assert cli("record", "run", "--out", "set", "--force", "--set", "env.id=absent").code == 2
    assert len(minari.MinariDataset("set/data")) == 1
    assert cli("record", "run", "--out", "set", "--force").code == 0
    assert len(minari.MinariDataset("set/data")) == 10


@pytest.mark.slow
@pytest.mark.parametrize("observation", ["cameras", "entities"])
def test_what_is_recorded_fits_its_own_environment_exactly(observation, cli):
    riddle = {"observation": observation, "actions": "hybrid", "mask": True}
    canter.train(RIDDLE, steps=1, out="run", settings=tiny(env={"kwargs": riddle}))
    assert cli("record", "run", "--episodes", 1, "--out", "set").code == 0
    with opened(RIDDLE, count=1, kwargs=riddle) as envs:
        rows = rows_for(envs.env_info.behaviour, read("set"), {})
        envs.reset(0)
        for name, column in rows.policy_input.observation.items():
            assert np.array_equal(column[:1], envs.records["current"][name])
            assert column.dtype == envs.records["current"][name].dtype
        assert (
            rows.policy_input.mask[0].tolist() == Riddle(**riddle).reset(seed=0)[1]["action_mask"]
        )
        assert read("set").observation_space == envs.env_info.behaviour.observation


def showing(picture, high):
    space = spaces.Box(0, high, picture.shape, picture.dtype)
    return lambda: Quiz(space, spaces.Discrete(2), lambda rng: (picture, 0), lambda *_: 0)


def test_one_picture_fits_each_layout_and_scale(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    forms = [(pixels, 255), (pixels.transpose(2, 0, 1), 255), (pixels / np.float32(255), 1)]
    for index, recorded in enumerate(forms):
        dataset = demonstrate(tmp_path / str(index), showing(*recorded)(), diver, episodes=1)
        for picture, high in forms:
            (found,) = rows_in(showing(picture, high), dataset).policy_input.observation.values()
            assert (found.dtype, found[0]) == (picture.dtype, approx(picture))


def test_arrow_datasets_and_entries_that_the_agent_does_not_see(tmp_path):
    space = spaces.Dict(note=spaces.Text(4), pair=spaces.Tuple([spaces.Discrete(3, start=5)] * 2))
    seen = {"note": "hi", "pair": (5, 7)}

    def make():
        return Quiz(space, spaces.Discrete(2), lambda rng: (seen, 0), lambda *_: 0)

    dataset = demonstrate(tmp_path, make(), diver, episodes=2, data_format="arrow")
    with opened(make, drop=["note", "pair.0"]) as envs:
        rows = rows_for(envs.env_info.behaviour, read(dataset), {})
    assert {k: x.tolist() for k, x in rows.policy_input.observation.items()} == {
        "observation.pair.1": [7] * 4
    }


def test_whole_episodes_are_held_out_and_every_step_is_dealt_once(dives):
    rows = rows_in(Pier, dives)
    assert last_episodes(rows.first, 0.2).held_from == np.flatnonzero(rows.first)[8]
    assert last_episodes(rows.first, 0).held_from == len(rows.first)
    shown = Demonstrations.of(rows, frames=1)
    steps = shown.as_steps(0, shown.stretch(3) + 2, lanes=3)
    before, after = (
        x.observation["observation"][steps.decided] for x in (steps.before, steps.after)
    )
    assert len(before) == (~rows.first).sum()
    assert after - before == approx(1 / Pier.LENGTH)
    assert steps.terminal[steps.decided].sum() == 10


def edit_metadata(dataset, **changes):
    file = dataset / "data/metadata.json"
    metadata = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: x for key, x in metadata.items() if x is not None}))


def overwrite(content):
    return lambda dataset: (dataset / "data/main_data.hdf5").write_bytes(content)


TRAP = gymnasium.envs.registration.EnvSpec("Trap-v0", "os:abort").to_json()
DAMAGE = {
    "Git LFS pointer": overwrite(b"version https://git-lfs.github.com/spec/v1\n"),
    "not a whole Minari dataset": overwrite(b"\x89HDF\r\n\x1a\n"),
    "does not support the dataset": lambda x: edit_metadata(x, minari_version="9.0"),
    "does not state its spaces": lambda x: edit_metadata(x, action_space=None, env_spec=TRAP),
    "holds no episodes": lambda x: edit_metadata(x, total_episodes=0),
    "holds no .demo file and no Minari": lambda x: (x / "data/metadata.json").unlink(),
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_a_bad_dataset_is_refused_with_the_cause(problem, cli, tmp_path):
    DAMAGE[problem](dataset := demonstrate(tmp_path, Pier(), diver, episodes=1))
    for command in ("inspect", "train"):
        result = cli(command, dataset)
        assert (result.code, problem in result.err) == (2, True), result.err


@pytest.mark.parametrize(
    ("target", "demos", "problem"),
    [
        (WALK, None, r"spaces differ.*expert-v0: .*\[1\].*environment: .*\[2\]"),
        (f"{TASKS}:Counter", None, r"action spaces differ.*discrete.*environment: .*box"),
        (PIER, "absent.demo", "absent.demo does not exist"),
        (PIER, "someone/theirs-v2", "`minari download someone/theirs-v2`"),
        (PIER, "", "name some"),
    ],
)
def test_demonstrations_that_do_not_fit_are_refused(target, demos, problem, dives):
    gail = {"demos": dives if demos is None else demos or None}
    with pytest.raises(canter.UsageError, match=rf"(?s)rewards\.gail\.demos: .*{problem}"):
        canter.train(target, settings=tiny(rewards={"gail": gail}))


def gapped():
    box = spaces.Box(-1, 1, (1,))
    return Quiz(spaces.Tuple([box, box, spaces.Dict({"arm/angle": box})]), box)


@pytest.mark.slow
def test_a_clone_of_a_recording_plays_where_it_was_recorded(cli):
    target = f"{__file__}:gapped"
    canter.train(target, steps=1, out="run", settings=tiny(env={"drop": [1]}))
    assert "is in use" in cli("record", "run", "--out", "run").err
    assert cli("record", "run", "--out", "set").code == 0
    assert "arm/angle" in minari.MinariDataset("set/data")[0].observations[2]
    agent = canter.train("set", steps=1, settings=tiny("bc"))
    assert agent.behaviour == canter.load("run").behaviour
    assert "has no entry '7'" in cli("train", "set", "--set", "env.drop=[7]").err


@pytest.mark.parametrize(("recorded", "wanted"), [(255, 1), (1, 255)])
def test_float_pictures_are_brought_to_the_environments_scale(recorded, wanted, tmp_path):
    def task(top):
        return Quiz(spaces.Box(0, top, (6, 6, 1)), spaces.Discrete(2))

    found = rows_in(lambda: task(wanted), demonstrate(tmp_path, task(recorded), diver, 3))
    assert 0.8 * wanted < found.policy_input.observation["observation"].max() <= wanted
