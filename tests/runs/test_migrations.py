"""A stored run keeps the behaviour that it began with, and a user's own file gets today's."""

import shutil

import pytest
from release.runs import RELEASED

import canter
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.config.settings import each_setting
from canter.runs.folder import RunFolder
from canter.runs.migrations import ADDED_IN_VERSION_2, migrated_body, migrated_settings
from canter.runs.yaml_files import format_yaml
from canter.training.build.warm_start import WarmStart
from canter.training.run_writer import fixed_settings, read_config


@pytest.fixture
def runs(tmp_path):
    shutil.unpack_archive(RELEASED / "0.1.0/runs.zip", tmp_path)
    return tmp_path / "runs"


def by_key(layers):
    return {key: value for key, _, value in each_setting(resolve(layers))}


def test_a_stored_run_has_the_old_value_of_each_setting_that_it_lacks(runs):
    settings = by_key(read_config(RunFolder(runs / "td3")))
    assert ADDED_IN_VERSION_2.items() <= settings.items()
    assert (settings["network.normalize"], settings["rewards.extrinsic.normalize"]) == (False,) * 2
    assert settings["rewards.extrinsic.past_time_limits"] is True


def test_a_users_own_file_gets_todays_defaults(tmp_path):
    (file := tmp_path / "config.yaml").write_text("version: 1\nlearner: {kind: td3}\n")
    (layers := SettingLayers()).add_file(file)
    settings = by_key(layers)
    unchanged = [key for key, old in ADDED_IN_VERSION_2.items() if settings[key] == old]
    off_by_default = [f"network.{x}" for x in ("image_features", "residual", "subtract_background")]
    assert unchanged == [*off_by_default, "preset"]
    assert (settings["network.normalize"], settings["version"]) == (True, 2)


@pytest.mark.parametrize("name", ["canter/Torcs-v0", "canter.torcs.env:Torcs"])
def test_a_stored_race_has_no_driving_aids_and_no_shaping(name):
    stored = {"version": 1, "env": {"id": name, "kwargs": {"laps": 2}}}
    kwargs = migrated_settings(stored)["env"]["kwargs"]
    assert kwargs == {"laps": 2, "aids": False, "shaping": False}
    assert "kwargs" not in migrated_settings(stored | {"env": {"id": "CartPole-v1"}})["env"]


def test_a_stored_agent_keeps_its_normaliser(runs):
    composed = canter.load(runs / "composed").policy
    assert {each.settings.normalizer for each in (composed, *composed.parents)} == {"plain"}


def test_a_setting_that_a_stored_checkpoint_lacks_is_still_fixed(runs):
    with pytest.raises(canter.UsageError, match=r'cannot change on resume.*"plain"'):
        canter.resume(runs / "dqn", settings={"network.normalizer": "robust"})


def test_a_seed_that_had_not_begun_runs_like_those_that_had(runs):
    waiting = RunFolder(runs / "seeds/seed-1")
    waiting.config.write_text(format_yaml({"seed": 1, "learner": {"kind": "softq"}}))
    first = by_key(read_config(RunFolder(runs / "seeds/seed-0")))
    assert by_key(read_config(waiting)) == first | {"seed": 1}


def test_inherited_critics_keep_the_scale_of_their_rewards(runs):
    warm = WarmStart.read(runs / "td3")
    assert (
        not resolve(SettingLayers(), None, warm.defaults("td3", SettingLayers()))
        .rewards["extrinsic"]
        .normalize
    )
    assert (
        resolve(SettingLayers(), None, warm.defaults("sac", SettingLayers()))
        .rewards["extrinsic"]
        .normalize
    )


def test_a_stored_checkpoints_inputs_have_all_of_todays_keys(runs):
    """A resume compares each input's section as a whole."""
    old = {"kind": "vector", "channels": None, "scale": None, "normalize": None, "goal": False}
    old |= {"critic_only": False, "relative_to": None, "options": {}}
    body = RunFolder(runs / "td3").checkpoints.newest_body()
    body["fixed"]["network.inputs"] = {"observation": old}
    (layers := SettingLayers()).add({"network.inputs.observation": old}, "")
    stored = migrated_body("checkpoint", 1, body)["fixed"]["network.inputs"]
    assert stored == fixed_settings(resolve(layers))["network.inputs"]
