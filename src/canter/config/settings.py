"""`Settings`: the schema that a YAML file, `--set` and `settings=` share."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, SerializeAsAny, field_validator
from pydantic.fields import FieldInfo

from canter.config.evaluation import EvaluationSettings
from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError
from canter.core.settings import Count, Section, Values, merge, setting
from canter.curricula.settings import KINDS, CurriculumSettings
from canter.demos.tables.settings import DataSettings
from canter.envs.settings import EnvSettings
from canter.experience.demonstrations import DemoSettings
from canter.experience.settings import ReplaySettings
from canter.hindsight.settings import HindsightSettings
from canter.learners.base import Problem
from canter.learners.cloning import CloningSettings
from canter.learners.kinds import LEARNERS, keeps_replay
from canter.learners.settings import LearnerSettings
from canter.networks.settings import NetworkSettings
from canter.rewards.base import RewardSettings
from canter.rewards.kinds import REWARDS
from canter.runs.migrations import SETTINGS_VERSION
from canter.selfplay.settings import SelfPlaySettings

VERSION = SETTINGS_VERSION
DEFAULT_STEPS = 1_000_000
MOST_THREADS = 4096
OPTIONAL_SECTIONS = ("replay", "hindsight", "cloning", "curriculum", "self_play", "data")


class CheckpointSettings(Section):
    """The `checkpoint` section: saving the state from which a run can resume."""

    every: Count = setting(
        100_000, "Steps between checkpoints; 0 saves only at the start and the end.", ge=0
    )
    keep: Count = setting(3, "How many of the newest checkpoints are kept.", ge=1)


class MetricsSettings(Section):
    """The `metrics` section: how often a run reports its progress."""

    every: Count = setting(2000, "Steps between rows of metrics and calls of the callback.", ge=1)


def _by_reward_kind(value: Values) -> RewardSettings:
    return REWARDS[value["kind"]].Settings.model_validate(value)


Stream = Annotated[SerializeAsAny[RewardSettings], BeforeValidator(_by_reward_kind)]


class Settings(Section):
    """All settings of a run, validated and frozen. A null section is not in use."""

    version: Count = setting(VERSION, "The version of this settings format.", ge=1)
    preset: Literal["large"] | None = setting(
        None, "A named set of defaults. `large` is FlashSAC's recipe, for a GPU.", fixed=True
    )
    env: EnvSettings = EnvSettings()
    steps: Count | None = setting(
        None,
        "The run's total decisions. Null: until the reward threshold, or 1M. For Atari 1.5M, and "
        "for the humanoid 5M. For `iql`, 100 for each step of the data, from 5M to 30M.",
        ge=1,
    )
    seed: Count = setting(
        0, "The seed from which all of the run's randomness derives.", fixed=True, ge=0
    )
    warm_start: str | None = setting(
        None, "A run or an agent file whose weights this run starts from. A resume ignores it."
    )
    plugins: tuple[str, ...] = setting((), "Python files that register your own kinds.")
    device: str = setting(
        "auto", "`cpu` or `cuda` for all such devices, `cuda:1` for one. `auto`: JAX's choice."
    )
    act_on_cpu: bool | None = setting(
        None,
        "Choose actions on the CPU while an accelerator learns. Not for JAX environments. Null: "
        "do so if the policy is small.",
    )
    threads: Count | None = setting(
        None,
        "XLA's CPU threads, whose number decides rounding. Null: one for each core, or on a "
        "resume the number that the run began with.",
        ge=1,
        le=MOST_THREADS,
    )
    learner: SerializeAsAny[LearnerSettings]
    network: NetworkSettings = NetworkSettings()
    replay: ReplaySettings | None = None
    hindsight: HindsightSettings | None = None
    rewards: dict[str, Stream]
    cloning: CloningSettings | None = None
    data: DataSettings | None = None
    curriculum: SerializeAsAny[CurriculumSettings] | None = None
    self_play: SelfPlaySettings | None = None
    evaluation: EvaluationSettings = EvaluationSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    metrics: MetricsSettings = MetricsSettings()

    @property
    def total_steps(self) -> int:
        """The run's limit in decisions: `steps`, or `DEFAULT_STEPS` if that is not set."""
        return self.steps or DEFAULT_STEPS

    @property
    def evaluation_env(self) -> EnvSettings:
        """The environment that evaluations play: `env`, with the changes in `evaluation.env`."""
        return self.evaluation.applied_to(self.env)

    @property
    def relabels(self) -> bool:
        """Whether hindsight relabels the goals of replayed steps."""
        return self.hindsight is not None and self.hindsight.strategy != "none"

    @property
    def streams(self) -> dict[str, RewardSettings]:
        """The reward streams in use, sorted by name.

        The environment's own reward is left out if its weight is zero and there is another stream.
        """
        is_unused = len(self.rewards) > 1 and self.rewards["extrinsic"].weight == 0
        return {k: x for k, x in sorted(self.rewards.items()) if k != "extrinsic" or not is_unused}

    @property
    def demo_readers(self) -> dict[str, DemoSettings]:
        """The sections that need demonstrations, by their dotted keys."""
        sections: dict[str, Section | None] = {
            f"rewards.{name}": x for name, x in self.rewards.items()
        }
        sections["cloning"] = self.cloning
        sections["replay"] = self.replay if self.replay and self.replay.demos else None
        return {key: x for key, x in sections.items() if isinstance(x, DemoSettings)}

    @field_validator("curriculum", mode="before")
    @classmethod
    def _by_curriculum_kind(cls, value: object) -> object:
        if not isinstance(value, Mapping):
            return value
        implied = (
            "lessons" if "parameters" in value else "supplied" if "function" in value else None
        )
        kind = value.get("kind", implied)
        if not isinstance(kind, str) or kind not in KINDS:
            return CurriculumSettings.model_validate({} if kind is None else {"kind": kind})
        return KINDS[kind].model_validate({**value, "kind": kind})

    @field_validator("learner", mode="before")
    @classmethod
    def _by_kind(cls, value: object) -> object:
        if not isinstance(value, Mapping):
            return value
        return LEARNERS[value["kind"]].Settings.model_validate(value)


def problem_of(settings: Settings, behaviour: Behaviour, max_steps: int | None = None) -> Problem:
    """Return what a learner is told about its task: the spaces, the network and a few counts."""
    streams, relabels = len(settings.streams), settings.relabels
    lanes, budget = settings.env.count, settings.total_steps
    return Problem(behaviour, settings.network, lanes, streams, relabels, budget, max_steps)


def each_setting(section: BaseModel, prefix: str = "") -> Iterator[tuple[str, FieldInfo, object]]:
    """Yield the dotted key, the declaration and the value of every setting under `section`."""
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, BaseModel):
            yield from each_setting(value, f"{prefix}{name}.")
        elif isinstance(value, dict) and not field.description:  # Sections that the user names.
            for key, part in value.items():
                yield from each_setting(part, f"{prefix}{name}.{key}.")
        else:
            yield prefix + name, field, value


def is_fixed(field: FieldInfo) -> bool:
    """Whether `resume` refuses to change this setting."""
    extra = field.json_schema_extra
    return isinstance(extra, dict) and bool(extra.get("fixed"))


def default_settings(kind: str, **optional: Values) -> Settings:
    """Return the defaults for one kind of learner, with the `optional` sections switched on."""
    replay: Values | None = {} if keeps_replay(kind) else None
    values = merge(
        {"replay": replay}, LEARNERS[kind].defaults, {"learner": {"kind": kind}}, optional
    )
    return Settings.model_validate(values | {"rewards": with_streams(values.get("rewards"), kind)})


def with_streams(rewards: object, learner: str) -> Values:
    """Return the `rewards` section with the `extrinsic` stream added, and every stream's kind.

    If the `learner` keeps a replay, each stream also gets its kind's `replay_defaults`.
    """
    if not isinstance(rewards, Mapping | None):
        raise SettingError("rewards", "should be a section, as in `rewards: {curiosity: {}}`.")
    streams = {}
    for name, section in merge({"extrinsic": {}}, rewards or {}).items():
        key = f"rewards.{name}"
        if not (isinstance(name, str) and name.isidentifier()):
            raise SettingError(key, "a stream's name should be letters, digits and underscores.")
        if not isinstance(section, Mapping | None):
            raise SettingError(key, f"should be a section, as in `{name}: {{weight: 0.5}}`.")
        kind = str((section or {}).get("kind") or name)
        reward = REWARDS.find(kind, f"{key}.kind" if kind != name else key)
        if name == "extrinsic" != kind:
            raise SettingError(f"{key}.kind", "this is the environment's. Name yours otherwise.")
        usual = reward.replay_defaults if keeps_replay(learner) else {}
        streams[name] = merge(usual, section or {}, {"kind": kind})
    return streams
