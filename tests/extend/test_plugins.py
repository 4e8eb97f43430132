"""Users' own encoders, heads and learners. The manual's examples are the plugins under test."""

import pytest
from helpers import RIDDLE, WALK, tiny, write_settings
from manual import ROOT, examples

import canter
from canter import extend


@pytest.fixture
def plugins(tmp_path):
    files = dict(examples(ROOT / "docs/extending.md"))
    for name in ("fourier.py", "a2c.py"):
        (tmp_path / name).write_text(files[name])
    return [str(tmp_path / "fourier.py"), str(tmp_path / "a2c.py")]


@pytest.mark.slow
def test_the_manuals_learner_learns_with_its_encoder_memory_and_a_mask(plugins, python, tmp_path):
    settings = tiny(
        env={"id": RIDDLE, "count": 16, "kwargs": {"delay": 1, "mask": True}},
        learner={"kind": "a2c", "rollout": 8},
        network={"memory": 8, "inputs": {"observation": "fourier"}},
    )
    flags = [f"--plugin={file}" for file in plugins]
    file = write_settings(tmp_path / "riddle.yaml", settings)
    trained = python("-m", "canter", "train", file, "--steps=64k", "--out=run", *flags)
    assert trained.code == 0, trained.err
    assert "success rate 100%" in python("-m", "canter", "eval", "run").out

    unknown = python("-c", "import canter; canter.load('run')")
    assert "no encoder 'fourier'" in unknown.err
    assert "import its file first" in unknown.err

    # As an installed package would announce it.
    (info := tmp_path / "waves-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: waves\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[canter.plugins]\nwaves = fourier\n")
    assert python("-c", "import canter; canter.load('run').act([1.0], mask=[1, 1, 1])").code == 0


@pytest.mark.parametrize(
    ("kind", "part", "problem"),
    [
        ("ppo", extend.Learner, "one of Canter's own learners"),
        ("image", extend.Encoder, "cannot be a kind"),
        ("mine", dict, "not a subclass"),
    ],
)
def test_a_bad_registration_is_refused(kind, part, problem):
    with pytest.raises(canter.UsageError, match=problem):
        extend.register(kind)(part)


@pytest.mark.parametrize(
    ("options", "problem"),
    [({}, r"should give \[batch, features\]"), ({"width": 3}, "unexpected keyword .*'width'")],
)
def test_an_encoder_that_breaks_the_contract_is_told_how(options, problem):
    @extend.register("summing")
    class Summing(extend.Encoder):
        def __init__(self, shape, rng):
            pass

        def __call__(self, values):
            return values.sum(-1)

    inputs = {"observation": {"kind": "summing", "options": options}}
    with pytest.raises(canter.UsageError, match=problem):
        canter.train(WALK, settings=tiny(network={"inputs": inputs}))
