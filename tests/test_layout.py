"""Imports run one way, and no code outside a method's own files asks which method it is."""

import ast
import re
from importlib.util import resolve_name

import pytest
from helpers import REPOSITORY

LEVELS = {
    "fumo_priors": "errors runtime settings images priors store datasets scorers jobs report interface",
    "fumo_train": "settings data methods runs inference evaluation training demo",
}


def imports(package):
    """(importing file, its folder or module, imported module)."""
    for file in (REPOSITORY / package).rglob("*.py"):
        parts = file.relative_to(REPOSITORY).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield file, parts[1], resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))


@pytest.mark.parametrize("package", LEVELS)
def test_imports_run_one_way(package):
    order = LEVELS[package].split()
    for file, place, imported in imports(package):
        top, level, *_ = [*imported.split("."), None]
        if top == package and level:
            assert order.index(level) <= order.index(place), (file, imported)
        elif top in LEVELS and top != package:
            assert top == "fumo_priors" and level in (None, "interface"), (file, imported)


def test_only_a_methods_own_files_know_its_name():
    asks = re.compile(r'(kind|name)\W* (==|!=|in) \(?"(coarse|refine|ragnet|scorer)"')
    files = [file for file in (REPOSITORY / "fumo_train").rglob("*.py") if "methods" not in file.parts]
    assert len(files) > 20 and not [file for file in files if asks.search(file.read_text())]
