"""Turning the layers that a user wrote into complete `Settings`. Every default rule is here.

A setting takes its value from the first of these that has one:

1. The layers: files, flags and arguments.
2. What the environment's instances allow (`_for_instances`), and then what the run inherits.
3. The kind of environment: `_for_goals`, `_for_id` and `_declared_by_env`.
4. The `preset`, which also chooses the learner for a goal environment.
5. The rules of `_FITTING_RULES`, which read other settings. A later rule overrides an earlier one.
6. The learner's own `defaults`, and then the schema's.
"""

import math
from typing import NamedTuple

from canter.config import humanoid
from canter.config.env_traits import EnvTraits
from canter.config.layers import SettingLayers
from canter.config.offline import offline_evaluation, offline_steps
from canter.config.presets import preset_defaults
from canter.config.settings import Settings, problem_of
from canter.config.validation import GOAL_LEARNER, asks_for_hindsight, validate
from canter.core.errors import SettingError, UsageError
from canter.core.settings import Values, merge
from canter.envs.building.registries import atari_spec
from canter.learners.kinds import LEARNERS, is_offline, keeps_replay
from canter.tasks import names_humanoid

DISCRETE_GOAL_LEARNER = "dqn"
ATARI_LEARNER = "pqn"
_ATARI_STEPS = 1_500_000
"""The usual million ends while even easy games still improve."""
MEMORY_BUDGET = 2 * 10**9
"""The most bytes that a replay or a many-agent rollout takes, if Canter chooses its size."""
ROWS_PER_ROLLOUT_STEP = 4
"""Tape rows of memory that one collected step needs: a row before the step, a row after it, and the
tape's copy of each."""
_STEPS_PER_AGENT = 32
"""About twice as far as GAE looks ahead with the default `gamma` and `gae_lambda`."""
_FOLLOWERS = [
    ("learner.learning_rate", "critic_learning_rate"),
    ("learner.schedule", "final_rate_share"),
    ("learner.entropy", "final_entropy"),
    ("learner.gae_lambda", "final_gae_lambda"),
    ("learner.hold", "hold_share"),
    ("network.hidden", "image_features"),
    ("network.hidden", "critic"),
]
"""If the user gives one of these settings, the learner's default for the other key of the same
section would partly override that choice, and so is not applied."""


class _Sources(NamedTuple):
    """The arguments of `resolve`, as the rules receive them."""

    layers: SettingLayers
    env: EnvTraits
    inherited: Values


def resolve(
    layers: SettingLayers, env: EnvTraits | None = None, inherited: Values | None = None
) -> Settings:
    """Return the validated settings, with a default for everything that the layers leave out.

    No argument is changed, and no environment is touched.

    Args:
        layers: What the user wrote.
        env: What is known about the environment. With None, no default depends on it.
        inherited: Nested values that take the place of Canter's defaults.

    Raises:
        UsageError: A setting is wrong. The message says where that setting was written.
    """
    sources = _Sources(layers, env or EnvTraits(), inherited or {})
    with layers.locating():
        preset = preset_defaults(layers)
        for_env = merge(_for_goals(sources), _for_id(layers, sources.inherited), preset)
    preferred = merge(
        for_env, _declared_by_env(sources), sources.inherited, _for_instances(sources)
    )
    settings, fitted = validate(layers, preferred), merge()
    for rule in _FITTING_RULES:
        with layers.locating():
            defaults = rule(sources, settings)
        if defaults:
            fitted = merge(fitted, defaults)
            settings = validate(layers, merge(fitted, preferred))
    return settings


def provisional_settings(layers: SettingLayers, inherited: Values | None = None) -> Settings:
    """Return settings from which to read `env`, `device` and `seed` before the environment exists.

    The environment may turn out to have goals, and then the default learner is another one. So
    the settings are refused only if they suit none of the default learners.
    """
    errors = []
    with layers.locating():
        preset = merge(_for_id(layers, inherited or {}), preset_defaults(layers))
    for kind in (None, GOAL_LEARNER, DISCRETE_GOAL_LEARNER):
        guess = {"learner": {"kind": kind}} if kind else {}
        try:
            return validate(layers, merge(guess, preset, inherited or {}))
        except UsageError as error:
            errors.append(error)
    raise errors[0]


def may_use_hindsight(layers: SettingLayers, inherited: Values) -> bool:
    """Whether the run would use hindsight if its environment turned out to have goals.

    That is so if no learner is named, or if the named one keeps a replay and hindsight is not
    turned off. Otherwise the environment need not be inspected for goals.
    """
    kind = _named_learner(layers, inherited)
    return not kind or (keeps_replay(kind) and layers.get("hindsight.strategy") != "none")


def _named_learner(layers: SettingLayers, inherited: Values) -> str | None:
    """Return the kind of learner that the user or a warm start chose, or None if neither did.

    An unknown kind also returns None, and validation reports it later.
    """
    kind = layers.get("learner.kind") or inherited.get("learner", {}).get("kind")
    return kind if isinstance(kind, str) and kind in LEARNERS else None


def _for_goals(sources: _Sources) -> Values:
    """Return the defaults for a goal environment: hindsight, and a suitable replay learner."""
    layers, env, inherited = sources
    if not (env.goal_behaviour and may_use_hindsight(layers, inherited)):
        return {}
    codec = env.goal_behaviour.codec
    if codec.unbounded and not (_named_learner(layers, inherited) or asks_for_hindsight(layers)):
        return {}  # No replay learner can take such actions.
    kind = GOAL_LEARNER if codec.continuous else DISCRETE_GOAL_LEARNER
    return {"learner": {"kind": kind}, "hindsight": {}}


def _for_id(layers: SettingLayers, inherited: Values) -> Values:
    """Return the defaults that follow from `env.id` alone."""
    kind = _named_learner(layers, inherited)
    return _for_atari(layers, inherited) or humanoid.run_defaults(layers, kind)


def _for_atari(layers: SettingLayers, inherited: Values) -> Values:
    """Return the defaults for an Atari game, unless the user has another way to preprocess it."""
    backend = layers.get("env.backend") or inherited.get("env", {}).get("backend")
    has_own_way = layers.get("env.wrappers") or layers.get("env.kwargs.obs_type") == "ram"
    is_wanted = str(backend).lower() == "ale" if backend else not has_own_way
    if not (is_wanted and isinstance(name := layers.get("env.id"), str) and atari_spec(name)):
        return {}
    return {
        "steps": _ATARI_STEPS,
        "env": {"backend": "ale", "atari": {}, "frame_stack": 4},
        "learner": {"kind": ATARI_LEARNER},
        "network": {"previous_action": True},  # With sticky actions, it affects the next step.
    }


def _for_instances(sources: _Sources) -> Values:
    """Return the defaults for `env.count` and for whether the run evaluates.

    Unity and a user's own object default to one environment and no evaluation. A Unity player is
    slow to start. A user's object may be a robot or hold a connection, so it is copied only on
    request. Self-play defaults to no evaluation too.
    """
    layers, env, inherited = sources
    kind = _named_learner(layers, inherited)
    is_single = env.is_object or env.is_unity
    if env.is_multiagent:
        # In self-play, the return does not measure progress.
        evaluates = not is_single and layers.get("self_play") is None
    else:
        evaluates = not is_single or bool(layers.get("evaluation"))
    evaluates |= bool(layers.get("evaluation.env"))
    count = env.count or (1 if is_single and not (kind and is_offline(kind)) else None)
    return merge(
        {"env": {"count": count}} if count else {},
        {} if evaluates else {"evaluation": {"every": 0}},
    )


def _declared_by_env(sources: _Sources) -> Values:
    """Return the defaults that the environment or the dataset declares.

    These are `network.inputs` and, for a dataset, the `env` settings that it was recorded with.
    """
    env = sources.env
    return merge(
        {} if env.inputs is None else {"network": {"inputs": env.inputs}},
        {"env": env.behaviour.env_settings} if env.behaviour and env.is_dataset else {},
    )


def _fit_instance_limit(sources: _Sources, settings: Settings) -> Values:
    """Return defaults that keep training, evaluation and video within `max_instances`."""
    most = sources.env.max_instances
    if most == 1:
        return {"env": {"count": 1}, "evaluation": {"every": 0}}
    if most is None or sources.env.count:
        return {}
    return {"env": {"count": max(min((most - 1) // 2, settings.env.count), 1)}}


def _fit_learner(sources: _Sources, settings: Settings) -> Values:
    """Return the learner's defaults for the run's spaces, network and number of environments."""
    layers, env, inherited = sources
    if not env.behaviour:
        return {}
    learner = LEARNERS[settings.learner.kind]
    problem = problem_of(settings, env.behaviour, env.max_steps)
    defaults = learner.defaults_for(problem)
    if settings.learner.kind == "ppo" and names_humanoid(settings.env.id):
        defaults = merge(defaults, humanoid.ppo_defaults(problem))
    for key, follower in _FOLLOWERS:
        if layers.get(key) is not None:
            defaults.get(key.partition(".")[0], {}).pop(follower, None)
    if not isinstance(settings.learner.schedule, str):  # Points stand for `learning_rate`.
        defaults.get("learner", {}).pop("critic_learning_rate", None)
    if settings.self_play:  # A rating has to measure the policy, and not its exploration.
        defaults.get("learner", {}).pop("hold", None)
    if env.inputs is not None or "inputs" in inherited.get("network", {}):
        # Declared or inherited inputs win: warm-started weights must read them as before.
        defaults.get("network", {}).pop("inputs", None)
    if learner.reads_groups and env.group_size > 1:
        return merge(defaults, {"learner": {"group_size": env.group_size}})
    return defaults


def _fit_cloning(sources: _Sources, settings: Settings) -> Values:
    """Return the `cloning` defaults for a replay learner, which depend on hindsight."""
    if not (sources.env.behaviour and settings.cloning and settings.replay):
        return {}
    # Until its first reward, a replay learner follows an untrained critic. Its own updates would
    # undo the cloning updates if it made more of its own.
    return {"cloning": {"updates": 2.0} | ({"q_filter": True} if settings.relabels else {})}


def _fit_sequences(sources: _Sources, settings: Settings) -> Values:
    """For a recurrent network, return sizes so that a rollout holds one window and a batch four.

    A window is `network.sequence` steps. If the user has set the rollout or the batch, the sequence
    shrinks to fit instead. Raises a `SettingError` if the user has also set a longer sequence.
    """
    if not (sources.env.behaviour and settings.network.has_memory):
        return {}
    layers, learner, sequence = sources.layers, settings.learner, settings.network.sequence
    reads_rollouts = not (settings.replay or is_offline(learner.kind))
    windows_in = {"batch": 4, "rollout": 1} if reads_rollouts else {"batch": 4}
    for name in (name for name in windows_in if layers.get(f"learner.{name}") is not None):
        if (limit := getattr(learner, name)) < sequence and layers.get("network.sequence"):
            problem = f"a window cannot be longer than learner.{name}, {limit}. Change either."
            raise SettingError("network.sequence", problem)
        sequence = min(sequence, limit)
    sizes = {name: max(getattr(learner, name), n * sequence) for name, n in windows_in.items()}
    return {"network": {"sequence": sequence}, "learner": sizes}


def _fit_agents(sources: _Sources, settings: Settings) -> Values:
    """Lengthen a scene's rollout until it holds an unbroken stretch of every agent's steps.

    All agents of a game share its `learner.rollout` decisions. With many agents, each would get so
    few that no advantage reached a delayed reward, and no memory window was filled. A replay
    learner needs no such rule, as its windows span rollouts.
    """
    env, rollout, games = sources.env, settings.learner.rollout, settings.env.count
    if not (env.agents and env.row_bytes) or settings.replay:
        return {}
    # No agent needs more steps than it would get alone in its game.
    stretch = max(min(_STEPS_PER_AGENT, rollout), settings.network.window[1])
    if (wanted := math.ceil(stretch * env.agents / games)) <= rollout:
        return {}
    most = MEMORY_BUDGET // (ROWS_PER_ROLLOUT_STEP * env.row_bytes(settings) * games)
    return {"learner": {"rollout": max(min(wanted, most), rollout)}}


def _fit_replay(sources: _Sources, settings: Settings) -> Values:
    """Return a smaller default for `replay.size`, if the replay would exceed `MEMORY_BUDGET`."""
    if not (sources.env.row_bytes and settings.replay):
        return {}
    most = MEMORY_BUDGET // sources.env.row_bytes(settings)
    return {"replay": {"size": most}} if most < settings.replay.size else {}


_FITTING_RULES = (
    _fit_instance_limit,
    lambda sources, settings: offline_steps(sources.env, settings),
    _fit_learner,
    lambda sources, settings: offline_evaluation(sources.env, settings),
    _fit_cloning,
    _fit_sequences,
    _fit_agents,
    _fit_replay,
)
"""Each rule sees the settings as the earlier rules left them, and returns further defaults."""
