from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Floats(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, values: _Optional[_Iterable[float]] = ...) -> None: ...

class Observation(_message.Message):
    __slots__ = ("shape", "compression", "png", "floats", "channel_mapping", "axis_properties", "role", "name")
    class Compression(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NONE: _ClassVar[Observation.Compression]
        PNG: _ClassVar[Observation.Compression]
    NONE: Observation.Compression
    PNG: Observation.Compression
    class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        DEFAULT: _ClassVar[Observation.Role]
        GOAL: _ClassVar[Observation.Role]
    DEFAULT: Observation.Role
    GOAL: Observation.Role
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    PNG_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_MAPPING_FIELD_NUMBER: _ClassVar[int]
    AXIS_PROPERTIES_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    compression: Observation.Compression
    png: bytes
    floats: bytes
    channel_mapping: _containers.RepeatedScalarFieldContainer[int]
    axis_properties: _containers.RepeatedScalarFieldContainer[int]
    role: Observation.Role
    name: str
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., compression: _Optional[_Union[Observation.Compression, str]] = ..., png: _Optional[bytes] = ..., floats: _Optional[bytes] = ..., channel_mapping: _Optional[_Iterable[int]] = ..., axis_properties: _Optional[_Iterable[int]] = ..., role: _Optional[_Union[Observation.Role, str]] = ..., name: _Optional[str] = ...) -> None: ...

class AgentInfo(_message.Message):
    __slots__ = ("reward", "done", "interrupted", "id", "forbidden", "observations", "group", "group_reward")
    REWARD_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    INTERRUPTED_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    FORBIDDEN_FIELD_NUMBER: _ClassVar[int]
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    GROUP_REWARD_FIELD_NUMBER: _ClassVar[int]
    reward: float
    done: bool
    interrupted: bool
    id: int
    forbidden: _containers.RepeatedScalarFieldContainer[bool]
    observations: _containers.RepeatedCompositeFieldContainer[Observation]
    group: int
    group_reward: float
    def __init__(self, reward: _Optional[float] = ..., done: _Optional[bool] = ..., interrupted: _Optional[bool] = ..., id: _Optional[int] = ..., forbidden: _Optional[_Iterable[bool]] = ..., observations: _Optional[_Iterable[_Union[Observation, _Mapping]]] = ..., group: _Optional[int] = ..., group_reward: _Optional[float] = ...) -> None: ...

class AgentAction(_message.Message):
    __slots__ = ("old_values", "continuous", "discrete")
    OLD_VALUES_FIELD_NUMBER: _ClassVar[int]
    CONTINUOUS_FIELD_NUMBER: _ClassVar[int]
    DISCRETE_FIELD_NUMBER: _ClassVar[int]
    old_values: _containers.RepeatedScalarFieldContainer[float]
    continuous: _containers.RepeatedScalarFieldContainer[float]
    discrete: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, old_values: _Optional[_Iterable[float]] = ..., continuous: _Optional[_Iterable[float]] = ..., discrete: _Optional[_Iterable[int]] = ...) -> None: ...

class ActionSpec(_message.Message):
    __slots__ = ("continuous", "branch_count", "branches")
    CONTINUOUS_FIELD_NUMBER: _ClassVar[int]
    BRANCH_COUNT_FIELD_NUMBER: _ClassVar[int]
    BRANCHES_FIELD_NUMBER: _ClassVar[int]
    continuous: int
    branch_count: int
    branches: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, continuous: _Optional[int] = ..., branch_count: _Optional[int] = ..., branches: _Optional[_Iterable[int]] = ...) -> None: ...

class BehaviourSpec(_message.Message):
    __slots__ = ("old_sizes", "old_is_continuous", "name", "is_training", "actions")
    OLD_SIZES_FIELD_NUMBER: _ClassVar[int]
    OLD_IS_CONTINUOUS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    IS_TRAINING_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    old_sizes: _containers.RepeatedScalarFieldContainer[int]
    old_is_continuous: bool
    name: str
    is_training: bool
    actions: ActionSpec
    def __init__(self, old_sizes: _Optional[_Iterable[int]] = ..., old_is_continuous: _Optional[bool] = ..., name: _Optional[str] = ..., is_training: _Optional[bool] = ..., actions: _Optional[_Union[ActionSpec, _Mapping]] = ...) -> None: ...

class Capabilities(_message.Message):
    __slots__ = ("base", "joined_pngs", "channel_mapping", "hybrid_actions", "analytics", "entities", "groups")
    BASE_FIELD_NUMBER: _ClassVar[int]
    JOINED_PNGS_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_MAPPING_FIELD_NUMBER: _ClassVar[int]
    HYBRID_ACTIONS_FIELD_NUMBER: _ClassVar[int]
    ANALYTICS_FIELD_NUMBER: _ClassVar[int]
    ENTITIES_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    base: bool
    joined_pngs: bool
    channel_mapping: bool
    hybrid_actions: bool
    analytics: bool
    entities: bool
    groups: bool
    def __init__(self, base: _Optional[bool] = ..., joined_pngs: _Optional[bool] = ..., channel_mapping: _Optional[bool] = ..., hybrid_actions: _Optional[bool] = ..., analytics: _Optional[bool] = ..., entities: _Optional[bool] = ..., groups: _Optional[bool] = ...) -> None: ...

class Introduction(_message.Message):
    __slots__ = ("name", "protocol", "behaviours", "package", "capabilities")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    BEHAVIOURS_FIELD_NUMBER: _ClassVar[int]
    PACKAGE_FIELD_NUMBER: _ClassVar[int]
    CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    name: str
    protocol: str
    behaviours: _containers.RepeatedCompositeFieldContainer[BehaviourSpec]
    package: str
    capabilities: Capabilities
    def __init__(self, name: _Optional[str] = ..., protocol: _Optional[str] = ..., behaviours: _Optional[_Iterable[_Union[BehaviourSpec, _Mapping]]] = ..., package: _Optional[str] = ..., capabilities: _Optional[_Union[Capabilities, _Mapping]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("seed", "protocol", "package", "capabilities", "areas")
    SEED_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    PACKAGE_FIELD_NUMBER: _ClassVar[int]
    CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    AREAS_FIELD_NUMBER: _ClassVar[int]
    seed: int
    protocol: str
    package: str
    capabilities: Capabilities
    areas: int
    def __init__(self, seed: _Optional[int] = ..., protocol: _Optional[str] = ..., package: _Optional[str] = ..., capabilities: _Optional[_Union[Capabilities, _Mapping]] = ..., areas: _Optional[int] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("agents", "side_channels")
    class Agents(_message.Message):
        __slots__ = ("infos",)
        INFOS_FIELD_NUMBER: _ClassVar[int]
        infos: _containers.RepeatedCompositeFieldContainer[AgentInfo]
        def __init__(self, infos: _Optional[_Iterable[_Union[AgentInfo, _Mapping]]] = ...) -> None: ...
    class AgentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Report.Agents
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Report.Agents, _Mapping]] = ...) -> None: ...
    AGENTS_FIELD_NUMBER: _ClassVar[int]
    SIDE_CHANNELS_FIELD_NUMBER: _ClassVar[int]
    agents: _containers.MessageMap[str, Report.Agents]
    side_channels: bytes
    def __init__(self, agents: _Optional[_Mapping[str, Report.Agents]] = ..., side_channels: _Optional[bytes] = ...) -> None: ...

class Orders(_message.Message):
    __slots__ = ("agents", "command", "side_channels")
    class Command(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STEP: _ClassVar[Orders.Command]
        RESET: _ClassVar[Orders.Command]
        QUIT: _ClassVar[Orders.Command]
    STEP: Orders.Command
    RESET: Orders.Command
    QUIT: Orders.Command
    class Actions(_message.Message):
        __slots__ = ("actions",)
        ACTIONS_FIELD_NUMBER: _ClassVar[int]
        actions: _containers.RepeatedCompositeFieldContainer[AgentAction]
        def __init__(self, actions: _Optional[_Iterable[_Union[AgentAction, _Mapping]]] = ...) -> None: ...
    class AgentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Orders.Actions
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Orders.Actions, _Mapping]] = ...) -> None: ...
    AGENTS_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    SIDE_CHANNELS_FIELD_NUMBER: _ClassVar[int]
    agents: _containers.MessageMap[str, Orders.Actions]
    command: Orders.Command
    side_channels: bytes
    def __init__(self, agents: _Optional[_Mapping[str, Orders.Actions]] = ..., command: _Optional[_Union[Orders.Command, str]] = ..., side_channels: _Optional[bytes] = ...) -> None: ...

class Envelope(_message.Message):
    __slots__ = ("header", "from_unity", "to_unity")
    class Header(_message.Message):
        __slots__ = ("status", "message")
        STATUS_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        status: int
        message: str
        def __init__(self, status: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...
    class FromUnity(_message.Message):
        __slots__ = ("report", "introduction")
        REPORT_FIELD_NUMBER: _ClassVar[int]
        INTRODUCTION_FIELD_NUMBER: _ClassVar[int]
        report: Report
        introduction: Introduction
        def __init__(self, report: _Optional[_Union[Report, _Mapping]] = ..., introduction: _Optional[_Union[Introduction, _Mapping]] = ...) -> None: ...
    class ToUnity(_message.Message):
        __slots__ = ("orders", "welcome")
        ORDERS_FIELD_NUMBER: _ClassVar[int]
        WELCOME_FIELD_NUMBER: _ClassVar[int]
        orders: Orders
        welcome: Welcome
        def __init__(self, orders: _Optional[_Union[Orders, _Mapping]] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ...) -> None: ...
    HEADER_FIELD_NUMBER: _ClassVar[int]
    FROM_UNITY_FIELD_NUMBER: _ClassVar[int]
    TO_UNITY_FIELD_NUMBER: _ClassVar[int]
    header: Envelope.Header
    from_unity: Envelope.FromUnity
    to_unity: Envelope.ToUnity
    def __init__(self, header: _Optional[_Union[Envelope.Header, _Mapping]] = ..., from_unity: _Optional[_Union[Envelope.FromUnity, _Mapping]] = ..., to_unity: _Optional[_Union[Envelope.ToUnity, _Mapping]] = ...) -> None: ...

class DemoHeader(_message.Message):
    __slots__ = ("version", "name", "records", "episodes", "mean_reward")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    MEAN_REWARD_FIELD_NUMBER: _ClassVar[int]
    version: int
    name: str
    records: int
    episodes: int
    mean_reward: float
    def __init__(self, version: _Optional[int] = ..., name: _Optional[str] = ..., records: _Optional[int] = ..., episodes: _Optional[int] = ..., mean_reward: _Optional[float] = ...) -> None: ...

class DemoRecord(_message.Message):
    __slots__ = ("info", "action")
    INFO_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    info: AgentInfo
    action: AgentAction
    def __init__(self, info: _Optional[_Union[AgentInfo, _Mapping]] = ..., action: _Optional[_Union[AgentAction, _Mapping]] = ...) -> None: ...
