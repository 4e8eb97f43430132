"""EnvPool's environments, which are vector environments that take their seed when built."""

import dataclasses

from gymnasium.vector import VectorEnv

from canter.core.errors import import_extra
from canter.envs.building.registries import unknown_id
from canter.envs.errors import blamed_on
from canter.envs.host.vector import VectorEnvs
from canter.envs.settings import EnvSettings
from canter.envs.wrappers.limits import envpool_limit


def open_envpool(name: str, settings: EnvSettings, count: int) -> VectorEnvs:
    """Open a pool of `count` environments with the id `name`."""
    envpool = import_extra("envpool", "envpool")
    if name not in envpool.list_all_envs():
        raise unknown_id(name, envpool.list_all_envs(), "EnvPool")
    limit = {"max_episode_steps": settings.max_steps} if settings.max_steps else {}

    def build(seed: int) -> VectorEnv:
        return envpool.make_gymnasium(name, num_envs=count, seed=seed, **settings.kwargs | limit)

    with blamed_on(name):
        envs = VectorEnvs(build(0), settings, name, reseed=build)
        if limit:
            own = envpool_limit(envpool.make_spec(name, **settings.kwargs))
            envs.env_info = dataclasses.replace(envs.env_info, own_limit=own)
    envs.placement = "in EnvPool"
    return envs
