"""Canter's settings for the environment and the behaviours of an ML-Agents configuration."""

from pathlib import Path

from canter.config.layers import SettingLayers
from canter.core.errors import UsageError
from canter.core.settings import Values
from canter.demos.finding import read_recording
from canter.experience.demonstrations import DemoSettings
from canter.mlagents.config import Config
from canter.mlagents.translation import translate
from canter.unity.settings import EDITOR, PREFIX


def env_section(config: Config) -> Values:
    """Return the `env` section that starts Unity as ML-Agents' settings say.

    `env.count` is 1 for any number of players. An update follows `env.count` times
    `learner.rollout` steps, and ML-Agents' `buffer_size` already counts all players' steps.
    """
    own, engine = config.file.env_settings, config.file.engine_settings
    kwargs = {
        "port": own.base_port,
        "args": list(own.env_args or ()),
        "graphics": "none"
        if engine.no_graphics
        else "first"
        if engine.no_graphics_monitor
        else "all",
        "areas": own.num_areas,
        "quality": engine.quality_level,
        **engine.model_dump(exclude={"quality_level", "no_graphics", "no_graphics_monitor"}),
        "restarts": own.max_lifetime_restarts,
        "recent_restarts": own.restarts_rate_limit_n,
        "recent_seconds": own.restarts_rate_limit_period_s,
        **config.link,
    }
    player = Path(own.env_path).absolute() if own.env_path else EDITOR
    return {"id": f"{PREFIX}{player}", "count": 1, "timeout": own.timeout_wait, "kwargs": kwargs}


def behaviour_layers(config: Config, name: str, inputs: Values | None) -> SettingLayers:
    """Return one behaviour's Canter settings, each with its source line in the trainer file.

    `inputs` describes the game's sensors, as `network.inputs` does. None means that no game is
    running and the file is only being checked, so its demonstrations need not exist.
    """

    def demo_steps(path: str) -> int:
        try:
            return _count_steps(path)
        except UsageError as error:
            if inputs is None:
                return 0
            origin = config.origin(name, "behavioral_cloning.demo_path")
            raise UsageError(f"{origin}: {error}") from None

    layers = SettingLayers()
    layers.add({"env": env_section(config)}, "")
    for key, settings in translate(config.trainer(name), inputs, demo_steps):
        layers.add(settings, config.origin(name, key))
    return layers


def _count_steps(path: str) -> int:
    return int((~read_recording(DemoSettings(demos=path, interleaved=False)).first).sum())
