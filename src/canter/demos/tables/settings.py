"""The `data` section of the settings."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, ValidationInfo, field_validator

from canter.core.settings import Number, Section, setting


def _as_name(value: object) -> object:
    """YAML reads a column called `0` or `true` as a number or a truth value."""
    return str(value) if isinstance(value, int | float) else value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | int | float) else () if value is None else value


Name = Annotated[str, BeforeValidator(_as_name)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_as_list)]


class DataSettings(Section):
    """What the columns mean in a table that is given as the target, or as any `demos`."""

    observation: Names = setting((), "The table's columns that the agent sees.")
    action: Names = setting((), "The columns of the action that was taken on a row's observation.")
    reward: Name | None = setting(
        None, "The column of that action's reward. Without one, the table can only be cloned."
    )
    episode: Name | None = setting(
        None, "The column that names each row's episode. Null: all rows follow one another."
    )
    termination: Name | None = setting(
        None,
        "A column that is true where the row's action ended the task. Every other end of an "
        "episode is a time limit.",
    )
    truncation: Name | None = setting(
        None, "A column that is true in the last row before a time limit."
    )
    order: Name | None = setting(
        None, "A column of numbers or ISO 8601 times that orders an episode's rows. Null: the file."
    )
    mask: Names = setting(
        (), "Columns with a flag for each discrete choice, true where the choice was allowed."
    )
    bounds: dict[Name, tuple[Number, Number]] = setting(
        {},
        "`[low, high]` by column, for actions and discrete observations, or one such pair for all "
        "actions. Otherwise they come from the data.",
    )
    discrete: Names = setting((), "Columns of numbers that stand for discrete values.")
    continuous: Names = setting(
        (), "Action columns that are continuous, although they hold a few whole numbers."
    )
    words: dict[Name, Names] = setting(
        {}, "By column: its words, in the order of their numbers. Otherwise they are sorted."
    )
    decimal: Literal["point", "comma"] | None = setting(
        None, "The decimal mark of numbers that are written as text. Null: as the numbers show."
    )

    @field_validator("bounds", mode="before")
    @classmethod
    def _for_all_actions(cls, value: object, info: ValidationInfo) -> object:
        is_pair = isinstance(value, list | tuple)
        return dict.fromkeys(info.data.get("action", ()), value) if is_pair else value

    def roles(self) -> list[tuple[str, str]]:
        """Each column that is to be read, as the setting that names it and that name."""
        lists = {key: getattr(self, key) for key in ("observation", "action", "mask")}
        singles = ("reward", "episode", "termination", "truncation", "order")
        found = [(key, name) for key, names in lists.items() for name in names]
        return found + [(key, name) for key in singles if (name := getattr(self, key)) is not None]
