"""Settings files as people really save them, and errors that say where and what."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import canter
from canter.config.file import config_text
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.core.settings import parse_count

TEXT = """\
# Réglages: 5 € worth
env:
  id: CartPole-v1
steps: 1e6
learner:
  learning_rate: 3e-4
"""


def load(tmp_path, content):
    path = tmp_path / "settings.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    layers = SettingLayers()
    layers.add_file(path)
    return resolve(layers)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_file_loads_the_same_however_it_was_saved(encoding, newline, tmp_path):
    loaded = load(tmp_path, TEXT.replace("\n", newline).encode(encoding))
    assert (loaded.env.id, loaded.steps, loaded.learner.learning_rate) == (
        "CartPole-v1",
        10**6,
        3e-4,
    )


def test_text_that_is_not_unicode_is_never_guessed_at(tmp_path):
    with pytest.raises(canter.UsageError, match=r"line 2: .*UTF-8"):
        load(tmp_path, "env:\n  id: café.py:make".encode("cp1252"))


@pytest.mark.parametrize(
    ("value", "expected"),
    [("1e6", 10**6), ("500k", 500_000), ("1_000_000", 10**6), ("2.5M", 2_500_000), (1e5, 100_000)],
)
def test_counts(value, expected):
    assert parse_count(value) == expected


@pytest.mark.parametrize("value", ["1.5", "many", True, "1e999", float("nan"), "1,000", ""])
def test_what_is_not_a_count(value):
    with pytest.raises(ValueError, match="whole number"):
        parse_count(value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TEXT + "  lerning_rate: 1", r"line 7: learner.lerning_rate: .*'learner.learning_rate'"),
        (TEXT + "netwrk: {}", r"line 7: netwrk: .*'network'"),
        (TEXT + "  gamma: 0.9", r"line 7: learner.gamma: .*'rewards.extrinsic.gamma'"),
        (TEXT + "  kind: sak", r"line 7: learner.kind: .*'sac'"),
        (TEXT + "  tau: 0.1", r"line 7: learner.tau: this is a setting of sac"),
        (
            TEXT + "  batch: 0",
            r"line 7: learner.batch: should be greater than or equal to 1, not 0",
        ),
        (TEXT + "  clip: .nan", r"line 7: learner.clip: should be a finite number"),
        (TEXT + "  clip: true", r"line 7: learner.clip: should be a number"),
        (TEXT + "network:\n  activation: rellu", r"line 8: network.activation: .*mean 'relu'"),
        (TEXT + "network:\n  hidden:\n  - 8\n  - x", r"line 10: network.hidden.1: .*whole number"),
        (TEXT + "network.hidden: [8]", r"line 7: network.hidden: .*no dotted keys"),
        (TEXT + "steps: 5", r'line 7: duplicate key "steps"'),
        (TEXT + "  learning_rate: 1", r'line 7: duplicate key "learning_rate"'),
        (TEXT + "\tbatch: 1", r"line 7: .*spaces, not tabs"),
        (TEXT + "version: 99", r"line 7: version: .*Upgrade Canter"),
        (TEXT + "seed: !!python/object/apply:os.getpid []", r"line 7: not valid YAML"),
        (TEXT.replace("id: ", "id:\xa0a\n  count: "), "Line 3 has a no-break space"),
        ("learner: sac", r"line 1: learner: .*\{kind: sac\}"),
        ("", "is empty"),
        ("- a", "holds a list"),
    ],
)
def test_a_mistake_gets_its_place_and_the_fix(text, expected, tmp_path):
    with pytest.raises(canter.UsageError, match=r"settings\.yaml.*" + expected):
        load(tmp_path, text)


def test_a_mistyped_environment_gets_its_place_before_any_work(tmp_path):
    (tmp_path / "settings.yaml").write_text(TEXT.replace("Pole", "Pol"), encoding="utf-8")
    with pytest.raises(
        canter.UsageError, match=r"settings\.yaml, line 3: env\.id: .*'CartPole-v1'"
    ):
        canter.train(tmp_path / "settings.yaml", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28))
CHAIN = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(50))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#" * 2**19, "256 KB limit"),
        ("a: " + "[" * 50_000, "32 levels"),
        (CHAIN, "32 levels"),
        (BOMB, "20,000 values"),
        ("a: &a [*a]", "no complete earlier value"),
    ],
    ids=["size", "depth", "depth by alias", "alias bomb", "cycle"],
)
def test_a_file_past_a_limit_is_refused(text, expected, tmp_path):
    with pytest.raises(canter.UsageError, match=expected):
        load(tmp_path, text)


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=120)
@given(place=st.integers(0, len(TEXT)), junk=st.text("\n :-[]{}&*!?,#'\"<~0ea\t%", max_size=6))
def test_an_altered_file_gives_settings_or_an_error_that_names_it(place, junk, tmp_path):
    try:
        loaded = load(tmp_path, TEXT[:place] + junk + TEXT[place:])
    except canter.UsageError as error:
        assert "settings.yaml" in str(error)
    else:
        assert load(tmp_path, config_text(loaded, tmp_path)) == loaded


def test_later_layers_win_key_by_key(tmp_path):
    (tmp_path / "settings.yaml").write_text(TEXT + "network:\n", encoding="utf-8")
    layers = SettingLayers()
    layers.add_file(tmp_path / "settings.yaml")
    layers.add({"learner": {"batch": np.int64(32), "kind": "sac"}, "steps": 5}, "settings")
    layers.add_assignment("network.hidden=[8, 1e1]")
    layers.add_assignment("learner.tau=5e-2")
    resolved = resolve(layers)
    assert (resolved.steps, resolved.network.hidden, resolved.network.squash) == (5, (8, 10), True)
    learner = resolved.learner
    assert (learner.batch, learner.learning_rate, learner.tau) == (32, 3e-4, 0.05)


def test_a_run_stores_plain_data_only(tmp_path):
    layers = SettingLayers()
    layers.add({"learner.learning_rate": np.float32(0.5), "env.kwargs.range": (0, np.inf)}, "")
    stored = load(tmp_path, config_text(resolve(layers), tmp_path))
    assert (stored.learner.learning_rate, stored.env.kwargs) == (0.5, {"range": [0, np.inf]})
    layers.add({"env.kwargs.reward": abs}, "")
    with pytest.raises(canter.UsageError, match=r"env\.kwargs\.reward: .*file\.py:make"):
        config_text(resolve(layers), tmp_path)
