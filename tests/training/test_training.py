"""What a run does between updates: report, evaluate, keep the best, call back and stop."""

import io
import struct
import sys

import gymnasium
import numpy as np
import pytest
from helpers import TASKS, WALK, checkpoint_steps, rows, tiny, weights
from safetensors.numpy import load_file
from tasks import UNIT, Quiz, Walk
from tensorboardX.proto.event_pb2 import Event

import canter
from canter.training.trainer import Trainer


def read_events(run):
    (file,) = run.glob("events.out.*")
    data, events = io.BytesIO(file.read_bytes()), []
    while header := data.read(12):
        events.append(Event.FromString(data.read(struct.unpack("<Q", header[:8])[0] + 4)[:-4]))
    return [{"step": e.step} | {v.tag: v.simple_value for v in e.summary.value} for e in events[1:]]


def test_metrics_reach_both_files_and_split_the_time(tmp_path):
    def callback(report):
        report.log("mine/double", 2 * report.step)
        if report.step == 256:
            report.stop()

    settings = tiny(evaluation={"every": 256})
    canter.train(WALK, steps=384, out=tmp_path, settings=settings, callback=callback)
    assert [row["mine/double"] for row in rows(tmp_path)] == [256, 512]
    canter.resume(tmp_path)
    written = rows(tmp_path)
    assert [(row["step"], row["updates"]) for row in written] == [(128, 8), (256, 16), (384, 24)]
    assert ["eval/mean_return" in row for row in written] == [False, True, True]
    assert read_events(tmp_path) == [pytest.approx(row, rel=1e-6) for row in written]
    phases = [
        written[-1][f"time/{name}"] for name in ("environment", "acting", "updating", "evaluating")
    ]
    assert min(phases) > 0
    assert sum(phases) <= written[-1]["seconds"] + 0.01


def test_a_callback_that_raises_keeps_its_row(tmp_path):
    def fail(report):
        report.log("mine", 1)
        raise LookupError

    settings = tiny(evaluation={"every": 128})
    with pytest.raises(LookupError):
        canter.train(WALK, steps=256, out=tmp_path, settings=settings, callback=fail)
    (row,) = rows(tmp_path)
    assert (row["step"], row["mine"], "eval/mean_return" in row) == (128, 1, True)
    canter.resume(tmp_path)
    assert [row["step"] for row in rows(tmp_path)] == [128, 256]


def test_without_out_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert canter.train(WALK, steps=128, settings=tiny()).provenance.step == 128
    assert not list(tmp_path.iterdir())


def test_the_best_agent_is_the_best_evaluated_one(tmp_path):
    agents = {}

    def sabotage(report):
        agents[report.step] = report.agent
        Fickle.bonus = 100 if report.step == 128 else 0

    class Fickle(Walk):
        bonus = 0

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward + self.bonus, *rest

    settings = tiny(evaluation={"every": 128})
    canter.train(Fickle, steps=512, out=tmp_path, settings=settings, callback=sabotage)
    assert weights(canter.load(tmp_path, best=True)) == weights(agents[256])
    assert (
        weights(canter.load(tmp_path, latest=True)) == weights(agents[512]) != weights(agents[256])
    )


def test_without_steps_a_run_ends_at_the_reward_threshold(tmp_path):
    spec = gymnasium.envs.registration.EnvSpec(
        "Easy-v0", Walk, reward_threshold=-6, disable_env_checker=True
    )
    settings = tiny(evaluation={"every": 256})
    canter.train(lambda: spec.make(), out=tmp_path, settings=settings)
    scores = [row["eval/mean_return"] for row in rows(tmp_path) if "eval/mean_return" in row]
    assert scores[-1] >= -6 > max(scores[:-1])
    step = rows(tmp_path)[-1]["step"]
    assert canter.resume(tmp_path, env=spec.make).provenance.step == step
    assert canter.resume(tmp_path, env=spec.make, steps=step + 512).provenance.step == step + 512


@pytest.mark.slow
def test_an_environment_that_never_ends_cannot_hang_evaluation(caplog):
    endless = {"kwargs": {"length": 10**12}}
    agent = canter.train(f"{TASKS}:Counter", steps=128, settings=tiny(env=endless))
    score = canter.evaluate(agent, f"{TASKS}:Counter", episodes=1, settings={"env": endless})
    assert score.returns == [10_000]
    assert "evaluation.max_steps" in caplog.text


def test_a_few_faults_are_counted_and_training_goes_on(tmp_path):
    env = {"kwargs": {"trouble": "nan", "every": 40}}
    agent = canter.train(WALK, steps=1280, out=tmp_path, settings=tiny(env=env))
    assert rows(tmp_path)[-1]["faults"] == 1280 // 40
    score = canter.evaluate(agent, lambda: Walk("infinite reward", every=1), episodes=3)
    assert (score.faults, score.returns, score.as_dict()["faults"]) == (3, [0, 0, 0], 3)


def test_many_faults_save_and_stop_with_the_cause(tmp_path):
    env = {"kwargs": {"trouble": "nan", "every": 10}}
    with pytest.raises(canter.RunError, match=r"NaN or infinity in \d+ of the last .* 5%"):
        canter.train(WALK, steps=5000, out=tmp_path, settings=tiny(env=env))
    assert checkpoint_steps(tmp_path)[-1] == 640


@pytest.mark.slow
def test_weights_that_diverge_are_never_saved(tmp_path):
    settings = tiny("sac", learner={"learning_rate": 1e30}, checkpoint={"every": 32})
    with pytest.raises(canter.RunError, match="diverged"):
        canter.train(WALK, steps=1000, out=tmp_path, settings=settings)
    assert checkpoint_steps(tmp_path)[-1] == 64
    for file in tmp_path.rglob("*.safetensors"):
        assert all(np.isfinite(tensor).all() for tensor in load_file(file).values())


@pytest.mark.slow
def test_the_replay_is_never_copied_not_even_by_a_checkpoint(tmp_path, monkeypatch):
    def learn(trainer, *arguments):
        result = original(trainer, *arguments)
        addresses.add(trainer.store.tape.rows.reward.unsafe_buffer_pointer())
        return result

    addresses, original = set(), Trainer.learn
    monkeypatch.setattr(Trainer, "learn", learn)
    canter.train(WALK, steps=320, out=tmp_path, settings=tiny("sac", checkpoint={"every": 64}))
    assert len(addresses) == 1


def test_a_factory_must_build_a_new_environment_each_time():
    shared = Walk()
    for env, evaluation in (({"count": 2}, {"every": 0}), ({"count": 1}, {"every": 64})):
        with pytest.raises(canter.UsageError, match="the same environment twice"):
            canter.train(lambda: shared, settings=tiny(env=env, evaluation=evaluation))


def test_a_replay_that_cannot_fit_is_refused_with_its_size(tmp_path):
    def camera():
        return Quiz(gymnasium.spaces.Box(0, 255, (100, 100), np.uint8), UNIT, None, None)

    with pytest.raises(canter.UsageError, match=r"replay\.size.*need 10,011\.0 GB"):
        canter.train(camera, out=tmp_path / "run", settings=tiny("sac", replay={"size": 1e9}))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("target", "settings", "expected"),
    [
        (WALK, {"learner.kind": "td3", "network.squash": False}, "td3 needs squashed actions"),
        (WALK, {"learner": {"kind": "trpo", "kl_step": 0.1, "target_kl": 1}}, "must lie between"),
        (WALK, {"learner.kind": "sac", "network.squash": False}, "network.squash"),
        (WALK, {"learner.kind": "sac", "replay.size": 4}, "Raise it to 12"),
        (WALK, {"replay.n_step": 3}, "ppo keeps no replay"),
        (f"{TASKS}:walk_vector", {"env.count": 3}, "vector of 4"),
    ],
)
def test_an_unsound_combination_is_refused(target, settings, expected):
    with pytest.raises(canter.UsageError, match=expected):
        canter.train(target, settings=settings)


def test_a_warm_start_takes_the_weights_and_the_network_settings(tmp_path):
    source = canter.train(WALK, steps=512, out=tmp_path / "source", settings=tiny())
    settings = tiny()
    del settings["network"]
    canter.train(
        WALK,
        steps=128,
        seed=5,
        out=tmp_path / "next",
        settings=settings,
        warm_start=tmp_path / "source",
    )
    old = load_file(tmp_path / "source/checkpoints/512/state.safetensors")
    new = load_file(tmp_path / "next/checkpoints/0/state.safetensors")
    carried = [
        name for name in old if name.startswith(("agent.learner.policy", "agent.learner.critic"))
    ]
    assert len(carried) == len(weights(source)) + 4
    assert all(np.array_equal(old[name], new[name]) for name in carried)
    assert new["agent.learner.optimiser.actor.count"] == 0

    with pytest.raises(canter.UsageError, match=r"network\.hidden"):
        canter.train(WALK, settings={"network.hidden": [5]}, warm_start=tmp_path / "source")
    with pytest.raises(canter.UsageError, match="observation spaces differ"):
        canter.train("Pendulum-v1", warm_start=tmp_path / "source")


@pytest.mark.slow
def test_a_warm_start_can_change_the_learner(tmp_path):
    source = canter.train(WALK, steps=256, out=tmp_path, settings=tiny())
    sac = canter.train(
        WALK, steps=32, settings=tiny("sac"), warm_start=tmp_path / "agent.safetensors"
    )
    assert weights(sac)["actor.head.mean.weight"] == weights(source)["actor.head.mean.weight"]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_live_on_a_terminal_and_plain_elsewhere(is_terminal, monkeypatch):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys, "stderr", stream := Stream())
    canter.train(WALK, steps=256, settings=tiny())
    shown = stream.getvalue()
    assert ("\x1b[" in shown) == is_terminal
    assert all(part in shown for part in ("ppo", "256/256 steps", "/s", " left", "return -"))
