"""The policy: everything between a raw observation and an action."""

import equinox as eqx
import jax

from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError
from canter.core.records import Situation
from canter.core.tensors import static, stored
from canter.maths.distributions import ActionDistribution
from canter.networks.heads import ActionHead
from canter.networks.layers import MLP, Initialiser
from canter.networks.preprocessing import Preprocessor
from canter.networks.settings import NetworkSettings


class Actor(eqx.Module):
    """The part of a policy that gradients train."""

    body: MLP = stored("body")
    head: ActionHead = stored("head")

    def __call__(self, inputs: jax.Array, mask: jax.Array) -> ActionDistribution:
        return self.head(self.body(inputs), mask)


class Policy(eqx.Module):
    preprocessor: Preprocessor = stored("normaliser")
    actor: Actor = stored("actor")
    behaviour: Behaviour = static()
    settings: NetworkSettings = static()

    def __init__(self, behaviour: Behaviour, settings: NetworkSettings, rng: Initialiser) -> None:
        if settings.squash and (unbounded := behaviour.codec.unbounded):
            raise SettingError(
                "network.squash",
                f"a squashed policy needs finite action bounds, and {', '.join(unbounded[:5])} "
                "has none. Bound the action space, or use ppo without squashing.",
            )
        self.behaviour = behaviour
        self.settings = settings
        self.preprocessor = Preprocessor(behaviour.observation, normalize=settings.normalize)
        body = MLP(self.preprocessor.size, settings, rng)
        self.actor = Actor(body, ActionHead(body.size, behaviour.codec, settings, rng))

    @property
    def memory_size(self) -> int:
        """The width of the state that is carried from one decision to the next."""
        return 0

    def __call__(self, situation: Situation) -> tuple[ActionDistribution, jax.Array]:
        """What to do, and the memory for the next decision."""
        inputs = self.preprocessor(situation.observation)
        return self.actor(inputs, situation.mask), situation.memory
