"""The settings of one clip, which say how to read its file."""

import os
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from canter.core.settings import Count, Number, Section, setting

Axis = Literal["x", "y", "z", "-x", "-y", "-z"]
Frame = Annotated[Count, Field(ge=0)]
Name = Annotated[str, Field(coerce_numbers_to_str=True)]


class ClipSettings(Section):
    """How to read one clip. A setting that is null is worked out from the file."""

    path: Annotated[str, BeforeValidator(lambda x: str(x) if isinstance(x, os.PathLike) else x)] = (
        setting(..., "A .bvh, .glb, .gltf or .fbx file, or one of DeepMimic's .txt files.")
    )
    animation: Name | None = setting(
        None, "glTF and FBX: the animation's name. Null: the only one that moves a skeleton."
    )
    character: Name | None = setting(
        None, "glTF and FBX: the character's name. Null: the only one that the animation moves."
    )
    frames: tuple[Frame, Frame] | None = setting(None, "The first and last frame to use, from 0.")
    loop: bool | None = setting(
        None, "Cut the clip into a cycle. Null: do so if two frames are alike."
    )
    goal: tuple[Number, Number] | None = setting(
        None, "An (x, y) to reach. The clip is turned towards it."
    )
    up: Axis | None = setting(None, "The file's axis that points up.")
    facing: Axis | None = setting(
        None, "The file's axis that becomes +X. Null: the direction of travel."
    )
    scale: Number | None = setting(
        None,
        "Metres for each of the file's units. Null: from the length of the legs.",
        gt=0,
        le=1e6,
    )
    t_pose: bool | None = setting(None, "The file starts with a rest pose, to be dropped.")
    joints: dict[str, str] = setting(
        {}, "The file's joint for each role, as in `left_shin: LKnee`."
    )

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: object) -> object:
        return {"path": value} if isinstance(value, str | os.PathLike) else value

    @field_validator("up", "facing", mode="before")
    @classmethod
    def _in_any_case(cls, value: object) -> object:
        return value.lower().removeprefix("+") if isinstance(value, str) else value
