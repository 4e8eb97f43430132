"""The trainer file of ML-Agents 1.1, with its defaults."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializeAsAny, ValidationInfo, field_validator, model_validator

from canter.core.errors import suggest
from canter.core.settings import Count, Number, Section, setting
from canter.envs.starts.samplers import Sampler
from canter.mlagents.keys import located
from canter.unity.settings import Text

Positive = Annotated[Count, Field(ge=1)]
Natural = Annotated[Count, Field(ge=0)]
Rate = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Single = Annotated[Number, Field(gt=-3e38, lt=3e38)]
"""It travels as a float32."""
Schedule = Literal["constant", "linear"]


class UnknownKeyError(Exception):
    """No `ValueError`, which pydantic would wrap."""


class ConfigSection(Section):
    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, value: Any) -> Any:
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                raise UnknownKeyError(located(key, f"no such setting. {cls.hint(key)}"))
        return value

    @classmethod
    def hint(cls, key: str) -> str:
        return suggest(key, cls.model_fields)


class Hyperparameters(ConfigSection):
    batch_size: Positive = 1024
    buffer_size: Positive = 10240
    learning_rate: Rate = 3e-4
    learning_rate_schedule: Schedule = "linear"

    @classmethod
    def hint(cls, key: str) -> str:
        owners = [name for name, kind in HYPERPARAMETERS.items() if key in kind.model_fields]
        return f"It is one of trainer_type {owners[0]}." if owners else super().hint(key)


class POCA(Hyperparameters):
    beta: Rate = 5e-3
    epsilon: Annotated[Number, Field(gt=0)] = 0.2
    lambd: Share = 0.95
    num_epoch: Positive = 3
    beta_schedule: Schedule | None = None
    epsilon_schedule: Schedule | None = None


class PPO(POCA):
    shared_critic: bool = False


class SAC(Hyperparameters):
    batch_size: Positive = 128
    buffer_size: Positive = 50000
    learning_rate_schedule: Schedule = "constant"
    buffer_init_steps: Natural = 0
    tau: Share = 0.005
    init_entcoef: Annotated[Number, Field(gt=0)] = 1.0
    steps_per_update: Annotated[Number, Field(gt=0)] = 1.0
    reward_signal_steps_per_update: Annotated[Number, Field(gt=0)] | None = None
    save_replay_buffer: bool = False


HYPERPARAMETERS: dict[str, type[Hyperparameters]] = {"ppo": PPO, "sac": SAC, "poca": POCA}


class Memory(ConfigSection):
    memory_size: Annotated[Positive, Field(multiple_of=2)] = 128
    sequence_length: Positive = 64


class Network(ConfigSection):
    normalize: bool = False
    hidden_units: Positive = 128
    num_layers: Annotated[Natural, Field(le=63)] = 2
    vis_encode_type: Literal["simple", "nature_cnn", "resnet", "match3", "fully_connected"] = (
        "simple"
    )
    goal_conditioning_type: Literal["hyper", "none"] = "hyper"
    deterministic: bool = False
    memory: Memory | None = None


class Signal(ConfigSection):
    gamma: Share = 0.99
    strength: Number = 1.0
    network_settings: Network | None = None


class Curiosity(Signal):
    learning_rate: Rate = 3e-4
    encoding_size: Positive | None = None


class RND(Curiosity):
    learning_rate: Rate = 1e-4


class GAIL(Curiosity):
    demo_path: str
    use_actions: bool = False
    use_vail: bool = False


class Signals(ConfigSection):
    extrinsic: Signal | None = None
    curiosity: Curiosity | None = None
    rnd: RND | None = None
    gail: GAIL | None = None


class Cloning(ConfigSection):
    demo_path: str
    strength: Rate = 1.0
    steps: Natural = 0
    samples_per_update: Natural = 0
    batch_size: Positive | None = None
    num_epoch: Positive | None = None


class SelfPlay(ConfigSection):
    save_steps: Positive = 20000
    team_change: Positive | None = None
    swap_steps: Positive = 2000
    window: Positive = 10
    play_against_latest_model_ratio: Share = 0.5
    initial_elo: Number = 1200.0


class TrainerSection(ConfigSection):
    trainer_type: Literal["ppo", "sac", "poca"] = "ppo"
    hyperparameters: SerializeAsAny[Hyperparameters] = Field({}, validate_default=True)
    network_settings: Network = Network()
    reward_signals: Signals = Signals(extrinsic=Signal())
    behavioral_cloning: Cloning | None = None
    self_play: SelfPlay | None = None
    max_steps: Positive = 500000
    time_horizon: Positive = 64
    summary_freq: Positive = 50000
    checkpoint_interval: Positive = 500000
    keep_checkpoints: Count = 5
    even_checkpoints: bool = False
    init_path: str | None = None
    threaded: bool = False

    @classmethod
    def hint(cls, key: str) -> str:
        homes = {"hyperparameters": PPO.model_fields | SAC.model_fields}
        homes["network_settings"] = Network.model_fields
        home = next((name for name, keys in homes.items() if key in keys), None)
        return f"Indent it under `{home}:`." if home else super().hint(key)

    @field_validator("hyperparameters", mode="before")
    @classmethod
    def _by_type(cls, value: Any, info: ValidationInfo) -> Any:
        kind = info.data.get("trainer_type")
        return HYPERPARAMETERS[kind].model_validate(value or {}) if kind else Hyperparameters()


class SamplerParameters(ConfigSection):
    seed: Annotated[Count, Field(ge=-1)] = -1


class Constant(SamplerParameters):
    value: Single = 0.0


class Uniform(SamplerParameters):
    min_value: Single = 0.0
    max_value: Single = 1.0


class Gaussian(SamplerParameters):
    mean: Single = 1.0
    st_dev: Annotated[Single, Field(ge=0)] = 1.0


class MultiRange(SamplerParameters):
    intervals: tuple[tuple[Single, Single], ...] = ((0.0, 1.0),)


_SAMPLERS = {
    "constant": Constant,
    "uniform": Uniform,
    "gaussian": Gaussian,
    "multirangeuniform": MultiRange,
}


class Value(ConfigSection):
    sampler_type: Literal["constant", "uniform", "gaussian", "multirangeuniform"]
    sampler_parameters: SerializeAsAny[SamplerParameters]

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, value: Any) -> Any:
        constant = {"sampler_type": "constant", "sampler_parameters": {"value": value}}
        return value if isinstance(value, dict) else constant

    @field_validator("sampler_parameters", mode="before")
    @classmethod
    def _by_type(cls, value: Any, info: ValidationInfo) -> Any:
        kind: Any = _SAMPLERS.get(info.data.get("sampler_type", ""))
        return kind.model_validate(value) if kind else SamplerParameters()

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        try:
            _ = self.sampler
        except ValueError:
            raise ValueError("should have each range from its lowest to its highest") from None
        return self

    @property
    def sampler(self) -> Sampler:
        match own := self.sampler_parameters:
            case Uniform():
                return Sampler(uniform=(own.min_value, own.max_value))
            case Gaussian():
                return Sampler(gaussian=(own.mean, own.st_dev))
            case MultiRange():
                return Sampler(ranges=own.intervals)
        assert isinstance(own, Constant)
        return Sampler(constant=own.value)


class Criteria(ConfigSection):
    behavior: Text
    measure: Literal["reward", "progress"] = "reward"
    threshold: Number = 0.0
    min_lesson_length: Natural = 0
    signal_smoothing: bool = True
    require_reset: bool = False

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.measure == "progress" and not 0 <= self.threshold <= 1:
            raise ValueError("should have a threshold from 0 to 1 for progress")
        return self


class Lesson(ConfigSection):
    name: Text = ""
    value: Value
    completion_criteria: Criteria | None = None


class Parameter(ConfigSection):
    curriculum: Annotated[tuple[Lesson, ...], Field(min_length=1)]

    @field_validator("curriculum")
    @classmethod
    def _can_advance(cls, lessons: tuple[Lesson, ...]) -> Any:
        if any(lesson.completion_criteria is None for lesson in lessons[:-1]):
            raise ValueError("should have completion_criteria in every lesson but the last")
        return lessons


class Players(ConfigSection):
    env_path: str | None = setting(None, "A built player. Without one, press Play in the Editor.")
    env_args: tuple[Text, ...] | None = setting(None, "The rest of the line goes to the player.")
    base_port: Count = setting(5005, "Of the first player. The Editor's is 5004.", ge=1, le=65535)
    num_envs: Count = setting(1, "Players that run side by side.", ge=1, le=1024)
    num_areas: Count = setting(1, "Copies that a scene's area replicator makes.", ge=1)
    seed: Count = setting(-1, "-1 draws one.", ge=-1)
    timeout_wait: Number = setting(
        60, "Seconds to wait for Unity, at first and at each step.", gt=0
    )
    max_lifetime_restarts: Count = setting(10, "Of each player. -1 has no limit.", ge=-1)
    restarts_rate_limit_n: Count = setting(1, "The same within the period below.", ge=-1)
    restarts_rate_limit_period_s: Number = setting(60, "In seconds.", ge=0)


class Engine(ConfigSection):
    width: Count = setting(84, "Of a player's window.")
    height: Count = setting(84, "Of a player's window.")
    quality_level: Count = setting(5, "Unity's own.")
    time_scale: Number = setting(20, "Game seconds in a real one.", gt=0)
    target_frame_rate: Count = setting(-1, "-1 has no limit.")
    capture_frame_rate: Count = setting(60, "Frames in a game second.")
    no_graphics: bool = setting(False, "No player renders, so camera sensors see nothing.")
    no_graphics_monitor: bool = setting(False, "Only the first player renders.")


class Saving(ConfigSection):
    run_id: Text = setting("ppo", "The run's folder among the results.", min_length=1)
    results_dir: Text = setting("results", "The folder of all runs.")
    resume: bool = setting(False, "Continue this run.")
    force: bool = setting(False, "Replace this run.")
    inference: bool = setting(False, "Only act: learn nothing, and write nothing.")
    initialize_from: Text | None = setting(None, "Start from the weights of the run with this id.")
    load_model: bool = setting(False, "The old name of --resume.")
    train_model: bool = setting(False, "It has no effect.")


class Device(ConfigSection):
    device: str | None = setting(None, "JAX's device: cpu, cuda, or one such as cuda:1.")


class TrainerFile(ConfigSection):
    default_settings: TrainerSection | None = None
    behaviors: dict[str, TrainerSection] = Field(default_factory=dict)
    environment_parameters: dict[str, Parameter] = Field(default_factory=dict)
    env_settings: Players = Players()
    engine_settings: Engine = Engine()
    checkpoint_settings: Saving = Saving()
    torch_settings: Device = Device()
    debug: bool = False
