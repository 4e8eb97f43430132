"""Finding the wrappers that `env.wrappers` names, and checking that each suits its environment."""

import importlib
import importlib.util
import inspect

import gymnasium

from canter.core.errors import SettingError, suggest
from canter.envs.kinds import is_game
from canter.envs.multiagent.pettingzoo.layers import is_parallel

_MODULES = {
    "pettingzoo.utils.wrappers": None,
    "pettingzoo.utils.conversions": ("aec_to_parallel", "parallel_to_aec"),
}


def pettingzoo_wrapper(name: str, key: str) -> str:
    """Return the `module:Name` reference of PettingZoo's wrapper `name`.

    It is called for a name that Gymnasium lacks. Raises a `SettingError` for the setting `key` if
    PettingZoo lacks it too.
    """
    modules = _MODULES if importlib.util.find_spec("pettingzoo") else {}
    known = {
        each: f"{module}:{each}"
        for module, names in modules.items()
        for each in names or importlib.import_module(module).__all__
    }
    if name not in known:
        hint = suggest(name, [*gymnasium.wrappers.__all__, *known])
        nor = ", and nor has PettingZoo" if known else ""
        raise SettingError(key, f"Gymnasium has no wrapper '{name}'{nor}. {hint}")
    return known[name]


def check_wrapper_fits(wrapper: object, env: object, key: str) -> None:
    """Raise a `SettingError` for `key` if `wrapper` is a class for another kind of environment."""
    if not inspect.isclass(wrapper):
        return
    name, bases = wrapper.__name__, {kind.__name__ for kind in wrapper.__mro__}
    is_for_games = bool(bases & {"AECEnv", "ParallelEnv"})
    if not is_game(env):
        if is_for_games:
            problem = f"{name} wraps PettingZoo games, and this is a Gymnasium environment."
            raise SettingError(key, f"{problem} Use one of gymnasium.wrappers.")
    elif not is_for_games and any(x.__module__.startswith("gymnasium.") for x in wrapper.__mro__):
        raise SettingError(
            key,
            f"{name} is a Gymnasium wrapper, which handles one agent, and this is a PettingZoo "
            "game. Use one of pettingzoo.utils.wrappers or SuperSuit, or your own subclass of "
            "BaseParallelWrapper or BaseWrapper.",
        )
    elif is_parallel(env) and "BaseWrapper" in bases:
        problem = f"{name} wraps turn-based games, and this one is parallel."
        raise SettingError(key, f"{problem} Use its parallel form, or list parallel_to_aec first.")
    elif not is_parallel(env) and "BaseParallelWrapper" in bases:
        problem = f"{name} wraps parallel games, and this one is turn-based."
        raise SettingError(
            key, f"{problem} Use its turn-based form, or list aec_to_parallel first."
        )
