"""Composing runs of soft Q-learning: a new sampler for the sum of their Q-functions."""

import logging
import math
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from canter.agent.agent import Agent
from canter.agent.file import Provenance, find_agent, read_agent, write_agent
from canter.commands.replays import read_replay
from canter.config.file import config_text
from canter.config.paths import table_copies
from canter.config.resolve import resolve
from canter.config.settings import Settings
from canter.core.devices import weighted_mean
from canter.core.errors import RunError, UsageError, for_caller
from canter.core.records import Metrics, Window
from canter.core.repetition import repeat
from canter.core.seeds import Purpose, draw_keys, generator
from canter.core.settings import parse_count
from canter.core.system.runtime import configure_jax
from canter.core.trees import PyTree, all_finite, as_key, take, to_device, updated
from canter.experience.tape import Tape
from canter.learners.softq import SoftQSettings, sampler_loss
from canter.maths.optimiser import Adam
from canter.maths.schedules import anneal
from canter.networks.composed import ComposedPolicy
from canter.networks.policy import Policy
from canter.networks.sampler import SamplerHead
from canter.runs.folder import RunFolder
from canter.runs.metrics import MetricsWriter
from canter.runs.replacement import replacing_run
from canter.training.display import Display
from canter.training.run_writer import COMPOSED, read_config

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]

_State = tuple[ComposedPolicy, Adam]
_BATCH, _UPDATES_IN_ROW, _STATISTICS_SAMPLE = 128, 500, 4096


def compose(
    runs: Sequence[PathLike],
    out: PathLike | None = None,
    weights: Sequence[float] | None = None,
    updates: float | str = 5000,
    seed: int = 0,
    *,
    force: bool = False,
    progress: bool = True,
) -> Agent:
    """Train an agent for the weighted sum of the runs' soft Q-functions, with no environment steps.

    Args:
        runs: Two or more run folders of `softq`, with the same spaces, and their checkpoints.
        out: The new run folder. It names the first run's environment, for `canter eval`.
        weights: What each Q-function is multiplied by. By default 1.
        updates: Gradient steps of the new sampler, on states from the runs' replays.
        seed: All randomness derives from it.
        force: Replace a run that is already in `out`.
        progress: Show progress on standard error.
    """
    configure_jax()
    paths, shares, updates, seed = _checked_arguments(runs, out, weights, updates, seed)
    folder = None if out is None else RunFolder(Path(out))
    if folder:
        folder.check_free(force=force)
    with ExitStack() as stack:
        display = stack.enter_context(Display(quiet=not progress))
        policies = [_read_policy(path) for path in paths]
        _check_alike(paths, policies)
        parents = [ParentRun.read(*pair) for pair in zip(paths, policies, strict=True)]
        policy = ComposedPolicy(policies, shares, generator(seed, Purpose.WEIGHTS))
        policy, rows = _trained(to_device(policy), parents, updates, seed, display)
        package = read_agent(find_agent(paths[0]))[1].unity_package
        provenance = Provenance(learner=COMPOSED, step=0, unity_package=package)
        if folder:
            stack.enter_context(folder.locked())
            folder.check_free(force=force)
            with replacing_run(folder.path) as replacement:
                (staged := replacement.staged(folder)).begin()
                write_agent(staged.agent, policy, provenance)
                tables = table_copies(parents[0].settings.model_dump())
                staged.write_config(config_text(parents[0].settings, folder.path), tables)
                with closing(MetricsWriter(staged.path, 0)) as metrics:
                    for row in rows:
                        metrics.append(row)
    return Agent(policy, provenance)


@dataclass(frozen=True)
class ParentRun:
    """One of the runs that are composed: its settings, and the states that it has seen."""

    settings: Settings
    tapes: list[Tape]
    """The run's replay, as one tape for each device of each rank."""

    @classmethod
    def read(cls, path: Path, policy: Policy) -> Self:
        if not (tapes := read_replay(path, policy.behaviour)):
            raise UsageError(
                f"{path} kept no replay, on whose states the new sampler would be trained. "
                "Give a run folder that has taken steps, with its checkpoints."
            )
        return cls(resolve(read_config(RunFolder(path))), tapes)


def _checked_arguments(
    runs: Sequence[PathLike],
    out: PathLike | None,
    weights: Sequence[float] | None,
    updates: float | str,
    seed: int,
) -> tuple[list[Path], list[float], int, int]:
    paths = [] if isinstance(runs, str | os.PathLike) else [Path(run) for run in runs]
    if len(paths) < 2:
        raise UsageError("composing takes two or more runs.")
    if out is not None and Path(out).resolve() in [path.resolve() for path in paths]:
        raise UsageError(f"{out} is one of the runs to compose. Write to another folder.")
    try:
        shares = [1.0] * len(paths) if weights is None else [float(x) for x in weights]
    except (ValueError, TypeError):
        shares = []
    if len(shares) != len(paths) or not all(map(math.isfinite, shares)):
        raise UsageError(f"the weights should be {len(paths)} numbers, one for each run.")
    try:
        if parse_count(updates) < 1 or parse_count(seed) < 0:
            raise ValueError
    except ValueError:
        raise UsageError("updates should be a whole number from 1, and the seed from 0.") from None
    return paths, shares, parse_count(updates), parse_count(seed)


def _read_policy(path: Path) -> Policy:
    policy, provenance = read_agent(find_agent(path))
    if provenance.learner == COMPOSED:
        raise UsageError(
            f"{path} was composed, and kept no replay. Give the runs that it came from."
        )
    if not isinstance(policy.actor.head, SamplerHead):
        algo = for_caller(command="--algo softq", python="algo='softq'")
        raise UsageError(
            f"{path} was trained by {provenance.learner}, so it has no soft Q-function and "
            f"no replay to compose. Train it with {algo}."
        )
    if policy.settings.memory:
        raise UsageError(
            f"{path} has an LSTM, for which the other runs' replays hold no states. "
            "Train it with env.frame_stack in place of network.memory."
        )
    return policy


def _check_alike(paths: list[Path], policies: list[Policy]) -> None:
    """Refuse policies whose Q-functions cannot be added, because their inputs differ."""

    def timing(policy: Policy) -> dict[str, int]:
        return {
            "env.frame_stack": policy.behaviour.frame_stack,
            "env.action_repeat": policy.behaviour.action_repeat,
            "network.previous_action": policy.settings.previous_action,
        }

    first = policies[0]
    for path, other in zip(paths[1:], policies[1:], strict=True):
        for half in ("observation", "action"):
            ours, theirs = getattr(first.behaviour, half), getattr(other.behaviour, half)
            if ours != theirs:
                raise UsageError(
                    f"the runs' {half} spaces differ.\n  {paths[0]}: {ours}\n  {path}: {theirs}"
                )
        for key, value in timing(other).items():
            if value != timing(first)[key]:
                raise UsageError(f"{paths[0]} and {path} differ in {key}. Train both with one.")


def _trained(
    policy: ComposedPolicy, parents: list[ParentRun], updates: int, seed: int, display: Display
) -> tuple[ComposedPolicy, list[dict[str, float]]]:
    """Train the sampler on states from the parents' replays. Return the policy and metrics rows."""
    tapes = [tape for parent in parents for tape in parent.tapes]
    settings = parents[0].settings.learner
    assert isinstance(settings, SoftQSettings)
    sizes = [int(tape.ring.size.sum()) for tape in tapes]

    def draw(tapes: list[Tape], count: int, key: jax.Array) -> Window:
        """Draw about `count` states, from each replay in proportion to its size."""
        windows = [
            tape.window(*tape.ring.draw(own, max(round(count * size / sum(sizes)), 1)), 1)
            for tape, size, own in zip(tapes, sizes, jax.random.split(key, len(tapes)), strict=True)
        ]
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *windows)

    @jax.jit
    def normalised(policy: ComposedPolicy, tapes: list[Tape], key: np.ndarray) -> ComposedPolicy:
        window = draw([updated(tape, frames=1) for tape in tapes], _STATISTICS_SAMPLE, as_key(key))
        seen = take(window.rows.policy_input.observation, slice(1))
        return updated(policy, preprocessor=policy.preprocessor.including(seen, window.valid))

    @jax.jit
    def block(
        state: _State, tapes: list[Tape], count: jax.Array, key: np.ndarray
    ) -> tuple[_State, Metrics]:
        def step(state: _State, index: jax.Array) -> tuple[_State, Metrics]:
            policy, optimiser = state
            draw_key, particle_key = jax.random.split(jax.random.fold_in(as_key(key), index))
            window = draw(tapes, _BATCH, draw_key)

            def loss(weights: PyTree) -> tuple[jax.Array, Metrics]:
                implicit = policy.with_weights(weights).over(take(window.rows, slice(1)))
                losses, actions = sampler_loss(implicit, settings, particle_key)
                terms = losses, implicit.values(actions).mean(1), actions.std(1).mean(-1)
                total, value, spread = (weighted_mean(x, window.weights[0]) for x in terms)
                return total, {"critic/value": value, "policy/spread": spread}

            gradient, metrics = jax.grad(loss, has_aux=True)(policy.weights)
            rate = anneal(settings.learning_rate, 0, "linear", optimiser.count / updates)
            weights, optimiser = optimiser.step(policy.weights, gradient, rate)
            return (policy.with_weights(weights), optimiser), metrics

        state, metrics = repeat(step, state, count)
        return state, metrics | {"finite": all_finite(state)}

    rng, rows, began = generator(seed, Purpose.LEARNING), [], time.perf_counter()
    state = normalised(policy, tapes, draw_keys(rng)), Adam(policy.weights, settings.max_grad_norm)
    log.info(f"Composing {len(parents)} Q-functions over {sum(sizes):,} stored states.")
    display.begin(0, updates)
    for done in range(0, updates, _UPDATES_IN_ROW):
        count = min(_UPDATES_IN_ROW, updates - done)
        state, metrics = block(state, tapes, jnp.int32(count), draw_keys(rng))
        if not metrics.pop("finite"):
            raise RunError("the sampler's weights hold NaN or infinity. Use smaller weights.")
        counts = {"step": done + count, "updates": done + count}
        seconds = {"seconds": round(time.perf_counter() - began, 3)}
        rows.append(counts | seconds | {name: float(value) for name, value in metrics.items()})
        display.advance(done + count)
        display.report(rows[-1], is_last=done + count == updates)
    return state[0], rows
