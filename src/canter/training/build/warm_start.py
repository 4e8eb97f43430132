"""Starting from another run's weights."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from canter.agent.file import find_agent, read_agent
from canter.config.humanoid import env_of_agent
from canter.config.layers import SettingLayers
from canter.config.offline import going_online
from canter.config.validation import DEFAULT_LEARNER
from canter.core.errors import SettingError, UsageError, setting_hint
from canter.core.settings import Values, merge
from canter.core.tensors import Tensors, from_tensors, to_tensors
from canter.core.trees import updated
from canter.learners.kinds import LEARNERS, is_offline
from canter.learners.settings import ActorCriticSettings
from canter.networks.policy import Policy
from canter.networks.settings import NetworkSettings
from canter.runs.folder import RunFolder
from canter.training.pipeline import Pipeline
from canter.training.run_writer import COMPOSED, read_config

log = logging.getLogger(__name__)

_POLICY = "learner.policy."
_FREE = ("deviation", "squash", "log_std", "sequence", "burn_in")
"""The `network` settings that a warm start may change. They affect only the head, or no weights."""


@dataclass(frozen=True)
class WarmStart:
    """The weights and settings that a new run takes over from an earlier run or an agent file.

    The policy always carries over. From a run of the same learner the critics do too, unless the
    new run gives them other sizes.
    """

    path: Path
    policy: Policy
    learner: str
    """The kind of learner that trained the policy."""
    tensors: Tensors
    """The newest checkpoint's learned tensors, without optimisers. Empty for an agent file."""
    reward_scale: Values
    """The settings of `rewards.extrinsic` that set the scale of the stored critics' values."""
    critic: Values | None
    """The `network.critic` section that the checkpoint's critics were built with."""
    critic_head: Values
    """The `learner` settings that the outputs of the checkpoint's critics were built with."""
    hyperparameters: Values
    """The learning settings of an imported model, which its critics and policy were trained for.

    They are nested like all settings. A run of Canter's own passes none on.
    """

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a run folder or an agent file."""
        try:
            policy, provenance = read_agent(find_agent(path))
        except UsageError as error:
            raise SettingError("warm_start", str(error)) from None
        prefix = f"{policy.behaviour.name}."

        def is_learned(name: str) -> bool:
            name = name.removeprefix(prefix)
            # The critics were trained on the reward streams' current state, so both are kept.
            is_kept = name.startswith(("learner.", "rewards.")) and "running_return" not in name
            return is_kept and ".optimiser." not in name and not name.startswith("rewards.clock.")

        try:
            checkpoint = RunFolder(path).checkpoints.newest(is_learned) if path.is_dir() else None
        except UsageError as error:
            log.warning(f"Only the policy carries over: {error}")
            checkpoint = None
        stored = checkpoint.tensors if checkpoint else {}
        tensors = {name.removeprefix(prefix): tensor for name, tensor in stored.items()}
        learner = "softq" if provenance.learner == COMPOSED else provenance.learner
        fixed = checkpoint.body["fixed"] if checkpoint else {}
        keys = {name: f"rewards.extrinsic.{name}" for name in ("normalize", "unit", "normalizer")}
        reward_scale = {name: fixed[key] for name, key in keys.items() if key in fixed}
        head = {"atoms": fixed["learner.atoms"]} if "learner.atoms" in fixed else {}
        own = (
            _hyperparameters(RunFolder(path)) if path.is_dir() and provenance.imported_from else {}
        )
        critic = fixed.get("network.critic")
        return cls(path, policy, learner, tensors, reward_scale, critic, head, own)

    @property
    def online_learner(self) -> str:
        """The learner that goes on from an offline run, if the user names none."""
        codec = self.policy.behaviour.codec
        if not LEARNERS[self.learner].needs_rewards:
            return DEFAULT_LEARNER
        if not codec.continuous:
            return "dqn"
        return "sac" if self.policy.settings.squash else DEFAULT_LEARNER

    def defaults(self, kind: str, layers: SettingLayers) -> Values:
        """Return the settings that a new run with a learner of this `kind` inherits as defaults."""
        behaviour, network = self.policy.behaviour, self.policy.settings.model_dump()
        if kind in LEARNERS and kind != self.learner:
            # The new learner may need another kind of head, but the body has to stay.
            needed = LEARNERS[kind].defaults.get("network", {}).keys() & _FREE
            network = {name: value for name, value in network.items() if name not in needed}
        network.pop("sequence", None)  # It has to fit the new run's rollouts and batches.
        network["critic"] = self.critic if kind == self.learner else None
        learner = {
            "kind": kind,
            **(LEARNERS[kind].warm_defaults if kind in LEARNERS else {}),
            **(self.critic_head if kind == self.learner else {}),
        }
        rewards = {"extrinsic": self.reward_scale if kind == self.learner else {}}
        env = env_of_agent(layers, behaviour)
        inherited = {"learner": learner, "network": network, "env": env, "rewards": rewards}
        if kind in LEARNERS and LEARNERS[kind].follows_anchor and self._was_offline:
            inherited = merge(inherited, self._going_online(kind))
        return merge(inherited, self.hyperparameters if kind == self.learner else {})

    @property
    def _was_offline(self) -> bool:
        return self.learner in LEARNERS and is_offline(self.learner)

    def _going_online(self, kind: str) -> Values:
        """Return the further defaults of a replay learner that starts from an offline policy."""
        folder = RunFolder(self.path if self.path.is_dir() else self.path.parent)
        is_in_run = self.path in (folder.path, folder.agent, folder.best) and folder.config.exists()
        defaults = going_online(read_config(folder) if is_in_run else None)
        if not issubclass(LEARNERS[kind].Settings, ActorCriticSettings):
            return defaults
        # Layer norms keep new critics from overvaluing unseen actions (Ball et al. 2023).
        return defaults | {"network": {"critic": (self.critic or {}) | {"layer_norm": True}}}

    def apply(self, pipeline: Pipeline, kind: str) -> Pipeline:
        """Return the new run's `pipeline` with the inherited weights. `kind` is its learner's kind.

        Raises a `SettingError` if the spaces or the network differ from the earlier run's.
        """
        ours, theirs = pipeline.policy, self.policy
        if conflict := theirs.conflict_with(ours.behaviour):
            raise SettingError("warm_start", f"{self.path} does not fit here: {conflict}")
        if ours.actor.head.has_own_body != theirs.actor.head.has_own_body:
            problem = f"{kind} and {self.learner} have no dense layers in common to carry over."
            raise SettingError("warm_start", problem)
        needed, found = _shaping(theirs), _shaping(ours)
        for key, value in needed.items():
            if value != found[key]:
                problem = f"the weights of {self.path} are for {value}. Leave this setting out."
                raise SettingError(key, problem)
        if ours.actor.trunk.vectors != theirs.actor.trunk.vectors:
            order = ", ".join(theirs.behaviour.observation.leaves)
            problem = f"{self.path} reads the observation's entries in another order: {order}."
            raise SettingError("warm_start", f"{problem} Give the Dict space that order.")
        tensors = to_tensors(pipeline)
        takes_critics = kind == self.learner and self._has_critics_for(ours.settings)
        offered = (self.tensors if takes_critics else {}) | to_tensors(theirs, _POLICY)
        offered.pop(f"{_POLICY}actor.head.noise", None)  # Exploration starts afresh.
        taken = {
            name: tensor
            for name, tensor in offered.items()
            # With other reward streams, a critic's head has another width.
            if name in tensors and tensors[name].shape == tensor.shape
            if pipeline.learner.inherits(name.removeprefix("learner."))
        }
        pipeline.learner.check_inherited([name.removeprefix("learner.") for name in taken])
        if ours.behaviour.codec.continuous and ours.settings.squash != theirs.settings.squash:
            self._report_other_actions(ours.settings.squash)
        what = "weights" if any(not name.startswith(_POLICY) for name in taken) else "policy"
        log.info(f"Starting from the {what} of {self.path}.")
        pipeline = from_tensors(pipeline, tensors | taken)
        anchor = pipeline.anchor and pipeline.policy
        return updated(pipeline, learner=pipeline.learner.with_targets_level(), anchor=anchor)

    def _has_critics_for(self, network: NetworkSettings) -> bool:
        """Whether the stored critics have the sizes that `network` asks for. Warns if not."""
        stored = NetworkSettings.model_validate(network.model_dump() | {"critic": self.critic})
        fits = stored.for_critic == network.for_critic
        if self.tensors and not fits:
            log.warning(f"Only the policy carries over: {self.path} has another network.critic.")
        return fits

    def _report_other_actions(self, squash: bool) -> None:
        """Warn that a changed `network.squash` makes the same weights produce other actions.

        If the earlier run was offline, raise a `SettingError` instead: a cloned policy is useful
        only for its actions, while other learners' weights also carry useful features.
        """
        problem = (
            f"{self.path} and this run differ in network.squash, so the same weights give other "
            f"actions. Train {self.path} again with {setting_hint('network.squash', squash)}."
        )
        if is_offline(self.learner):
            raise SettingError("warm_start", problem)
        log.warning(problem)


def is_imported(manifest: Values) -> bool:
    """Whether the checkpoint with this JSON body holds a model that another library trained."""
    return bool(manifest.get("agent", {}).get("provenance", {}).get("imported_from"))


def _hyperparameters(folder: RunFolder) -> Values:
    stored = read_config(folder)
    sections = {name: stored.get(name) for name in ("learner", "replay", "rewards")}
    return {k: x for k, x in sections.items() if x} | {"env": {"count": stored.get("env.count")}}


def _shaping(policy: Policy) -> Values:
    """The settings that the policy's weights depend on, by dotted key."""
    network = policy.settings.model_dump(exclude={*_FREE, "critic"})
    settings = {f"network.{name}": value for name, value in network.items()}
    return settings | {"env.frame_stack": policy.behaviour.frame_stack}
