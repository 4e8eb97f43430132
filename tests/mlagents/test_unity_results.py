"""What a Unity run keeps: old results under `--force`, statistics, and ML-Agents' defaults."""

import contextlib
import shutil

import pytest
from release.runs import RELEASED

from canter.core.errors import EnvError, UsageError
from canter.core.statistics import Statistic
from canter.mlagents.replacement import keeping_old_results, settle_old_results
from canter.mlagents.results import ResultsFolder
from canter.mlagents.schema import TrainerSection
from canter.mlagents.translation import translate
from canter.training.counters import Counters

USERS = ["3DBall/.notes", "3DBall/3DBall-2024.onnx", "3DBall/videos/2024.mp4", "mine/config.yaml"]


@pytest.fixture
def path(tmp_path):
    """A results folder, to which its user has added files and a copy of the run."""
    shutil.unpack_archive(RELEASED / "0.1.0/runs.zip", tmp_path)
    path = tmp_path / "results/ppo"
    shutil.copytree(path / "3DBall", path / "backup")
    for name in USERS:
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text("mine")
    return path


def files(path):
    found = (x for x in path.rglob("*") if x.is_file() and x.name != ".canter-lock")
    return {x.relative_to(path).as_posix(): x.read_bytes() for x in found}


def start_run(path, updates):
    run = ResultsFolder(path).behaviour("3DBall")
    assert not run.agent.exists()
    assert set(USERS) <= files(path).keys()
    run.begin()
    run.write_config("new")
    run.checkpoints.save(7, {}, {"ledger": {"updates": updates}})


@pytest.mark.parametrize(
    ("error", "updates"), [(None, 0), (EnvError, 0), (KeyboardInterrupt, 0), (UsageError, 1)]
)
def test_the_old_results_come_back_if_the_new_run_does_not_get_under_way(error, updates, path):
    before = files(path)
    with (
        pytest.raises(error) if error else contextlib.nullcontext(),
        keeping_old_results(ResultsFolder(path)),
    ):
        start_run(path, updates)
        if error:
            raise error("stop")
    assert files(path) == before


@pytest.mark.parametrize("updates", [0, 1])
def test_after_a_kill_one_whole_run_is_left_and_all_of_the_users_files(updates, path):
    before, killed = files(path), path.with_name("killed")
    with keeping_old_results(ResultsFolder(path)):
        start_run(path, updates)
        shutil.copytree(path, killed)
    settle_old_results(killed)
    assert files(killed) == files(path)
    kept = {name for name, data in before.items() if files(path).get(name) == data}
    users = {*USERS, *(name for name in before if name.startswith("backup/"))}
    assert kept == (users if updates else before.keys())
    assert not list(path.glob(".canter-*run"))


def test_a_games_statistics_are_combined_as_it_asks():
    counters = Counters()
    for kind in ("mean", "latest", "sum", "histogram"):
        for value in (1, 6, 2, float("nan")):
            counters.add_statistic(Statistic(kind, value, kind))
    found = {name: x for name, x in counters.row().items() if name.startswith("game/")}
    assert found == {"game/mean": 3, "game/latest": 2, "game/sum": 9, "game/histogram": 3}
    counters.close_row({})
    counters.add_statistic(Statistic("sum", 4, "sum"))
    assert counters.row()["game/sum"] == 4


@pytest.mark.parametrize("kind", ["ppo", "sac", "poca"])
def test_a_trainer_file_states_what_canters_own_defaults_would_change(kind):
    entries = translate(TrainerSection(trainer_type=kind), None, len)
    stated = {key: value for _, settings in entries for key, value in settings.items()}
    assert stated["network.normalize"] is stated["rewards.extrinsic"]["normalize"] is False
    assert stated["rewards.extrinsic"]["past_time_limits"] is True
    assert stated["network.normalizer"] == "plain"
