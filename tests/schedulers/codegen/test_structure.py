"""What keeps the generator's choices apart."""

import ast
from pathlib import Path

import pytest

from schedulers import codegen

ROOT = Path(codegen.__file__).parent
TREES = {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}
# Each kind of choice, and the files of it that others may build on.
INTERFACES = {
    "exchanges": {"exchange"},
    "prefetch": {"prefetch"},
    "residency": {"residence"},
}


def files_with(test):
    return {name for name, tree in TREES.items() if any(map(test, ast.walk(tree)))}


def test_only_the_decoder_reads_params():
    assert files_with(lambda node: isinstance(node, ast.Attribute) and node.attr == "params") == {
        "choices.py"
    }


@pytest.mark.parametrize("folder", INTERFACES)
def test_only_the_decoder_knows_which_choices_there_are(folder):
    def imports_a_choice(node):
        package, _, module = (node.module if isinstance(node, ast.ImportFrom) else "").rpartition(".")
        return package == f"schedulers.codegen.{folder}" and module not in INTERFACES[folder]

    assert {name for name in files_with(imports_a_choice) if not name.startswith(folder)} == {"choices.py"}


def test_no_two_files_of_the_device_library_define_the_same_public_name():
    """A kernel imports them all, so the later one would silently take the other's place."""
    homes = {}
    for name, tree in TREES.items():
        for node in ast.walk(tree) if name.startswith("device_library") else ():
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                assert homes.setdefault(node.name, name) == name, node.name
    assert homes["ratio"] == "device_library/functions.py"
