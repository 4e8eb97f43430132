"""The subcommands. Each imports what it needs when it runs, so that `--help` never loads JAX."""

import contextlib
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import canter
from canter.cli.surroundings import new_run_folder, results_only
from canter.core.errors import UsageError

if TYPE_CHECKING:
    from canter.training.draft import Draft

app = typer.Typer(
    help="Train reinforcement-learning agents: fast, from one command, and never losing a run.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(name: str, metavar: str, description: str) -> Any:
    return typer.Option(name, metavar=metavar, help=description, show_default=False)


Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)]
Steps = Annotated[str | None, _option("--steps", "N", "The run's total decisions: 500k, 1e6.")]
Assignments = Annotated[
    list[str] | None, _option("--set", "KEY=VALUE", "Any setting by its dotted key; YAML value.")
]
Plugins = Annotated[
    list[Path] | None, _option("--plugin", "FILE", "A Python file that registers your own kinds.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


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


@app.command()
def train(
    target: Annotated[
        str,
        typer.Argument(metavar="TARGET", help="A Gymnasium id, file.py:make, or a YAML file."),
    ],
    algo: Annotated[
        str | None,
        _option("--algo", "KIND", "The learner: ppo, trpo, sac, td3, ddpg, dqn or softq."),
    ] = None,
    steps: Steps = None,
    seed: Annotated[int | None, _option("--seed", "S", "All randomness derives from it.")] = None,
    envs: Annotated[int | None, _option("--envs", "N", "Environments side by side.")] = None,
    out: Annotated[
        Path | None, _option("--out", "RUN", "By default a new folder in runs/.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the run in --out.")] = False,
    warm_start: Annotated[
        Path | None, _option("--from", "RUN", "Start from this run's weights.")
    ] = None,
    assignments: Assignments = None,
    plugins: Plugins = None,
) -> None:
    """Train an agent. Without --steps, until the environment's reward threshold or 1M steps."""
    from canter.training.draft import Draft
    from canter.training.start import start_run
    from canter.training.targets import add_target

    draft = Draft()
    add_target(draft, target)
    flags = {
        "--algo": ("learner.kind", algo),
        "--steps": ("steps", steps),
        "--seed": ("seed", seed),
        "--envs": ("env.count", envs),
        "--from": ("warm_start", warm_start),
    }
    _add_flags(draft, assignments, plugins, flags)
    with contextlib.nullcontext(out) if out else new_run_folder(target) as folder, results_only():
        agent = start_run(draft, None, folder, force=force)
    _print_outcome(agent, folder)


@app.command()
def resume(
    run: Run, steps: Steps = None, assignments: Assignments = None, plugins: Plugins = None
) -> None:
    """Continue a run from its newest checkpoint, to the weights that it would have reached."""
    from canter.runs.folder import RunFolder
    from canter.training.archive import read_config
    from canter.training.start import resume_run

    folder = RunFolder.existing(run)
    draft = read_config(folder)
    _add_flags(draft, assignments, plugins, {"--steps": ("steps", steps)})
    with results_only():
        agent = resume_run(folder, draft, None)
    _print_outcome(agent, run)


@app.command("eval")
def evaluate(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder or an agent file.")],
    episodes: Annotated[int, typer.Option(metavar="N", min=1, help="Episodes to play.")] = 20,
    seed: Annotated[int, typer.Option(metavar="S", min=0, help="Of the first episode.")] = 0,
    best: Annotated[bool, typer.Option("--best", help="Take the best evaluated agent.")] = False,
    sample: Annotated[bool, typer.Option("--sample", help="Draw actions at random.")] = False,
    assignments: Annotated[
        list[str] | None, _option("--set", "env.KEY=VALUE", "Change the environment.")
    ] = None,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Score a run's agent over whole episodes."""
    from canter.training.display import Display
    from canter.training.draft import Draft
    from canter.training.scoring import score_agent

    draft = Draft()
    if (config := (run if run.is_dir() else run.parent) / "config.yaml").is_file():
        draft.add_file(config)
    _load_plugins(draft, plugins)
    agent = canter.load(run, best=best)
    for text in assignments or []:
        if not re.match(r"\s*(env\b|evaluation\.max_steps\b)", text):
            raise UsageError(f"--set {text}: eval can change only env.* and evaluation.max_steps.")
        draft.add_assignment(text)
    if draft.get("env.id") is None:
        raise UsageError(f"{run} names no environment. Give one with --set env.id=ID.")
    with results_only(), Display():
        score = score_agent(agent, draft, None, episodes, seed, deterministic=not sample)
    summary = f"return {score.mean_return:.5g} +- {score.std_return:.3g} over {episodes} episodes"
    if score.success_rate is not None:
        summary += f", success rate {score.success_rate:.0%}"
    print(json.dumps(score.as_dict()) if as_json else summary)


@app.command()
def compose(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN RUN...", help="Runs of softq.")],
    out: Annotated[Path, _option("--out", "RUN", "The new run folder.")],
    weights: Annotated[
        str | None, _option("--weights", "W,W...", "One for each run's Q-function; by default 1.")
    ] = None,
    updates: Annotated[str, typer.Option(metavar="N", help="Steps of the new sampler.")] = "5000",
    seed: Annotated[int, typer.Option(metavar="S", help="All randomness derives from it.")] = 0,
    force: Annotated[bool, typer.Option("--force", help="Replace the run in --out.")] = False,
    plugins: Plugins = None,
) -> None:
    """Add soft Q-functions up, and train a policy for their sum on the runs' replays."""
    from canter.training.draft import Draft

    _load_plugins(Draft(), plugins)
    shares: Any = None if weights is None else weights.split(",")
    canter.compose(runs, out, shares, updates, seed, force=force)
    print(f"{out}: composed of {', '.join(map(str, runs))}")


@app.command()
def inspect(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A run, agent or settings file.")],
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Describe a run, an agent or a settings file. Nothing that it names is run."""
    from canter.runs.yaml_files import format_yaml
    from canter.training.draft import Draft
    from canter.training.inspection import inspect_path

    _load_plugins(Draft(), plugins)
    description = inspect_path(path)
    print(json.dumps(description) if as_json else format_yaml(description).rstrip())


def _add_flags(
    draft: "Draft",
    assignments: list[str] | None,
    plugins: list[Path] | None,
    flags: dict[str, tuple[str, Any]],
) -> None:
    for text in assignments or []:
        draft.add_assignment(text)
    if plugins:
        draft.add_plugins(plugins)
    for flag, (key, value) in flags.items():
        draft.add_given({key: value}, flag)


def _load_plugins(draft: "Draft", plugins: list[Path] | None) -> None:
    _add_flags(draft, None, plugins, {})
    with results_only():
        draft.load_plugins()


def _print_outcome(agent: "canter.Agent", folder: Path) -> None:
    step, score = agent.provenance.step, agent.provenance.score
    evaluated = "" if score is None else f", evaluation return {score:.5g}"
    print(f"{folder}: {step:,} steps{evaluated}")
