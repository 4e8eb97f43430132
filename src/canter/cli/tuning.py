"""The `tune` subcommand. It imports what it needs when it runs, so `--help` never loads JAX."""

from pathlib import Path
from time import monotonic
from typing import Annotated

import typer

from canter.cli.options import Plugins, add_flags, option
from canter.cli.surroundings import freeze_imports, results_only


def tune(
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="A Gymnasium id, file.py:make or a YAML file.")
    ],
    out: Annotated[Path, option("--out", "DIR", "The search's folder. It gets best.yaml.")],
    algo: Annotated[
        str | None, option("--algo", "KIND", "The learner. By default it is searched too.")
    ] = None,
    steps: Annotated[
        str | None, option("--steps", "N", "Each trial's decisions. By default fitted to --time.")
    ] = None,
    trials: Annotated[str | None, option("--trials", "N", "The most trials in all.")] = None,
    time: Annotated[
        str | None, option("--time", "30m", "For the whole search. With no --trials, 30m.")
    ] = None,
    space: Annotated[
        Path | None, option("--space", "FILE", "The settings to search, and their ranges.")
    ] = None,
    assignments: Annotated[
        list[str] | None, option("--set", "KEY=VALUE", "A setting that is fixed, not searched.")
    ] = None,
    plugins: Plugins = None,
    seeds: Annotated[int, typer.Option(metavar="N", help="Fresh seeds for each finalist.")] = 5,
    workers: Annotated[
        int | None, option("--workers", "N", "Trials at a time. By default one for each core.")
    ] = None,
    storage: Annotated[
        str | None, option("--storage", "URL", "A database that several machines share.")
    ] = None,
) -> None:
    """Search for the best settings. The same command on the same DIR goes on with the search."""
    began = monotonic()
    from canter.config.layers import SettingLayers
    from canter.config.targets import add_target
    from canter.training.display import Display
    from canter.tuning.request import budget_of
    from canter.tuning.tune import request_of, run_search

    freeze_imports()
    layers, fixed = SettingLayers(), SettingLayers()
    add_target(layers, target)
    flags = {"--algo": ("learner.kind", algo), "--steps": ("steps", steps)}
    for each in (layers, fixed):
        add_flags(each, assignments, plugins, flags)
    request, budget = request_of(layers, fixed, None, space), budget_of(trials, time, seeds)
    with results_only(), Display():
        try:
            result = run_search(request, budget, out, storage, workers, began)
        except KeyboardInterrupt:
            print("Stopped. The same command goes on with the search.")
            raise
    print(f"{result}\nTrain the winner with: canter train {result.file}")
