"""The native actor against the JAX policy that it mirrors."""

import dataclasses

import jax
import numpy as np
import pytest
from gymnasium import spaces
from helpers import restless_agent
from pytest import approx

from canter.collect import acting_policy
from canter.collect.acting_policy import ActingPolicy, HostPolicy
from canter.collect.held_noise import HeldNoise
from canter.core.seeds import draw_keys
from canter.core.trees import updated
from canter.networks.layers import Dense

pytestmark = pytest.mark.usefixtures("on_cpu")

LANES = 53
VECTOR = spaces.Box(-9, 9, (5,))
MIXED = spaces.Dict(
    goal=spaces.Box(-9, 9, (2, 2)),
    place=spaces.Box(-9, 9, (2, 2)),
    light=spaces.Box(0, 255, (3,), np.uint8),
    gear=spaces.MultiDiscrete([3, 2], start=[-1, 400]),
    secret=VECTOR,
)
MIXED_INPUTS = {
    "goal": {"relative_to": "place"},
    "place": {"normalize": False},
    "secret": {"critic_only": True},
}
PUSH, CHOICES = spaces.Box(-1, 1, (3,)), spaces.MultiDiscrete([4, 2, 19])
BOTH = spaces.Tuple([PUSH, CHOICES])
POLICIES = {
    "tanh": (VECTOR, CHOICES, {"hidden": (40, 17)}),
    "no hidden layer": (spaces.Discrete(7), PUSH, {"hidden": (), "mean_scale": 0.3}),
    "squashed": (VECTOR, PUSH, {"activation": "relu", "squash": True, "deviation": "state"}),
    "mixed": (MIXED, BOTH, {"activation": "swish", "layer_norm": True, "inputs": MIXED_INPUTS}),
    "gelu": (VECTOR, PUSH, {"activation": "gelu", "mean_clip": 0.3, "observation_clip": 2.5}),
    "leaky": (VECTOR, PUSH, {"activation": "leaky_relu"}),
    "greedy": (VECTOR, BOTH, {"head": "greedy", "activation": "elu", "normalizer": "plain"}),
}


def inputs_for(policy, rng):
    observation = {}
    for name, leaf in policy.behaviour.observation.leaves.items():
        low, high = leaf.bounds
        values = rng.uniform(low, high + 1, (LANES, leaf.size))
        values = 3 * values if leaf.is_real else np.floor(values)  # Some reals are clipped.
        observation[name] = values.astype(leaf.stored_dtype).reshape(LANES, *leaf.shape)
    branches = policy.behaviour.codec.branches
    mask = rng.random((LANES, sum(branches))) < 0.6
    mask[:, np.cumsum(branches, dtype=int) - 1] = True
    return observation, mask, np.zeros((LANES, 0), np.float32)


def exploring(policy, way, rng):
    """An `ActingPolicy`, and the key to call it with."""
    if way == "most likely":
        return ActingPolicy(policy, deterministic=True), None
    if way == "held":
        noise = HeldNoise(draw_keys(rng), np.float32(0.8), 30)
        return ActingPolicy(policy, np.float32(0.3), False, noise), draw_keys(rng, LANES) % 500
    return ActingPolicy(policy), draw_keys(rng, *[LANES] * (way == "a key for each lane"))


@pytest.mark.parametrize("way", ["most likely", "one key", "a key for each lane", "held"])
@pytest.mark.parametrize("name", POLICIES)
def test_it_takes_the_actions_of_the_jax_policy(name, way, monkeypatch):
    observation, action, network = POLICIES[name]
    policy, rng = restless_agent(observation, action, **network).policy, np.random.default_rng(0)
    acting, key = exploring(policy, way, rng)
    arguments = *inputs_for(policy, rng), key
    assert (ours := HostPolicy(acting)).native
    monkeypatch.setattr(acting_policy, "_prepared", acting_policy._prepared.__wrapped__)
    monkeypatch.setattr(acting_policy, "can_pack", lambda _: False)
    assert not (theirs := HostPolicy(acting)).native
    assert ours(*arguments) == approx(theirs(*arguments), abs=2e-4, rel=2e-5)


@pytest.mark.parametrize("way", ["one key", "held"])
def test_an_action_has_the_same_bits_in_any_share_of_the_lanes(way):
    rng = np.random.default_rng(0)
    policy = restless_agent(VECTOR, BOTH, hidden=(33, 20), layer_norm=True).policy
    acting, key = exploring(policy, way, rng)
    actor, (observation, mask, memory) = HostPolicy(acting).native, inputs_for(policy, rng)

    def act(start, stop):
        own = jax.tree.map(lambda x: x[start:stop], (observation, mask, memory))
        own_key = key[start:stop] if key.ndim == 2 else key
        return dataclasses.replace(actor, first_lane=start)(*own, own_key)

    shares = np.concatenate([act(0, 1), act(1, 8), act(8, LANES)])
    assert shares.tobytes() == act(0, LANES).tobytes()


@pytest.mark.parametrize(
    ("observation", "options"),
    [
        (VECTOR, {"memory": 4}),
        (VECTOR, {"frames": 2}),
        (VECTOR, {"previous_action": True}),
        (VECTOR, {"residual": True}),
        (VECTOR, {"head": "sampler"}),
        (MIXED, {"inputs": {"goal": {"goal": True}}}),
        (spaces.Box(0, 255, (20, 20, 1), np.uint8), {}),
        (spaces.Sequence(VECTOR, stack=True), {}),
    ],
)
def test_a_policy_that_it_does_not_mirror_is_left_to_jax(observation, options):
    policy = restless_agent(observation, PUSH, **options).policy
    assert HostPolicy(ActingPolicy(policy)).native is None


class Halved(Dense):
    def __call__(self, inputs):
        return super().__call__(inputs) / 2


@pytest.mark.parametrize(("kind", "outputs"), [(Halved, 3), (Dense, 1)])
def test_a_policy_in_which_a_plugin_has_replaced_a_layer_is_left_to_jax(kind, outputs):
    policy = restless_agent(VECTOR, PUSH).policy
    head = updated(policy.actor.head, mean=kind(8, outputs, np.random.default_rng(0)))
    changed = updated(policy, actor=updated(policy.actor, head=head))
    assert HostPolicy(ActingPolicy(policy)).native
    assert not HostPolicy(ActingPolicy(changed)).native
