"""Imports point down the layers that docs/architecture.md lists."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "gibbs_jax"


def depths():
    table = (ROOT / "docs/architecture.md").read_text().split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    return {name: depth for depth, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}


def imports():
    """Each file, its layer, and the path of a name that it imports."""
    for path in sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}):
        file, tree = path.relative_to(PACKAGE), ast.parse(path.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{file} has a relative import."
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    top, *names = (start + alias.name).split(".")
                    if top == "gibbs_jax" and names not in ([], ["__version__"]):
                        yield (file.as_posix(), Path(file.parts[0]).stem, names)


def test_every_part_of_the_package_has_a_layer():
    assert {path.stem for path in PACKAGE.glob("[a-z]*")} - {"py"} == depths().keys()


def test_imports_point_down():
    depth = depths()
    upward = [(file, names) for file, layer, names in imports() if depth[names[0]] < depth[layer]]
    assert upward == []


def test_private_names_stay_in_their_file_and_private_files_in_their_layer():
    private = [
        (file, names)
        for file, layer, names in imports()
        if any(name.startswith("_") for name in (names[2:] if names[0] == layer else names))
    ]
    assert private == []
