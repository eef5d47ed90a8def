"""The ways to call an op that its signature does not show."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from torch.compiler import is_compiling
from torch.fx import Proxy

from schedulers.ops.repeats import Repeats, watching

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# torch takes NumPy's names for these arguments too.
ALIASES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input"}
_ALIASED = frozenset(ALIASES)


def repeatable(op: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`like_torch`, for an op that reads no tensor's values on the host and edits no result.

    A call that is like an earlier one then skips the op's own code.
    """
    return like_torch(op, Repeats())


def like_torch(
    op: Callable[Arguments, Result], repeats: Repeats | None = None
) -> Callable[Arguments, Result]:
    """Lets `op` take NumPy's names for its arguments, and makes it one node of a `torch.fx` trace."""
    plain: Callable[..., Any] = op

    def public(*arguments: Any, **spelled: Any) -> Any:
        if repeats is not None and (result := repeats.repeat(arguments, spelled)) is not None:
            return result
        named = _renamed(op.__name__, spelled) if spelled and not _ALIASED.isdisjoint(spelled) else spelled
        first = arguments[0] if arguments else named.get("input")
        if isinstance(first, Proxy):
            return first.tracer.create_proxy("call_function", public, arguments, named)
        if repeats is None or is_compiling():
            return plain(*arguments, **named)
        with watching() as events:
            result = plain(*arguments, **named)
        repeats.learn(arguments, spelled, events, result)
        return result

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
