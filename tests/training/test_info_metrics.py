"""Numbers in `info` as metrics, a held-out environment, and going by any metric."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import trading
from helpers import assert_resumes_exactly, checkpoint_steps, rows, timeless, tiny, weights
from trading import LENGTH, Market

import canter
from canter.envs.final_info import MOST_KEYS, floats_in

pytestmark = pytest.mark.slow

FILE = Path(trading.__file__)
MARKET = f"{FILE}:Market"
NEXT_YEAR = {"kwargs": {"year": 2025}}


def settings(training=None, **evaluation):
    return tiny(env=training or {}, evaluation={"every": 128} | evaluation)


def series(history, name):
    return [row[name] for row in history if name in row]


@pytest.mark.parametrize(
    ("target", "env", "length"),
    [
        ("Market", {}, LENGTH),
        ("Market", {"workers": 2}, LENGTH),
        ("Market", {"max_steps": 3}, 3),
        ("markets", {}, LENGTH),
        ("markets", {"kwargs": {"mode": "SameStep"}}, LENGTH),
        ("JaxMarket", {}, LENGTH),
        ("Traders", {}, LENGTH),
        ("Traders", {"workers": 2, "max_steps": 3}, 3),
        ("traders_in_turn", {}, LENGTH),
    ],
)
def test_the_last_info_gives_metrics_apart_for_training_and_evaluation(target, env, length):
    agent = canter.train(f"{FILE}:{target}", steps=256, settings=settings(env, env=NEXT_YEAR))
    for row in agent.history:
        assert (row["info/year"], row["eval/info/year"]) == (2024, 2025)
        assert row["info/age"] == row["eval/info/age"] == length
        assert row["info/sales"] == pytest.approx(row["episode/return"])
        assert row["eval/info/sales"] == pytest.approx(row["eval/mean_return"])
        assert row["info/book/kept"] == pytest.approx(length - row["info/sales"])
        assert row.get("info/sold_out", 1) == 1  # The mean is over the episodes that report it.
        keys = {name.removeprefix("info/") for name in row if name.startswith("info/")}
        assert keys - {"sold_out"} == {"age", "year", "sales", "book/kept"}
    assert 0 < agent.history[0]["info/sales"] < length


def test_only_single_numbers_are_read():
    loop = {"x": np.float16([2])}
    loop["loop"] = loop
    info = {3: 1, "huge": 10**400, "text": np.str_("a"), "complex": 1j, "list": [1], "_x": 1}
    assert floats_in(info | {"episode": {"r": 1, "l": 2, "t": 3}}) == {"3": 1}
    assert set(floats_in(loop).values()) == {2}
    batch = {"x": np.array([1, 2]), "_x": np.array([True, False]), "whole": 5, "wide": np.eye(2)}
    assert [floats_in(batch, lane) for lane in (0, 1)] == [{"x": 1}, {}]


def test_thousands_of_keys_are_limited_with_one_warning(tmp_path, capsys):
    many = tiny(env={"kwargs": {"keys": 3000}}, checkpoint={"every": 128})
    agent = canter.train(MARKET, steps=384, out=tmp_path, settings=many)
    assert capsys.readouterr().err.count(f"only the first {MOST_KEYS} become metrics") == 1
    names = {name for row in agent.history for name in row if name.startswith("info/")}
    assert "info/year" in names and MOST_KEYS - 2 < len(names) <= MOST_KEYS
    assert_resumes_exactly(tmp_path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The agent learns to sell, and the run goes by how much it keeps while it trains."""
    folder, seen = tmp_path_factory.mktemp("market") / "run", []
    chosen = settings(env=NEXT_YEAR, metric="info/book/kept") | {"checkpoint": {"every": 128}}
    canter.train(MARKET, steps=768, out=folder, settings=chosen, callback=seen.append)
    assert all("eval/info/year" in report.metrics for report in seen)
    return folder


def test_the_metrics_reach_tensorboard_and_the_report(run):
    (events,) = run.glob("events.out.*")
    page = canter.make_report(run).html
    for name in ("info/sales", "eval/info/sales"):
        assert name.encode() in events.read_bytes() and f'alt="{name}"' in page
    assert "<th>info/book/kept</th>" in page


def test_eval_plays_the_held_out_variant_unless_told_otherwise(run, cli):
    def year(*flags):
        return json.loads(cli("eval", run, "--json", *flags).out)["info"]["year"]

    assert year() == 2025
    assert year("--set", "evaluation.env=null") == 2024
    assert year("--set", "env.kwargs.year=1999") == 1999
    assert "info/year 2025" in cli("eval", run).out
    assert canter.evaluate(canter.load(run), run / "config.yaml").info["year"] == 2025


def test_the_best_agent_can_go_by_a_training_metric(run):
    best = max(rows(run), key=lambda row: (row["info/book/kept"], row["step"]))
    assert canter.load(run, best=True).provenance.step == best["step"] < 768


def test_the_best_agent_is_picked_in_the_held_out_variant(tmp_path):
    """Selling pays in training and costs in evaluation, so training only makes the agent worse."""
    held_out = settings(env={"kwargs": {"price": -1.0}}, every=128)
    start = canter.train(MARKET, steps=512, settings=tiny(env={"kwargs": {"price": -1.0}}))
    start.save(tmp_path / "keeper.safetensors")
    agent = canter.train(
        MARKET, steps=2048, settings=held_out, warm_start=tmp_path / "keeper.safetensors"
    )
    scores = series(agent.history, "eval/mean_return")
    assert scores[0] > scores[-1] == -LENGTH
    assert agent.provenance.step < 2048 and agent.provenance.score == max(scores)


def test_the_result_goes_by_an_evaluation_metric_and_its_goal(tmp_path, capsys):
    start = canter.train(MARKET, steps=512, settings=tiny(env={"kwargs": {"price": -1.0}}))
    start.save(file := tmp_path / "keeper.safetensors")
    chosen = settings(metric="eval/info/sales", goal="min")
    canter.train(MARKET, steps=2048, out=tmp_path / "run", settings=chosen, warm_start=file)
    assert "eval/info/sales, which decides, was" in capsys.readouterr().err
    result, latest = canter.load(tmp_path / "run"), canter.load(tmp_path / "run", latest=True)
    sales = [canter.evaluate(agent, Market).info["sales"] for agent in (result, latest)]
    assert sales[0] < sales[1] == LENGTH


def own_metric(report):
    report.log("own", -abs(report.step - 384))


def test_patience_ends_the_run_and_survives_a_resume(tmp_path, capsys):
    chosen = settings(metric="own", patience=2) | {"checkpoint": {"every": 128}}
    canter.train(MARKET, steps=4096, out=tmp_path, settings=chosen, callback=own_metric)
    assert "own has not improved in 2 evaluations" in capsys.readouterr().err
    assert checkpoint_steps(tmp_path)[-1] == 384 + 2 * 128
    unbroken = timeless(tmp_path)
    for lost in ([], ["640"]):
        for step in lost:
            shutil.rmtree(tmp_path / "checkpoints" / step)
        canter.resume(tmp_path, callback=own_metric)
        assert timeless(tmp_path) == unbroken
        assert canter.load(tmp_path, best=True).provenance.step == 384
    canter.resume(tmp_path, settings={"evaluation.patience": 3}, callback=own_metric)
    assert checkpoint_steps(tmp_path)[-1] == 384 + 3 * 128


@pytest.mark.parametrize("change", [{"eval_env": Market(price=-1.0)}, {"eval_env": MARKET}])
def test_the_best_agent_is_judged_again_in_a_new_held_out_environment(change, tmp_path):
    canter.train(MARKET, steps=512, out=tmp_path, settings=settings(), eval_env=Market(price=9.0))
    assert canter.load(tmp_path, best=True).provenance.score > LENGTH
    canter.resume(tmp_path, steps=640, **change)
    assert canter.load(tmp_path, best=True).provenance.score <= LENGTH


def test_a_best_agent_from_past_the_checkpoint_keeps_its_place(tmp_path):
    chosen = settings(metric="own") | {"checkpoint": {"every": 256}}
    canter.train(MARKET, steps=384, out=tmp_path, settings=chosen, callback=own_metric)
    shutil.rmtree(tmp_path / "checkpoints/384")  # As if the run had been killed before it.
    canter.resume(tmp_path, steps=512, callback=lambda report: report.log("own", -1000))
    assert canter.load(tmp_path, best=True).provenance.picked_by == {"own": 0}


@pytest.mark.parametrize("make", [Market, trading.Traders])
def test_eval_env_is_played_as_it_was_given(make):
    sizes = {"learner": tiny()["learner"] | {"rollout": 128}, "network": tiny()["network"]}
    agent = canter.train(make(), steps=128, settings=sizes, eval_env=make(2025))
    alone = canter.train(make(), steps=128, settings=sizes)
    later = canter.resume(alone, steps=256, eval_env=make(2025))
    from_factory = canter.train(
        make,
        steps=128,
        settings=settings({"kwargs": {"year": 2000}}),
        eval_env=functools.partial(make, year=2025),
    )
    assert [x.history[-1]["eval/info/year"] for x in (agent, later, from_factory)] == [2025] * 3
    with pytest.raises(canter.UsageError, match="Pass a second one as `eval_env`"):
        canter.train(make(), steps=128, settings=sizes | {"evaluation": {"env": NEXT_YEAR}})


def test_an_object_says_that_it_has_no_evaluation_and_takes_a_second_one(tmp_path, capsys):
    sizes = {"learner": tiny()["learner"] | {"rollout": 128}, "network": tiny()["network"]}
    alone = canter.train(Market(), steps=128, settings=sizes)
    assert "no evaluation and no best agent" in capsys.readouterr().err
    assert not series(alone.history, "eval/mean_return")
    env, held_out = Market(), Market(2025)
    agent = canter.train(env, steps=128, out=tmp_path, settings=sizes, eval_env=held_out)
    assert "no best agent" not in capsys.readouterr().err and hasattr(held_out, "age")
    assert canter.load(tmp_path, best=True) and agent.history[-1]["eval/info/year"] == 2025
    further = canter.resume(agent, steps=256)
    assert series(further.history, "eval/info/year") == [2025, 2025]
    with pytest.raises(canter.UsageError, match="Pass it again as `eval_env`"):
        canter.resume(tmp_path, env, steps=384)
    with pytest.raises(canter.UsageError, match="the training environment itself"):
        canter.train(env, steps=128, settings=sizes, eval_env=env)


def test_evaluation_does_not_change_training():
    plain, held_out = (
        canter.train(MARKET, steps=256, settings=settings(result="latest"), eval_env=other)
        for other in (None, lambda: Market(price=5.0))
    )
    assert weights(plain) == weights(held_out)
    assert held_out.history[-1]["eval/mean_return"] == 5 * plain.history[-1]["eval/mean_return"]


@pytest.mark.parametrize(
    ("evaluation", "message"),
    [
        ({"env": {"kwarg": {}}}, "evaluation.env.kwarg: no such setting. Did you mean 'kwargs'"),
        ({"env": {"frame_stack": 2}}, "evaluation shares this with training"),
        ({"env": {"max_steps": "long"}}, "evaluation.env.max_steps: should be a whole number"),
        ({"env": {"kwargs": {"yaer": 1}}}, "evaluation.env.kwargs.*year"),
        ({"env": {"id": "Pendulum-v1"}}, "evaluation.env: the agent could not play it"),
        ({"patience": 2, "every": 0}, "it counts evaluations, and this run has none"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(evaluation, message, tmp_path):
    with pytest.raises(canter.UsageError, match=message):
        canter.train(MARKET, steps=128, out=tmp_path / "run", settings=settings(**evaluation))
    assert not (tmp_path / "run").exists()


def test_a_metric_that_never_comes_gets_a_suggestion(capsys):
    canter.train(MARKET, steps=128, settings=settings(metric="eval/info/sale"))
    assert "no best agent. Did you mean 'eval/info/sales'?" in capsys.readouterr().err
