"""Translating an entry of RL Zoo's hyperparameters into a settings file."""

import ast
import json
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np

from canter.config.file import layers_text
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.core.behaviour import Behaviour
from canter.core.errors import CanterError, UsageError, canonical, nearest
from canter.core.settings import Values, merge, parse_count
from canter.envs.building.registries import atari_spec
from canter.runs.files import replacing
from canter.runs.yaml_files import parse_yaml, read_yaml_text
from canter.sb3.environment import describe_env
from canter.sb3.hyperparameters import PLAIN_NETWORK, Translation, normalising
from canter.sb3.networks import ACTIVATIONS
from canter.sb3.pickles import blamed_on_file

log = logging.getLogger(__name__)

ALGORITHMS = ("PPO", "A2C", "SAC", "TD3", "DDPG", "DQN")
_WIDTHS = {"SAC": [256, 256], "TD3": [400, 300], "DDPG": [400, 300]}
_NEED_TORCH = ("stable_baselines3.", "sb3_contrib.", "rl_zoo3.", "utils.")
"""The packages of wrappers that a Canter user has no reason to have. `utils` is the early Zoo."""


def translate_zoo(
    path: Path, env: str | None, algorithm: str | None, out: Path, *, force: bool = False
) -> None:
    """Write the settings file `out` from a Zoo file, and log what it could not carry.

    `path` is a file of entries, such as `ppo.yml`, or the `config.yml` of a trained model. `env`
    and `algorithm` may be None if the file's name, or an `args.yml` beside it, gives them.
    """
    if out.suffix.lower() not in (".yaml", ".yml"):
        raise UsageError(f"hyperparameters become a settings file. End {out} with .yaml.")
    if out.exists() and (not force or out.samefile(path)):
        raise UsageError(
            f"{out} exists. Choose another name, or replace a translation with --force."
        )
    with blamed_on_file(path, "a file of RL Zoo's hyperparameters"):
        content = _read(path)
        beside = path.with_name("args.yml")
        arguments = _read(beside) if "policy" in content and beside.is_file() else {}
        # Only the user may name an environment by a module, which is imported.
        if not env and ":" in (env := arguments.get("env", ":")):
            raise UsageError(f"{path} does not say which environment is meant. Give --env ID.")
        algorithm = _algorithm(path, algorithm or arguments.get("algo"))
        entry = _entry(path, content, env)
        if arguments.get("env_kwargs"):
            entry["env_kwargs"] = arguments["env_kwargs"]
        values, notes = _translated(algorithm, entry, env)
    layers = SettingLayers()
    layers.add(values, f"the translation of {path}")
    resolve(layers)
    header = [f"Translated from RL Zoo's {algorithm} hyperparameters for {env}.", *notes]
    comments = "".join(f"# {' '.join(line.split())}\n" for line in header)
    with replacing(out) as scratch:
        scratch.write_text(comments + layers_text(layers.values, out.parent), encoding="utf-8")
    for note in notes:
        log.warning(note)


def _read(path: Path) -> Values:
    # Zoo dumps an OrderedDict with Python's tags. Without them it is a list of one list of pairs.
    text = re.sub(r"!!python/\S+", "", read_yaml_text(path))
    content = parse_yaml(text, str(path))
    if not content:
        raise ValueError("it is empty")
    return dict(content[0] if isinstance(content, list) else content)


def _algorithm(path: Path, named: str | None) -> str:
    name = canonical(named or path.stem, ALGORITHMS)
    if name not in ALGORITHMS:
        problem = f"{named} cannot be translated" if named else f"{path}'s name gives no algorithm"
        raise UsageError(f"{problem}. Give --algo as one of {', '.join(ALGORITHMS).lower()}.")
    return name


def _entry(path: Path, content: Values, env: str) -> Values:
    """The hyperparameters for `env`: its own, another version's, or those for any Atari game."""
    if "policy" in content or "n_timesteps" in content:
        return content
    versions = [name for name in content if str(name).split("-v")[0] == env.split("-v")[0]]
    for name in (env, *sorted(versions, reverse=True), "atari" if atari_spec(env) else None):
        if name in content:
            if name != env:
                log.info(f"Taking the entry {name} for {env}.")
            return dict(content[name])
    if (match := nearest(env, map(str, content))) and not _is_known(env):
        raise UsageError(f"{path} has no entry for {env}. Did you mean '{match}'?")
    if "default" not in content:
        raise UsageError(f"{path} has no entry for {env}, and no `default` entry. Add either.")
    log.warning(f"{path} has no entry for {env}, so its `default` entry is taken.")
    return dict(content["default"])


def _is_known(env: str) -> bool:
    return _behaviour({"id": env}, []) is not None


def _translated(algorithm: str, entry: Values, env: str) -> tuple[Values, list[str]]:
    """The settings for an entry, and a sentence for each thing that they do not carry."""
    translation = Translation(algorithm, entry)
    left, notes = translation.left, translation.notes
    section = _env(left, env, notes)
    behaviour, steps = _behaviour(section, notes), left.pop("n_timesteps", None)
    values = merge(
        {"env": section, "steps": steps and parse_count(steps), "seed": left.pop("seed", 0)},
        translation.settings,
        _normalize(left, notes),
        _policy(algorithm, left, behaviour, notes, has_sde=bool(entry.get("use_sde"))),
        _hindsight(left, notes),
    )
    if entry.get("use_sde"):  # Canter's held noise is the nearest thing to it.
        values["learner"].pop("hold", None)
    return values, notes + _not_carried("", left)


def _not_carried(prefix: str, arguments: Values) -> list[str]:
    return [f"Not carried: {prefix}{name} = {value!s:.200}" for name, value in arguments.items()]


def _env(left: Values, env: str, notes: list[str]) -> Values:
    section: Values = {"id": env, "frame_stack": left.pop("frame_stack", 1), "image_size": None}
    if kwargs := left.pop("env_kwargs", None):
        section["kwargs"] = kwargs
    listed = left.pop("env_wrapper", None) or []
    for wrapper in listed if isinstance(listed, list) else [listed]:
        ((name, kwargs),) = wrapper.items() if isinstance(wrapper, dict) else [(wrapper, {})]
        module, _, kind = name.rpartition(".")
        if kind == "AtariWrapper" and atari_spec(env):
            notes.append(
                "Canter's preprocessing replaces AtariWrapper. A lost life ends no episode."
            )
            notes += _not_carried("AtariWrapper's ", kwargs or {})
        elif name.startswith(_NEED_TORCH):
            notes.append(f"Not carried: the wrapper {name}, whose package needs PyTorch.")
        else:
            reference = kind if module.startswith(("gym.", "gymnasium.")) else f"{module}:{kind}"
            section.setdefault("wrappers", []).append({"id": reference, "kwargs": kwargs or {}})
    return section


def _behaviour(section: Values, notes: list[str]) -> Behaviour | None:
    """The environment's spaces, or None if it cannot be built here."""
    layers = SettingLayers()
    # A wrapper's module is code that the file names, which only training may import.
    layers.add({"env": {key: x for key, x in section.items() if key != "wrappers"}}, "")
    try:
        return describe_env(layers, None).behaviour
    except CanterError as error:
        notes.append(f"The environment could not be checked: {str(error).splitlines()[0]}")
        return None


def _normalize(left: Values, notes: list[str]) -> Values:
    value = _evaluated(left.pop("normalize", False))
    if not isinstance(value, bool | dict | None):
        raise ValueError("`normalize` should be true, false or a dict")
    options = dict(value) if isinstance(value, dict) else {}
    is_on = isinstance(value, dict) or bool(value)
    observations, rewards = (options.pop(name, is_on) for name in ("norm_obs", "norm_reward"))
    settings = normalising(
        observations=observations, rewards=rewards, clip=options.pop("clip_obs", 10.0)
    )
    options.pop("gamma", None)  # Zoo always sets it to the algorithm's.
    notes += _not_carried("normalize's ", options)
    return settings


def _policy(
    algorithm: str, left: Values, behaviour: Behaviour | None, notes: list[str], *, has_sde: bool
) -> Values:
    policy = left.pop("policy", "MlpPolicy")
    options = dict(_evaluated(left.pop("policy_kwargs", None)) or {})
    if policy not in ("MlpPolicy", "CnnPolicy", "MultiInputPolicy"):
        left["policy"] = policy
    is_on_policy = algorithm in ("PPO", "A2C")
    has_cnn = policy == "CnnPolicy"
    usual = _WIDTHS.get(algorithm, [] if has_cnn else [64, 64])
    network = PLAIN_NETWORK | _widths(
        options.pop("net_arch", [256, 256] if has_cnn and usual else usual)
    )
    name = str(options.get("activation_fn", "Tanh" if is_on_policy else "ReLU")).rpartition(".")[2]
    if name in ACTIVATIONS:
        network["activation"] = ACTIVATIONS[name]
        options.pop("activation_fn", None)
    leaves = behaviour.observation.leaves.values() if behaviour else ()
    has_images = any(len(leaf.shape) == 3 and leaf.dtype == "uint8" for leaf in leaves)
    if has_cnn or (has_images and policy == "MultiInputPolicy"):
        sizes = options.pop("features_extractor_kwargs", {})
        features = sizes.pop(
            "features_dim" if has_cnn else "cnn_output_dim", 512 if has_cnn else 256
        )
        notes += _not_carried("features_extractor_kwargs' ", sizes)
        is_shared = options.pop("share_features_extractor", algorithm not in _WIDTHS)
        network |= {
            "vision": "nature_relu",
            "image_features": features,
            "shared_encoder": is_shared,
        }
    elif has_images:
        network["vision"] = "flat"
    if behaviour and behaviour.frame_stack > 1:
        network["frame_padding"] = "zeros"
    if is_on_policy and not has_sde:
        network |= _log_std(options, behaviour)
    if is_on_policy and options.pop("squash_output", False):
        network["squash"] = True
    if options.get("ortho_init"):
        del options["ortho_init"]
    is_counted = algorithm in ("TD3", "DDPG") and "n_critics" in options
    learner = {"critics": options.pop("n_critics")} if is_counted else {}
    notes += _not_carried("policy_kwargs' ", options)
    return {"network": network, "learner": learner}


def _widths(architecture: Any) -> Values:
    """The settings for a `net_arch`. In SB3 1.x, a list may end in a dict, after shared layers."""
    shared = [architecture] if isinstance(architecture, dict) else list(architecture)
    apart = shared.pop() if shared and isinstance(shared[-1], dict) else {}
    actor = [*shared, *apart.get("pi", ())]
    critic = [*shared, *apart.get("vf", ()), *apart.get("qf", ())]
    return {"hidden": actor} | ({} if critic == actor else {"critic": {"hidden": critic}})


def _log_std(options: Values, behaviour: Behaviour | None) -> Values:
    """SB3's Gaussian is in the environment's units, and Canter's in half the action's range."""
    if behaviour is None:
        return {"log_std": options.pop("log_std_init", 0.0)}
    if not behaviour.codec.continuous:
        options.pop("log_std_init", None)
        return {}
    scale = max(float(part.scale.max()) for part in behaviour.codec.parts.values())
    log_std = options.pop("log_std_init", 0.0) - float(np.log(scale))
    return {"log_std": round(log_std, 4), "mean_scale": round(1 / scale, 6)}


def _hindsight(left: Values, notes: list[str]) -> Values:
    if left.get("replay_buffer_class") != "HerReplayBuffer":
        return {}
    del left["replay_buffer_class"]
    options = dict(_evaluated(left.pop("replay_buffer_kwargs", None)) or {})
    goals = options.pop("n_sampled_goal", 4)
    strategy = options.pop("goal_selection_strategy", "future")
    notes += _not_carried("replay_buffer_kwargs' ", options)
    return {"hindsight": {"strategy": strategy, "share": goals / (goals + 1)}}


def _evaluated(value: Any) -> Any:
    """The value of an argument that Zoo would pass to `eval`. It is parsed, and nothing is run."""
    if not isinstance(value, str):
        return value
    try:
        return _literal(ast.parse(value.strip(), mode="eval").body)
    except (SyntaxError, MemoryError):
        raise ValueError(f"{json.dumps(value):.80} is not valid Python") from None


def _literal(node: ast.expr) -> Any:
    """Plain data for literals and `dict(...)`. Any other expression becomes its own source text."""
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[]):
            return {each.arg: _literal(each.value) for each in node.keywords}
        case ast.Dict():
            pairs = zip(node.keys, node.values, strict=True)
            return {key and _literal(key): _literal(value) for key, value in pairs}
        case ast.List() | ast.Tuple():
            return [_literal(item) for item in node.elts]
        case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
            return ast.literal_eval(node)
    return ast.unparse(node)
