"""Paths with spaces, and paths and output with characters that no one code page of Windows has."""

import shutil

import pytest
from helpers import TASKS, checkpoint_steps, tiny, write_settings

import canter
from canter.core.errors import as_command, resume_hint

pytestmark = pytest.mark.system

NAME = "Zoë 训练 ключ"


@pytest.mark.slow
def test_every_command_works_in_such_a_folder_and_prints_its_name(python, cli, tmp_path):
    (home := tmp_path / NAME).mkdir()
    task = shutil.copy(TASKS, home / "任务.py")
    settings = tiny(env={"id": f"{task}:Walk", "workers": 1}, steps=256)
    file, run = write_settings(home / "设置.yaml", settings), home / "运行/seed-0"
    temporary = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(home))
    trained = python("-m", "canter", "train", file, "--seeds=2", "--out", run.parent, **temporary)
    assert trained.code == 0, trained.err
    assert f"{run}: 256 steps" in trained.out
    assert not list(home.glob("canter-*"))
    assert "任务.py:Walk" in (run / "config.yaml").read_text(encoding="utf-8")
    for command in (
        ("resume", run, "--steps=384", "--set=env.workers=0"),
        ("export", run, "--out", home / "模型.onnx"),
        ("report", run, "--out", home / "报告.html"),
        ("record", run, "--episodes=1", "--out", home / "演示"),
        ("inspect", home / "演示"),
    ):
        result = cli(*command)
        assert result.code == 0, result.err
    assert checkpoint_steps(run)[-1] == canter.load(run, latest=True).provenance.step == 384


@pytest.mark.slow
def test_what_a_seed_or_its_worker_prints_arrives_whole(python, tmp_path):
    (tmp_path / "loud.py").write_text(f"""
from tasks import Walk

class Loud(Walk):
    def step(self, action):
        print({NAME!a} + " speaks")
        return super().step(action)
""")
    file = write_settings(tmp_path / "a.yaml", tiny(env={"workers": 1, "id": "loud.py:Loud"}))
    result = python("-m", "canter", "train", file, "--steps=128", "--seeds=2")
    assert (result.code, f"seed-1: {NAME} speaks" in result.err) == (0, True), result.err


def test_a_hint_to_resume_can_be_pasted_into_a_shell():
    with as_command():
        assert resume_hint(NAME) == f'canter resume "{NAME}"'


@pytest.mark.slow
def test_what_c_code_prints_stays_out_of_the_results(python):
    script = """
import ctypes, sys
from canter.cli.surroundings import results_only
with results_only():
    ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).puts(b"noise")
print("result")
"""
    result = python("-c", script, PYTHONUNBUFFERED="")
    assert (result.out, result.err) == ("result\n", "noise\n")
