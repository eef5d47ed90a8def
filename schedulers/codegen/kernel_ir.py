"""A kernel as a tree of statements, the builder that makes one, and the printer. Expressions are strings."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

INDENT = "    "


class Assign(NamedTuple):
    targets: str | tuple[str, ...]
    """One variable, or those into which a tuple is unpacked."""
    source: str


class Do(NamedTuple):
    """A call that is made for its effect."""

    source: str
    why: str = ""


class Heading(NamedTuple):
    text: str


class If(NamedTuple):
    condition: str
    body: list["Statement"]
    constant: bool = False
    """The condition is known when the kernel is compiled."""


class For(NamedTuple):
    variable: str
    values: str
    body: list["Statement"]


Statement = Assign | Do | Heading | If | For


class Function(NamedTuple):
    name: str
    arguments: Sequence[Sequence[str]]
    """In groups, each of which is printed on a line."""
    body: list[Statement]
    returns: Sequence[str] = ()
    is_kernel: bool = False
    """The host launches it. Other functions are called on the device."""


class Names:
    """What a variable from `Builder.let` is called in this scope: `names.mask`, or `names["v3"]`."""

    def __init__(self) -> None:
        self.scopes = ChainMap[str, str]()

    def __getitem__(self, name: str) -> str:
        return self.scopes[name]

    def __getattr__(self, name: str) -> str:
        return self[name]


class Builder:
    """Collects the statements of one function. A branch or a loop with nothing in it is left out."""

    def __init__(self) -> None:
        self.body: list[Statement] = []
        self.names = Names()
        self._open, self._suffix = self.body, ""

    def let(self, **sources: str) -> None:
        """Defines variables of the current scope, in one statement."""
        own = {name: name + self._suffix for name in sources}
        first, *others = own.values()
        self.assign((first, *others) if others else first, ", ".join(sources.values()))
        self.names.scopes.update(own)

    def assign(self, targets: str | Sequence[str], source: str) -> None:
        """Sets variables that have the same name in every scope."""
        self._open.append(Assign(targets if isinstance(targets, str) else tuple(targets), source))

    def append(self, name: str, source: str) -> None:
        """To a tuple, which is how unrolled code keeps a list in registers."""
        self.assign(name, f"{name} + ({source},)")

    def do(self, source: str, why: str = "") -> None:
        self._open.append(Do(source, why))

    def barrier(self, why: str) -> None:
        """Waits for all the block's threads."""
        self.do("tl.debug_barrier()", why)

    def heading(self, text: str) -> None:
        self._open.append(Heading(text))

    @contextmanager
    def scope(self, suffix: str) -> Iterator[None]:
        """What `let` defines inside gets `suffix`, and leaves the outer variable of that name as it is.

        Python has no such scopes, and Triton refuses a loop that gives a variable another shape than it had.
        """
        outer = self.names.scopes, self._suffix
        self.names.scopes, self._suffix = self.names.scopes.new_child(), self._suffix + suffix
        yield
        self.names.scopes, self._suffix = outer

    def when(self, condition: str | None, constant: bool = False) -> AbstractContextManager[None]:
        """With no condition, always. Neighbours with the same constant condition become one branch."""
        if condition is None:
            return nullcontext()
        last = self._open[-1] if self._open else None
        if constant and isinstance(last, If) and last.constant and last.condition == condition:
            self._open.pop()
            return self._inside(last)
        return self._inside(If(condition, [], constant))

    def loop(
        self, variable: str, start: int | str, stop: str, step: int | str, stages: int = 1
    ) -> AbstractContextManager[None]:
        """Triton keeps the loads of `stages` iterations in flight."""
        return self._inside(For(variable, f"loop({start}, {stop}, {step}, num_stages={stages})", []))

    def unrolled(self, variable: str, *bounds: int | str) -> AbstractContextManager[None]:
        return self._inside(For(variable, f"tl.static_range({', '.join(map(str, bounds))})", []))

    @contextmanager
    def _inside(self, statement: If | For) -> Iterator[None]:
        outer, self._open = self._open, statement.body
        yield
        self._open = outer
        if statement.body:
            outer.append(statement)


def as_tuple(items: Sequence[str]) -> str:
    """With no brackets."""
    return ", ".join(items) + "," * (len(items) == 1)


def printed(title: str, functions: Iterable[Function]) -> str:
    """The source of a Python module."""
    lines = [f'"""{title}"""', "", "import triton", "import triton.language as tl", ""]
    lines.append("from schedulers.codegen.device_library import *")
    for function in functions:
        lines += ["", "", *_function_lines(function)]
    return "\n".join(lines) + "\n"


def _function_lines(function: Function) -> Iterator[str]:
    yield "@triton.jit" if function.is_kernel else "@device_function"
    groups = [", ".join(group) for group in function.arguments if group]
    if len(groups) == 1:
        yield f"def {function.name}({groups[0]}):"
    else:
        yield from (f"def {function.name}(", *(f"{INDENT}{group}," for group in groups), "):")
    yield from _lines(function.body, INDENT)
    if function.returns:
        yield f"{INDENT}return {as_tuple(function.returns)}"


def _lines(body: list[Statement], indent: str) -> Iterator[str]:
    for number, statement in enumerate(body):
        match statement:
            case Assign(targets, source):
                yield f"{indent}{targets if isinstance(targets, str) else as_tuple(targets)} = {source}"
            case Do(source, why):
                yield f"{indent}{source}  # {why}" if why else indent + source
            case Heading(text):
                yield from [""] * bool(number)
                yield f"{indent}# {text}"
            case If(condition, inner):
                yield f"{indent}if {condition}:"
                yield from _lines(inner, indent + INDENT)
            case For(variable, values, inner):
                yield f"{indent}for {variable} in {values}:"
                yield from _lines(inner, indent + INDENT)
