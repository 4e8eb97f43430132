"""The settings of Unity players, which are given as `env.kwargs`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from canter.core.settings import Count, Number, Section, Values, setting

PREFIX, EDITOR = "unity:", "editor"
"""A Unity `env.id` is `PREFIX`, followed by a player's path or by `EDITOR`."""
PLAYER_SUFFIXES = (".x86_64", ".x86", ".exe", ".app")
EDITOR_PORT = 5004

Text = Annotated[str, BeforeValidator(str)]
_INT32: Values = {"ge": -(2**31), "lt": 2**31}


class PlayerSettings(Section):
    """How Unity players are launched, configured and restarted."""

    port: Count = setting(
        5005, "The first player's port. Each further player takes the next.", ge=1, le=65535
    )
    args: tuple[Text, ...] = setting((), "Added to a player's command line.")
    graphics: Literal["all", "first", "none"] = setting("all", "Which players render.")
    logs: str | None = setting(None, "A folder for the players' own logs.")
    areas: Count = setting(
        1, "Training areas that the game's area replicator makes.", ge=1, lt=2**31
    )
    width: Count = setting(84, "The window's width, in pixels.", **_INT32)
    height: Count = setting(84, "The window's height, in pixels.", **_INT32)
    quality: Count = setting(5, "Unity's quality level.", **_INT32)
    time_scale: Number = setting(
        20,
        "Game seconds in a real one: 1 or more, and at most 100 in the Editor.",
        gt=-1e30,
        lt=1e30,
    )
    target_frame_rate: Count = setting(-1, "Frames in a real second. -1 has no limit.", **_INT32)
    capture_frame_rate: Count = setting(60, "Frames in a game second.", **_INT32)
    restarts: Count = setting(
        10, "The most restarts of each player, in all. -1 has no limit.", ge=-1
    )
    recent_restarts: Count = setting(1, "The most restarts within `recent_seconds`.", ge=-1)
    recent_seconds: Number = setting(60, "How long a restart counts as recent.", ge=0)
    interleaved: bool | None = setting(
        None, "Uncompressed images come pixel by pixel. Null: from package 3.0.0 to 4.0.0."
    )
    max_message: Count = setting(256, "The largest message from a player, in MiB.", ge=1)
