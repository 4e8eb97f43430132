"""Recovering the arguments of an SB3 algorithm from the attributes of a saved model."""

import base64
import pickletools
from typing import Any

from canter.core.settings import Values
from canter.sb3.model import SavedModel, unpickled
from canter.sb3.pickles import Record, as_array, as_dict

_NUMBERS = """n_envs gamma gae_lambda n_steps batch_size n_epochs ent_coef vf_coef max_grad_norm
    target_kl tau buffer_size learning_starts gradient_steps target_entropy target_update_interval
    policy_delay target_policy_noise target_noise_clip exploration_final_eps use_sde"""
_SCHEDULES = {"learning_rate": 0.02, "clip_range": 1.0, "clip_range_vf": 1e9}
"""The arguments that may be functions, and the greatest number in one that can be its value."""


def arguments_of(model: SavedModel) -> tuple[Values, list[str]]:
    """The model's arguments as RL Zoo would write them, and notes on those that are uncertain."""
    data, notes = model.data, []
    arguments = {name: _plain(data[name]) for name in _NUMBERS.split() if name in data}
    for name in (name for name in _SCHEDULES if data.get(name) is not None):
        if (value := _schedule(data[name], _SCHEDULES[name])) is None:
            notes.append(f"{name} is a function that cannot be read, so it is SB3's default.")
        elif isinstance(value, str):
            end = _end_of(data[name]) if name == "learning_rate" else 0
            arguments |= {"final_learning_rate": end} if end else {}
            course = f"from {value[4:]} to {end:g}"
            notes.append(f"{name} is a schedule, taken to fall linearly {course}.")
        arguments[name] = value
    if (frequency := unpickled(data.get("train_freq"))) is not None:
        arguments["train_freq"] = _frequency(frequency)
    if isinstance(noise := unpickled(data.get("action_noise")), Record):
        arguments |= _noise(noise)
    return {name: value for name, value in arguments.items() if value is not None}, notes


def _plain(attribute: Any) -> Any:
    """A number or a word. SB3 pickles a NumPy number."""
    if isinstance(attribute, list):
        raise ValueError("a hyperparameter is a list")
    return as_array(unpickled(attribute)).item() if isinstance(attribute, dict) else attribute


def _schedule(attribute: Any, most: float) -> float | str | None:
    """A constant, or text such as `lin_3e-4` for a value that changes, or None if it is unknown."""
    if not isinstance(attribute, dict):
        return float(attribute)
    value = unpickled(attribute)
    if value.name.endswith("scalar"):
        return float(as_array(value))
    if value.name.endswith(".FloatSchedule"):
        value = as_dict(value.state)["value_schedule"]
    if value.name.endswith(".LinearSchedule"):
        return f"lin_{float(as_array(as_dict(value.state)['start']))}"
    # Any other schedule is code. If that holds just one plausible number, it is the first value.
    found = [x for _, x, _ in pickletools.genops(base64.b64decode(attribute[":serialized:"]))]
    numbers = {x for x in found if isinstance(x, float) and 0 < x <= most and x != 1}
    if len(numbers) != 1:
        return None
    words = [x for x in found if isinstance(x, str)]
    is_constant = any(word.startswith(("constant_fn", "ConstantSchedule")) for word in words)
    return numbers.pop() if is_constant else f"lin_{numbers.pop()}"


def _end_of(attribute: Any) -> float:
    """The last value of a schedule if it is a `LinearSchedule`, and otherwise 0."""
    if (value := unpickled(attribute)).name.endswith(".FloatSchedule"):
        value = as_dict(value.state)["value_schedule"]
    is_linear = value.name.endswith(".LinearSchedule")
    return float(as_array(as_dict(value.state).get("end", 0))) if is_linear else 0


def _frequency(saved: Any) -> object:
    """`train_freq`, as a count and a unit."""
    if not isinstance(saved, Record):
        return int(saved)
    count, unit = saved.arguments
    return int(as_array(count)), "episode" if "episode" in unit.arguments else "step"


def _noise(noise: Record) -> Values:
    if noise.name.endswith(".VectorizedActionNoise"):
        noise = as_dict(noise.state)["_base_noise"]
    if (sigma := as_dict(noise.state).get("_sigma")) is None:
        return {}
    return {"noise_type": noise.name, "noise_std": float(as_array(sigma).mean())}
