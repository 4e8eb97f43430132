"""Videos and windows, from every kind of environment that renders."""

import ctypes.util
import sys

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
from helpers import WALK, final_state, restless_agent, tiny
from jax_tasks import JaxCounter
from PIL import Image, ImageSequence
from pytest import approx
from tasks import ANY, UNIT, Counter

import canter


def shade(count):
    return np.full((5, 7, 3), 40 * count, np.uint8)


class Lamp(Counter):
    """It takes no render_mode, as many a first environment does not."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def render(self):
        return shade(self.count) if self.render_mode == "rgb_array" else None


class JaxLamp(JaxCounter):
    def render(self, count):
        return shade(count)


class Windowed(Counter):
    metadata, shown = {"render_modes": ["human"]}, []

    def render(self):
        if self.render_mode == "human":
            self.shown.append(self.count)


def frames(path):
    if path.suffix == ".gif":
        return np.array([x.convert("RGB") for x in ImageSequence.Iterator(Image.open(path))])
    reader = imageio_ffmpeg.read_frames(str(path))
    width, height = next(reader)["size"]
    return np.array([np.frombuffer(x, np.uint8).reshape(height, width, 3) for x in reader])


@pytest.fixture(scope="module")
def agent():
    return restless_agent(ANY, UNIT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "env", "file", "counts"),
    [
        (Lamp, {}, "a.gif", [1, 2, 3]),
        (Lamp, {"action_repeat": 2}, "a.mp4", [1, 2, 3]),
        (Lamp(), {}, "a.GIF", [1, 2, 3]),
        (JaxLamp, {}, "a.mp4", [1, 2, 3]),
        (lambda: gymnasium.vector.SyncVectorEnv([Lamp] * 2), {}, "a.gif", [0, 1, 2]),
    ],
)
def test_a_video_shows_each_step_of_one_episode(target, env, file, counts, agent, tmp_path):
    score = canter.evaluate(agent, target, 3, settings={"env": env}, video=tmp_path / file)
    assert score.returns == [3] * 3
    (tmp_path / file).rename(path := tmp_path / file.lower())
    assert frames(path).mean((1, 2, 3)) / 40 == approx(counts, abs=0.1)
    assert getattr(target, "render_mode", None) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "backend"),
    [
        ("CartPole-v1", "gymnasium"),
        ("CartPole-v1", "envpool"),
        ("FourRooms-misc", "gymnax"),
        ("canter/FourRoom-v0", "gymnasium"),
        ("InvertedPendulum-v5", "gymnasium"),
    ],
)
def test_real_environments_are_filmed_with_no_display(target, backend, python, tmp_path):
    pytest.importorskip(backend, reason=f"the {backend} extra is not installed")
    if "v5" in target and not any(map(ctypes.util.find_library, ("OSMesa", "EGL"))):
        pytest.skip("MuJoCo needs OSMesa or EGL to render")
    settings = tiny(env={"backend": backend, "max_steps": 4})
    canter.train(target, steps=1, out=tmp_path, settings=settings)
    flags = "--episodes=1", "--sample", "--video=a.mp4", "--shown=2"
    result = python("-m", "canter", "eval", ".", *flags, DISPLAY="", WAYLAND_DISPLAY="")
    assert result.code == 0, result.err
    filmed = frames(tmp_path / "a.mp4")
    assert (4 < len(filmed) <= 8, filmed[0].std() > 5) == (True, True)


@pytest.mark.slow
def test_clips_are_saved_at_each_evaluation_and_change_nothing_else(tmp_path):
    def train(name, video, **arguments):
        settings = tiny(evaluation={"every": 128, "video": video})
        canter.train(Lamp, steps=256, out=tmp_path / name, settings=settings, **arguments)
        return final_state(tmp_path / name)

    assert train("filmed", "gif") == train("plain", False)
    assert [len(frames(tmp_path / f"filmed/videos/{step}.gif")) for step in (128, 256)] == [3, 3]
    (tmp_path / "filmed/videos/mine.gif").touch()
    train("filmed", False, force=True)
    assert [file.name for file in (tmp_path / "filmed/videos").iterdir()] == ["mine.gif"]


def test_a_window_shows_the_frames_or_the_environment_opens_its_own(cli, agent, monkeypatch):
    import pygame

    def flip():
        shown.append(pygame.display.get_surface().get_at((6, 4)).r)

    agent.save("agent.safetensors")
    command, shown = ["eval", "agent.safetensors", "--render", "--episodes=1", "--set"], []
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(pygame.display, "flip", flip)
    assert cli(*command, "env.id=test_video:Lamp").code == 0
    assert shown == [40, 80, 120]
    assert cli(*command, "env.id=test_video:Windowed").code == 0
    assert Windowed.shown[-3:] == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "missing", "flags", "problem"),
    [
        (WALK, None, "--video=a.gif", "does not render"),
        ("CartPole-v1", None, "--video=a.avi", "not the name of an .mp4 or a .gif"),
        ("CartPole-v1", None, "--render", "no display to open a window on"),
        ("CartPole-v1", "pygame", "--video=a.gif", "pygame is not installed. Install it with: pip"),
        ("CartPole-v1", "imageio_ffmpeg", "--video=a.mp4", 'pip install "canter[video]"'),
    ],
)
def test_what_is_missing_is_named(target, missing, flags, problem, cli, monkeypatch, tmp_path):
    canter.train(target, steps=1, out="run", settings=tiny())
    monkeypatch.setattr(sys, "platform", "linux")
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    result = cli("eval", "run", flags)
    assert (result.code, problem in result.err) == (2, True), result.err
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_run_that_could_save_no_clip_is_refused_at_the_start(tmp_path):
    for target, every, out, problem in [
        (WALK, 128, tmp_path, "does not render"),
        (Lamp, 0, tmp_path, "this run has none"),
        (Lamp, 128, None, "Give one as `out`"),
    ]:
        with pytest.raises(canter.UsageError, match=f"evaluation.video: .*{problem}"):
            canter.train(target, out=out, settings=tiny(evaluation={"every": every, "video": True}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("picture", "means"),
    [
        (lambda count: np.full((4 * count, 6, 3), 120, np.uint8), [120] * 3),
        (lambda count: np.full((4, 6, 3), 1.001 if count == 2 else count / 5), [51, 255, 153]),
    ],
    ids=["growing", "overshooting"],
)
def test_odd_pictures_are_filmed_as_they_look(picture, means, agent, tmp_path):
    env = Lamp()
    env.render = lambda: picture(max(env.count, 1))
    canter.evaluate(agent, env, 1, video=tmp_path / "a.mp4")
    assert frames(tmp_path / "a.mp4").mean((1, 2, 3)) == approx(means, abs=3)


@pytest.mark.slow
def test_a_clip_that_fails_costs_only_itself(tmp_path, caplog):
    class Failing(Lamp):
        def render(self):
            return None if self.count else super().render()

    settings = tiny(evaluation={"every": 128, "video": "gif"})
    assert canter.train(Failing, steps=256, out=tmp_path, settings=settings).provenance.step == 256
    assert caplog.text.count("There is no clip of step") == 2
