"""A search's storage: drawing trials, pruning them, and sharing them between machines."""

import traceback

import pytest
from searches import RATE, plan

from canter import CanterError
from canter.tuning import study as study_module
from canter.tuning.space import Choices, Range
from canter.tuning.storage import JOURNAL, open_storage
from canter.tuning.study import Study, stored_plan


def claim(study):
    return study.claim_trial(study.read())


def complete(study, score):
    claimed = claim(study)
    for evaluation in range(1, 5):
        study.should_prune(claimed, evaluation, score)
    claimed.record.state, claimed.record.score = "complete", score
    study.finish(claimed)
    return claimed.record


def test_trials_begin_with_the_starting_points_and_stay_in_the_space():
    space = {
        "gamma": Range(low=0.9, high=0.9999, log="complement"),
        "batch": Range(low=3, high=9, is_whole=True),
        "hidden": Choices(options=[[8], [8, 8]]),
        "narrow": Range(low=1000.1, high=1000.2),
    }
    starts = {"defaults": {"gamma": 0.99}, "far": {"gamma": 0.9999}}
    study = Study(open_storage(None, None), "a", plan(space=space, starts=starts), 0)
    defaults, far, *drawn = (complete(study, 1.0) for _ in range(30))
    assert (defaults.name, defaults.changes.keys()) == ("defaults", {"learner.kind", "steps"})
    assert (far.name, far.changes["gamma"]) == ("far", 0.9999)
    values = {key: [x.changes[key] for x in drawn if x.repeats is None] for key in space}
    assert all(0.9 <= gamma <= 0.9999 for gamma in values["gamma"])
    assert max(values["gamma"]) > 0.995
    assert set(values["batch"]) <= set(range(3, 10))
    assert all(hidden in ([8], [8, 8]) for hidden in values["hidden"])
    assert len(set(values["narrow"])) > 5
    assert len({trial.seed for trial in drawn}) == len(drawn)


def test_the_best_settings_are_repeated_on_other_seeds_and_never_pruned():
    study = Study(open_storage(None, None), "a", plan(), 0)
    trials = [complete(study, score) for score in (9, 1, 2, 8, 3, 1, 7, 1)]
    lucky = claim(study)
    assert (lucky.record.repeats, lucky.record.changes) == (3, trials[3].changes)
    assert not any(study.should_prune(lucky, evaluation, -20) for evaluation in (1, 2, 3))
    lucky.record.state, lucky.record.score = "complete", -20
    study.finish(lucky)
    assert [complete(study, 7).repeats for _ in range(5)] == [6, 6, 4, 4, None]


@pytest.mark.parametrize(("goal", "poor", "good"), [("max", 1, 9), ("min", 9, 1)])
def test_a_trial_behind_the_median_is_pruned_from_its_second_evaluation(goal, poor, good):
    study = Study(open_storage(None, None), "a", plan(goal), 0)
    for score in (4, 5, 5, 6):
        complete(study, score)
    behind, ahead = claim(study), claim(study)
    assert [study.should_prune(behind, n, poor) for n in (1, 2)] == [False, True]
    assert [study.should_prune(ahead, n, good) for n in (1, 2)] == [False, False]


@pytest.mark.parametrize("has_database", [False, True])
def test_two_machines_share_a_plan_the_trials_and_the_time(has_database, tmp_path, monkeypatch):
    url = f"sqlite:///{tmp_path / 'a.db'}" if has_database else None
    one, other = open_storage(tmp_path, url), open_storage(tmp_path, url)
    first = plan(starts={"defaults": {RATE: 1e-3}, "bold": {RATE: 1e-2}})
    assert stored_plan(other, "a") is None
    assert stored_plan(one, "a", first) == stored_plan(other, "a", plan("min")) == first
    here = Study(one, "a", first, 500)
    monkeypatch.setattr(study_module.socket, "gethostname", lambda: "another")
    there = Study(other, "a", first, 0)
    assert there.seconds >= 500
    running = claim(here)
    assert (running.record.name, complete(there, 2.0).name) == ("defaults", "bold")

    monkeypatch.setattr(study_module, "_SILENT_SECONDS", 60)
    now = study_module.time.monotonic()
    for minutes, beats, state in ((0, 1, "running"), (2, 1, "running"), (4, 0, "interrupted")):
        monkeypatch.setattr(study_module.time, "monotonic", lambda m=minutes: now + 60 * m)
        if beats:
            here.heartbeat()
        there.heartbeat()
        assert [trial.state for trial in here.read().trials] == [state, "complete"]
    assert claim(there).record.name == "defaults"
    running.record.state, running.record.score = "complete", 9.0
    here.finish(running)  # It was only cut off, and comes too late.
    assert there.read().trials[0].score is None


def test_half_a_line_at_the_end_of_the_journal_loses_nothing_else(tmp_path):
    complete(Study(open_storage(tmp_path, None), "a", plan(), 0), 1.0)
    with (tmp_path / JOURNAL).open("ab") as journal:
        journal.write(b'{"op_code":4,"wor')
    complete(Study(open_storage(tmp_path, None), "a", plan(), 0), 2.0)
    trials = Study(open_storage(tmp_path, None), "a", plan(), 0).read().trials
    assert [trial.score for trial in trials] == [1.0, 2.0]


@pytest.mark.parametrize(
    "form", ["me:{}@/base", "nosuch://me:{}@/base", "sqlite://me:{}@/base", "sqlite:///{}/no/a.db"]
)
def test_an_error_of_the_storage_never_quotes_its_url(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    secret = "hunter" + "2"
    with pytest.raises(CanterError, match="storage cannot be opened") as raised:
        open_storage(tmp_path, form.format(secret))
    assert secret not in "".join(traceback.format_exception(raised.value))
