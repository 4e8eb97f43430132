"""The parts of a glTF file's JSON that Canter reads, for checking their types and indices."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo
from pydantic.alias_generators import to_camel

from canter.motion.reading.files import MAX_NUMBER

COMPONENTS = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT2": 4, "MAT3": 9, "MAT4": 16}


def _index_into(collection: str) -> AfterValidator:
    def check(index: int, info: ValidationInfo) -> int:
        items = (info.context or {}).get(collection)
        if not (isinstance(items, list) and 0 <= index < len(items)):
            raise ValueError(f"`{collection}` has no item {index}")
        return index

    return AfterValidator(check)


_Size = Annotated[int, Field(ge=0, lt=2**53)]
_Count = Annotated[int, Field(gt=0, lt=2**53)]
_Numbers = list[Annotated[float, Field(ge=-MAX_NUMBER, le=MAX_NUMBER)]]
_NodeIndex = Annotated[int, _index_into("nodes")]
_AccessorIndex = Annotated[int, _index_into("accessors")]
_ViewIndex = Annotated[int, _index_into("bufferViews")]


class _Object(BaseModel):
    """A default only marks a key as optional: readers use the JSON itself, and not these models."""

    model_config = ConfigDict(strict=True, alias_generator=to_camel, defer_build=True)


class _Buffer(_Object):
    uri: str = ""
    byte_length: _Size


class _BufferView(_Object):
    buffer: Annotated[int, _index_into("buffers")]
    byte_offset: _Size = 0
    byte_length: _Size
    byte_stride: Annotated[int, Field(ge=0, le=252)] = 0
    extensions: dict[str, Any] = {}


class _SparseValues(_Object):
    buffer_view: _ViewIndex
    byte_offset: _Size = 0


class _SparseIndices(_SparseValues):
    component_type: Literal[5121, 5123, 5125]


class _Sparse(_Object):
    count: _Count
    indices: _SparseIndices
    values: _SparseValues


class _Accessor(_Object):
    buffer_view: _ViewIndex = 0
    byte_offset: _Size = 0
    component_type: Literal[5120, 5121, 5122, 5123, 5125, 5126]
    count: _Count
    type: Literal["SCALAR", "VEC2", "VEC3", "VEC4", "MAT2", "MAT3", "MAT4"]
    sparse: _Sparse | None = None


class _Image(_Object):
    uri: str = ""
    buffer_view: _ViewIndex = 0


class _Node(_Object):
    name: str | None = None
    children: list[_NodeIndex] = Field([], fail_fast=True)
    translation: _Numbers = Field([], min_length=3, max_length=3)
    rotation: _Numbers = Field([], min_length=4, max_length=4)
    scale: _Numbers = Field([], min_length=3, max_length=3)
    matrix: _Numbers = Field([], min_length=16, max_length=16)


class _Skin(_Object):
    joints: list[_NodeIndex] = Field(fail_fast=True)
    inverse_bind_matrices: _AccessorIndex = 0


class _Target(_Object):
    node: _NodeIndex = 0
    path: str


class _Channel(_Object):
    sampler: _Size
    target: _Target


class _Sampler(_Object):
    input: _AccessorIndex
    output: _AccessorIndex
    interpolation: Literal["LINEAR", "STEP", "CUBICSPLINE"] = "LINEAR"


class _Animation(_Object):
    name: str | None = None
    channels: list[_Channel] = Field([], fail_fast=True)
    samplers: list[_Sampler] = Field([], fail_fast=True)


class _Gltf(_Object):
    buffers: list[_Buffer] = Field([], fail_fast=True)
    buffer_views: list[_BufferView] = Field([], fail_fast=True)
    accessors: list[_Accessor] = Field([], fail_fast=True)
    images: list[_Image] = Field([], fail_fast=True)
    nodes: list[_Node] = Field([], fail_fast=True)
    skins: list[_Skin] = Field([], fail_fast=True)
    animations: list[_Animation] = Field([], fail_fast=True)


def first_problem(content: dict[str, Any]) -> str | None:
    """Say where the JSON of a glTF file first has a wrong type or index, if it does."""
    try:
        _Gltf.model_validate(content, context=content)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        problem = first["msg"].removeprefix("Value error, ").partition(" or instance of")[0]
        return f"at {'.'.join(map(str, first['loc']))}, {problem[0].lower()}{problem[1:]}"
    return None
