"""A behaviour's console lines and TensorBoard tags, under ML-Agents' names."""

import contextlib
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping

from canter.collect.multiagent.agent_table import AgentTransitions
from canter.config.settings import Settings
from canter.core.statistics import Aggregation, Statistic
from canter.learners.ppo import PPOSettings
from canter.maths.schedules import anneal
from canter.runs.events import EventFile
from canter.training.reports import Report

_REWARD, _GROUP_REWARD = "Environment/Cumulative Reward", "Environment/Group Cumulative Reward"
_LENGTH = "Environment/Episode Length"
_TAGS = {
    "policy/entropy": "Policy/Entropy",
    "policy/learning_rate": "Policy/Learning Rate",
    "policy/loss": "Losses/Policy Loss",
    "critic/loss": "Losses/Value Loss",
    "critic/loss_1": "Losses/Q1 Loss",
    "critic/loss_2": "Losses/Q2 Loss",
    "critic/baseline_loss": "Losses/Baseline Loss",
    "critic/baseline": "Policy/Extrinsic Baseline Estimate",
    "gail/loss": "Losses/GAIL Loss",
    "gail/agent_estimate": "Policy/GAIL Policy Estimate",
    "gail/expert_estimate": "Policy/GAIL Expert Estimate",
    "gail/penalty": "Policy/GAIL Grad Mag Loss",
    "gail/kl_weight": "Policy/GAIL Beta",
    "gail/kl": "Losses/GAIL KL Loss",
    "curiosity/forward_loss": "Losses/Curiosity Forward Loss",
    "curiosity/inverse_loss": "Losses/Curiosity Inverse Loss",
    "rnd/loss": "Losses/RND Loss",
    "cloning/loss": "Losses/Pretraining Loss",
    "self_play/rating": "Self-play/ELO",
}


class Summaries:
    """Prints and logs one behaviour's summary every `summary_freq` steps, as ML-Agents does.

    Episode statistics are written as soon as such a period ends. The learner's metrics for the
    period are written with its next row of metrics.
    """

    def __init__(
        self, name: str, every: int, step: int, began: float, lessons: Mapping[str, int]
    ) -> None:
        """`every` is the `summary_freq`, and `step` is the step to count from.

        `began` is the run's start, from `time.monotonic`. `lessons` holds each parameter's lesson
        number, which the caller keeps up to date.
        """
        self.step = self._reported = step
        self.events: EventFile | None = None
        self.mean_reward: float | None = None
        self.is_training = False
        self.rating: float | None = None
        self._name, self._every, self._began, self._lessons = name, every, began, lessons
        self._values: dict[tuple[str, Aggregation], list[float]] = defaultdict(list)

    def start_training(self, step: int, events: EventFile) -> None:
        """Switch from inference to training: count from `step`, and also write to TensorBoard."""
        self.step = self._reported = step
        self.events, self.is_training = events, True

    def add(self, transitions: AgentTransitions) -> None:
        """Count these transitions, and write a summary if they complete a period."""
        if len(ended := transitions.ended.before):
            self._values[_REWARD, "histogram"] += ended["return"].tolist()
            self._values[_LENGTH, "mean"] += ended["length"].tolist()
            if len(grouped := ended[ended["group"] != 0]):
                self._values[_GROUP_REWARD, "histogram"] += grouped["group_return"].tolist()
        before, self.step = self.step, self.step + len(transitions.lanes)
        if self.step // self._every > before // self._every:
            self._write(self.step - self.step % self._every)

    def add_statistics(self, reported: Iterable[Statistic]) -> None:
        """Keep the numbers that the game has sent through its `StatsRecorder`."""
        for name, value, aggregation in reported:
            if math.isfinite(value):
                self._values[name, aggregation].append(value)

    def report(self, settings: Settings, is_continuous: bool, report: Report) -> None:
        """Write the learner's row of metrics to TensorBoard, if a period has ended."""
        step = report.step - report.step % self._every
        if self.events and step > self._reported:
            self.events.add_scalars(step, learner_tags(report.metrics, settings, is_continuous))
        self._reported = step

    def _write(self, step: int) -> None:
        values, self._values = self._values, defaultdict(list)
        rewards, group = (values.get((tag, "histogram")) for tag in (_REWARD, _GROUP_REWARD))
        with contextlib.suppress(OSError):  # A closed pipe must not cost the run.
            print(self._line(step, rewards, group), flush=True)
        if not self.events:
            return
        scalars = {
            f"Environment/Lesson Number/{name}": float(n) for name, n in self._lessons.items()
        }
        for (tag, aggregation), numbers in values.items():
            totals = {"latest": numbers[-1], "sum": math.fsum(numbers)}
            scalars[tag] = totals.get(aggregation, statistics.fmean(numbers))
            if aggregation == "histogram":
                self.events.add_histogram(step, f"{tag}_hist", numbers)
        self.events.add_scalars(step, scalars)

    def _line(self, step: int, rewards: list[float] | None, group: list[float] | None) -> str:
        elapsed = time.monotonic() - self._began
        parts = [self._name, f"Step: {step}", f"Time Elapsed: {elapsed:.3f} s"]
        if rewards:
            self.mean_reward = statistics.fmean(rewards)
            parts.append(f"Mean Reward: {self.mean_reward:.3f}")
            if group:
                parts.append(f"Mean Group Reward: {statistics.fmean(group):.3f}")
            else:
                parts.append(f"Std of Reward: {statistics.pstdev(rewards):.3f}")
        else:
            parts.append("No episode was completed since last summary")
        parts.append("Training" if self.is_training else "Not Training")
        parts += [] if self.rating is None else [f"ELO: {self.rating:.3f}"]
        return f"[INFO] {'. '.join(parts)}."


def learner_tags(
    row: Mapping[str, float], settings: Settings, is_continuous: bool
) -> dict[str, float]:
    """A row of Canter's metrics under the TensorBoard tags that ML-Agents uses."""
    tags = {tag: row[name] for name, tag in _TAGS.items() if name in row}
    for name, stream in settings.streams.items():
        value = row.get(f"{name}/value" if len(settings.streams) > 1 else "critic/value")
        if value is not None:
            tags[f"Policy/{name.title()} Value{' Estimate' * (not settings.replay)}"] = value
        if "episode/return" in row:
            each = row.get(f"{name}/reward", 0) if getattr(stream, "unit", "") == "raw" else 1
            earned = row["episode/return"] if name == "extrinsic" else each * row["episode/length"]
            tags[f"Policy/{name.title()} Reward"] = stream.weight * earned
    if settings.replay:
        return tags | _temperatures(row, is_continuous)
    learner, progress = settings.learner, row["step"] / settings.total_steps
    assert isinstance(learner, PPOSettings)
    return tags | {
        "Losses/Policy Loss": abs(row["policy/loss"]),
        "Policy/Epsilon": float(anneal(learner.clip, learner.final_clip, "linear", progress)),
        "Policy/Beta": float(anneal(learner.entropy, learner.final_entropy, "linear", progress)),
    }


def _temperatures(row: Mapping[str, float], is_continuous: bool) -> dict[str, float]:
    found = {k.partition("_")[2]: x for k, x in row.items() if k.startswith("policy/temperature")}
    halves: dict[str, list[float]] = {"Continuous": [], "Discrete": []}
    for part, value in found.items():
        halves["Continuous" if is_continuous and not part.isdecimal() else "Discrete"].append(value)
    return {f"Policy/{half} Entropy Coeff": statistics.fmean(x) for half, x in halves.items() if x}
