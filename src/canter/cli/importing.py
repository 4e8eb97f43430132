"""The subcommand `canter import`."""

from pathlib import Path
from typing import Annotated

import typer

from canter.cli.options import EnvAssignments, Plugins, add_flags, option
from canter.cli.surroundings import results_only
from canter.core.errors import UsageError


def import_command(
    source: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="SB3's MODEL.zip, or RL Zoo's hyperparameters (.yml)."),
    ],
    out: Annotated[Path, option("--out", "RUN", "The new run, or for RL Zoo a settings file.")],
    normalizer: Annotated[
        str | None, option("--normalizer", "FILE.pkl", "What VecNormalize saved, or `none`.")
    ] = None,
    env: Annotated[
        str | None, option("--env", "TARGET", "A Gymnasium id, file.py:make or a YAML file.")
    ] = None,
    algo: Annotated[
        str | None, option("--algo", "NAME", "For RL Zoo: SB3's algorithm, if the name lacks it.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace what is in --out.")] = False,
    assignments: EnvAssignments = None,
    plugins: Plugins = None,
) -> None:
    """Make a run from a model of Stable-Baselines3, or settings from RL Zoo's hyperparameters."""
    from canter.config.layers import SettingLayers
    from canter.config.targets import YAML_SUFFIXES, add_target
    from canter.runs.folder import RunFolder
    from canter.sb3.importing import import_model
    from canter.sb3.zoo import translate_zoo
    from canter.training.display import Display

    if source.suffix.lower() in YAML_SUFFIXES:
        if normalizer or assignments or plugins:
            raise UsageError(f"--normalizer, --set and --plugin are for a model, and not {source}.")
        with results_only(), Display():
            translate_zoo(source, env, algo, out, force=force)
        return print(f"{out}: settings for `canter train {out}`")
    if algo:
        raise UsageError("a model tells its own algorithm. Leave out --algo.")
    layers = SettingLayers()
    if env:
        add_target(layers, env)
    add_flags(layers, assignments, plugins, {})
    with results_only(), Display():
        agent = import_model(source, normalizer, layers, None, RunFolder(out), force=force)
    return print(f"{out}: {agent.provenance.imported_from}, {agent.provenance.step:,} steps")
