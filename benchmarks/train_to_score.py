"""One run of Canter, until an evaluation reaches a score. Prints one JSON object.

The job names the `env`, `algo`, `seed` and `threshold`, the budget of `steps` that the schedules
span, and the evaluations' `every` and `episodes`. Like the peers, the run writes no files.
"""

import json
import sys
from typing import Any

import canter


def main(job: dict[str, Any]) -> None:
    latest = {}

    def watch(report: canter.Report) -> None:
        if (score := report.metrics.get("eval/mean_return")) is not None:
            latest.update(evaluated=report.step, score=score)
            if score >= job["threshold"]:
                report.stop()

    settings = {"evaluation": {"every": job["every"], "episodes": job["episodes"]}}
    arguments = {name: job[name] for name in ("algo", "steps", "seed")}
    canter.train(job["env"], **arguments, settings=settings, callback=watch, progress=False)
    print(json.dumps(latest))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
