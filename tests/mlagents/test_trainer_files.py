"""ML-Agents' trainer files and flags: how they are read, and what they become."""

import functools
import json
import math
import re
from unittest import mock

import pytest
from helpers import shared
from pytest import approx

import canter
from canter.config.resolve import resolve
from canter.mlagents.config import Config
from canter.mlagents.curriculum import MLAgentsCurriculum
from canter.mlagents.flags import parse_flags
from canter.mlagents.inspection import inspect_trainer_file
from canter.mlagents.layers import behaviour_layers
from canter.mlagents.schema import (
    CloningSection,
    MemorySection,
    NetworkSection,
    SelfPlaySection,
    TrainerSection,
)
from canter.mlagents.translation import idle_keys, translate
from canter.unity.settings import PlayerSettings

VECTOR = {"observation": {"kind": "vector", "goal": False}}


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(text, *flags):
        (tmp_path / "a.yaml").write_text(text if isinstance(text, str) else json.dumps(text))
        return Config.read(parse_flags(["a.yaml", *flags]))

    monkeypatch.chdir(tmp_path)
    return read


@pytest.mark.slow
def test_every_stock_file_is_translated():
    files = sorted(shared("mlagents").glob("config*/**/*.yaml"))
    assert len(files) == 48
    for file in files:
        assert inspect_trainer_file(file)["settings"], file


def test_a_stock_file_keeps_its_meaning(cli):
    described = json.loads(cli("inspect", shared("mlagents/config/ppo/3DBall.yaml"), "--json").out)
    settings = described["settings"]["3DBall"]
    learner, network = settings["learner"], settings["network"]
    assert (described["kind"], settings["steps"]) == ("settings", 500_000)
    assert [learner[key] for key in ("rollout", "batch", "epochs", "horizon")] == [
        12000,
        64,
        3,
        1000,
    ]
    assert [learner[key] for key in ("entropy", "final_entropy", "final_clip")] == [1e-3, 1e-5, 0.1]
    assert (network["hidden"], network["activation"]) == ([128, 128], "swish")
    assert [math.exp(network["log_std"]), network["mean_scale"]] == approx([1 / 3] * 2)
    assert settings["rewards"]["extrinsic"]["normalize"] is False


def changed(model, path=()):
    """Each key, with a copy of the model in which it has another value."""
    others = {"linear": "constant", "constant": "linear", "simple": "resnet", "hyper": "none"}
    for key, value in model:
        if hasattr(value, "model_copy"):
            options = changed(value, (*path, key))
        elif isinstance(value, str):
            options = [((*path, key), others.get(value, value + "x"))]
        else:
            usual = "constant" if key.endswith("schedule") else 7
            options = [((*path, key), usual if value is None else type(value)(value / 2 or 1))]
        yield from ((where, model.model_copy(update={key: new})) for where, new in options)


@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_no_key_is_silently_ignored(kind):
    own = {"network_settings": {}}
    signals = {"extrinsic": own, "curiosity": own, "rnd": own, "gail": own | {"demo_path": "a"}}
    trainer = TrainerSection(
        trainer_type=kind,
        hyperparameters={"buffer_init_steps": 1000} if kind == "sac" else {},
        network_settings=NetworkSection(memory=MemorySection()),
        reward_signals=signals,
        behavioral_cloning=CloningSection(demo_path="a"),
        self_play=SelfPlaySection(),
    )

    def outcome(trainer):
        inputs = {"observation": {"kind": "image", "goal": True}}
        return list(translate(trainer, inputs, lambda path: 10**5)), idle_keys(trainer)

    ignored = {path[-1] for path, other in changed(trainer) if outcome(other) == outcome(trainer)}
    read_elsewhere = {"init_path", "deterministic"}
    # Canter always saves a replay, and never cuts an episode for one.
    assert ignored == read_elsewhere | (
        {"save_replay_buffer", "time_horizon"} if kind == "sac" else set()
    )


def test_defaults_are_merged_deeply_and_flags_win(read):
    text = """
default_settings: {hyperparameters: {beta: 3e-4, batch_size: 8}, max_steps: 5.0e5}
behaviors:
  A: {reward_signals: {curiosity: {encoding_size: 16}}, hyperparameters: {batch_size: 9}}
  B: {trainer_type: sac, hyperparameters: }
env_settings: {num_envs: 2, seed: 5}
checkpoint_settings: {resume: yes}
"""
    config = read(text, "--num-envs=3", "--initialize-from", "x", "--env-args", "--seed", "1")
    first, second, other = (resolve(behaviour_layers(config, x, VECTOR)) for x in "ABC")
    assert [x.learner.batch for x in (first, second, other)] == [9, 8, 8]
    assert (first.learner.entropy, first.steps, second.learner.kind) == (3e-4, 500_000, "sac")
    assert (first.rewards["extrinsic"].weight, first.rewards["curiosity"].hidden) == (1, (16, 16))
    players = config.file.env_settings
    assert (players.num_envs, players.seed, players.env_args) == (3, 5, ("--seed", "1"))
    assert not config.file.checkpoint_settings.resume
    alone = read({"behaviors": {"A": {"reward_signals": {"rnd": None}}}})
    assert list(resolve(behaviour_layers(alone, "A", VECTOR)).streams) == ["rnd"]


def test_a_flat_file_of_2019_is_merged_shallowly(read, caplog):
    config = read("""
default: {trainer: ppo, gamma: 0.9, memory_size: 64, use_recurrent: no, beta: 0.1, max_steps: 1e3}
A: {use_recurrent: yes, use_curiosity: true, curiosity_enc_size: 32, pretraining: {demo_path: a}}
B: {trainer: sac, train_interval: 6, num_update: 2, reward_signals: {gail: {demo_path: b}}}
""")
    first, second, other = map(config.trainer, "ABC")
    assert (first.network_settings.memory.memory_size, other.network_settings.memory) == (64, None)
    assert (first.reward_signals.extrinsic.gamma, first.reward_signals.curiosity.strength) == (
        0.9,
        0.01,
    )
    assert (first.behavioral_cloning.demo_path, second.hyperparameters.steps_per_update) == ("a", 3)
    assert "a.yaml, line 2: beta: it has no effect on sac" in caplog.text


def test_old_lessons_and_samplers_become_parameters_wherever_they_stand(read, tmp_path):
    lessons = {"measure": "progress", "thresholds": [0.5], "parameters": {"wall": [1, 2]}}
    samplers = {"mass": {"sampler-type": "gaussian", "mean": 3}}
    (tmp_path / "l.yaml").write_text(json.dumps({"A": lessons}))
    (tmp_path / "s.yaml").write_text(json.dumps(samplers))
    inside = {"behaviors": {"A": {"trainer": "ppo", "curriculum": lessons}}}
    for config in (
        read(inside | {"parameter_randomization": samplers}),
        read({"A": {"trainer": "ppo"}}, "--curriculum", "l.yaml", "--sampler", "s.yaml"),
    ):
        mass, wall = (x.curriculum for x in config.file.environment_parameters.values())
        assert (mass[0].value.sampler.gaussian, wall[1].value.sampler.constant) == ((3, 1), 2)
        end = wall[0].completion_criteria
        assert (end.behavior, end.threshold, end.signal_smoothing) == ("A", 0.5, False)


def test_lessons_end_as_in_mlagents(read):
    def course(**end):
        first = {"value": 0, "completion_criteria": {"behavior": "A", "min_lesson_length": 2} | end}
        return {"curriculum": [first, first, {"value": 2}]}

    parameters = {
        "a": course(threshold=0.9),
        "b": course(measure="progress", threshold=0.5, require_reset=True),
    }
    config = read({"behaviors": {"A": {}}, "environment_parameters": parameters})
    syllabus, scene, seen = (
        MLAgentsCurriculum(config.file.environment_parameters, {}, 0),
        mock.Mock(),
        [],
    )
    for returns, progress in [([1], 0), ([1], 0), ([], 0), ([0], 0.6), ([0], 0.6)]:
        syllabus.record("A", returns)
        syllabus.review({"A": progress}, scene)
        seen.append(tuple(syllabus.numbers.values()))
    assert seen == [(0, 0), (0, 0), (1, 0), (1, 0), (1, 1)]
    assert (scene.set_parameter.call_count, scene.reset.call_count) == (4, 1)


def behaviour(*lines):
    return "behaviors:\n  A:\n" + "".join(f"    {line}\n" for line in lines)


LESSONS = "environment_parameters:\n  a:\n    curriculum:\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (behaviour("hyperparameters:", "  lamd: 1"), "line 4: lamd: no such .*'lambd'"),
        (behaviour("reward_signals:", "  rnd: {gama: 1}"), "line 4: gama: no such .*'gamma'"),
        ("engine_settings: {widht: 1}", "line 1: widht: no such .*'width'"),
        (behaviour("hyperparameters: {learning_rate: .inf}"), "line 3: learning_rate: .* finite"),
        (behaviour("summary_freq: 0"), "line 3: summary_freq: should be greater"),
        ("debug: no\ndebug: no\n" + behaviour("<<: 3"), "line 5: <<: should name a section"),
        (behaviour("batch_size: 1"), "line 3: batch_size: .* Indent it under `hyperparameters:`"),
        (behaviour("hyperparameters:", "  tau: 1"), "line 4: tau: .* one of trainer_type sac"),
        (behaviour("max_steps: 1", "trainer_type: pop"), "line 4: trainer_type: .* not 'pop'"),
        (behaviour("reward_signals: {gail: {}}"), "line 3: gail: demo_path is required"),
        (behaviour("network_settings: {memory: {memory_size: 3}}"), "line 3: .* multiple of 2"),
        ("default_settings: {max_steps: x}\n" + behaviour(), "^a.yaml, line 1: max_steps: [^\n]*$"),
        ("behaviours:\n  A: {}", "line 1: behaviours: .*'behaviors'"),
        ("behaviors: [A]", "line 1: behaviors: should be a section"),
        ("default: {trainer: ppo}\nA:\n  lamd: 1", "line 3: lamd: .*'lambd'"),
        ("A: {trainer: ppo, use_recurrent: ture}", "use_recurrent: should be true or false"),
        (behaviour("trainer: ppo", "hyperparameters: {bogus: 1}"), "line 4: bogus: no such"),
        ("environment_parameters: {a: 1e40}", "^a.yaml, line 1: a: should be less than[^\n]*$"),
        ("A: {trainer: offline_bc}", "line 1: trainer: offline_bc needs no game"),
        ("A: {thresholds: [1], parameters: {a: [1]}}", "a: should be a list with one value more"),
        (LESSONS + "    - value: 1\n    - value: 2", "line 3: .* every lesson but the last"),
        (
            LESSONS + "    - value: {sampler_type: uniform, sampler_parameters: {min_value: 2}}",
            "from its lowest",
        ),
        ("", "a.yaml is empty"),
    ],
)
def test_a_mistake_is_named_with_its_line(text, message, read):
    with pytest.raises(canter.UsageError, match=message):
        read(text)


def lesson(criteria):
    return LESSONS + f"    - value: 1\n      completion_criteria: {criteria}\n    - value: 2\n"


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (
            behaviour("network_settings:", "  hiden_units: 1"),
            "line 4: hiden_units: .*'hidden_units'",
        ),
        (behaviour("network_settings: {use_recurrent: no}"), "line 3: use_recurrent: .*`memory:`"),
        (
            behaviour("network_settings: {memory_size: 8}"),
            "line 3: memory_size: .* under `memory:`",
        ),
        (behaviour("network_settings: {memory: {size: 8}}"), "line 3: size: .* no effect"),
        (behaviour("self_play:", "  max_steps: 5"), "line 4: max_steps: .* indent it less"),
        (behaviour("behavioral_cloning: {demo_path: a, step: 1}"), "line 3: step: .*'steps'"),
        (behaviour("reward_signals: {rnd: {network_settings: {x: 1}}}"), "line 3: x: .* no effect"),
        ("default_settings: {self_play: {x: 1}}\nbehaviors: {A: {}, B: {}}", "line 1: x: "),
        ("torch_settings: {devise: cpu}", "line 1: devise: .*'device'"),
        (lesson("{behavior: A, treshold: 1}") + behaviour(), "line 5: treshold: .*'threshold'"),
        (lesson("{behavior: AA}") + behaviour(), "line 5: behavior: .* never ends. .*'A'"),
        (
            LESSONS + "    - {value: 1, completion_criteria: {behavior: A}}",
            "line 4: .* last lesson",
        ),
        (
            LESSONS + "    - value: {sampler_type: uniform, sampler_parameters: {}, min_value: 1}",
            "line 4: min_value: .* no effect",
        ),
        (behaviour("max_steps: 1", "max_steps: 2"), "line 3: max_steps: .* line 4 sets it again"),
        ("default_settings: {threaded: true}\nbehaviors: {A: {}, B: {}}", "line 1: threaded: "),
        (
            behaviour("reward_signals:", "  extrinsic: {network_settings: {num_layers: 1}}"),
            "line 4: num_layers: .* no effect",
        ),
        (
            behaviour("reward_signals:", "  rnd: {encoding_size: 8, network_settings: {}}"),
            "line 4: encoding_size: .* no effect",
        ),
    ],
)
def test_a_key_that_mlagents_passes_over_gets_one_warning(text, warning, read, tmp_path, caplog):
    read(text)
    assert len(caplog.messages) == 1
    assert re.match(f"a.yaml, {warning}", caplog.messages[0])
    caplog.clear()
    assert inspect_trainer_file(tmp_path / "a.yaml")
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    ("key", "text", "value", "warns"),
    [
        # As `mlagents-learn` 1.1.0 reads them.
        ("behaviors.A.max_steps", "5.0e5", 500_000, False),
        ("behaviors.A.max_steps", "2.555e2", 255, True),
        ("behaviors.A.time_horizon", "064", 52, False),
        ("behaviors.A.time_horizon", "1:30", 90, False),
        ("behaviors.A.time_horizon", '"1_000"', 1000, False),
        ("behaviors.A.time_horizon", "&a 7.9", 7, True),
        ("behaviors.A.hyperparameters.beta", "no", 0, True),
        ("behaviors.A.network_settings.normalize", "Off", False, False),
        ("behaviors.A.network_settings.normalize", "", False, True),
        ("behaviors.A.network_settings.normalize", "false,", True, True),
        ("checkpoint_settings.run_id", "1e5", "1e5", False),
        ("checkpoint_settings.run_id", "!!str 010", "010", False),
        ("checkpoint_settings.run_id", "n", "n", False),
        ("checkpoint_settings.run_id", "2024-01-02", "2024-01-02", False),
        ("behaviors.A.init_path", "12", "12", False),
        ("engine_settings.time_scale", "0", 0, False),
        # Where Canter differs.
        ("checkpoint_settings.force", '"false"', False, True),
        ("env_settings.env_args", "-a 1", ("-a", "1"), False),
        ("behaviors.A.max_steps", "0", 1, True),
        ("behaviors.A.hyperparameters.lambd", "1.5", 1, True),
        ("behaviors.A.reward_signals.curiosity.gamma", "1", 0.99999, True),
        ("behaviors.A.self_play.swap_steps", "0", 1, True),
    ],
)
def test_a_value_that_mlagents_accepts_is_accepted(key, text, value, warns, read, caplog):
    names = key.split(".")
    config = read("\n".join(" " * n + f"{name}:" for n, name in enumerate(names)) + f" {text}")
    assert functools.reduce(dict.get, names, config.file.model_dump()) == value
    assert (f"line {len(names)}: {names[-1]}: " in caplog.text) == warns
    for name in config.file.behaviors:
        resolve(behaviour_layers(config, name, VECTOR))


def test_anchors_merge_and_a_later_key_wins(read):
    config = read("""
behaviors:
  A: &a {max_steps: 5, time_horizon: 3, summary_freq: 1}
  y: &b {max_steps: 6, max_steps: 7}
  1: {time_horizon: 9, <<: [*b, *a]}
""")
    merged = config.trainer("1")
    assert (merged.max_steps, merged.time_horizon, merged.summary_freq) == (7, 9, 1)
    assert config.origin("1", "max_steps") == "a.yaml, line 4 (max_steps)"
    assert list(config.file.behaviors) == ["A", "y", "1"]


def test_the_flags_of_the_link_are_stored_with_each_behaviour(read):
    layers = behaviour_layers(read(behaviour(), "--interleaved=false"), "A", VECTOR)
    assert PlayerSettings(**resolve(layers).env.kwargs).interleaved is False


def test_the_flags_are_explained_and_a_wrong_one_is_refused(cli):
    assert "--no-graphics-monitor" in cli("unity", "--help").out
    for flags, message in [
        (["--num-envs", "x"], "--num-envs: num_envs: should be a whole number"),
        (["--nonsense"], "unrecognized arguments: --nonsense"),
        (["--num-envs", 2], "the Editor is one environment"),
        (["--env", "Absent"], "there is no Unity player at"),
        (["--torch-device", "cuda:9"], "JAX has no device 'cuda:9'"),
        (["--resume"], "there is no run to resume"),
        (["--initialize-from", "x"], "there is no run in"),
    ]:
        result = cli("unity", *flags)
        assert (result.code, message in result.err) == (2, True), result.err


def test_a_gpu_that_only_pytorch_has_gets_a_warning_and_no_error(cli):
    result = cli("unity", "--torch-device", "mps", "--resume")
    assert "warning: Training on " in result.err
    assert "there is no run to resume" in result.err
