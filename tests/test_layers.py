"""Imports run one way."""

import ast

from tests.support import ROOT

LAYERS = [
    "constants",
    "errors",
    "_kernels",
    "dtypes",
    "storage",
    "quant",
    "metadata",
    "security",
    "model",
    "container",
    "aprender",
    "formats",
    "conversion",
    "api",
    "torch",
    "cli",
    "__main__",
]


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_part_imports_only_from_those_before_it():
    files = [file for file in (ROOT / "apr").rglob("*.py") if file != ROOT / "apr" / "__init__.py"]
    assert files
    for file in files:
        layer = file.relative_to(ROOT / "apr").parts[0].removesuffix(".py")
        allowed = LAYERS[: LAYERS.index(layer) + 1]
        for name in imported_by(file):
            package, _, rest = name.partition(".")
            assert package != "apr" or rest.partition(".")[0] in allowed, f"{file} imports {name}"
