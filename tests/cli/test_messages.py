"""Choices in any letter case, and what reaches the user's terminal."""

import logging
import sys

import pytest
from helpers import WALK

import canter
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.learners.kinds import LEARNERS
from canter.training.display import Display


def resolved(*given):
    layers = SettingLayers()
    for layer in given:
        layers.add(layer, "settings")
    return resolve(layers)


@pytest.mark.parametrize(
    "settings",
    [
        {"learner.kind": "sac", "replay.priority": "td", "hindsight.strategy": "final"},
        {"learner.kind": "trpo", "learner.critic": "linear", "learner.schedule": "cosine"},
        {"network.activation": "relu", "network.vision": "simple", "device": "cpu"},
        {"network.inputs.eye.kind": "image", "network.inputs.eye.channels": "first"},
        {"network.inputs.eye": "auto", "env.workers": "auto", "env.backend": "envpool"},
        {"rewards.Mine.kind": "rnd", "rewards.Mine.unit": "raw", "evaluation.video": "gif"},
        {"curriculum.kind": "reverse", "hindsight.strategy": "none", "learner.kind": "td3"},
    ],
)
def test_a_kind_or_a_choice_is_taken_in_any_case_and_stored_in_one(settings):
    assert resolved({key: value.upper() for key, value in settings.items()}) == resolved(settings)


def test_a_stream_that_is_named_after_its_kind_is_that_kinds_stream():
    below = {"rewards.rnd.weight": 2, "rewards.RND2.kind": "rnd"}
    streams = resolved(below, {"rewards.RND.gamma": 0.5, "rewards.Extrinsic.weight": 3}).rewards
    assert set(streams) == {"extrinsic", "rnd", "RND2"}
    assert (streams["rnd"].weight, streams["rnd"].gamma, streams["extrinsic"].weight) == (2, 0.5, 3)


def test_a_plugins_kind_that_differs_only_in_case_is_its_own(monkeypatch):
    layers = SettingLayers()
    layers.add({"learner.kind": "SAC"}, "")
    assert layers.get("learner.kind") == "sac"
    monkeypatch.setitem(LEARNERS._parts, "SAC", LEARNERS["td3"])
    assert layers.get("learner.kind") == "SAC"


def test_an_error_names_a_flag_on_the_command_line_and_none_in_python(cli):
    assert "--plugin FILE" in cli("train", WALK, "--algo=mine").err
    with pytest.raises(canter.UsageError, match="import its file first") as raised:
        canter.train(WALK, algo="mine")
    assert "--" not in str(raised.value)


def test_a_line_is_printed_once_and_still_reaches_a_log_file(tmp_path, monkeypatch, capsys):
    handlers = [logging.StreamHandler(sys.stderr), logging.FileHandler(tmp_path / "log")]
    log = logging.getLogger("canter.test")
    with Display():
        monkeypatch.setattr(logging.getLogger(), "handlers", handlers)
        log.info("banner")
        with Display():
            log.warning("nested")
    log.warning("afterwards")
    handlers[1].close()
    assert capsys.readouterr().err.splitlines() == ["banner", "warning: nested", "afterwards"]
    assert (tmp_path / "log").read_text().split() == ["banner", "nested", "afterwards"]


CTRL_C_AT_EXIT = """
import atexit, signal, sys
from canter.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
atexit.register(lambda: signal.raise_signal(signal.SIGINT))
sys.argv = ["canter", "--version"]
main()
"""


@pytest.mark.slow
def test_ctrl_c_while_the_command_exits_prints_no_traceback(python):
    result = python("-c", CTRL_C_AT_EXIT)
    assert (result.code, result.err) == (130, "")
