"""The `evaluation` section of the settings."""

from collections.abc import Container, Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator

from canter.core.errors import SettingError, suggest
from canter.core.settings import (
    Count,
    Section,
    Values,
    merge,
    parse_count_or_auto,
    setting,
    validated,
)
from canter.envs.settings import EnvSettings

RETURN = "eval/mean_return"
ESTIMATE = "eval/estimated_return"
"""What a run with no environment has in place of `RETURN`."""
_MAY_DIFFER = ("id", "backend", "kwargs", "wrappers", "max_steps", "scored_reward", "timeout")
"""The keys of `env` that evaluation may change. The others shape the agent or place instances."""


def is_evaluation(row: Container[str]) -> bool:
    """Whether a row of metrics holds the results of an evaluation."""
    return RETURN in row or ESTIMATE in row


def _as_format(value: object) -> object:
    return ("mp4" if value else None) if isinstance(value, bool) else value


class EvaluationSettings(Section):
    """The `evaluation` section: playing test episodes while a run trains."""

    every: Annotated[int | Literal["auto"], BeforeValidator(parse_count_or_auto)] = setting(
        "auto",
        "Steps between evaluations; 0 turns them off. With `auto` the interval grows from 8k to "
        "100k.",
    )
    episodes: Count = setting(
        10, "Episodes in each evaluation, or for PettingZoo, whole games.", ge=1
    )
    max_steps: Count | None = setting(
        None,
        "Abandon an evaluation episode after this many decisions. Null: the environment's limit, "
        "or 10,000.",
        ge=1,
    )
    env: Values | None = setting(
        None, "The keys of `env` that differ in evaluation, as in `{kwargs: {year: 2025}}`."
    )
    metric: str = setting(
        RETURN,
        "The metric by which the best agent is picked, such as `eval/info/profit`. With no "
        "environment, `eval/estimated_return`.",
    )
    goal: Literal["max", "min"] = setting("max", "Whether a higher or a lower `metric` is better.")
    patience: Count | None = setting(
        None, "End the run after this many evaluations in a row without a gain in `metric`.", ge=1
    )
    video: Annotated[Literal["mp4", "gif"] | None, BeforeValidator(_as_format)] = setting(
        None,
        "Save a video of each evaluation's first episode in the run's `videos` folder. `true` is "
        "`mp4`.",
    )
    result: Literal["better", "latest"] = setting(
        "better", "The run's result: the `better` of its best and latest agents, or the `latest`."
    )

    @property
    def goes_by_return(self) -> bool:
        """Whether the best agent is the one with the highest return, as it is by default."""
        return (self.metric, self.goal) == (RETURN, "max")

    @property
    def has_own_env(self) -> bool:
        """Whether evaluation has another id or object than training, not just other arguments."""
        return "id" in (self.env or {})

    def merit(self, metrics: Mapping[str, float]) -> float | None:
        """The value of `metric` in `metrics`, signed so that higher is better. None if absent."""
        value = metrics.get(self.metric)
        return -value if value is not None and self.goal == "min" else value

    def applied_to(self, training: EnvSettings) -> EnvSettings:
        """The `env` settings of evaluation, given those of training."""
        if not self.env:
            return training
        for key in (key for key in self.env if key not in _MAY_DIFFER):
            problem = f"no such setting. {suggest(key, _MAY_DIFFER)}"
            if key in EnvSettings.model_fields:
                problem = f"evaluation shares this with training. Set env.{key}."
            raise SettingError(f"evaluation.env.{key}", problem)
        return validated(EnvSettings, with_changes(dict(training), self.env), "evaluation.env")


def with_changes(env: Values, changes: Values) -> Values:
    """Merge `evaluation.env` into `env`. With `kwargs: null`, none of training's are passed."""
    return merge(env, changes) | ({"kwargs": {}} if changes.get("kwargs", {}) is None else {})
