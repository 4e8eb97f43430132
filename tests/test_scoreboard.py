"""The programs behind the scoreboard and the time to a score. None of these tests trains."""

import json
import sys
import threading
from dataclasses import replace

import pytest
from manual import ROOT

sys.path.append(str(ROOT / "benchmarks"))
import harness
from scoreboard import Scoreboard, choose_rows, run_all
from scoreboard_rows import ROWS, random_score
from scoreboard_table import END, START, Result, share, tables
from time_to_solve import SB3, TASKS, WARM, Lead, Timing, latest

POLE, CAR = ROWS["ppo-CartPole-v1"], ROWS["dqn-MountainCar-v0"]


def result(row, seed, score, random=20.0):
    return Result(row.name, seed, row.steps, score, random, 10.0, "abc1234")


@pytest.fixture
def board(tmp_path):
    (page := tmp_path / "page.md").write_text(f"Before\n{START}\nold\n{END}\nAfter\n")
    return Scoreboard(tmp_path / "results.jsonl", tmp_path / "runs", page)


@pytest.fixture
def commands(monkeypatch):
    """Stands in for `canter`, whose `train` here stops half way. Holds the subcommands called."""
    called = []

    def run(command, cache=None):
        words = command[len(harness.CANTER) :]
        called.extend(words[:1])
        if words[:1] in (["train"], ["resume"]):
            out, step = (words[3], 50_000) if words[0] == "train" else (words[1], 100_000)
            out.mkdir(exist_ok=True)
            (out / "config.yaml").touch()
            (out / "metrics.jsonl").write_text(json.dumps({"step": step, "seconds": 7}))
        return harness.Finished(json.dumps({"mean_return": 260, "random": 20}), 1, 0)

    monkeypatch.setattr(harness, "run", run)
    monkeypatch.setattr(harness, "commit", lambda: "old")
    return called


def test_a_share_runs_from_random_play_to_the_reference():
    assert [share(POLE, result(POLE, 1, score)) for score in (20, 140, 500)] == [0, 0.25, 1]
    assert share(CAR, result(CAR, 1, -150.4, random=-200)) == pytest.approx(0.5)


def test_random_play_keeps_to_the_rows_step_limit():
    row = replace(CAR, episodes=3)
    assert random_score(row) == -200
    assert random_score(replace(row, env_settings={"max_steps": 7})) == -7


def test_runs_without_a_result_are_pending_seed_by_seed(board):
    board.add(result(POLE, 1, 500))
    board.add(replace(result(CAR, 2, -110), steps=1000))  # Another budget is another row.
    assert board.pending([POLE, CAR], [2, 1]) == [(CAR, 1), (POLE, 2), (CAR, 2)]


def test_an_unfinished_run_resumes_and_keeps_its_commit(board, commands, monkeypatch):
    with pytest.raises(SystemExit, match="stopped at step 50,000"):
        board.finish(POLE, 1)
    monkeypatch.setattr(harness, "commit", lambda: "new")
    assert board.finish(POLE, 1) == Result(POLE.name, 1, 100_000, 260, 20, 7, "old")
    assert commands == ["train", "resume", "eval"]


def test_a_discarded_row_starts_afresh_and_the_others_stay(board, commands):
    board.add(result(POLE, 2, 500))
    board.add(kept := result(CAR, 1, -110))
    for _ in range(2):
        with pytest.raises(SystemExit):
            board.finish(POLE, 1)
        board.discard([POLE])
    assert commands == ["train", "train"]
    assert board.results() == [kept]


def test_a_failing_run_does_not_stop_the_others(board, monkeypatch):
    def finish(self, row, seed):
        if seed == 1:
            raise SystemExit("it diverged")
        return result(row, seed, 260)

    monkeypatch.setattr(Scoreboard, "finish", finish)
    failed = run_all(board, board.pending([POLE], [1, 2, 3]), 1, threading.Event())
    assert failed == ["ppo-CartPole-v1 seed 1"]
    page = board.page.read_text()
    assert "| not run; 260.0; 260.0 | 260.0 |" in page
    assert page.startswith("Before\n") and page.endswith("\nAfter\n") and "\nold\n" not in page


def test_set_aside_rows_need_their_flag():
    assert not any(row.set_aside for row in choose_rows([], set_aside=False))
    assert len(choose_rows(["sac-*"], set_aside=False)) == 6
    assert len(choose_rows(["sac-*"], set_aside=True)) == 9
    with pytest.raises(SystemExit, match="--set-aside"):
        choose_rows(["ppo-Acrobot-v1"], set_aside=False)


def test_a_missing_clip_is_a_reason_to_skip(monkeypatch, tmp_path):
    row = ROWS["ppo-humanoid3d_walk"]
    monkeypatch.setenv("CLIPS", str(tmp_path))
    assert "humanoid3d_walk.txt" in row.why_skipped()
    (tmp_path / row.clip).touch()
    assert row.why_skipped() is None


def test_the_summary_weighs_rows_alike_and_says_what_is_missing():
    results = [result(POLE, 1, 500), result(POLE, 2, 20), result(CAR, 1, -100.8, random=-200)]
    text = tables([POLE, CAR, ROWS["ppo-Acrobot-v1"]], results)
    assert "| Median share of the tuning rows | 75% (only 3 of 6 runs) |" in text
    assert "| Mean share of the set-aside rows | not run |" in text
    assert "random play | ppo-CartPole-v1 seed 2 (only 3 of 9 runs) |" in text
    assert "| -100.8 | -120.0 | -200.0 | -100.8 | 100% |" in text
    assert "| Acrobot-v1 | PPO | 1M | not run |" in text


@pytest.mark.parametrize(("last", "verdict"), [(-160, "met"), (-161, "missed")])
def test_a_target_is_judged_by_the_mean_of_all_seeds(last, verdict):
    results = [result(CAR, n, x, random=-200) for n, x in enumerate((-100, -100, last), start=1)]
    assert f"| -120.0, {verdict} |" in tables([CAR], results)


def test_sac_is_compared_with_flashsac_by_raw_scores():
    rows = ROWS["sac-Hopper-v5"], ROWS["sac-Ant-v5"]
    results = [
        result(row, seed, fraction * row.reference.score, random=-500)
        for row, fraction in zip(rows, (0.9, 0.5), strict=True)
        for seed in (1, 2, 3)
    ]
    text = tables(rows, results)
    assert "mean fraction of FlashSAC's scores | 70% |" in text
    assert "lowest fraction of FlashSAC's scores | 50% |" in text
    assert "random play | none |" in text


def test_the_page_shows_the_stored_results():
    board = Scoreboard()
    text = tables(list(ROWS.values()), board.results())
    assert text in board.page.read_text(encoding="utf-8"), "Run benchmarks/scoreboard.py --table."


def timing(side, seconds, score=500, seed=1, task=TASKS["CartPole"]):
    return Timing(side, task.job(side, seed), seconds, 8192, score, "abc1234")


def test_a_missed_score_makes_the_lead_a_bound():
    ours, theirs = [timing(WARM, 2), timing(WARM, 8)], [timing(SB3, 36)]
    exact, over = Lead.of(ours, theirs), Lead.of(ours, [timing(SB3, 16, score=400)])
    under = Lead.of([timing(WARM, 18, score=400)], theirs)
    assert [str(lead) for lead in (exact, over, under)] == ["9.00", "over 4.00", "under 2.00"]
    assert str(Lead.geometric_mean([exact, over])) == "over 6.00"
    assert str(Lead.geometric_mean([over, under])).startswith("unknown")


def test_only_the_last_timing_of_the_same_job_counts():
    task = TASKS["CartPole"]
    other = timing(WARM, 1, seed=2, task=replace(task, learner="another"))
    timings = [timing(WARM, 9), timing(WARM, 5), timing(SB3, 30), other]
    assert [each.seconds for each in latest(timings, task, WARM)] == [5]
