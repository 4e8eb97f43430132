"""Nothing of a user's is overwritten or removed without leave."""

import pytest
from helpers import WALK, checkpoint_steps, rows, tiny

import canter


def train(out, steps=128, **arguments):
    return canter.train(WALK, steps=steps, out=out, **{"settings": tiny()} | arguments)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_existing_run_needs_force(tmp_path):
    train(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(canter.UsageError, match=r"canter\.resume\(.*force=True"):
        train(tmp_path)
    with pytest.raises(canter.UsageError, match="CartPole-v1"):
        canter.train("CartPol-v1", out=tmp_path, force=True)
    assert contents(tmp_path) == before


def test_force_removes_only_what_canter_wrote(tmp_path):
    train(tmp_path, steps=384, settings=tiny(evaluation={"every": 128}, checkpoint={"every": 128}))
    names = [
        "notes.txt",
        "checkpoints/384/mine.txt",
        "checkpoints/7/a.pt",
        "events.out.tfevents.1.pc",
    ]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    train(tmp_path, force=True)
    assert all((tmp_path / name).read_text() == "mine" for name in names)
    assert not (tmp_path / "best.safetensors").exists()
    assert {path.parent.name for path in tmp_path.rglob("state.safetensors")} == {"0", "128"}
    assert len(rows(tmp_path)) == 1
    assert canter.resume(tmp_path, steps=256).provenance.step == 256


def test_even_force_spares_a_folder_that_is_not_a_run(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(canter.UsageError, match=r"not a Canter run.*config\.yaml"):
        train(tmp_path, force=True)
    assert contents(tmp_path) == {tmp_path / "config.yaml": b"mine"}


def test_only_the_newest_checkpoints_are_kept(tmp_path):
    train(tmp_path, steps=640, settings=tiny(checkpoint={"every": 200, "keep": 2}))
    assert checkpoint_steps(tmp_path) == [512, 640]


@pytest.mark.slow
def test_two_processes_cannot_write_one_run(python, tmp_path):
    intruders = []

    def intrude(report):
        intruders.append(python("-m", "canter", "resume", "run"))
        intruders.append(
            python("-m", "canter", "train", "run/config.yaml", "--out", "run", "--force")
        )

    train(tmp_path / "run", callback=intrude)
    assert [(r.code, "another process" in r.err) for r in intruders] == [(2, True), (2, True)]
    assert checkpoint_steps(tmp_path / "run") == [0, 128]


def test_a_run_from_a_newer_canter_is_refused(tmp_path):
    train(tmp_path)
    (tmp_path / ".canter-run.json").write_text('{"version": 2}')
    with pytest.raises(canter.UsageError, match="Upgrade Canter"):
        canter.resume(tmp_path)
