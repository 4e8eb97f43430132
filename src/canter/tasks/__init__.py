"""Registers Canter's built-in tasks with Gymnasium.

The tasks in this package are written once in JAX, and `adapter` makes each a Gymnasium environment.
Recorded datasets store the entry points below, so these modules and classes cannot move.
"""

import gymnasium
from gymnasium.envs.registration import EnvSpec

_ENTRY_POINT = "canter.tasks.adapter:GymnasiumTask"
_TASKS = {
    "Point-v0": ("point:Point", 100),
    "FourRoom-v0": ("point:FourRoom", 100),
    "MultiGoal-v0": ("multigoal:MultiGoal", 30),
    "Maze-v0": ("maze:Maze", None),  # Its limit depends on its layout.
}
_MIMIC = "canter.motion.env:Mimic"
_SIMULATORS = {
    "canter/Mimic-v0": (_MIMIC, "clips"),
    "canter/Torcs-v0": ("canter.torcs.env:Torcs", "executable"),
}
"""By id: the entry point, and the keyword argument that holds file paths."""
CLIP_SUFFIXES = (".bvh", ".glb", ".gltf", ".fbx", ".txt", ".json")


def register_tasks() -> None:
    """Register the tasks by entry point, so that nothing imports JAX until a task is made."""
    for name, (task, limit) in _TASKS.items():
        if f"canter/{name}" not in gymnasium.registry:
            gymnasium.register(
                f"canter/{name}",
                entry_point=_ENTRY_POINT,
                max_episode_steps=limit,
                kwargs={"task": task},
            )
    for name in _SIMULATORS.keys() - gymnasium.registry.keys():
        gymnasium.register(name, entry_point=_SIMULATORS[name][0])


def file_argument(name: object) -> str | None:
    """The keyword argument that holds file paths for the built-in environment `name`, or None."""
    found = (key for known, (_, key) in _SIMULATORS.items() if name in (known, known[:-3]))
    return next(found, None)


def names_humanoid(name: object) -> bool:
    """Whether `name` is the id of the humanoid that imitates clips, with or without its version."""
    return file_argument(name) == "clips"


def is_batched(spec: EnvSpec | None) -> bool:
    """Whether the environment has `as_batch`, which returns a `Simulator`."""
    return spec is not None and spec.entry_point == _MIMIC


def has_registered_limit(task: str) -> bool:
    """Whether the JAX task `module:Class` is registered with a `max_episode_steps`."""
    return dict(_TASKS.values()).get(task) is not None


def is_built_in(spec: EnvSpec | None) -> bool:
    """Whether `spec` is one of the built-in JAX tasks."""
    return spec is not None and spec.entry_point == _ENTRY_POINT
