"""The tests are laid out like the source, and share code only through `tests/support`."""

import re

from manual import ROOT

TESTS = ROOT / "tests"


def test_no_test_module_imports_another():
    imports = re.compile(r"^\s*(from|import) test_", re.MULTILINE)
    files = TESTS.rglob("*.py")
    assert not [file for file in files if imports.search(file.read_text(encoding="utf-8"))]


def test_each_package_has_its_tests_in_a_folder_of_the_same_name():
    packages = {path.stem for path in (ROOT / "src/canter").glob("[a-z]*") if path.stem != "py"}
    folders = {file.relative_to(TESTS).parts[0] for file in TESTS.glob("*/**/test_*.py")}
    assert folders == packages | {"compatibility"}
