"""A model that SB3 saved: its algorithm, spaces, attributes and weights."""

import base64
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from canter.core.errors import UsageError
from canter.core.recording import refuse_lfs_pointer
from canter.core.settings import Values
from canter.core.tensors import Tensors
from canter.sb3.pickles import blamed_on_file, read_pickle
from canter.sb3.spaces import as_space
from canter.sb3.torch_files import MAX_BYTES, Members, read_tensors

KIND = "a model of Stable-Baselines3"
_ALGORITHMS = {
    "stable_baselines3.common.policies": "PPO",
    "stable_baselines3.sac.policies": "SAC",
    "stable_baselines3.td3.policies": "TD3",
    "stable_baselines3.dqn.policies": "DQN",
    "sb3_contrib.common.maskable.policies": "MaskablePPO",
}
"""By the module of the policy's class. A2C shares PPO's, and DDPG shares TD3's."""
_EXTRACTORS = ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
BY_CLONING = (
    "To bring its behaviour over, record its episodes with Minari's DataCollector, and clone them "
    "with `canter train DATASET`."
)
"""The way on for a model that cannot be imported."""


@dataclass(frozen=True)
class SavedModel:
    """The content of the zip archive that an SB3 algorithm's `save` writes."""

    path: Path
    algorithm: str
    """SB3's name for it, such as `MaskablePPO`."""
    version: str
    data: Values
    """The algorithm's attributes. One that JSON cannot hold is a dict with a pickle in it."""
    observation_space: spaces.Space
    action_space: spaces.Space
    weights: Tensors
    """The policy's `state_dict`, and SAC's `log_ent_coef`, as finite float32 arrays."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read an archive. Raises a `UsageError` if it is damaged, or needs its author's code."""
        with blamed_on_file(path, KIND), path.open("rb") as file:
            refuse_lfs_pointer(path)
            if (size := path.stat().st_size) > 4 * MAX_BYTES:
                raise UsageError(f"{path} has {size >> 20:,} MB, which is too large to import.")
            members = Members(file, "policy.pth")
            if "parameters" in members:
                raise UsageError(f"{path} is from Stable Baselines 2, and not 3. {BY_CLONING}")
            if "data.pkl" in Members(file, "data.pkl"):
                raise UsageError(
                    f"{path} holds only PyTorch's weights. Give the .zip that `model.save` writes."
                )
            data = dict(json.loads(members.read("data")))
            algorithm = _algorithm(path, data)
            _check_extractor(path, data["policy_kwargs"])
            weights = read_tensors(members.read("policy.pth"))
            for name in ("pytorch_variables.pth", "tensors.pth"):  # The second is before 0.10.
                weights |= read_tensors(members.read(name)) if name in members else {}
            stamp = "_stable_baselines3_version"
            found = re.match(rb"[\w.+]{1,20}", members.read(stamp) if stamp in members else b"")
            halves = [as_space(unpickled(data[f"{x}_space"])) for x in ("observation", "action")]
            version = found[0].decode() if found else "0.x"
            return cls(path, algorithm, version, data, halves[0], halves[1], _as_floats(weights))

    @property
    def is_on_policy(self) -> bool:
        return self.algorithm not in ("SAC", "TD3", "DDPG", "DQN")

    @property
    def policy_kwargs(self) -> Values:
        """The policy's arguments. A class among them is text, as in `<class 'torch.nn.ReLU'>`."""
        return {k: x for k, x in self.data["policy_kwargs"].items() if not k.startswith(":")}


def unpickled(attribute: Any) -> Any:
    """An entry of `SavedModel.data`, as `read_pickle` gives it if it is pickled."""
    if not (isinstance(attribute, dict) and ":serialized:" in attribute):
        return attribute
    return read_pickle(io.BytesIO(base64.b64decode(attribute[":serialized:"])))


def _algorithm(path: Path, data: Values) -> str:
    module = data["policy_class"]["__module__"]
    if module not in _ALGORITHMS:
        raise UsageError(
            f"{path} has a policy from {module!r:.80}. Canter imports the built-in policies of "
            f"PPO, A2C, SAC, TD3, DDPG, DQN and MaskablePPO. {BY_CLONING}"
        )
    algorithm = _ALGORITHMS[module]
    if algorithm == "PPO" and "clip_range" not in data:
        return "TRPO" if "cg_max_steps" in data else "A2C"
    if algorithm == "TD3" and (data["policy_delay"], data["target_noise_clip"]) == (1, 0):
        return "DDPG"
    return algorithm


def _check_extractor(path: Path, policy_kwargs: Values) -> None:
    built_in = [f"<class 'stable_baselines3.common.torch_layers.{x}'>" for x in _EXTRACTORS]
    if (extractor := policy_kwargs.get("features_extractor_class")) not in (None, *built_in):
        raise UsageError(
            f"{path} has a custom features extractor, {extractor!s:.100}, which is PyTorch code "
            f"that Canter cannot run. {BY_CLONING} docs/extending.md shows how to write an encoder."
        )


def _as_floats(weights: Tensors) -> Tensors:
    with np.errstate(all="ignore"):
        floats = {name: weight.astype(np.float32) for name, weight in weights.items()}
    for name, weight in floats.items():
        if not np.isfinite(weight).all():
            raise ValueError(f"its weight {name!r:.60} holds NaN or infinity")
    return floats
