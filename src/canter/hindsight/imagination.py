"""Model-based hindsight (Yang et al. 2021): goals from the current policy in a learned model."""

import jax
import jax.numpy as jnp

from canter.core.goals import Goals
from canter.core.records import Observation, Rows
from canter.core.trees import select, take, updated
from canter.hindsight.dynamics import Dynamics
from canter.networks.policy import Policy


def imagined_goals(model: Dynamics, policy: Policy, rows: Rows, key: jax.Array) -> Observation:
    """Return the goals that the policy achieves in the model, starting from `[sample]` rows.

    Each simulation takes a random number of steps, from 0 to `horizon`. The policy aims at the
    row's own goal throughout, and the row's action mask stays in force.
    """
    goals, settings = Goals.of(policy.behaviour.observation), model.settings
    is_stacked = policy.behaviour.frame_stack > 1
    stop_key, noise_key = jax.random.split(key)
    stops = jax.random.randint(stop_key, rows.reward.shape, 0, settings.horizon + 1)
    noise = jax.random.normal(noise_key, (settings.horizon, *rows.action.continuous.shape))

    def newest(rows: Rows) -> Observation:
        seen = rows.policy_input.observation
        return take(seen, (slice(None), -1)) if is_stacked else seen

    def step(count: jax.Array, carry: tuple[Rows, Observation]) -> tuple[Rows, Observation]:
        rows, chosen = carry
        seen, mask = rows.policy_input.observation, rows.policy_input.mask
        features, memory = policy.actor.trunk(
            policy.read(take(rows, None)), rows.policy_input.memory
        )
        action = policy.actor(features, mask).mode()
        action = updated(action, continuous=action.continuous + settings.noise * noise[count])
        state = model(newest(rows), action)
        chosen = select(count < stops, goals.achieved_in(state), chosen)
        if is_stacked:
            state = {k: jnp.concatenate([seen[k][:, 1:], x[:, None]], 1) for k, x in state.items()}
        policy_input = updated(rows.policy_input, observation=seen | state, memory=memory)
        return updated(rows, policy_input=policy_input, action=action), chosen

    return jax.lax.fori_loop(0, settings.horizon, step, (rows, goals.achieved_in(newest(rows))))[1]
