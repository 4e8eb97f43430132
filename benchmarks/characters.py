"""Motion imitation with the default settings.

Set CLIPS to a folder with the clips. For `walk`, set RELEASE to a checkout of release 0.1.0. If
KEEP names a folder, the runs of `clips` and `pushes` stay there, and `pictures` films them.
"""

import itertools
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import gymnasium
from harness import HERE, measure, print_header, print_row, run, score, steady_rate, train
from PIL import Image

import canter
from canter.envs.cameras import choose_opengl

MIMIC = "canter/Mimic-v0"
WALK = "humanoid3d_walk.txt"
CLIPS = os.environ.get(
    "NAMES", "humanoid3d_backflip.txt cmu_131_03_hop.bvh rokoko_dance.bvh"
).split()
STARTS, ENOUGH = 32, 0.95
TRAINING_PUSHES, SURVIVAL = [25, 60], 0.9

UNTIL_SUCCESS = f"""
import json, sys
import canter
target, clip, seed, out = sys.argv[1:]
agent = canter.train(
    target, seed=int(seed), out=out, force=True, settings={{"env.kwargs.clips": clip}},
    callback=lambda report: report.metrics.get("eval/success_rate", 0) < {ENOUGH},
)
print(json.dumps({{"step": agent.provenance.step}}))
"""


def path_of(clip: str) -> str:
    return str(Path(os.environ["CLIPS"], clip))


def kept(name: str, out: Path) -> Path:
    return Path(os.environ.get("KEEP", out), Path(name).stem)


def perform(out: Path, clip: str) -> tuple[float, float]:
    """A run's success, and its link error in the mean over all steps, from spread start frames."""
    agent, successes, errors = canter.load(out), 0, []
    with closing(gymnasium.make(MIMIC, clips=path_of(clip))) as env:
        for start in range(STARTS):
            (observation, info), flags = env.reset(seed=start), [False]
            while not any(flags):
                observation, _, *flags, info = env.step(agent.act(observation)[0])
                errors.append(info["link_error"])
            successes += info["is_success"]
    return successes / STARTS, statistics.fmean(errors)


def walk(seeds: Sequence[int], out: Path) -> None:
    """Time each process, with a cold compile cache, until an evaluation has enough success."""
    release = Path(os.environ["RELEASE"])
    contenders = {
        "0.1.0": (["env", f"PYTHONPATH={release / 'src'}"], release / "examples/mimic.yaml"),
        "Canter": ([], MIMIC),
    }
    print_header("Seed", "Version", "Steps", "Seconds", "Success from other starts")
    for seed, (name, (prefix, target)) in itertools.product(seeds, contenders.items()):
        python = [*prefix, sys.executable]
        with tempfile.TemporaryDirectory() as cache:
            arguments = target, path_of(WALK), seed, out
            finished = run([*python, "-c", UNTIL_SUCCESS, *arguments], cache=Path(cache))
        scored = run([*python, "-m", "canter", "eval", out, f"--episodes={STARTS}", "--json"])
        steps, success = finished.result["step"], scored.result["success_rate"]
        print_row([seed, name, f"{steps:,}", f"{finished.seconds:.1f}", f"{success:.2f}"])


def clips(seeds: Sequence[int], out: Path) -> None:
    print_header("Clip", "Steps", "Seconds", "First at 0.9", "Success", "Link error")
    for clip in CLIPS:
        settings = {"seed": seeds[0], "env.kwargs.clips": path_of(clip)}
        finished, rows = train(MIMIC, kept(clip, out), settings)
        first = next((f"{x['step']:,}" for x in rows if x.get("eval/success_rate", 0) >= 0.9), "-")
        success, error = perform(kept(clip, out), clip)
        cells = f"{finished.seconds:.0f}", first, f"{success:.2f}", f"{100 * error:.1f} cm"
        print_row([clip, f"{rows[-1]['step']:,}", *cells])


def pushes(seeds: Sequence[int], out: Path) -> None:
    """Raise the impulse until a walker's success falls short, and print the last that it bore."""
    print_header("Trained with", "Survives, N s", "Success by impulse")
    for name, push in {"walk": 0, "pushed": TRAINING_PUSHES}.items():
        settings = {"seed": seeds[0], "env.kwargs": {"clips": path_of(WALK), "push": push}}
        train(MIMIC, folder := kept(name, out), settings)
        rates = {}
        for impulse in itertools.count(5, 5):
            rates[impulse] = score(folder, f"--push={impulse}", episodes=STARTS)["success_rate"]
            if rates[impulse] < 0.5:
                break
        borne = next(impulse for impulse, rate in rates.items() if rate < SURVIVAL) - 5
        print_row([push, borne, json.dumps({x: round(rate, 2) for x, rate in rates.items()})])


def cores(seeds: Sequence[int], out: Path) -> None:
    """It needs Linux, to pin the process. Times are microseconds for each step."""
    parts = "environment", "acting", "updating"
    print_header("Seed", "Cores", "Steps a second", *parts)
    everywhere = sorted(os.sched_getaffinity(0))
    for seed, count in itertools.product(seeds, (1, 2)):
        os.sched_setaffinity(0, everywhere[:count])
        rows = train(MIMIC, out, {"seed": seed, "steps": 200_000, "evaluation.every": 0})[1]
        first, last = rows[0], rows[-1]
        spent = (last[f"time/{part}"] - first[f"time/{part}"] for part in parts)
        each = (f"{1e6 * seconds / (last['step'] - first['step']):.1f}" for seconds in spent)
        print_row([seed, count, f"{steady_rate(rows, first['step']):,.0f}", *each])
    os.sched_setaffinity(0, everywhere)


def pictures(seeds: Sequence[int], out: Path) -> None:
    """Write the GIFs of docs/motion.md from the runs in KEEP."""
    choose_opengl()
    shown = {
        "walk": ("walk", WALK, 0, range(38, 76), 0),
        "backflip": (CLIPS[0], CLIPS[0], 0, range(52, 104), 0),
        "hop": (CLIPS[1], CLIPS[1], 0, range(60, 150), 0),
        "dance": (CLIPS[2], CLIPS[2], 2, range(50, 140), 0),
        "push": ("pushed", WALK, 0, range(30, 130), 60),
    }
    for name, (trained, clip, seed, steps, push) in shown.items():
        agent, frames = canter.load(kept(trained, out)), []
        with closing(
            gymnasium.make(MIMIC, render_mode="rgb_array", clips=path_of(clip), push=push)
        ) as env:
            observation = env.reset(seed=seed)[0]
            for step in range(steps.stop):
                observation, _, has_failed, *_ = env.step(agent.act(observation)[0])
                assert not has_failed, f"the {name} fails at step {step}"
                if step in steps[::2]:
                    frames.append(Image.fromarray(env.render()[:, 80:-80]).resize((160, 160)))
        palette = frames[0].quantize(32, Image.Quantize.MAXCOVERAGE)
        first, *rest = (x.quantize(palette=palette, dither=Image.Dither.NONE) for x in frames)
        file = HERE.parent / f"docs/motion/{name}.gif"
        first.save(file, save_all=True, append_images=rest, duration=70, loop=0)


if __name__ == "__main__":
    measure(__doc__, walk, clips, pushes, cores, pictures)
