"""Agents as `canter unity` trains them, and a comparison of one with a game that runs its model."""

import numpy as np
from gymnasium import spaces
from helpers import restless_agent

import canter

CAMERA, GRID, RAYS = (21, 25, 3), (5, 6, 4), (7,)
ENTITIES = (5, 3)


def unity_agent(package, sensors, continuous, branches, **network):
    """An agent whose `sensors` have these shapes, as if a game with `package` had trained it."""
    kinds = {1: "vector", 2: "entities", 3: "image"}
    leaves = [sensor_space(shape) for shape in sensors]
    inputs = {str(n): {"kind": kinds[len(shape)]} for n, shape in enumerate(sensors)}
    for name, own in inputs.items():
        own |= network.get("inputs", {}).get(name, {})
        own |= {"channels": "last"} if own["kind"] == "image" else {}
    halves = [spaces.Box(-1, 1, (continuous,))] if continuous else []
    halves += [spaces.MultiDiscrete(branches)] if branches else []
    agent = restless_agent(
        spaces.Tuple(leaves), spaces.Tuple(halves), **network | {"inputs": inputs}
    )
    provenance = agent.provenance.model_copy(update={"unity_package": package})
    return canter.Agent(agent.policy, provenance)


def sensor_space(shape):
    """An image of three channels comes as PNG, and any other as floats."""
    if len(shape) < 3:
        return spaces.Box(-np.inf, np.inf, shape)
    return spaces.Box(0, 255, shape, np.uint8) if shape[2] == 3 else spaces.Box(0, 1, shape)


def observed(sensors, batch, rng):
    """Random observations, as the trainer gets them and as the game's own sensors write them."""
    sent = []
    for shape in sensors:
        if len(shape) == 3:
            values = rng.random((batch, *shape))
            sent.append(np.uint8(values * 256) if shape[2] == 3 else np.float32(values))
            continue
        sent.append(rng.standard_normal((batch, *shape), np.float32))
        if len(shape) == 2:
            sent[-1] *= np.arange(shape[0])[:, None] < rng.integers(
                shape[0] + 1, size=(batch, 1, 1)
            )
    return sent, [x / 255 if x.dtype == np.uint8 else x for x in sent]


def differences(agent, game, sensors, batch=6, steps=4, **options):
    """The largest difference in a continuous action, and the share of choices that differ."""
    rng, codec, memory = np.random.default_rng(0), agent.behaviour.codec, None
    gaps, others = [0], []
    for _ in range(steps):
        sent, written = observed(sensors, batch, rng)
        masks = [[rng.permutation(n) > 0 for _ in range(batch)] for n in codec.branches]
        allowed = np.hstack(masks) if masks else None
        given = sent[0] if "observation" in agent.behaviour.observation.leaves else tuple(sent)
        expected, memory = agent.act_batch(given, memory, allowed)
        expected = expected if isinstance(expected, tuple) else (expected,)
        continuous, choices = game.decide(written, allowed, **options)
        if codec.continuous:
            gaps.append(np.abs(continuous - expected[0]).max())
        if codec.branches:
            others.append(choices != expected[-1])
    return float(np.max(gaps)), float(np.mean(others or [0]))
