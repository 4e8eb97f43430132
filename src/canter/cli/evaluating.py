"""`canter eval`: playing episodes or, with no environment, estimating from logged ones."""

import json
from pathlib import Path
from typing import Annotated

import typer

import canter
from canter.cli import outcomes
from canter.cli.options import (
    AsJson,
    BehaviourName,
    Best,
    EnvAssignments,
    Episodes,
    FirstSeed,
    Latest,
    Plugins,
    RunOrAgent,
    Sample,
    SkeletonName,
    agent_to_play,
    names_env,
    option,
    other_policies,
    settings_beside,
)
from canter.cli.surroundings import freeze_imports, results_only


def evaluate(
    run: RunOrAgent,
    episodes: Episodes = 20,
    seed: FirstSeed = 0,
    best: Best = False,
    latest: Latest = False,
    behaviour: BehaviourName = None,
    sample: Sample = False,
    assignments: EnvAssignments = None,
    plugins: Plugins = None,
    as_json: AsJson = False,
    data: Annotated[
        str | None, option("--data", "DATA", "Estimate the return from these logged episodes.")
    ] = None,
    push: Annotated[
        float | None, option("--push", "IMPULSE", "Push a character at random. In newton seconds.")
    ] = None,
    against: Annotated[
        str | None, option("--against", "RUN|random", "Count wins against this opponent.")
    ] = None,
    video: Annotated[Path | None, option("--video", "FILE", "Write an .mp4 or .gif video.")] = None,
    render: Annotated[bool, typer.Option("--render", help="Show episodes in a window.")] = False,
    shown: Annotated[int, typer.Option(metavar="N", min=1, help="Episodes to film or show.")] = 1,
    bvh: Annotated[Path | None, option("--bvh", "FILE", "Write a character's motion.")] = None,
    gltf: Annotated[Path | None, option("--gltf", "FILE", "The same, as .glb or .gltf.")] = None,
    skeleton: SkeletonName = None,
) -> None:
    """Score a run's agent over whole episodes, or estimate its return from logged ones."""
    from canter.commands.estimate import estimate_agent
    from canter.commands.evaluate import MotionFiles, score_agent
    from canter.evaluation.video import RenderOptions
    from canter.runs.seed_folder import SeedFolder
    from canter.tasks import names_humanoid
    from canter.training.display import Display

    freeze_imports()
    motion = MotionFiles(bvh, gltf, skeleton)

    def score(path: Path) -> "canter.Score":
        agent, layers = agent_to_play(
            path, best, latest, behaviour, episodes, seed, assignments, plugins
        )
        if push is not None:
            if not names_humanoid(layers.get("env.id")):
                raise canter.UsageError("--push is for the character of canter/Mimic-v0.")
            layers.add({"env.kwargs.push": push}, "--push")
        with results_only(), Display():
            others = other_policies(path, behaviour, against, latest=latest)
            show = RenderOptions(video, render, shown) if video or render else None
            return score_agent(agent, layers, None, show, others, motion, deterministic=not sample)

    def estimate(path: Path) -> "canter.Estimate":
        layers = settings_beside(path, assignments, plugins, has_data=data is not None)
        with results_only(), Display():
            agent = canter.load(path, best=best, latest=latest, behaviour=behaviour)
            return estimate_agent(agent, layers, data)

    seeds = {}
    if (parent := SeedFolder(run)).exists and not (video or bvh or gltf):
        runs = list(parent.runs.values())
        seeds = {x.path.name: x.path for x in [x for x in runs if x.agent.exists()] or runs}
    plays = sample or render or (episodes, seed) != (20, 0)
    plays |= any(x is not None for x in (push, against, video, *motion))
    if data and plays:
        raise canter.UsageError("--data plays no episodes. Leave out the options that say how to.")
    if data or (
        not plays and _has_only_data(next(iter(seeds.values()), run), assignments, plugins)
    ):
        if seeds:
            estimates = {name: estimate(path) for name, path in seeds.items()}
            print(outcomes.of_estimates(estimates, as_json=as_json))
        else:
            print(json.dumps(estimate(run).as_dict()) if as_json else estimate(run))
    elif seeds:
        scores = {name: score(path) for name, path in seeds.items()}
        print(json.dumps(outcomes.pooled(scores)) if as_json else outcomes.of_scores(scores))
    else:
        result = score(run)
        print(json.dumps(result.as_dict()) if as_json else outcomes.of_score(result))


def _has_only_data(run: Path, assignments: list[str] | None, plugins: list[Path] | None) -> bool:
    """Whether the run learned offline, and neither it nor the flags name an environment."""
    from canter.learners.kinds import LEARNERS, is_offline

    layers = settings_beside(run, assignments, plugins)
    kind = layers.get("learner.kind")
    return kind in LEARNERS and is_offline(kind) and not names_env(layers)
