"""Imports run one way: among the packages, and among their modules."""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each may import only those before it.
PACKAGES = ("heuristics", "schedulers", "reduction_schedulers", "shmoo")


def nodes(node, types_too):
    yield node
    only_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if only_types and not types_too else ast.iter_child_nodes(node):
        yield from nodes(child, types_too)


def imported(node, package):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        base = resolve_name("." * node.level + (node.module or ""), package)
        return [f"{base}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
        return [name.value for name in node.args[:1] if isinstance(name, ast.Constant)]
    return []


def import_graph(root, types_too):
    """The project's modules that each one imports, also inside a function."""
    paths = [path.relative_to(root) for package in PACKAGES for path in root.glob(f"{package}/**/*.py")]
    modules = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): path for path in paths}
    graph = {}
    for module, path in modules.items():
        tree, package = ast.parse((root / path).read_text("utf-8")), ".".join(path.parent.parts)
        names = [name for node in nodes(tree, types_too) for name in imported(node, package)]
        graph[module] = {name if name in modules else name.rpartition(".")[0] for name in names} & set(
            modules
        )
    return graph


def check_for_cycles(root):
    """An import that only a type checker reads never runs, and so closes no cycle."""
    TopologicalSorter(import_graph(root, types_too=False)).prepare()


def against_the_direction(root):
    def rank(module):
        return PACKAGES.index(module.partition(".")[0])

    graph = import_graph(root, types_too=True)
    return [(module, other) for module in graph for other in graph[module] if rank(other) > rank(module)]


def test_no_modules_import_each_other():
    check_for_cycles(ROOT)


def test_no_package_imports_a_later_one():
    assert against_the_direction(ROOT) == []


@pytest.mark.parametrize(
    "line", ["import shmoo.b", "from shmoo import b", "from shmoo.b import c", "import_module('shmoo.b')"]
)
def test_an_import_inside_a_function_counts(line, tmp_path):
    for name, text in {"schedulers/a.py": f"def f(): {line}", "shmoo/b.py": "import schedulers.a"}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    assert against_the_direction(tmp_path) == [("schedulers.a", "shmoo.b")]
    with pytest.raises(CycleError):
        check_for_cycles(tmp_path)
