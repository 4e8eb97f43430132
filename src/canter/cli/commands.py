"""The subcommands. Each imports what it needs when it runs, so that `--help` never loads JAX."""

import contextlib
import json
from pathlib import Path
from typing import Annotated, Any

import typer

import canter
from canter.cli import outcomes
from canter.cli.help_text import PlainHelp
from canter.cli.importing import import_command
from canter.cli.options import (
    AsJson,
    Assignments,
    BehaviourName,
    Best,
    Coordinator,
    Distributed,
    EnvAssignments,
    Episodes,
    FirstSeed,
    Latest,
    Plugins,
    Rank,
    Run,
    RunOrAgent,
    Sample,
    Size,
    SkeletonName,
    Steps,
    Timeout,
    Track,
    add_flags,
    agent_to_play,
    among_ranks,
    load_plugins,
    option,
    other_policies,
)
from canter.cli.surroundings import freeze_imports, new_run_folder, results_only
from canter.cli.tuning import tune

app = typer.Typer(
    help="Train reinforcement-learning agents: fast, from one command, and never losing a run.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's tables show a switch as if it took a value.
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"canter {canter.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command(cls=PlainHelp)
def train(
    target: Annotated[
        str,
        typer.Argument(
            metavar="TARGET",
            help="A Gymnasium id, file.py:make, a YAML file, a Unity player, or demonstrations.",
        ),
    ],
    algo: Annotated[
        str | None,
        option("--algo", "KIND", "One of ppo, trpo, sac, td3, ddpg, dqn, pqn, softq, poca, bc."),
    ] = None,
    steps: Steps = None,
    seed: Annotated[int | None, option("--seed", "S", "The seed of all randomness.")] = None,
    envs: Annotated[int | None, option("--envs", "N", "The number of environments.")] = None,
    out: Annotated[Path | None, option("--out", "RUN", "By default a new folder in runs/.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the run in --out.")] = False,
    warm_start: Annotated[
        Path | None, option("--from", "RUN", "Start from this run's weights.")
    ] = None,
    assignments: Assignments = None,
    plugins: Plugins = None,
    seeds: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Train N seeds, in RUN/seed-K.")
    ] = None,
    track: Track = None,
    distributed: Distributed = False,
    coordinator: Coordinator = None,
    rank: Rank = None,
    size: Size = None,
    timeout: Timeout = 120,
) -> None:
    """Train an agent. Without --steps, until the environment's reward threshold or 1M steps."""
    from canter.commands.start import Caller, train_run
    from canter.config.layers import SettingLayers
    from canter.config.targets import add_target
    from canter.runs.folder import RunFolder
    from canter.runs.seed_folder import SeedFolder

    freeze_imports()
    layers, caller = SettingLayers(), Caller(track=track, is_command=True)
    add_target(layers, target)
    flags = {
        "--algo": ("learner.kind", algo),
        "--steps": ("steps", steps),
        "--seed": ("seed", seed),
        "--envs": ("env.count", envs),
        "--from": ("warm_start", warm_start),
    }
    add_flags(layers, assignments, plugins, flags)
    if distributed and (seeds or not out):
        problem = "trains one seed. Drop --seeds" if seeds else "needs --out, which all ranks share"
        raise canter.UsageError(f"--distributed {problem}.")
    with (
        among_ranks(distributed, coordinator, rank, size, timeout),
        contextlib.nullcontext(out) if out else new_run_folder(target) as folder,
    ):
        if not seeds:
            with results_only():
                train_run(layers, RunFolder(folder), caller, force=force)
            return _print_outcome(folder)
        from canter.commands.seeds import start_seeds, summarise

        with results_only():
            start_seeds(layers, seeds, folder, caller, force=force)
        return print(outcomes.of_seeds(folder, summarise(SeedFolder(folder))))


@app.command(cls=PlainHelp)
def resume(
    run: Run,
    steps: Steps = None,
    assignments: Assignments = None,
    plugins: Plugins = None,
    track: Track = None,
    distributed: Distributed = False,
    coordinator: Coordinator = None,
    rank: Rank = None,
    size: Size = None,
    timeout: Timeout = 120,
) -> None:
    """Continue a run exactly, from its newest checkpoint."""
    from canter.commands.seeds import resume_seeds, summarise
    from canter.commands.start import Caller, train_run
    from canter.config.layers import SettingLayers
    from canter.runs.folder import RunFolder
    from canter.runs.replacement import finish_replacement
    from canter.runs.seed_folder import SeedFolder
    from canter.training.run_writer import read_config

    freeze_imports()
    caller = Caller(track=track, is_command=True)
    finish_replacement(run)
    has_seeds = SeedFolder(run).exists and not distributed
    layers = SettingLayers() if has_seeds else read_config(RunFolder.existing(run))
    add_flags(layers, assignments, plugins, {"--steps": ("steps", steps)})
    with among_ranks(distributed, coordinator, rank, size, timeout):
        if not has_seeds:
            with results_only():
                train_run(layers, RunFolder(run), caller, resumes=True)
            return _print_outcome(run)
        with results_only():
            resume_seeds(SeedFolder(run), layers, caller)
        return print(outcomes.of_seeds(run, summarise(SeedFolder(run))))


app.command(cls=PlainHelp)(tune)


@app.command("eval", cls=PlainHelp)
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
    """Score a run's agent over whole episodes."""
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

    if (parent := SeedFolder(run)).exists and not (video or bvh or gltf):
        runs = list(parent.runs.values())
        begun = [each for each in runs if each.agent.exists()] or runs
        scores = {each.path.name: score(each.path) for each in begun}
        print(json.dumps(outcomes.pooled(scores)) if as_json else outcomes.of_scores(scores))
    else:
        result = score(run)
        print(json.dumps(result.as_dict()) if as_json else outcomes.of_score(result))


@app.command(cls=PlainHelp)
def export(
    run: RunOrAgent,
    out: Annotated[Path, option("--out", "FILE.onnx", "The model to write.")],
    best: Best = False,
    latest: Latest = False,
    behaviour: BehaviourName = None,
    target: Annotated[str, option("--for", "unity", "Follow ML-Agents' contract.")] = "any",
    package: Annotated[
        str | None,
        option("--package", "VERSION", "The game's ML-Agents package, if it is not the run's."),
    ] = None,
    plugins: Plugins = None,
) -> None:
    """Write the policy as ONNX. The model is first checked against the agent."""
    from canter.config.layers import SettingLayers
    from canter.training.display import Display

    load_plugins(SettingLayers(), plugins)
    with Display():
        agent = canter.load(run, best=best, latest=latest, behaviour=behaviour)
        agreement = agent.export(out, target, package=package)
    print(f"{out}: {agreement}")


@app.command(cls=PlainHelp)
def record(
    run: RunOrAgent,
    out: Annotated[Path, option("--out", "DIR", "The dataset's folder.")],
    episodes: Episodes = 10,
    seed: FirstSeed = 0,
    best: Best = False,
    latest: Latest = False,
    behaviour: BehaviourName = None,
    sample: Sample = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the dataset in --out.")] = False,
    assignments: EnvAssignments = None,
    plugins: Plugins = None,
) -> None:
    """Write an agent's episodes as a Minari dataset of demonstrations."""
    from canter.commands.record import record_agent
    from canter.training.display import Display

    agent, layers = agent_to_play(
        run, best, latest, behaviour, episodes, seed, assignments, plugins
    )
    with results_only(), Display():
        others = other_policies(run, behaviour, None, latest=latest)
        played = record_agent(agent, layers, others, out, deterministic=not sample, force=force)
    returns, cut = played.returns, int(played.cut.sum())
    spread = f"{returns.mean():.5g} +- {returns.std():.3g}"
    print(f"{out}: {len(returns):,} episodes, return {spread}" + f", {cut} cut short" * bool(cut))


@app.command(cls=PlainHelp)
def compose(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="Two or more runs of softq.")],
    out: Annotated[Path, option("--out", "RUN", "The new run folder.")],
    weights: Annotated[
        str | None, option("--weights", "W,W...", "One for each run's Q-function; by default 1.")
    ] = None,
    updates: Annotated[str, typer.Option(metavar="N", help="Steps of the new sampler.")] = "5000",
    seed: Annotated[int, typer.Option(metavar="S", help="The seed of all randomness.")] = 0,
    force: Annotated[bool, typer.Option("--force", help="Replace the run in --out.")] = False,
    plugins: Plugins = None,
) -> None:
    """Sum the runs' soft Q-functions, and train a policy for the sum on their replays."""
    from canter.config.layers import SettingLayers

    load_plugins(SettingLayers(), plugins)
    shares: Any = None if weights is None else weights.split(",")
    canter.compose(runs, out, shares, updates, seed, force=force)
    print(f"{out}: composed of {', '.join(map(str, runs))}")


app.command("import", cls=PlainHelp)(import_command)


@app.command(cls=PlainHelp)
def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN", help="Runs, folders of them, or searches.")
    ],
    out: Annotated[Path, option("--out", "FILE.html", "By default report.html.")] = Path(
        "report.html"
    ),
) -> None:
    """Draw runs as one HTML page that works offline. They may still be training."""
    from canter.core.errors import require_extra

    for module in ("matplotlib", "jinja2"):
        require_extra(module, "report")
    from canter.report.page import write_report

    write_report(runs, out)
    print(out)


@app.command(
    context_settings={"ignore_unknown_options": True, "allow_extra_args": True},
    add_help_option=False,
)
def unity(context: typer.Context) -> None:
    """Train a Unity game, with the flags and files of mlagents-learn."""
    from canter.mlagents.flags import parse_flags

    flags = parse_flags(context.args)
    from canter.mlagents.run import run_unity

    freeze_imports()
    run_unity(flags)


@app.command(cls=PlainHelp)
def inspect(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A file or a folder.")],
    preview: Annotated[
        Path | None,
        option("--preview", "FILE", "A clip as retargeted: .mp4, .gif, .bvh, .glb or .gltf."),
    ] = None,
    skeleton: SkeletonName = None,
    assignments: Annotated[
        list[str] | None, option("--set", "KEY=VALUE", "One of a clip's settings, as up=z.")
    ] = None,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Describe a run, agent, model, settings, demonstrations or clip. Nothing it names is run."""
    from canter.commands.inspect import inspect_path
    from canter.config.layers import SettingLayers
    from canter.mlagents.inspection import inspect_trainer_file
    from canter.runs.yaml_files import format_yaml
    from canter.tasks import CLIP_SUFFIXES
    from canter.training.display import Display

    load_plugins(SettingLayers(), plugins)
    with Display():
        if path.suffix.lower() in CLIP_SUFFIXES and not path.is_dir():
            from canter.commands.clips import inspect_clip

            add_flags(layers := SettingLayers(), assignments, None, {})
            description = inspect_clip(path, layers.values, preview, skeleton)
        elif preview or assignments or skeleton:
            flags = "--skeleton, --preview and --set"
            raise canter.UsageError(f"{flags} are for motion clips, and not {path}.")
        else:
            description = inspect_trainer_file(path) or inspect_path(path)
    print(json.dumps(description) if as_json else format_yaml(description).rstrip())


def _print_outcome(folder: Path) -> None:
    from canter.agent.result import run_outcome
    from canter.core.ranks import rank
    from canter.runs.folder import RunFolder

    if rank() == 0:
        print(outcomes.of_run(folder, run_outcome(RunFolder(folder))))
