"""The ways to call an op that its signature does not show."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from torch.fx import Proxy

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# torch takes NumPy's names for these arguments too.
ALIASES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input"}
_ALIASED = frozenset(ALIASES)


def like_torch(op: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Lets `op` take NumPy's names for its arguments, and makes it one node of a `torch.fx` trace."""
    plain: Callable[..., Any] = op

    def public(*arguments: Any, **named: Any) -> Any:
        if named and not _ALIASED.isdisjoint(named):
            named = _renamed(op.__name__, named)
        first = arguments[0] if arguments else named.get("input")
        if isinstance(first, Proxy):
            return first.tracer.create_proxy("call_function", public, arguments, named)
        return plain(*arguments, **named)

    # torch.compile limits how often one code object compiles, so each op gets its own.
    public.__code__ = public.__code__.replace(co_name=op.__name__)
    return cast(Callable[Arguments, Result], wraps(op)(public))


def _renamed(op: str, named: dict[str, Any]) -> dict[str, Any]:
    renamed: dict[str, Any] = {}
    for spelling, value in named.items():
        name = ALIASES.get(spelling, spelling)
        if name in renamed:
            raise TypeError(f"{op}() got multiple values for argument {name!r}")
        renamed[name] = value
    return renamed
