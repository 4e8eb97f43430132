"""Each feature has its effect with each kind of environment, or is refused with the reason.

The task is `counting.py`: an episode has six steps and the return -6.
"""

import shutil
from pathlib import Path

import psutil
import pytest
from env_kinds import (
    COUNTING,
    FEATURES,
    KINDS,
    LIMIT_OF,
    TESTED_ELSEWHERE,
    kinds_with,
    refused_cells,
    settings_of,
)
from helpers import assert_resumes_exactly, checkpoint_steps, rows, weights, write_settings
from manual import ROOT
from PIL import Image
from players import build_player, notes

import canter

EVALUATED = {"evaluation": {"every": 128}}
ASKING = {
    "workers": {"env": {"workers": 2}},
    "wrappers": {"env": {"wrappers": [f"{COUNTING}:doubled"]}},
    "max_steps": {"env": {"max_steps": 2}},
    "action_repeat": {"env": {"action_repeat": 2}},
    "video": {"evaluation": {"every": 128, "video": "gif"}},
    "lessons": {
        "curriculum": {
            "parameters": {"cost": [{"value": 2, "until": {"progress": 0.3}}, {"value": 3}]}
        }
    },
    "self_play": {"self_play": {}},
    "hindsight": {"hindsight": {}},
}
"""The settings that ask for a feature."""
WHOLE_RUN = ["evaluation", "video", "record", "resume", "callback"]
"""The features that one run shows together."""
RUN = Path("run")


@pytest.fixture
def train(tmp_path, monkeypatch):
    def run(kind, *changes, learner="ppo", **arguments):
        settings = settings_of(kind, tmp_path, *changes, learner=learner)
        return canter.train(write_settings(tmp_path / "a.yaml", settings), out=RUN, **arguments)

    monkeypatch.chdir(tmp_path)
    return run


def returns(kind):
    """The last row's mean returns: of the training episodes, if any, and of the evaluation."""
    last = rows(RUN)[-1]
    return {last["eval/mean_return"], *[last.get("episode/return")] * (kind != "Dataset")}


def test_every_cell_has_a_test():
    here = {*WHOLE_RUN, "workers", "wrappers", "max_steps", "action_repeat", "lessons", "seeds"}
    here.add("held_out")
    for feature in FEATURES.keys() - here:
        refused = {kind for each, kind in refused_cells() if each == feature}
        assert {*TESTED_ELSEWHERE[feature], *refused} == set(KINDS), feature
        for file, name in (test.split("::") for test in TESTED_ELSEWHERE[feature].values()):
            assert f"def {name}" in (ROOT / "tests" / file).read_text(encoding="utf-8")


@pytest.mark.parametrize(("feature", "kind"), refused_cells())
def test_a_refusal_gives_its_reason(feature, kind, train):
    with pytest.raises(canter.UsageError, match=LIMIT_OF[feature, kind].message):
        train(kind, ASKING[feature], learner="dqn")
    assert not RUN.exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_is_evaluated_filmed_stopped_by_its_callback_resumed_and_recorded(
    kind, train, cli, caplog
):
    def stop_at_once(report):
        report.log("mine", 7)
        report.stop()

    is_filmed = kind in kinds_with("video")
    total = settings_of(kind, Path.cwd())["steps"]
    train(kind, ASKING["video"] if is_filmed else EVALUATED, callback=stop_at_once)
    (first,) = rows(RUN)
    assert (first["mine"], first["step"] < total, returns(kind)) == (7, True, {-6})
    if is_filmed:
        assert Image.open(RUN / f"videos/{first['step']}.gif").n_frames >= 6

    canter.resume(RUN)
    assert rows(RUN)[-1]["step"] >= total
    if limit := LIMIT_OF.get(("resume", kind)):
        shutil.rmtree(RUN / "checkpoints" / str(checkpoint_steps(RUN)[-1]))
        assert limit.message in cli("resume", RUN).err
        assert checkpoint_steps(RUN)[-1] >= total
    else:
        assert_resumes_exactly(RUN)

    import minari

    result = cli("record", RUN, "--episodes=4", "--out=set-v0")
    assert result.code == 0, result.err
    recorded = [episode.rewards.tolist() for episode in minari.MinariDataset("set-v0/data")]
    assert len(recorded) >= 4 and recorded == [[-1] * 6] * len(recorded)


@pytest.mark.slow
@pytest.mark.parametrize("kind", kinds_with("workers"))
def test_workers_are_processes(kind, train):
    before, started = set(psutil.Process().children()), []
    count = lambda report: started.append(len(set(psutil.Process().children()) - before))  # noqa: E731
    train(kind, ASKING["workers"], EVALUATED, callback=count)
    assert (min(started) >= 2, returns(kind)) == (True, {-6})


@pytest.mark.slow
@pytest.mark.parametrize("kind", kinds_with("wrappers"))
def test_a_wrapper_changes_the_rewards(kind, train):
    train(kind, ASKING["wrappers"], EVALUATED, {"env": {"scored_reward": "wrapped"}})
    assert returns(kind) == {-12}


@pytest.mark.slow
@pytest.mark.parametrize("kind", kinds_with("max_steps"))
def test_max_steps_shortens_episodes(kind, train):
    train(kind, ASKING["max_steps"], EVALUATED)
    assert returns(kind) == {-2}


@pytest.mark.slow
@pytest.mark.parametrize("kind", kinds_with("held_out"))
def test_evaluations_play_their_own_environment(kind, train, tmp_path):
    player = build_player(tmp_path, "--scene=count", name="Other")
    held_out = {
        "Vector": {"id": f"{COUNTING}:Count", "max_steps": 2},
        "EnvPool": {"kwargs": {"max_episode_steps": 2}},
        "Unity": {"id": f"unity:{player}"},
    }.get(kind, {"max_steps": 2})
    train(kind, EVALUATED, {"evaluation": {"env": held_out}})
    last = rows(RUN)[-1]
    assert kind == "Dataset" or last["episode/return"] == -6
    assert notes(player, "pid") if kind == "Unity" else last["eval/mean_return"] == -2


@pytest.mark.slow
@pytest.mark.parametrize("kind", kinds_with("action_repeat"))
def test_a_repeated_action_takes_two_steps(kind, train):
    train(kind, ASKING["action_repeat"], {"evaluation": {"every": 128, "max_steps": 2}})
    last = rows(RUN)[-1]
    assert last["eval/mean_return"] == -4
    assert kind == "Dataset" or (last["episode/length"], last["episode/return"]) == (3, -6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", kinds_with("lessons"))
def test_each_lesson_reaches_the_environment(kind, train):
    train(kind, ASKING["lessons"], steps=512)
    assert [row["episode/return"] for row in rows(RUN)][::3] == [-12, -18]


@pytest.mark.slow
@pytest.mark.parametrize("kind", kinds_with("seeds"))
def test_each_seed_trains_its_own_agent(kind, train):
    seen = set()
    one, other = train(kind, seeds=2, callback=lambda report: seen.add(report.seed))
    assert seen == {0, 1}
    assert weights(one) != weights(other) == weights(canter.load(RUN / "seed-1"))
