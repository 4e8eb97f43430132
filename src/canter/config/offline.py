"""The defaults of runs that learn from data, and of runs that go online after them."""

from contextlib import suppress

from canter.config.env_traits import EnvTraits
from canter.config.evaluation import ESTIMATE
from canter.config.layers import SettingLayers
from canter.config.settings import Settings
from canter.core.errors import UsageError, for_caller, setting_hint
from canter.core.settings import Values
from canter.demos.finding import has_rewards
from canter.experience.demonstrations import DemoSettings
from canter.learners.kinds import LEARNERS, is_offline, keeps_replay
from canter.learners.settings import OfflineLearnerSettings

_PASSES, _STEPS = 100, (5_000_000, 30_000_000)
"""IQL draws a step this often, within these totals. With more, it would memorise a small log."""
_EVALUATIONS, _LEAST_GAP = 10, 500_000
"""An offline run evaluates this often, but only once in this many samples, which are cheap."""
_GOING_ONLINE: Values = {"anchor": 0.1}
_DEMO_SHARE, _WARMUP = 0.5, 1000


def choose_learner_for_data(layers: SettingLayers) -> None:
    """If the command's target is data, name its learner: `iql` with rewards, and otherwise `bc`.

    Call this once all of the user's layers are added, since a table's rewards are a setting. If the
    user has named a learner that cannot use the data as given, raises a `UsageError`.
    """
    kind, data = layers.get("learner.kind"), layers.get("cloning.demos")
    has_env = layers.get("env.id") is not None
    if not (data and (layers.has_data_target or (layers.file and not has_env))):
        return
    if kind is None:
        layers.add({"learner.kind": "iql" if _has_rewards(layers) else "bc"}, "")
    is_online = isinstance(kind, str) and kind in LEARNERS and not is_offline(kind)
    if is_online and (not has_env or LEARNERS[kind].refuses_cloning):
        raise UsageError(_needs_environment(kind))


def _has_rewards(layers: SettingLayers) -> bool:
    with suppress(UsageError):  # The run reports that, when it reads the data itself.
        return has_rewards(str(layers.get("cloning.demos")), layers.get("data.reward"))
    return True


def _needs_environment(kind: str) -> str:
    offline = for_caller(command="leave out --algo", python="leave out algo=")
    online = for_caller(
        command=f"`canter train ENV --algo {kind} --from RUN`",
        python=f"canter.train(env, {kind!r}, warm_start=run)",
    )
    beside = "replay.demos" if keeps_replay(kind) else "rewards.gail.demos"
    return (
        f"{kind} learns by acting, so its target is an environment, and this is data. To learn "
        f"from the data alone, {offline}: that trains iql, or bc if there are no rewards. Then go "
        f"on with {online}. Or give the environment as the target at once, and the data with "
        f"{setting_hint(beside, 'PATH')}."
    )


def offline_steps(env: EnvTraits, settings: Settings) -> Values:
    """Return the default length of a run that learns from the rewards in its data."""
    if not LEARNERS[settings.learner.kind].needs_rewards:
        return {}
    return {"steps": min(max(_PASSES * env.data_steps, _STEPS[0]), _STEPS[1])}


def offline_evaluation(env: EnvTraits, settings: Settings) -> Values:
    """Return how an offline run is evaluated: in its environment, or else from held-out data."""
    learner, every = settings.learner, max(settings.total_steps // _EVALUATIONS, _LEAST_GAP)
    if not isinstance(learner, OfflineLearnerSettings):
        return {}
    if not env.is_dataset:
        # The environment judges the policy, so no data need be spared for that.
        own = {"learner": {"held_out": 0.0}, "evaluation": {"every": every}}
        return own if env.behaviour and LEARNERS[learner.kind].needs_rewards else {}
    if env.can_estimate and learner.held_out:
        return {"evaluation": {"every": every, "metric": ESTIMATE}}
    return {"evaluation": {"every": 0}}


def going_online(offline: SettingLayers | None) -> Values:
    """Return the defaults of a replay learner that starts from an offline run's policy.

    `offline` holds that run's settings, or is None for a lone agent file. The run's data is kept
    only if it has rewards, since the critics would take zeros for the task's own.
    """
    if not (offline and _has_rewards(offline)):
        return {"replay": _GOING_ONLINE}
    source = {name: offline.get(f"cloning.{name}") for name in DemoSettings.model_fields}
    kept = {name: value for name, value in source.items() if value is not None}
    columns = {"data": data} if (data := offline.get("data")) else {}
    replay = _GOING_ONLINE | kept | {"demo_share": _DEMO_SHARE}
    return {"replay": replay, "learner": {"warmup": _WARMUP}} | columns
