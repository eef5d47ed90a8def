"""Lists the rules of `heuristics/pick`, and switches one off at a time. `rule_worth.py` uses it.

The heuristics need no switches of their own. Their functions are compiled again in memory, with every
condition passed through `Switches.answer`, which can overrule it. So a new rule is found by itself.

| A rule's kind | Is | Switched off, it |
|---|---|---|
| view | `grouped`, `peeled` or `staged` | is pinned to False |
| regime | a test in `regimes.py` that returns a regime | never matches, so the next one does |
| question | a function that returns a bool | always gives the answer that it gives most often |
| branch | any other `if`, or one of a question's reasons to say yes | is never taken |
"""

import ast
import importlib
import pkgutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import heuristics.pick
from heuristics import Device, Problem
from heuristics.pick.draft import VIEW_FIELDS
from heuristics.pick.scheduling import Decision, decide

KINDS = ("view", "regime", "question", "branch")
# These describe the problem, keep a pick legal, or serve callers who ask for more than speed.
WITHOUT_RULES = ("draft", "facts", "invariance", "refitting", "repertoire", "scheduling", "solver")
HOOK = "_switched"


class Rule(NamedTuple):
    kind: str
    name: str
    place: str


def modules() -> list[ModuleType]:
    names = (found.name for found in pkgutil.iter_modules(heuristics.pick.__path__))
    return [importlib.import_module(f"heuristics.pick.{name}") for name in names]


def _tree(module: ModuleType) -> ast.Module:
    return ast.parse(Path(str(module.__file__)).read_text("utf-8"))


def regimes() -> set[str]:
    """With those that take whatever is left, and so cannot be switched off."""
    return {name for module in modules() for node in ast.walk(_tree(module)) if (name := _regime_of(node))}


def constants() -> list[str]:
    """The named numbers, and tables of numbers, that the modules define."""
    return [
        node.id
        for module in modules()
        for statement in _tree(module).body
        if isinstance(statement, ast.Assign)
        for node in ast.walk(statement.targets[0])
        if isinstance(node, ast.Name) and node.id.isupper() and _is_numeric(vars(module)[node.id])
    ]


def _is_numeric(value: object) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, tuple | dict) else isinstance(value, int | float)


def _regime_of(node: ast.AST) -> str | None:
    match node:
        case ast.Return(ast.Call(ast.Name("Regime"), [ast.Constant(str(name)), *_])):
            return name
    return None


class Switches:
    def __init__(self) -> None:
        self.rules = [Rule("view", field, "scheduling.py") for field in VIEW_FIELDS]
        self.answers: Counter[tuple[int, bool]] = Counter()
        """How often each rule, by its number, gave each answer since this was last cleared."""
        self._forced: dict[int, bool] = {}

    def answer(self, number: int, value: Any) -> Any:
        self.answers[number, bool(value)] += 1
        return self._forced.get(number, value)

    def decide(self, problem: Problem, device: Device) -> Decision:
        """With every rule on. Afterwards `answers` has those of this pick."""
        self.answers.clear()
        decision = decide(problem, device, {})
        for number, field in enumerate(VIEW_FIELDS):
            self.answers[number, getattr(decision.params, field)] += 1
        return decision

    def decide_without(self, number: int, answer: bool, problem: Problem, device: Device) -> Decision:
        """With one rule always giving `answer`. Raises whatever the heuristic then does."""
        rule = self.rules[number]
        self._forced = {number: answer}
        try:
            return decide(problem, device, {rule.name: answer} if rule.kind == "view" else {})
        finally:
            self._forced = {}


@contextmanager
def switches() -> Iterator[Switches]:
    """Code objects are swapped, and not names, since modules import each other's functions by name."""
    found, originals = Switches(), {}
    chosen = [module for module in modules() if module.__name__.rpartition(".")[2] not in WITHOUT_RULES]
    try:
        for module in chosen:
            tree, path = _tree(module), Path(str(module.__file__))
            functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
            for function in functions.values():
                _add_hooks(function, path, found.rules)
            vars(module)[HOOK] = found.answer
            for code in compile(ast.fix_missing_locations(tree), path, "exec").co_consts:
                if isinstance(code, CodeType) and code.co_name in functions:
                    target = vars(module)[code.co_name]
                    originals[target], target.__code__ = target.__code__, code
        yield found
    finally:
        for target, code in originals.items():
            target.__code__ = code
        for module in chosen:
            vars(module).pop(HOOK, None)


def _add_hooks(function: ast.FunctionDef, path: Path, rules: list[Rule]) -> None:
    def new(kind: str, name: str, node: ast.stmt | ast.expr) -> int:
        rules.append(Rule(kind, name, f"{path.name}:{node.lineno}"))
        return len(rules) - 1

    def hooked(number: int, value: ast.expr) -> ast.expr:
        return ast.Call(ast.Name(HOOK, ast.Load()), [ast.Constant(number), value], [])

    def branch(test: ast.expr) -> ast.expr:
        if isinstance(test, ast.Constant) or _serves_pins(test):
            return test
        return hooked(new("branch", f"{function.name}: {ast.unparse(test)}", test), test)

    nodes = list(ast.walk(function))
    for node in nodes:
        if isinstance(node, ast.If) and (regime := _regime_of(node.body[-1])):
            if not any(getattr(part, "attr", None) in VIEW_FIELDS for part in ast.walk(node.test)):
                node.test = hooked(new("regime", regime, node), node.test)
        elif isinstance(node, ast.If | ast.IfExp) and not _only_words(node):
            node.test = branch(node.test)
    if isinstance(function.returns, ast.Name) and function.returns.id == "bool":
        question = new("question", function.name, function)
        returns = [node for node in nodes if isinstance(node, ast.Return)]
        for node in returns:
            match node.value:
                case ast.BoolOp(ast.Or(), reasons):
                    reasons[:] = map(branch, reasons)
                case ast.expr() if len(returns) > 1 and "draft.choose" not in ast.unparse(node):
                    node.value = branch(node.value)
            node.value = hooked(question, node.value)


def _only_words(node: ast.AST) -> bool:
    """Whether it only chooses the text of a reason."""
    match node:
        case ast.If(_, body, orelse):
            return all(map(_only_words, body + orelse))
        case ast.IfExp(_, body, orelse):
            return _only_words(body) and _only_words(orelse)
        case ast.Assign(_, value) | ast.AugAssign(_, _, value):
            return _only_words(value)
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))


def _serves_pins(test: ast.expr) -> bool:
    """Whether it only asks what the caller pinned."""
    if isinstance(test, ast.BoolOp):
        return (any if isinstance(test.op, ast.And) else all)(map(_serves_pins, test.values))
    match test:
        case ast.Compare(_, [ast.In()], [asked]) | ast.Call(ast.Attribute(asked, "get"), [_]):
            return ast.unparse(asked).endswith("pins")
    return False
