"""The commands with only Canter's own dependencies, and none of its extras."""

import pytest
from helpers import WALK, tiny, write_settings

WITHOUT_EXTRAS = """
import importlib.metadata, sys
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

needed, waiting = set(), ["canter"]
while waiting:
    needed.add(name := canonicalize_name(waiting.pop()))
    for each in map(Requirement, importlib.metadata.requires(name) or ()):
        is_wanted = not each.marker or each.marker.evaluate({"extra": ""})
        waiting += [each.name] * (is_wanted and canonicalize_name(each.name) not in needed)
for module, homes in importlib.metadata.packages_distributions().items():
    if module != "__pycache__" and not needed & set(map(canonicalize_name, homes)):
        sys.modules[module] = None

from canter.cli import main
for command in sys.argv[1:]:
    sys.argv[1:] = command.split()
    try:
        main()
    except SystemExit as end:
        print("exit code", end.code or 0)
"""


@pytest.mark.slow
def test_the_base_commands_work_and_the_others_name_their_extra(python, tmp_path):
    write_settings(tmp_path / "walk.yaml", tiny(env={"id": WALK}))
    for name in ("a.demo", "a.onnx"):
        (tmp_path / name).write_bytes(b"some bytes")
    (tmp_path / "trainer.yaml").write_text("behaviors: {Ball: {trainer_type: ppo}}")
    base = "train walk.yaml --steps 128 --out run", "resume run --steps 256", "eval run"
    others = (
        *("export run --out b.onnx", "report run", "record run --out demos"),
        *("inspect a.demo", "inspect a.onnx", "train a.demo", "unity trainer.yaml"),
        "tune walk.yaml --out search",
    )
    result = python("-c", WITHOUT_EXTRAS, *base, "inspect run", *others)
    codes = [line.split()[-1] for line in result.out.splitlines() if line.startswith("exit code")]
    assert codes == ["0"] * 4 + ["2"] * len(others), result.err
    assert result.err.count("pip install") == len(others), result.err
