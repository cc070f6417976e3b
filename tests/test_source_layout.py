"""The source stays easy to find. import-linter checks its layers."""

import ast

from tests.helpers import ROOT

PACKAGE = ROOT / "megatron_pp"
MOST_MODULES = 20


def test_no_folder_but_families_has_over_twenty_modules():
    packages = [init.parent for top in (PACKAGE, ROOT / "tests") for init in top.rglob("__init__.py")]
    counts = {package: len(list(package.glob("*.py"))) for package in packages}
    assert [folder.name for folder, count in counts.items() if count > MOST_MODULES] == ["families"]


def test_every_module_says_what_it_is():
    modules = [path for path in PACKAGE.rglob("*.py") if path.name != "__main__.py"]
    assert modules and [path for path in modules if not ast.get_docstring(ast.parse(path.read_text()))] == []
