"""The return of an imported SB3 model, and of each evaluation as its fine-tuning begins."""

import argparse
import tempfile
from pathlib import Path

import canter
from canter.runs.yaml_files import parse_yaml


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("env")
    parser.add_argument("--normalizer")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--every", type=int, default=2000, help="steps between evaluations")
    parser.add_argument("--episodes", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--settings", default="{}", help="further settings, as YAML")
    arguments = parser.parse_args()
    evaluation = {"every": arguments.every, "episodes": arguments.episodes, "result": "latest"}
    settings = {"evaluation": evaluation, "metrics.every": arguments.every}
    settings |= parse_yaml(arguments.settings, "--settings")
    with tempfile.TemporaryDirectory() as run:
        env, normalizer = arguments.env, arguments.normalizer
        agent = canter.import_sb3(
            arguments.model, run, normalizer=normalizer, env=env, progress=False
        )
        score = canter.evaluate(agent, env, 2 * arguments.episodes)
        spread = f"{score.mean_return:.0f} +- {score.std_return:.0f}"
        print(f"{agent.provenance.imported_from} on {env}: {spread}")
        for seed in range(arguments.seeds):
            print(f"  seed {seed}:", end="")
            canter.train(
                env,
                None,
                arguments.steps,
                seed,
                None,
                settings,
                show,
                warm_start=run,
                progress=False,
            )
            print()


def show(report: canter.Report) -> None:
    if "eval/mean_return" in report.metrics:
        print(f" {report.metrics['eval/mean_return']:.0f}", end="", flush=True)


if __name__ == "__main__":
    main()
