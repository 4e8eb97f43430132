"""How much faster two workers step Hopper-v5 than one process does, with no policy in the way."""

import argparse
import statistics
import time
from contextlib import closing

import numpy as np
from harness import print_header, print_row

from canter.envs.factory import EnvFactory
from canter.envs.host.base import HostEnvs
from canter.envs.opening import open_envs
from canter.envs.settings import EnvSettings


def rate(envs: HostEnvs, ticks: int) -> float:
    """Steps a second, over the same episodes and random actions each time."""
    actions = np.random.default_rng(0).uniform(-1, 1, (ticks, *envs.records["action"].shape))
    envs.records["episode"] = np.arange(envs.lanes)
    envs.reset(seed=0)
    began = time.perf_counter()
    for action in actions:
        envs.records["action"] = action
        envs.step()
    return ticks * envs.lanes / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", type=int, default=[16, 32])
    parser.add_argument("--steps", type=int, default=16_000)
    options = parser.parse_args()
    print_header("Environments", "One process", "Two workers", "Ratio")
    for count in options.envs:
        one, two = (EnvFactory.find(EnvSettings(id="Hopper-v5", workers=n)) for n in (0, 2))
        with closing(open_envs(one, count)) as alone, closing(open_envs(two, count)) as shared:
            ticks = options.steps // count
            pairs = [(rate(alone, ticks), rate(shared, ticks)) for _ in range(3)]
        ratios = [second / first for first, second in pairs]
        medians = (f"{statistics.median(rates):,.0f}" for rates in zip(*pairs, strict=True))
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print_row([count, *medians, f"{statistics.median(ratios):.2f} ({each})"])


if __name__ == "__main__":
    main()
