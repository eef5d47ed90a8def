"""A kernel's identity: a digest of its whole program, and of our code that it calls. It imports no Triton."""

import ast
import hashlib
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import schedulers
from schedulers.codegen.program import Program

OUR_PACKAGES = ("heuristics", "schedulers")
LIBRARY = "schedulers.codegen.device_library"
# It gives Triton the options that a program does not hold.
COMPILER = ("schedulers.runtime.compiler", "compile_code")

Name = tuple[str, str]  # a module, and a name at its top level
_parsing = threading.Lock()  # Python 3.11 raises a SystemError if two threads parse at once


def _parsed(source: str | bytes) -> ast.Module:
    with _parsing:
        return ast.parse(source)


def digest(*texts: str) -> str:
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:12]


class Essence(NamedTuple):
    """What is left of generated source without its variables' names, its comments and its layout."""

    digest: str
    calls: frozenset[str]
    """The names that it takes from elsewhere."""


def fingerprint(program: Program) -> str:
    """Changes with the code, arguments and launch, and not with names, comments or where a function lies."""
    return digest(*map(_fingerprint_of_kernel, program.chain))


def _fingerprint_of_kernel(program: Program) -> str:
    code, source = program.code, essence(program.code.source)
    arguments = tuple(argument._replace(name="") for argument in code.arguments)
    nameless = replace(program, code=code._replace(source=source.digest, arguments=arguments), tails=())
    return digest(repr(nameless), _reached(frozenset((LIBRARY, name) for name in source.calls)))


@lru_cache(4096)
def essence(source: str) -> Essence:
    texts, calls = [], set[str]()
    module = _parsed(source)
    for statement in module.body[ast.get_docstring(module) is not None :]:
        if isinstance(statement, ast.FunctionDef):
            _join_phases(statement.body)
            calls |= _number_variables(statement)
        if not isinstance(statement, ast.ImportFrom):  # what it imports counts by its code
            texts.append(_written(statement))
    return Essence(digest(*texts), frozenset(calls))


def _join_phases(body: list[ast.stmt]) -> None:
    """Two branches in a row for the same phases are as one, since Triton compiles only what is inside."""
    joined: list[ast.stmt] = []
    for statement in body:
        match [*joined[-1:], statement]:
            case [ast.If(orelse=[]) as first, ast.If(orelse=[]) as second] if _same_phases(
                first.test, second.test
            ):
                first.body += second.body
            case _:
                joined.append(statement)
    body[:] = joined
    for statement in body:
        if isinstance(statement, ast.If | ast.For):
            _join_phases(statement.body)


def _same_phases(first: ast.expr, second: ast.expr) -> bool:
    names = {node.id for node in ast.walk(first) if isinstance(node, ast.Name)}
    return names <= {"FIRST", "LAST"} and ast.dump(first) == ast.dump(second)


def _number_variables(function: ast.FunctionDef) -> set[str]:
    """Renames its arguments and variables by the order in which they come. Returns all other names."""
    names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
    arguments = function.args.args
    own = dict.fromkeys([*(a.arg for a in arguments), *(n.id for n in names if isinstance(n.ctx, ast.Store))])
    numbered = {name: f"_{number}" for number, name in enumerate(own)}
    others = {node.id for node in names} - own.keys()
    for argument in arguments:
        argument.arg = numbered[argument.arg]
    for node in names:
        node.id = numbered.get(node.id, node.id)
    return others


def _written(statement: ast.stmt) -> str:
    # Python versions differ in which quotes they write back.
    return re.sub(r"""[\\'"]""", "", ast.unparse(statement))


def _imports(statements: Iterable[ast.stmt]) -> Iterator[tuple[str, Name]]:
    for statement in statements:
        if isinstance(statement, ast.ImportFrom) and (module := statement.module or "").startswith(
            OUR_PACKAGES
        ):
            for alias in statement.names:
                if alias.name == "*":
                    yield from ((name, (module, name)) for name in _top_level(module)[0] if name[0] != "_")
                else:
                    yield alias.asname or alias.name, (module, alias.name)


@cache
def _reached(called: frozenset[Name]) -> str:
    """A digest of these definitions, and of all that they use in turn."""
    seen: set[Name] = set()
    waiting, code = [*called, COMPILER], []
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            definitions, imported = _top_level(name[0])
            waiting += [imported[name[1]]] if name[1] in imported else []
            for text, used in definitions.get(name[1], ()):
                code.append(text)
                waiting += [(name[0], other) for other in used]
    return digest(*sorted(code))


@cache
def _top_level(module: str) -> tuple[dict[str, list[tuple[str, set[str]]]], dict[str, Name]]:
    """Each name's definitions, as their code and the names in it; and the names that come from elsewhere."""
    statements = list(_unconditional(_parsed(_file_of(module).read_bytes()).body))
    definitions = defaultdict(list)
    for statement in statements:
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            defined = [statement.name]
            statement.body = statement.body[ast.get_docstring(statement) is not None :]
        else:
            defined = [node.id for node in names if isinstance(node.ctx, ast.Store)]
        for name in defined:
            definitions[name].append((_written(statement), {node.id for node in names}))
    return definitions, dict(_imports(statements))


def _file_of(module: str) -> Path:
    """Asking Python for it would import its package, and with that Triton."""
    path = Path(schedulers.__file__).parents[1].joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def _unconditional(statements: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """With both branches of an `if`, such as a function's forms for the GPU and for the interpreter."""
    for statement in statements:
        if isinstance(statement, ast.If):
            yield from _unconditional([*statement.body, *statement.orelse])
        else:
            yield statement
