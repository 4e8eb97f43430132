"""The whole schema that a YAML file, `--set` and `settings=` share."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, SerializeAsAny, field_validator
from pydantic.fields import FieldInfo

from canter.core.settings import Count, Section, merge, parse_count_or_auto, setting
from canter.curricula.settings import KINDS, CurriculumSettings
from canter.envs.settings import EnvSettings
from canter.experience.settings import ReplaySettings
from canter.hindsight.settings import HindsightSettings
from canter.learners.kinds import LEARNERS, keeps_replay
from canter.learners.settings import LearnerSettings
from canter.networks.settings import NetworkSettings
from canter.rewards.streams import RewardSettings

VERSION = 1
DEFAULT_STEPS = 1_000_000
OPTIONAL_SECTIONS = ("replay", "hindsight", "curriculum")


class EvaluationSettings(Section):
    every: Annotated[int | Literal["auto"], BeforeValidator(parse_count_or_auto)] = setting(
        "auto", "Steps between evaluations; 0 turns them off. `auto` goes from 8k up to 100k."
    )
    episodes: Count = setting(10, "Episodes in each evaluation.", ge=1)
    max_steps: Count | None = setting(
        None, "Give an episode up after this many. Null: the environment's limit, or 10,000.", ge=1
    )


class CheckpointSettings(Section):
    every: Count = setting(100_000, "Steps between checkpoints; 0 saves only at the ends.", ge=0)
    keep: Count = setting(3, "How many of the newest are kept.", ge=1)


class MetricsSettings(Section):
    every: Count = setting(2000, "Steps between rows of metrics and calls of the callback.", ge=1)


class Settings(Section):
    version: Count = setting(VERSION, "The format of these settings.", ge=1)
    env: EnvSettings = EnvSettings()
    steps: Count | None = setting(
        None, "The run's total decisions. Null: until the reward threshold, or 1M.", ge=1
    )
    seed: Count = setting(0, "All randomness derives from it.", fixed=True, ge=0)
    warm_start: str | None = setting(
        None, "A run or an agent file whose weights this run starts from. It acts at step 0 only."
    )
    plugins: tuple[str, ...] = setting((), "Python files that register your own kinds.")
    learner: SerializeAsAny[LearnerSettings]
    network: NetworkSettings = NetworkSettings()
    replay: ReplaySettings | None = None
    hindsight: HindsightSettings | None = None
    rewards: RewardSettings = RewardSettings()
    curriculum: SerializeAsAny[CurriculumSettings] | None = None
    evaluation: EvaluationSettings = EvaluationSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    metrics: MetricsSettings = MetricsSettings()

    @property
    def total_steps(self) -> int:
        return self.steps or DEFAULT_STEPS

    @property
    def relabels(self) -> bool:
        return self.hindsight is not None and self.hindsight.strategy != "none"

    @field_validator("curriculum", mode="before")
    @classmethod
    def _by_curriculum_kind(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        kind = value.get("kind", "lessons" if "parameters" in value else None)
        if not isinstance(kind, str) or kind not in KINDS:
            return CurriculumSettings.model_validate({} if kind is None else {"kind": kind})
        return KINDS[kind].model_validate({**value, "kind": kind})

    @field_validator("learner", mode="before")
    @classmethod
    def _by_kind(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        return LEARNERS[value["kind"]].Settings.model_validate(value)


def each_setting(section: BaseModel, prefix: str = "") -> Iterator[tuple[str, FieldInfo, Any]]:
    """The dotted key, the declaration and the value of every setting under `section`."""
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, BaseModel):
            yield from each_setting(value, f"{prefix}{name}.")
        else:
            yield prefix + name, field, value


def is_fixed(field: FieldInfo) -> bool:
    """Whether `resume` refuses to change this setting."""
    extra = field.json_schema_extra
    return isinstance(extra, dict) and bool(extra.get("fixed"))


def default_settings(kind: str, **optional: Any) -> Settings:
    """Every setting that applies to one kind of learner, at its default."""
    replay: Any = {} if keeps_replay(kind) else None
    return Settings.model_validate(
        merge({"replay": replay}, LEARNERS[kind].defaults, {"learner": {"kind": kind}}, optional)
    )
