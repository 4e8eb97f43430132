"""Opening the environment that an import names, to learn its spaces."""

import logging
from contextlib import ExitStack, closing

from canter.config.layers import SettingLayers
from canter.config.resolve import provisional_settings
from canter.core.errors import UsageError
from canter.core.settings import Values
from canter.envs.checks.instances import check_instances
from canter.envs.env_info import EnvInfo
from canter.envs.multiagent.opening import is_scene
from canter.envs.opening import open_envs
from canter.training.build.environments import find_factory

log = logging.getLogger(__name__)

AS_GIVEN: Values = {"image_size": None, "keep_normalizers": True, "offsets": {}}
"""The `env` settings under which a network gets the observations that it got in SB3."""


def describe_env(layers: SettingLayers, given: object) -> EnvInfo:
    """Open one instance of the environment in `layers`, or of the one `given` from Python."""
    with ExitStack() as stack, layers.locating():
        settings = provisional_settings(layers, {"env": AS_GIVEN})
        factory = find_factory(settings, given, stack)
        if factory is None or is_scene(factory):
            raise UsageError("an SB3 model plays a single agent. Name a Gymnasium environment.")
        factory = check_instances(factory.with_settings(workers=0), 1, may_use_processes=False)
        if "NormalizeObservation" in str(factory.peek()):  # Gymnasium prints every wrapper.
            log.warning(
                "No file of SB3's holds the statistics of NormalizeObservation. Unless your "
                "environment restores them, the agent will see other values than the model did."
            )
        return stack.enter_context(closing(open_envs(factory, 1))).env_info
