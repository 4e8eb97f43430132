"""Figures that only some runs have, each drawn from stored files with no environment."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure

from canter.agent.file import read_agent
from canter.core.errors import UsageError
from canter.core.goals import Goals
from canter.core.records import PolicyInput
from canter.core.settings import Values
from canter.core.trees import PyTree
from canter.networks.sampler import SamplerHead
from canter.report.charts import ReportFigure, as_svg, data_url
from canter.report.episodes import latest_episodes, stored
from canter.report.histories import RunHistory
from canter.runs.folder import RunFolder

_PATHS, _GRID, _PARTICLES, _PANELS = 40, 41, 100, 4
_STARTS = "curriculum.history"
_CLIP_KINDS = {".mp4": "video/mp4", ".gif": "image/gif"}


def pictures(run: RunHistory) -> list[ReportFigure]:
    """Figures of the run's video, soft Q-values, 2-D paths and curriculum starts, if it has any."""
    if not run.folder:
        return []
    return [*_clip(run.folder), *_soft_q(run, run.folder), *_paths(run), *_starts(run)]


def _clip(folder: RunFolder) -> Iterator[ReportFigure]:
    if clips := folder.clips:
        step, file = max(clips.items())
        with contextlib.suppress(OSError):
            source = data_url(_CLIP_KINDS[file.suffix], file.read_bytes())
            yield ReportFigure(f"The agent at step {step:,}", source)


def _soft_q(run: RunHistory, folder: RunFolder) -> Iterator[ReportFigure]:
    try:
        policy = read_agent(folder.agent)[0]
    except UsageError:  # The run has no agent file yet, or the agent needs a plugin.
        return
    if not isinstance(policy.actor.head, SamplerHead) or policy.behaviour.codec.continuous != 2:
        return
    leaves = policy.behaviour.observation.leaves
    episodes = latest_episodes(run, leaves, 1)
    zeros = {name: np.zeros((1, *leaf.shape), leaf.stored_dtype) for name, leaf in leaves.items()}
    seen: PyTree = {name: steps[:1] for name, steps in episodes[0].items()} if episodes else zeros
    nothing: PyTree = np.zeros((1, 0), bool), np.zeros((1, policy.memory.size), np.float32)
    axis = np.linspace(-1, 1, _GRID, dtype=np.float32)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(1, -1, 2)
    values, particles = _values_and_particles(policy, PolicyInput(seen, *nothing), grid)
    figure, axes = _square(xlabel="action 0", ylabel="action 1")
    figure.colorbar(axes.contourf(axis, axis, np.reshape(values, (_GRID, _GRID)), 14), label="Q")
    x, y = np.tanh(particles[0]).T
    axes.scatter(x, y, s=9, color="white", edgecolors="black", linewidths=0.4)
    where = "the start of its latest episode" if episodes else "an observation of zeros"
    yield ReportFigure("Soft Q and sampled actions", as_svg(figure), f"At {where}.")


@jax.jit
def _values_and_particles(
    policy: Any, policy_input: PolicyInput, grid: np.ndarray
) -> tuple[jax.Array, jax.Array]:
    distribution = policy(policy_input)[0]
    return distribution.values(grid), distribution.particles(jax.random.key(0), _PARTICLES)


def _paths(run: RunHistory) -> Iterator[ReportFigure]:
    if not (run.behaviour and "replay.size" in run.settings):
        return
    leaves = run.behaviour.observation.leaves
    try:
        goals = Goals.of(run.behaviour.observation)
        names = [*goals.achieved.leaves, *goals.desired.leaves]
        is_plane = len(names) == 2 and leaves[names[0]].shape in ((2,), (3,))
    except ValueError:
        names = list(leaves)
        is_plane = len(names) == 1 and leaves[names[0]].shape == (2,)
    if not (is_plane and (episodes := latest_episodes(run, names, _PATHS))):
        return
    figure, axes = _square()
    for episode in episodes:
        track, *goal = (leaves[name].as_given(episode[name])[:, :2] for name in names)
        look: Values = {"linewidth": 0.8, "marker": "o", "markersize": 2.5, "markevery": [-1]}
        (line,) = axes.plot(*track.T, color=None if goal else _colour_of_heading(track), **look)
        for each in goal:
            axes.plot(*each[-1], marker="*", markersize=8, color=line.get_color())
    key = "a star is its goal" if goal else "has the colour of the way that it went"
    note = f"The latest {len(episodes)} training episodes. Each ends at a dot, and {key}."
    yield ReportFigure("Paths", as_svg(figure), note)


def _colour_of_heading(track: np.ndarray) -> np.ndarray:
    """A hue for the direction of a path, so that paths to the same hidden goal look alike."""
    x, y = track[-1] - track[0]
    return hsv_to_rgb((np.arctan2(y, x) / (2 * np.pi) % 1, 0.8, 0.75))


def _starts(run: RunHistory) -> Iterator[ReportFigure]:
    if run.settings.get("curriculum.kind") != "reverse":
        return
    if not len(history := stored(run, (_STARTS,)).get(_STARTS, np.zeros(0))):
        return
    periods = np.array_split(rounds := np.unique(history[:, 0]), min(len(rounds), _PANELS))
    figure = Figure((9, 2.7), layout="constrained")
    panels = figure.subplots(1, len(periods), sharex=True, sharey=True, squeeze=False)[0]
    for axes, period in zip(panels, periods, strict=True):
        _, success, x, y = history[np.isin(history[:, 0], period)].T
        dots = axes.scatter(x, y, c=success, s=7, vmin=0, vmax=1, linewidths=0, rasterized=True)
        axes.set_title(f"rounds {period[0]:.0f} to {period[-1]:.0f}")
    figure.colorbar(dots, ax=panels, label="success")
    figure.set_dpi(160)
    note = "By the first two numbers of each state."
    yield ReportFigure("Starts of the reverse curriculum", as_svg(figure), note, is_wide=True)


def _square(**labels: str) -> tuple[Figure, Axes]:
    figure = Figure((4.4, 3.6), layout="constrained")
    return figure, figure.add_subplot(aspect="equal", **labels)
