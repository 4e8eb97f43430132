"""The sections, keys and defaults of an ML-Agents 1.1 trainer file."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
)

from canter.core.settings import Count, Number, setting
from canter.mlagents.parameter_schema import ParameterSection
from canter.mlagents.sections import ConfigSection, Nearest
from canter.unity.settings import Text

Positive = Annotated[Count, Field(ge=1)]
Rate = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Nearest(0, 1)]
AtLeast0 = Annotated[Count, Nearest(0)]
AtLeast1 = Annotated[Count, Nearest(1)]
Above0 = Annotated[Number, Nearest(1e-8)]
Limit = Annotated[Count, Nearest(-1)]
"""A count that is unlimited if it is -1."""
Schedule = Literal["constant", "linear"]


class InnerSection(ConfigSection):
    """A section of a behaviour in which ML-Agents ignores unknown keys."""

    ignores_unknown_keys = True

    @classmethod
    def hint(cls, key: str) -> str:
        if key in TrainerSection.model_fields:
            return "It is a key of the behaviour itself, so indent it less."
        if key == "use_recurrent":
            return "A `memory:` section under `network_settings:` switches the LSTM on."
        return _home_hint(key) or super().hint(key)


def _home_hint(key: str) -> str:
    """A sentence that names the section of a behaviour that has `key`, or else ""."""
    homes = {
        "`hyperparameters:`": PPOSection.model_fields | SACSection.model_fields,
        "`network_settings:`": NetworkSection.model_fields,
        "`memory:` in `network_settings:`": MemorySection.model_fields,
    }
    return next((f"Indent it under {home}." for home, keys in homes.items() if key in keys), "")


class HyperparameterSection(ConfigSection):
    """The keys of `hyperparameters` that every trainer type has."""

    batch_size: Positive = 1024
    buffer_size: AtLeast1 = 10240
    learning_rate: Rate = 3e-4
    learning_rate_schedule: Schedule = "linear"

    @classmethod
    def hint(cls, key: str) -> str:
        owners = [name for name, kind in HYPERPARAMETERS.items() if key in kind.model_fields]
        return f"It is one of trainer_type {owners[0]}." if owners else super().hint(key)


class POCASection(HyperparameterSection):
    """`hyperparameters` for `trainer_type: poca`."""

    beta: Annotated[Number, Nearest(0)] = 5e-3
    epsilon: Above0 = 0.2
    lambd: Share = 0.95
    num_epoch: AtLeast1 = 3
    beta_schedule: Schedule | None = None
    epsilon_schedule: Schedule | None = None


class PPOSection(POCASection):
    """`hyperparameters` for `trainer_type: ppo`."""

    shared_critic: bool = False


class SACSection(HyperparameterSection):
    """`hyperparameters` for `trainer_type: sac`."""

    batch_size: Positive = 128
    buffer_size: Annotated[Count, Nearest(2)] = 50000
    learning_rate_schedule: Schedule = "constant"
    buffer_init_steps: AtLeast0 = 0
    tau: Annotated[Number, Nearest(1e-8, 1)] = 0.005
    init_entcoef: Above0 = 1.0
    steps_per_update: Annotated[Number, Field(gt=0)] = 1.0
    reward_signal_steps_per_update: Annotated[Number, Field(gt=0)] | None = None
    save_replay_buffer: bool = False


HYPERPARAMETERS: dict[str, type[HyperparameterSection]] = {
    "ppo": PPOSection,
    "sac": SACSection,
    "poca": POCASection,
}


class MemorySection(InnerSection):
    """`network_settings.memory`: the LSTM.

    `memory_size` counts its hidden and cell states together.
    """

    memory_size: Annotated[Positive, Field(multiple_of=2)] = 128
    sequence_length: Positive = 64


class NetworkSection(InnerSection):
    """`network_settings`, of a behaviour or of a reward signal."""

    normalize: bool = False
    hidden_units: Positive = 128
    num_layers: Annotated[AtLeast0, Field(le=63)] = 2
    vis_encode_type: Literal["simple", "nature_cnn", "resnet", "match3", "fully_connected"] = (
        "simple"
    )
    goal_conditioning_type: Literal["hyper", "none"] = "hyper"
    deterministic: bool = False
    memory: MemorySection | None = None


class SignalSection(ConfigSection):
    """The keys that every entry of `reward_signals` has, which are all those of `extrinsic`."""

    gamma: Share = 0.99
    strength: Number = 1.0
    network_settings: NetworkSection | None = None


class CuriositySection(SignalSection):
    """`reward_signals.curiosity`, and the base of the other learned rewards."""

    gamma: Annotated[Number, Nearest(0, 0.99999)] = 0.99
    learning_rate: Rate = 3e-4
    encoding_size: Positive | None = None


class RNDSection(CuriositySection):
    """`reward_signals.rnd`: random network distillation."""

    learning_rate: Rate = 1e-4


class GAILSection(CuriositySection):
    """`reward_signals.gail`: a reward for resembling demonstrations."""

    demo_path: str
    use_actions: bool = False
    use_vail: bool = False


class RewardSignalsSection(ConfigSection):
    """`reward_signals`. A signal that is left out is off."""

    extrinsic: SignalSection | None = None
    curiosity: CuriositySection | None = None
    rnd: RNDSection | None = None
    gail: GAILSection | None = None


class CloningSection(InnerSection):
    """`behavioral_cloning`: a cloning loss on demonstrations, beside the trainer's own."""

    demo_path: str
    strength: Rate = 1.0
    steps: AtLeast0 = 0
    samples_per_update: AtLeast0 = 0
    batch_size: AtLeast0 | None = None
    num_epoch: AtLeast0 | None = None


class SelfPlaySection(InnerSection):
    """`self_play`: how opponents are saved, swapped and rated."""

    save_steps: AtLeast1 = 20000
    team_change: AtLeast1 | None = None
    swap_steps: AtLeast1 = 2000
    window: Annotated[Count, Nearest(1, 1000)] = 10
    play_against_latest_model_ratio: Share = 0.5
    initial_elo: Number = 1200.0


class TrainerSection(ConfigSection):
    """All settings of one behaviour: an entry of `behaviors`, or `default_settings`."""

    trainer_type: Literal["ppo", "sac", "poca"] = "ppo"
    hyperparameters: SerializeAsAny[HyperparameterSection] = Field({}, validate_default=True)
    network_settings: NetworkSection = NetworkSection()
    reward_signals: RewardSignalsSection = RewardSignalsSection(extrinsic=SignalSection())
    behavioral_cloning: CloningSection | None = None
    self_play: SelfPlaySection | None = None
    max_steps: AtLeast1 = 500000
    time_horizon: AtLeast1 = 64
    summary_freq: Positive = 50000
    checkpoint_interval: Positive = 500000
    keep_checkpoints: Count = 5
    even_checkpoints: bool = False
    init_path: str | None = None
    threaded: bool = False

    @classmethod
    def hint(cls, key: str) -> str:
        return _home_hint(key) or super().hint(key)

    @field_validator("hyperparameters", mode="before")
    @classmethod
    def _by_type(cls, value: object, info: ValidationInfo) -> object:
        kind = info.data.get("trainer_type")
        return (
            HYPERPARAMETERS[kind].model_validate(value or {}, context=info.context)
            if kind
            else HyperparameterSection()
        )


class EnvSection(ConfigSection):
    """`env_settings`: which Unity players run, and how they are restarted."""

    env_path: str | None = setting(None, "A built player. Without one, press Play in the Editor.")
    env_args: tuple[Text, ...] | None = setting(None, "The rest of the line goes to the player.")
    base_port: Count = setting(
        5005, "The first player's port. The Editor's is 5004.", ge=1, le=65535
    )
    num_envs: Count = setting(1, "Players that run side by side.", ge=1, le=1024)
    num_areas: Count = setting(1, "Training areas that the game's area replicator makes.", ge=1)
    seed: Count = setting(-1, "The seed of all randomness. -1 draws one.", ge=-1)
    timeout_wait: Number = setting(
        60, "Seconds to wait for Unity, at first and at each step.", gt=0
    )
    max_lifetime_restarts: Limit = setting(
        10, "The most restarts of a player. -1 has no limit.", ge=-1
    )
    restarts_rate_limit_n: Limit = setting(1, "The most restarts within the period below.", ge=-1)
    restarts_rate_limit_period_s: Annotated[Number, Nearest(0)] = setting(
        60, "That period, in seconds.", ge=0
    )

    @field_validator("env_args", mode="before")
    @classmethod
    def _as_words(cls, value: object) -> object:
        """ML-Agents takes whatever it can loop over, and would pass text letter by letter."""
        if isinstance(value, str):
            return value.split()
        return list(value) if isinstance(value, dict) else value


class EngineSection(ConfigSection):
    """`engine_settings`: Unity's window, graphics and clock."""

    width: Count = setting(84, "The width of a player's window.")
    height: Count = setting(84, "The height of a player's window.")
    quality_level: Count = setting(5, "Unity's quality level.")
    time_scale: Annotated[Number, Nearest(-1e29, 1e29)] = setting(
        20, "Game seconds in a real one: 1 or more."
    )
    target_frame_rate: Count = setting(-1, "Frames in a real second. -1 has no limit.")
    capture_frame_rate: Count = setting(60, "Frames in a game second.")
    no_graphics: bool = setting(False, "No player renders, so camera sensors see nothing.")
    no_graphics_monitor: bool = setting(False, "Only the first player renders.")


class CheckpointSection(ConfigSection):
    """`checkpoint_settings`: where results go, and whether the run starts, resumes or only acts."""

    run_id: Text = setting("ppo", "The run's folder among the results.", min_length=1)
    results_dir: Text = setting("results", "The folder of all runs.")
    resume: bool = setting(False, "Continue this run.")
    force: bool = setting(False, "Replace this run.")
    inference: bool = setting(False, "Only act: learn nothing, and write nothing.")
    initialize_from: Text | None = setting(None, "Start from the weights of the run with this id.")
    load_model: bool = setting(False, "The old name of --resume.")
    train_model: bool = setting(False, "Accepted, and has no effect.")


class TorchSection(ConfigSection):
    """`torch_settings`, whose `device` Canter passes to JAX."""

    ignores_unknown_keys = True

    device: str | None = setting(None, "JAX's device: cpu, cuda, or one such as cuda:1.")


class TrainerFile(ConfigSection):
    """A whole trainer file."""

    default_settings: TrainerSection | None = None
    behaviors: dict[str, TrainerSection] = Field(default_factory=dict)
    environment_parameters: dict[str, ParameterSection] = Field(default_factory=dict)
    env_settings: EnvSection = EnvSection()
    engine_settings: EngineSection = EngineSection()
    checkpoint_settings: CheckpointSection = CheckpointSection()
    torch_settings: TorchSection = TorchSection()
    debug: bool = False
