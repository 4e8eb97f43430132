"""Translates one behaviour's section of a trainer file into Canter's settings.

docs/unity.md lists where the two trainers differ.
"""

import math
from collections.abc import Callable, Iterator

from canter.core.settings import Values
from canter.mlagents import schema
from canter.mlagents.schema import NetworkSection, POCASection, SACSection, TrainerSection

Entries = Iterator[tuple[str, Values]]
"""Pairs of a trainer file's dotted key and the Canter settings that it translates to."""

_VISION = {"nature_cnn": "nature", "fully_connected": "flat"}
_LEAST_EPSILON, _LEAST_BETA = 0.1, 1e-5
_ACTION_RANGE = 3
"""ML-Agents' PPO clips its actions to this magnitude, and then divides them by it."""
_SAC_BLOCK = 128
"""The steps that SAC collects between two blocks of updates."""
_PLAIN_SAC = {
    "learner.critic_optimiser": "adam",
    "learner.atoms": None,
    "learner.target_entropy": None,
    "replay.shift": 0,
}
"""Where Canter's own SAC differs from ML-Agents', and a trainer file has no key to say so."""
_NOVELTY = 0.2
"""The typical reward per step of ML-Agents' curiosity and RND, before `strength` scales it."""
_ALL = 10**9


def translate(
    trainer: TrainerSection, inputs: Values | None, demo_steps: Callable[[str], int]
) -> Entries:
    """Yield the Canter settings for each key of `trainer`.

    `inputs` describes the game's sensors as `network.inputs` does, and is None if they are not yet
    known. `demo_steps` returns the number of steps in the demonstrations at a path.
    """
    keep, every = trainer.keep_checkpoints, trainer.checkpoint_interval
    if trainer.even_checkpoints and keep > 0:
        every = max(trainer.max_steps // keep, 1)
    yield "trainer_type", {"learner.kind": trainer.trainer_type, "learner.max_grad_norm": None}
    yield "trainer_type", {"learner.hold": 1, "network.layer_norm": False, "env.image_size": None}
    yield "max_steps", {"steps": trainer.max_steps, "evaluation.every": 0}
    yield "summary_freq", {"metrics.every": trainer.summary_freq}
    yield "checkpoint_interval", {"checkpoint.every": every}
    yield "keep_checkpoints", {"checkpoint.keep": keep if keep > 0 else _ALL}
    yield from _under("hyperparameters", _learning(trainer))
    yield from _under("network_settings", _network(trainer.network_settings, inputs))
    yield from _under("reward_signals", _rewards(trainer))
    yield from _under("behavioral_cloning", _cloning(trainer, demo_steps))
    if trainer.trainer_type != "sac":
        yield "time_horizon", {"learner.horizon": trainer.time_horizon}
    if own := trainer.self_play:
        yield "self_play", {"self_play": _self_play(own)}


def idle_keys(trainer: TrainerSection) -> list[str]:
    """The dotted keys of `trainer` that differ from their defaults but have no effect in Canter."""
    keys, plain = ["threaded"] * trainer.threaded, NetworkSection()
    for name, signal in trainer.reward_signals:
        used = () if name == "extrinsic" else ("normalize", "hidden_units", "num_layers")
        keys += [
            f"reward_signals.{name}.network_settings.{key}"
            for key, value in (signal and signal.network_settings) or plain
            if key not in used and value != getattr(plain, key)
        ]
        if getattr(signal, "encoding_size", None) and signal.network_settings:
            keys.append(f"reward_signals.{name}.encoding_size")
    return keys


def _under(prefix: str, entries: Entries) -> Entries:
    return ((f"{prefix}.{key}", settings) for key, settings in entries)


def _hyperparameters(trainer: TrainerSection) -> SACSection | POCASection:
    """Return `hyperparameters` with its type narrowed. `PPOSection` subclasses `POCASection`."""
    assert isinstance(trainer.hyperparameters, SACSection | POCASection)
    return trainer.hyperparameters


def _learning(trainer: TrainerSection) -> Entries:
    own, memory = _hyperparameters(trainer), trainer.network_settings.memory
    yield "batch_size", {"learner.batch": own.batch_size}
    yield "learning_rate", {"learner.learning_rate": own.learning_rate}
    yield "learning_rate_schedule", {"learner.schedule": own.learning_rate_schedule}
    if isinstance(own, SACSection):
        yield "buffer_size", {"replay.size": own.buffer_size, "replay.n_step": 1}
        yield "buffer_init_steps", {"learner.warmup": max(own.buffer_init_steps, own.batch_size)}
        yield "tau", {"learner.tau": own.tau, "learner.policy_delay": 1}
        yield (
            "init_entcoef",
            {"learner.initial_temperature": own.init_entcoef, "network.log_std": 0},
        )
        yield "tau", _PLAIN_SAC
        yield "steps_per_update", {"learner.updates_per_step": 1 / own.steps_per_update}
        yield "steps_per_update", {"learner.rollout": _SAC_BLOCK if not memory else 4 * _SAC_BLOCK}
        return
    scale = {"network.mean_scale": 1 / _ACTION_RANGE, "network.log_std": -math.log(_ACTION_RANGE)}
    # A rollout must hold one sequence, which ML-Agents' buffer need not.
    least = memory.sequence_length if memory else 1
    yield "buffer_size", {"learner.rollout": max(own.buffer_size, least)}
    yield "num_epoch", {"learner.epochs": own.num_epoch}
    yield "learning_rate", {"learner.adaptive_kl": None, "learner.wait_for_reward": False}
    yield "lambd", {"learner.gae_lambda": own.lambd}
    yield "beta", {"learner.entropy": own.beta}
    yield "epsilon", {"learner.clip": own.epsilon, "learner.separate_ratios": True, **scale}
    yield "shared_critic", {"network.shared_encoder": getattr(own, "shared_critic", False)}
    if (own.beta_schedule or own.learning_rate_schedule) == "linear":
        yield "beta_schedule", {"learner.final_entropy": _LEAST_BETA}
    if (own.epsilon_schedule or own.learning_rate_schedule) == "linear":
        yield "epsilon_schedule", {"learner.final_clip": _LEAST_EPSILON}


def _network(own: NetworkSection, inputs: Values | None) -> Entries:
    has_images = any(each["kind"] == "image" for each in (inputs or {}).values())
    # ML-Agents' image encoders end in a dense layer, and Canter's before it.
    hidden = [own.hidden_units] * (max(own.num_layers, 1) + has_images)
    yield "hidden_units", {"network.hidden": hidden, "network.activation": "swish"}
    yield "hidden_units", {"network.image_features": 0, "network.subtract_background": False}
    yield "normalize", {"network.normalize": own.normalize, "network.normalizer": "plain"}
    yield "normalize", {"network.attention": 128}
    if has_images or inputs is None:
        vision = _VISION.get(own.vis_encode_type, own.vis_encode_type)
        yield "vis_encode_type", {"network.vision": vision}
    for name, each in (inputs or {}).items():
        read = {"goal": each["goal"] and own.goal_conditioning_type == "hyper"}
        read |= {} if each["kind"] == "vector" else {"normalize": False}
        yield "goal_conditioning_type", {"network.inputs": {name: each | read}}
    yield "memory.memory_size", {"network.memory": own.memory.memory_size // 2 if own.memory else 0}
    if own.memory:
        window = {"network.sequence": own.memory.sequence_length, "network.burn_in": 0}
        yield "memory.sequence_length", window


def _rewards(trainer: TrainerSection) -> Entries:
    extrinsic = trainer.reward_signals.extrinsic or schema.SignalSection(strength=0)
    stream: Values = {
        "weight": extrinsic.strength,
        "gamma": extrinsic.gamma,
        "normalize": False,
        "past_time_limits": True,
    }
    yield "extrinsic", {"rewards.extrinsic": stream}
    for name, signal in trainer.reward_signals:
        if not isinstance(signal, schema.CuriositySection):
            continue
        network = signal.network_settings or NetworkSection(
            hidden_units=signal.encoding_size or 128
        )
        stream = {
            "weight": signal.strength * _NOVELTY,
            "gamma": signal.gamma,
            "unit": "step",
            "hidden": [network.hidden_units] * max(network.num_layers, 1),
            "activation": "swish",
            "normalize": network.normalize,
            "learning_rate": signal.learning_rate,
            "batch": trainer.hyperparameters.batch_size,
            "updates_per_step": _reward_updates(_hyperparameters(trainer)),
        }
        if isinstance(signal, schema.GAILSection):
            stream |= {"weight": signal.strength, "unit": "raw", "endings": False}
            stream |= {"actions": signal.use_actions, "bottleneck": 128 * signal.use_vail}
        yield name, {f"rewards.{name}": stream}
        if isinstance(signal, schema.GAILSection):
            yield "gail.demo_path", {"rewards.gail.demos": signal.demo_path}


def _reward_updates(own: SACSection | POCASection) -> float:
    """A learned reward's updates per environment step. With PPO, one for each minibatch."""
    if isinstance(own, SACSection):
        return 1 / (own.reward_signal_steps_per_update or own.steps_per_update)
    return own.num_epoch / own.batch_size


def _cloning(trainer: TrainerSection, demo_steps: Callable[[str], int]) -> Entries:
    if (cloning := trainer.behavioral_cloning) is None:
        return
    own = _hyperparameters(trainer)
    batch = cloning.batch_size or own.batch_size
    samples = min(cloning.samples_per_update or _ALL, demo_steps(cloning.demo_path))
    # ML-Agents clones after each of PPO's updates, and after each of SAC's gradient steps.
    steps_in_update = (
        1 if isinstance(own, SACSection) else own.num_epoch * own.buffer_size / own.batch_size
    )
    updates = (cloning.num_epoch or 3) * max(samples // batch, 1) / steps_in_update
    yield "demo_path", {"cloning.demos": cloning.demo_path}
    yield "strength", {"cloning.weight": cloning.strength}
    yield "steps", {"cloning.until": cloning.steps / trainer.max_steps or None}
    yield "batch_size", {"cloning.batch": batch, "cloning.updates": updates}


def _self_play(own: schema.SelfPlaySection) -> Values:
    return {
        "window": own.window,
        "snapshot_every": own.save_steps,
        "swap_every": own.swap_steps,
        "team_every": own.team_change or 5 * own.save_steps,
        "latest_share": own.play_against_latest_model_ratio,
        "initial_rating": own.initial_elo,
    }
