"""The subcommands. Each imports what it needs when it runs, so that `--help` never loads JAX."""

import contextlib
import json
from pathlib import Path
from typing import Annotated, Any

import typer

import canter
from canter.cli import outcomes
from canter.cli.evaluating import evaluate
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
            help="A Gymnasium id, file.py:make, a YAML file, a Unity player, a table or a dataset.",
        ),
    ],
    algo: Annotated[
        str | None,
        option("--algo", "KIND", "ppo, trpo, sac, td3, ddpg, dqn, pqn, softq, poca, bc or iql."),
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
    from canter.config.offline import choose_learner_for_data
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
    choose_learner_for_data(layers)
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


app.command("eval", cls=PlainHelp)(evaluate)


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
    replay: Annotated[
        bool, typer.Option("--replay", help="Write all of the run's replay, and play nothing.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the dataset in --out.")] = False,
    assignments: EnvAssignments = None,
    plugins: Plugins = None,
) -> None:
    """Write an agent's episodes as a Minari dataset of demonstrations."""
    from canter.agent.file import find_behaviour
    from canter.commands.record import record_agent, record_replay
    from canter.config.layers import SettingLayers
    from canter.training.display import Display

    if replay:
        if best or latest or sample or assignments or (episodes, seed) != (10, 0):
            raise canter.UsageError(
                "--replay writes what the run has played already. Leave out the options that "
                "say how to play: --episodes, --seed, --best, --latest, --sample and --set."
            )
        load_plugins(SettingLayers(), plugins)
        returns = record_replay(find_behaviour(run, behaviour), out, force=force)
        return print(outcomes.of_dataset(out, returns))
    agent, layers = agent_to_play(
        run, best, latest, behaviour, episodes, seed, assignments, plugins
    )
    with results_only(), Display():
        others = other_policies(run, behaviour, None, latest=latest)
        played = record_agent(agent, layers, others, out, deterministic=not sample, force=force)
    return print(outcomes.of_dataset(out, played.returns, int(played.cut.sum())))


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
        list[str] | None,
        option("--set", "KEY=VALUE", "A clip's setting, as up=z, or a table's, as data.action=u."),
    ] = None,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Describe a run, agent, model, settings, table, dataset or clip. Nothing it names is run."""
    from canter.commands.inspect import inspect_path, inspect_table
    from canter.config.layers import SettingLayers
    from canter.demos.tables.sources import is_table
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
        elif is_table(path) and not (preview or skeleton):
            add_flags(layers := SettingLayers(), assignments, None, {})
            description = inspect_table(path, layers)
        elif preview or assignments or skeleton:
            flags = "--skeleton, --preview and --set"
            raise canter.UsageError(
                f"{flags} are for motion clips, and not {path}. A table takes --set too."
            )
        else:
            description = inspect_trainer_file(path) or inspect_path(path)
    print(json.dumps(description) if as_json else format_yaml(description).rstrip())


def _print_outcome(folder: Path) -> None:
    from canter.agent.result import run_outcome
    from canter.core.ranks import rank
    from canter.runs.folder import RunFolder

    if rank() == 0:
        print(outcomes.of_run(folder, run_outcome(RunFolder(folder))))
