"""Checks that two versions of Canter train to the same results, bit for bit.

Each version trains one tiny run of each kind. The runs' checkpoints, agents, metrics and settings
are then compared, apart from timings. The exit code is 1 if any kind differs or fails to train.

    python scripts/compare_commits.py HEAD . --keep build/compared --only ppo jax-ppo
"""

import argparse
import io
import shutil
import subprocess
import sys
import tempfile
import zipfile
from fnmatch import fnmatchcase
from pathlib import Path

from comparison.contents import contents
from comparison.kinds import KINDS
from comparison.steps import ROOT
from comparison.training import LOG, is_trained, train_kinds


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="kinds:\n  " + "\n  ".join(KINDS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("before", help="a git revision, or a folder that holds src/canter")
    add("after", help="the same; a folder is copied first, so it may be edited meanwhile")
    add("--only", nargs="+", default=["*"], metavar="KIND", help="names or patterns, as 'jax-*'")
    add("--keep", type=Path, metavar="DIR", help="keep the runs here, and reuse a revision's runs")
    add("--optimise", action="store_true", help="compile as users do, not at XLA's quick level 0")
    add("--ignore", nargs="+", default=[], metavar="PATTERN", help="names that are meant to differ")
    add("--show", type=int, default=5, metavar="N", help="differences to list for each kind")
    options = parser.parse_args()
    for pattern in options.only:
        if not any(fnmatchcase(kind, pattern) for kind in KINDS):
            parser.error(f"no kind matches '{pattern}'. The kinds are {', '.join(KINDS)}.")
    return options


def matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", "-C", ROOT, *arguments])


def commit_of(tree: str) -> str | None:
    """The commit that `tree` names, or None if `tree` is a folder of source."""
    if Path(tree, "src/canter").is_dir():
        return None
    try:
        return git("rev-parse", "--verify", "--quiet", f"{tree}^{{commit}}").decode().strip()
    except subprocess.CalledProcessError:
        sys.exit(f"error: '{tree}' is neither a git revision nor a folder that holds src/canter.")


def trained_side(tree: str, role: str, kinds: list[str], keep: Path, *, optimise: bool) -> Path:
    """The folder with the runs of `tree`. Only a commit's runs are reused, as a folder changes."""
    commit = commit_of(tree)
    side = keep / ((commit[:12] if commit else role) + "-optimised" * optimise)
    missing = [kind for kind in kinds if not (commit and is_trained(side, kind))]
    print(f"{role}: {tree}, with {len(missing)} of {len(kinds)} kinds to train", flush=True)
    if missing:
        shutil.rmtree(side / "src", ignore_errors=True)
        if commit:
            zipfile.ZipFile(io.BytesIO(git("archive", "--format=zip", commit, "src"))).extractall(
                side
            )
        else:
            shutil.copytree(Path(tree, "src/canter"), side / "src/canter")
        # Each process that a run starts would otherwise compile the source anew.
        subprocess.run([sys.executable, "-m", "compileall", "-q", side / "src"], check=False)
        train_kinds(side, missing, keep / "cache", optimise=optimise)
    return side


def compare(kind: str, sides: list[Path], ignored: list[str], shown: int) -> bool:
    """Prints how the two sides' runs of one kind differ, and returns whether they are the same."""
    for side in sides:
        if not is_trained(side, kind):
            log = side / kind / LOG
            lines = log.read_text().splitlines() if log.exists() else ["The kind never started."]
            print(f"FAILED     {kind}: {log}", *lines[-shown:], sep="\n    ")
            return False
    before, after = (contents(side / kind) for side in sides)
    names = [name for name in before | after if not matches(name, ignored)]
    differing = [name for name in names if before.get(name) != after.get(name)]
    if not names:
        print(f"FAILED     {kind}: there is nothing to compare")
    elif differing:
        print(f"DIFFERENT  {kind}: {len(differing)} of {len(names)} values")
    else:
        print(f"identical  {kind}: {len(names)} values")
    for name in differing[:shown]:
        print(f"    {name}: {before.get(name, 'absent')} -> {after.get(name, 'absent')}")
    return bool(names) and not differing


def main() -> int:
    options = parse_arguments()
    kinds = [kind for kind in KINDS if matches(kind, options.only)]
    trees = {"before": options.before, "after": options.after}
    for tree in trees.values():
        commit_of(tree)  # A mistyped name is refused before minutes of training.
    with tempfile.TemporaryDirectory() as scratch:
        keep = Path(options.keep or scratch).resolve()
        sides = [
            trained_side(tree, role, kinds, keep, optimise=options.optimise)
            for role, tree in trees.items()
        ]
        same = sum(compare(kind, sides, options.ignore, options.show) for kind in kinds)
    print(f"{same} of {len(kinds)} kinds are identical.")
    return int(same < len(kinds))


if __name__ == "__main__":
    sys.exit(main())
