"""The arguments that several subcommands take, and how they become settings."""

import contextlib
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import canter
from canter.cli.surroundings import results_only
from canter.core.errors import UsageError, canonical

if TYPE_CHECKING:
    from canter.commands.evaluate import OtherPolicies
    from canter.config.layers import SettingLayers

_FOR_PLAYING = (
    r"env\b|evaluation\.(env|max_steps)\b",
    "env.*, evaluation.env.* and evaluation.max_steps",
)
_FOR_DATA = r"data\b|rewards\.extrinsic\.gamma\b", "data.* and rewards.extrinsic.gamma"
"""The keys that `--set` may change for a trained agent, as a pattern and in words."""


def option(name: str, metavar: str, description: str) -> Any:
    """A Typer option whose help does not show its default."""
    return typer.Option(name, metavar=metavar, help=description, show_default=False)


Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)]
Steps = Annotated[str | None, option("--steps", "N", "The run's total decisions: 500k, 1e6.")]
Assignments = Annotated[
    list[str] | None, option("--set", "KEY=VALUE", "Any setting by its dotted key; YAML value.")
]
Plugins = Annotated[
    list[Path] | None, option("--plugin", "FILE", "A Python file that registers your own kinds.")
]
Track = Annotated[str | None, option("--track", "wandb|mlflow", "Send the run to this tracker.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
RunOrAgent = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder or an agent file.")]
Episodes = Annotated[int, typer.Option(metavar="N", min=1, help="Episodes, or PettingZoo games.")]
FirstSeed = Annotated[int, typer.Option(metavar="S", min=0, help="The first episode's seed.")]
Best = Annotated[bool, typer.Option("--best", help="Take the best evaluated agent.")]
Latest = Annotated[
    bool, typer.Option("--latest", help="Take the latest agent. With neither: the run's result.")
]
BehaviourName = Annotated[
    str | None, option("--behaviour", "NAME", "The behaviour, if the run has several.")
]
Sample = Annotated[bool, typer.Option("--sample", help="Draw actions at random.")]
EnvAssignments = Annotated[
    list[str] | None, option("--set", "env.KEY=VALUE", "Change the environment.")
]
Distributed = Annotated[
    bool,
    typer.Option("--distributed", help="Be one rank of a run: under mpirun or srun, or as below."),
]
SkeletonName = Annotated[
    str | None, option("--skeleton", "source|humanoid", "The skeleton of a BVH or glTF file.")
]
Coordinator = Annotated[str | None, option("--coordinator", "HOST:PORT", "Where rank 0 listens.")]
Rank = Annotated[int | None, typer.Option(metavar="K", min=0, help="This process, from 0.")]
Size = Annotated[int | None, typer.Option(metavar="N", min=1, help="The number of ranks.")]
Timeout = Annotated[int, typer.Option(metavar="S", min=1, help="Seconds to wait for all ranks.")]


def among_ranks(
    distributed: bool, coordinator: str | None, rank: int | None, size: int | None, timeout: int
) -> contextlib.AbstractContextManager[None]:
    """A context that joins the cluster if `--distributed` was given, and else does nothing."""
    from canter.distributed.cluster import Cluster
    from canter.distributed.launchers import LauncherJob

    if distributed:
        return Cluster(coordinator, rank, size, timeout).joined()
    if (coordinator, rank, size) != (None, None, None):
        raise UsageError("--coordinator, --rank and --size go with --distributed. Add it.")
    # Rank 1 says it, since with `srun --pty` rank 0 is a shell in which the user works alone.
    if (job := LauncherJob.find()) and job.rank == 1:
        print(
            f"warning: The launcher has started {job.size} processes, and each trains by itself. "
            "To train one run with all of them, add --distributed.",
            file=sys.stderr,
        )
    return contextlib.nullcontext()


def add_flags(
    layers: "SettingLayers",
    assignments: list[str] | None,
    plugins: list[Path] | None,
    flags: Mapping[str, tuple[str, object]],
) -> None:
    """Add `--set` assignments, `--plugin` files and other flags to `layers`.

    `flags` maps each flag to the dotted key that it sets and its value, which is None if not given.
    """
    for text in assignments or []:
        layers.add_assignment(text)
    if plugins:
        layers.add_plugins(plugins)
    for flag, (key, value) in flags.items():
        layers.add_given({key: value}, flag)


def load_plugins(layers: "SettingLayers", plugins: list[Path] | None) -> None:
    """Import the `--plugin` files, and any plugins that `layers` already names."""
    add_flags(layers, None, plugins, {})
    with results_only():
        layers.load_plugins()


def settings_beside(
    run: Path, assignments: list[str] | None, plugins: list[Path] | None, *, has_data: bool = False
) -> "SettingLayers":
    """Return the settings of a run, or of the folder that an agent file is in, with the flags.

    `--set` may change the environment or, with `has_data`, how that data is read and discounted.
    """
    from canter.config.layers import SettingLayers

    layers = SettingLayers()
    if (config := (run if run.is_dir() else run.parent) / "config.yaml").is_file():
        layers.add_file(config)
    load_plugins(layers, plugins)
    pattern, keys = _FOR_DATA if has_data else _FOR_PLAYING
    for text in assignments or []:
        if not re.match(pattern, text.lstrip()):
            raise UsageError(f"--set {text}: only {keys} can change here.")
        layers.add_assignment(text)
    return layers


def names_env(layers: "SettingLayers") -> bool:
    """Whether the settings name an environment that an agent could play."""
    return layers.get("env.id") is not None or layers.get("evaluation.env.id") is not None


def agent_to_play(
    run: Path,
    best: bool,
    latest: bool,
    behaviour: str | None,
    episodes: int,
    seed: int,
    assignments: list[str] | None,
    plugins: list[Path] | None,
) -> tuple["canter.Agent", "SettingLayers"]:
    """Load the agent for `eval` or `record`, and its run's settings with the flags applied."""
    from canter.training.display import Display

    layers = settings_beside(run, assignments, plugins)
    with Display():
        agent = canter.load(run, best=best, latest=latest, behaviour=behaviour)
    if not names_env(layers):
        raise UsageError(f"{run} names no environment. Give one with --set env.id=ID.")
    layers.add({"evaluation.episodes": episodes, "seed": seed}, "")
    return agent, layers


def other_policies(
    run: Path, behaviour: str | None, against: str | None, *, latest: bool
) -> "OtherPolicies":
    """Load the policies of the other agents in a multi-agent evaluation.

    These are the other behaviours of `run`, if `behaviour` is given, and the opponents that
    `--against` names. Each policy is its run's result. With `latest`, the other behaviours of `run`
    use their latest agents instead.
    """
    from canter.agent.result import policies_in
    from canter.commands.evaluate import OtherPolicies

    companions = policies_in(run, "latest" if latest else "result", behaviour) if behaviour else {}
    if against is None:
        return OtherPolicies(companions)
    is_random = canonical(against, ["random"]) == "random"
    return OtherPolicies(companions, {} if is_random else policies_in(Path(against)))
