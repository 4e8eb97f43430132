"""Self-play and cooperation on PettingZoo environments. It needs the `multiagent` extra."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from harness import HERE, measure, print_header, print_row, score, steady_rate, train

import canter

EXAMPLES = HERE.parent / "examples"
GAME = EXAMPLES / "connect-four.yaml"


def connect_four(seeds: Sequence[int], out: Path) -> None:
    """Against itself at a sixth, a third and two thirds of the run, both sides draw their moves."""
    print_header(
        "Seed", "Wins against random, moving first", "Second", "Against its earlier selves"
    )
    for seed in seeds:
        agents = []
        keep = lambda report: agents.append(report.agent)  # noqa: B023, E731
        agent = canter.train(GAME, seed=seed, callback=keep, progress=False)
        seats = canter.evaluate(agent, GAME, 1000, against="random").by_team.values()
        matches = (
            canter.evaluate(
                agent, GAME, 400, against=agents[len(agents) * n // 6], deterministic=False
            )
            for n in (1, 2, 4)
        )
        records = "; ".join(f"{x.wins}-{x.draws}-{x.losses}" for x in matches)
        print_row([seed, *(f"{record[0] / sum(record):.1%}" for record in seats), records])


def sacrifice(seeds: Sequence[int], out: Path) -> None:
    print_header("Learner", "Success for each seed")
    for kind in ("poca", "ppo"):
        rates = []
        for seed in seeds:
            train(EXAMPLES / "poca-sacrifice.yaml", out, {"seed": seed, "learner.kind": kind})
            rates.append(score(out, episodes=400)["success_rate"])
        print_row([kind, "; ".join(f"{rate:.2f}" for rate in rates)])


def cost(seeds: Sequence[int], out: Path) -> None:
    """Decisions a second in connect four. Under self-play, the opponent makes half of them."""
    print_header("Seed", "Plain", "Self-play, all", "Share", "Self-play, the learner's", "Share")
    (plain := out.with_name("plain.yaml")).write_text(
        GAME.read_text().replace("\nself_play", "\n#")
    )
    for seed in seeds:
        settings = {"seed": seed, "steps": 100_000, "evaluation.every": 0}
        usual, rows = (train(file, out, settings)[1] for file in (plain, GAME))
        base, learned = (steady_rate(each, 20_000) for each in (usual, rows))
        every = learned * (1 + statistics.fmean(row["self_play/opposing_ratio"] for row in rows))
        cells = (
            text for rate in (every, learned) for text in (f"{rate:,.0f}", f"{rate / base:.0%}")
        )
        print_row([seed, f"{base:,.0f}", *cells])


if __name__ == "__main__":
    measure(__doc__, connect_four, sacrifice, cost)
