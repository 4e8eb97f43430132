"""Only whole episodes decide whether a task is solved, and which agent is the best."""

import json

import gymnasium
import pytest
from helpers import rows, tiny, write_settings
from tasks import Walk

import canter


class Toll(Walk):
    """Each step costs 1, so the sooner an episode stops, the better it looks."""

    is_broken = False

    def __init__(self, length=None):
        super().__init__()
        self.length = length

    def step(self, action):
        observation = super().step(action)[0]
        reward = float("nan") if Toll.is_broken and self.age == 2 else -1.0
        return observation, reward, self.age == self.length, False, {}


@pytest.fixture
def toll(monkeypatch):
    """Registers the task. Its runs take 256 steps unless they reach its threshold."""

    def register(limit=20, threshold=-10, **kwargs):
        spec = gymnasium.envs.registration.EnvSpec(
            "Toll-v0", Toll, threshold, max_episode_steps=limit, kwargs=kwargs
        )
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return spec.id

    monkeypatch.setattr("canter.config.settings.DEFAULT_STEPS", 256)
    return register


def settings(env=None, **evaluation):
    return tiny(env=env or {}, evaluation={"every": 128} | evaluation)


@pytest.mark.parametrize("short", [settings({"max_steps": 5}), settings(max_steps=5)])
def test_shortened_episodes_prove_nothing_and_are_marked(short, toll, cli, tmp_path):
    file = write_settings(tmp_path / "a.yaml", short | {"env": short["env"] | {"id": toll()}})
    result = cli("train", file, "--out=run")
    assert "256 steps, evaluation return -20;" in result.out
    assert "Reached" not in result.err and "reaches" not in result.err
    last = rows(tmp_path / "run")[-1]
    assert last["eval/cut"] == 4
    assert last.get("episode/cut_share") == (1 if "max_steps" in short["env"] else None)
    assert canter.load(tmp_path / "run", best=True).provenance.score == -20
    assert "over 4 episodes, 4 cut short" in cli("eval", "run", "--episodes=4").out
    assert json.loads(cli("eval", "run", "--episodes=4", "--json").out)["cut"] == 4


@pytest.mark.parametrize(
    ("task", "limit", "step"),
    [
        ({"length": 3}, 5, 128),  # Its episodes end by themselves, before the shorter limit.
        ({"length": 3}, 40, 256),
        ({"limit": None}, 5, 256),
    ],
)
def test_where_the_threshold_holds_under_another_limit(task, limit, step, toll, capsys):
    agent = canter.train(toll(**task), settings=settings({"max_steps": limit}))
    assert agent.provenance.step == step
    assert "reaches" not in capsys.readouterr().err


def test_episodes_that_a_fault_ended_prove_nothing(toll, tmp_path, monkeypatch, capsys):
    def break_it(report):
        monkeypatch.setattr(Toll, "is_broken", True)

    # After the first report the lanes are in mid-episode, so only evaluation meets the fault.
    canter.train(toll(limit=100), out=tmp_path, settings=settings(), callback=break_it)
    assert "Reached" not in capsys.readouterr().err
    assert [row["eval/mean_return"] for row in rows(tmp_path)] == [-100, -1]
    assert canter.load(tmp_path, best=True).provenance.step == 128


@pytest.mark.parametrize(("length", "score"), [(None, -5), (20, -20)])
def test_episodes_that_are_given_up_rank_agents_only_in_an_endless_task(
    length, score, toll, tmp_path
):
    canter.train(toll(limit=None, length=length), out=tmp_path, settings=settings(max_steps=5))
    assert rows(tmp_path)[-1]["step"] == 256
    assert canter.load(tmp_path, best=True).provenance.score == score


@pytest.mark.parametrize("short", [settings({"max_steps": 5}), settings(max_steps=5)])
@pytest.mark.parametrize(("pay", "step", "score"), [(-1, 128, -9), (1, 256, 20)])
def test_a_cut_evaluation_that_outscores_the_best_is_judged_in_whole_episodes(
    short, pay, step, score, toll, tmp_path, monkeypatch
):
    """The first agent ends its episodes after 3 steps, and the second never does."""

    def paid(env, action):
        is_first = abs(first_action[0] - action[0]) < 1e-7 if first_action else True
        actions.append(action[0])
        observation, arrives = Walk.step(env, action)[0], is_first and env.age == 3
        return 0 * observation, pay - 6.0 * (arrives and pay < 0), arrives, False, {}

    def reset(env, **arguments):
        return 0 * Walk.reset(env, **arguments)[0], {}

    def note_first_action(report):
        first_action.append(actions[-1])

    actions, first_action = [], []
    monkeypatch.setattr(Toll, "step", paid)
    monkeypatch.setattr(Toll, "reset", reset)
    task = toll(threshold=None)
    agent = canter.train(task, out=tmp_path, settings=short, callback=note_first_action)
    assert [row["eval/mean_return"] for row in rows(tmp_path)] == ([-9, -5] if pay < 0 else [3, 5])
    best = canter.load(tmp_path, best=True).provenance
    assert (agent.provenance.step, best.step, best.score) == (step, step, score)
