"""PettingZoo games in worker processes: the same results, clear failures, nothing left behind."""

import os
import threading
import time

import numpy as np
import psutil
import pytest
from games import Nim, Penalties
from gymnasium.utils import EzPickle
from helpers import final_state, rows, timeless, tiny, weights
from scripted_games import Race, opened

import canter
from canter.envs.factory import EnvFactory
from canter.envs.multiagent.opening import is_scene
from canter.envs.settings import EnvSettings
from canter.envs.starts.samplers import Sampler


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


def hatchery():
    """A game that names new agents as it goes, and knows the spaces of only its own agents."""
    # Defined here, so that a worker gets the class by value and need not import this module.
    from gymnasium import spaces
    from pettingzoo import ParallelEnv

    class Hatchery(ParallelEnv):
        def reset(self, seed=None, options=None):
            self.rng, self.agents = np.random.default_rng(seed), ["hen"]
            self.sizes, self.wage = {"hen": 1}, (options or {}).get("wage", 1)
            return self.seen(), {}

        def observation_space(self, agent):
            return spaces.Box(-1, 1, (self.sizes[agent],))

        def action_space(self, agent):
            return spaces.Discrete(2)

        def seen(self):
            return {agent: self.rng.random(size, "f") for agent, size in self.sizes.items()}

        def step(self, actions):
            self.sizes[f"chick_{self.rng.integers(99)}"] = 2
            rewards = {
                k: np.nan if self.rng.random() < 0.1 else self.wage * x for k, x in actions.items()
            }
            self.agents = [] if self.rng.random() < 0.3 else list(self.sizes)
            masks = {
                agent: {"action_mask": [True, self.rng.random() < 0.5]} for agent in self.sizes
            }
            return self.seen(), rewards, {}, {}, masks

    return Hatchery()


def history(scene, steps=20):
    """Everything that the scene says, while each agent takes its last allowed action."""
    scene.set_parameter("wage", Sampler(uniform=(1, 2)), 0)
    said = []
    for _ in range(steps):
        step, actions = scene.receive(), {}
        for name, entries in step.entries.items():
            masks = entries["seen"]["action_mask"][~entries["done"]]
            actions[name] = (masks[:, 1:] if masks.shape[1] else masks.sum(1)[:, None]).astype("f")
        scene.answer(actions)
        fields = {
            k: [x[name].tolist().__repr__() for name in x.dtype.names]
            for k, x in step.entries.items()
        }
        said.append((fields, *step[1:], scene.held_rewards()))
    return said, {name: x.tolist() for name, x in scene.bookmark()().items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "settings"),
    [
        (hatchery, {}),
        (Nim(), {"max_steps": 3}),
        (Race(length=7), {"action_repeat": 2, "wrappers": ["ClipRewardParallelV1"]}),
    ],
    ids=["new agents, masks and faults", "turns, as an object", "late rewards under a wrapper"],
)
def test_games_in_workers_say_exactly_what_they_say_in_process(target, settings):
    with opened(target, True, count=3, workers=0, **settings) as scene:
        expected = history(scene)
    with opened(target, True, count=3, workers=2, **settings) as scene:
        assert len(psutil.Process().children()) >= 2
        assert next(iter(scene.behaviours.values())).placement == "in 3 games in 2 workers"
        assert history(scene) == expected


@pytest.mark.slow
def test_a_game_learns_in_workers_and_to_the_same_weights(tmp_path):
    for workers in (0, 2):
        env = {"workers": workers, "kwargs": {"late": True}}
        settings = tiny(env=env, evaluation={"every": 1024}, learner={"learning_rate": 0.01})
        canter.train(Penalties, steps=3072, out=tmp_path / str(workers), settings=settings)
    for behaviour in ("", "behaviours/keeper"):
        assert final_state(tmp_path / "2" / behaviour) == final_state(tmp_path / "0" / behaviour)
        assert timeless(tmp_path / "2" / behaviour) == timeless(tmp_path / "0" / behaviour)
    assert rows(tmp_path / "2/behaviours/keeper")[-1]["episode/return"] > 2.2  # By chance, 1.25.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fail", "expected"),
    [
        (lambda: 1 / 0, r"(?s)worker 0: .*Traceback.*in step.*ZeroDivisionError"),
        (lambda: os._exit(7), "worker 0 died with exit code 7"),
    ],
    ids=["raises", "dies"],
)
def test_a_failing_game_is_reported_and_the_run_resumes_exactly(fail, expected, tmp_path):
    (armed := tmp_path / "armed").touch()
    trainer = os.getpid()

    class Fragile(Nim):
        moves = 0

        def step(self, action):
            self.moves += action is not None
            if self.moves == 70 and os.getpid() != trainer and armed.exists():
                fail()
            return super().step(action)

    with pytest.raises(canter.RunError, match=expected):
        canter.train(Fragile, steps=512, out=tmp_path / "run", settings=tiny(env={"workers": 2}))
    armed.unlink()
    resumed = canter.resume(tmp_path / "run", Fragile, settings={"env.workers": 1})
    assert weights(resumed) == weights(canter.train(Nim, steps=512, settings=tiny()))


@pytest.mark.slow
def test_auto_gives_only_slow_games_to_workers(monkeypatch):
    monkeypatch.setattr("canter.envs.multiagent.pettingzoo.instances.core_count", lambda: 2)
    trainer, lock = os.getpid(), threading.Lock()

    class Slow(Nim):
        def step(self, action):
            time.sleep(0.002)
            return super().step(action)

    class Patched(Slow):
        def observe(self, agent):
            return super().observe(agent) | {"observation": int(os.getpid() == trainer)}

    def in_workers(target):
        with opened(target, count=4, workers="auto") as scene:
            return not scene.games

    assert in_workers(Slow)
    assert not any(map(in_workers, [Nim, Patched, lambda: lock and Slow()]))


@pytest.mark.slow
@pytest.mark.parametrize("is_game", [True, False])
def test_a_function_with_a_number_of_workers_may_build_a_game(is_game):
    from gymnasium.envs.classic_control import CartPoleEnv

    trainer = os.getpid()

    def build():
        assert is_game or os.getpid() != trainer
        return Nim() if is_game else CartPoleEnv()

    assert is_scene(EnvFactory(EnvSettings(workers=2), build)) == is_game


def test_an_id_with_a_number_of_workers_is_a_game():
    assert is_scene(EnvFactory.find(EnvSettings(id="pettingzoo:classic/tictactoe-v3", workers=2)))


def test_an_object_that_cannot_be_copied_exactly_stays_in_process_with_a_warning(caplog):
    class Rebuilt(Race, EzPickle):
        pass

    with opened(game := Rebuilt(), workers=2) as scene:
        assert scene.games[0].env is game
    assert "No workers are used, because a copy of Rebuilt would lose changes" in caplog.text
