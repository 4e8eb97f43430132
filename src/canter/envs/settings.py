"""The `env` section of the settings."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from canter.core.atari import AtariSettings
from canter.core.columns import TableColumns
from canter.core.settings import Count, Number, Section, Values, parse_count_or_auto, setting

Placement = Literal["unchecked", "any", "unproven", "own process", "alone"]
"""Where the instances of an environment may run, as `check_instances` has found.

- "unchecked": no two instances have been compared. They run where `env.workers` says.
- "any": they need no trial, or a factory varies them. They run where `env.workers` says.
- "unproven": they are alike and independent in this process. `env.workers: auto` uses workers
  only after `workers_agree` has shown that a worker builds the same environment.
- "own process": they disturb each other, so each runs in a worker of its own.
- "alone": only one instance may be used.
"""


class WrapperSettings(Section):
    """One entry of `env.wrappers`. A bare name stands for a wrapper without arguments."""

    id: str = setting(
        ..., "A Gymnasium or PettingZoo wrapper's name, `module:Name` or `file.py:Name`."
    )
    kwargs: Values = setting({}, "Passed to the wrapper after the environment.")

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"id": value} if isinstance(value, str) else value


Label = Annotated[str, BeforeValidator(str)]


class AgentSettings(Section):
    """One entry of `env.agents`: how the PettingZoo agents that match a name are trained."""

    behaviour: Label | None = setting(None, "Agents with the same one share a policy.")
    team: Label | None = setting(None, "Teams play against each other.")
    group: Label | None = setting(None, "POCA trains the agents of a group to help each other.")


class EnvSettings(Section):
    """Which environment to build, how many instances of it, and how to wrap and check them."""

    id: str | None = setting(
        None,
        "A registered id, `file.py:make`, `module:make`, `brax:NAME`, `playground:NAME`, "
        "`pettingzoo:ID` or `unity:PLAYER`.",
    )
    backend: Literal["gymnasium", "envpool", "gymnax", "brax", "playground", "ale"] = setting(
        "gymnasium", "The library that runs a registered id. For an Atari game: `ale`.", fixed=True
    )
    atari: AtariSettings | None = setting(None, "With `ale`: a section with the preprocessing.")
    count: Count = setting(16, "Environments stepped side by side.", fixed=True, ge=1, le=2**20)
    workers: Annotated[int | Literal["auto"], BeforeValidator(parse_count_or_auto)] = setting(
        "auto",
        "Worker processes that step the environments; 0 steps them in the main process. The "
        "number never changes the result.",
    )
    kwargs: Values = setting({}, "Passed to the environment's constructor or factory.")
    wrappers: tuple[WrapperSettings, ...] = setting(
        (), "Wrappers, innermost first: each a name, or `{id: NAME, kwargs: {...}}`."
    )
    max_steps: Count | None = setting(
        None, "Cut episodes after this many decisions, in place of the registered limit.", ge=1
    )
    action_repeat: Count = setting(
        1, "Simulator steps for which each decision is held; rewards add up.", fixed=True, ge=1
    )
    frame_stack: Count = setting(
        1, "How many of the latest observations the agent sees.", fixed=True, ge=1, le=256
    )
    image_size: Annotated[Count, Field(ge=20)] | None = setting(
        80,
        "Images are shrunk by the largest whole factor that leaves both sides at least this long. "
        "Null: they never are.",
        fixed=True,
    )
    max_entities: Count = setting(
        32, "The most elements that a Sequence observation may have.", fixed=True, ge=1
    )
    drop: tuple[Label, ...] = setting(
        (), "Dotted paths of observation entries that the agent does not see.", fixed=True
    )
    offsets: dict[str, tuple[Number, ...]] | None = setting(
        None,
        "Values subtracted from float64 observations, by entry. Null: measured for the entries "
        "that are too far from zero for float32.",
        fixed=True,
    )
    columns: TableColumns | None = setting(
        None,
        "Written by a run from a table alone: its columns' words and bounds. An environment's "
        "actions are narrowed to those.",
    )
    agents: dict[Label, AgentSettings] = setting(
        {}, "For PettingZoo: the behaviour, team and group of agents, by names such as `red_*`.",
        fixed=True,
    )  # fmt: skip
    late_rewards: bool = setting(
        True, "For PettingZoo: count rewards that come after an agent has left.", fixed=True
    )
    parameter_seed: Literal["separate", "episode"] = setting(
        "separate", "For PettingZoo: draw a lesson's parameters apart from the episode's seed."
    )
    masks: Literal["auto", "always", "reset"] = setting(
        "auto",
        "`auto` searches for action masks before the run; `always` expects masks; `reset` expects "
        "masks only if the first reset gives one.",
    )
    scored_reward: Literal["task", "wrapped"] = setting(
        "task", "Whether returns add up the task's own reward, or the reward after all wrappers."
    )
    keep_normalizers: bool = setting(
        False, "Leave Gymnasium's normalising wrappers active. Their statistics are not saved.",
        fixed=True,
    )  # fmt: skip
    check_instances: bool = setting(
        True, "Test at the start that instances are alike, and do not disturb each other."
    )
    placement: Placement | None = setting(
        None,
        "Written by a run, for `resume`: where the trial of instances found that instances may "
        "run.",
    )
    check_goal_rewards: bool = setting(
        True, "With hindsight, stop if most steps pay a reward that `compute_reward` does not give."
    )
    restore: bool = setting(
        True, "Let `resume` replay the actions of unfinished episodes. Turn off for hardware."
    )
    timeout: Number = setting(
        60.0,
        "Seconds that a worker may take for a step. Starting may take five times as long.",
        gt=0,
    )

    @property
    def asked_workers(self) -> int:
        """The number of worker processes that the user has asked for, which is 0 for `auto`."""
        return 0 if self.workers == "auto" else self.workers
