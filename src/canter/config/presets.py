"""Presets: named layers of defaults, beneath everything that the user gives."""

from canter.config.layers import SettingLayers
from canter.core.errors import SettingError
from canter.core.settings import Values

PRESETS: dict[str, Values] = {
    # FlashSAC's recipe for MuJoCo. docs/learners.md lists where Canter differs.
    "large": {
        "env": {"count": 1},
        "learner": {
            "kind": "sac",
            "critic_optimiser": "adam",
            "learning_rate": 3e-4,
            "critic_learning_rate": None,
            "schedule": "cosine",
            "final_rate_share": 0.5,
            "batch": 512,
            "warmup": 10_000,
            "updates_per_step": 1.0,
            "policy_delay": 2,
            "tau": 0.01,
            "atoms": 101,
            "hold": 16,
            "hold_until": None,
        },
        "network": {"residual": True, "hidden": [128, 128], "critic": {"hidden": [256, 256]}},
        "replay": {"n_step": 1},
    }
}


def preset_defaults(layers: SettingLayers) -> Values:
    """Return the defaults of the preset that `layers` name, or none if they name none.

    An unknown name gives none too, and validation reports it. Raises a `SettingError` if the user
    has chosen a learner that the preset is not for.
    """
    name = str(layers.get("preset")).lower()
    if name not in PRESETS:
        return {}
    own, chosen = PRESETS[name]["learner"]["kind"], layers.get("learner.kind")
    if chosen not in (None, own):
        problem = f"{name} is a recipe for {own}, not {chosen}. Remove this, or use {own}."
        raise SettingError("preset", problem)
    return PRESETS[name]


def check_preset_fits(layers: SettingLayers, inherited: Values) -> None:
    """Raise a `SettingError` if what is `inherited` from a warm start would undo the preset."""
    if not (preset := preset_defaults(layers)):
        return
    for section, name in (("learner", "kind"), ("network", "residual")):
        found, wanted = inherited[section][name], preset[section][name]
        if found != wanted and layers.get(f"{section}.{name}") is None:
            problem = f"the warm start was trained with another {section}, which has to stay."
            raise SettingError("preset", f"{problem} Remove this, or start afresh.")
