"""Every pointwise function, as one row: how it is typed, its Triton source, its reference and its cost."""

import math
import operator
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple


class Kind(Enum):
    """What a function does with the types of its arguments."""

    REAL = auto()  # they become floats
    NUMBER = auto()  # integers stay integers, and a bool counts as one
    ORDER = auto()  # as NUMBER, but bools stay bools
    INTEGER = auto()  # floats are refused
    BITS = auto()  # bitwise on integers, and logical on anything else
    COMPARISON = auto()
    TEST = auto()  # of a float, and gives a bool
    CHOICE = auto()  # a condition, and then as ORDER
    RANDOM = auto()  # two integers, and gives a float
    KEY = auto()  # a float and an element's number, and gives an int64
    KEYED = auto()  # such an int64, and gives its float


class Function(NamedTuple):
    kind: Kind
    triton: str
    reference: Callable[..., Any]
    """On torch tensors. It uses only their methods, so that this module needs no torch."""
    instructions: int = 1
    """About how many it takes in fp32."""
    on_integers: str | None = None
    """The source for integers and bools, where that differs."""
    jumps: bool = False
    """Whether the least change of an argument can change the result by much."""


def _method(name: str) -> Callable[..., Any]:
    return lambda first, *rest: getattr(first, name)(*rest)


def _real(name: str, triton: str, instructions: int) -> Function:
    return Function(Kind.REAL, triton, _method(name), instructions)


def _rounding(name: str, triton: str) -> Function:
    return Function(Kind.NUMBER, triton, _method(name), on_integers="{}", jumps=True)


def _comparison(name: str, symbol: str) -> Function:
    return Function(Kind.COMPARISON, f"{{}} {symbol} {{}}", _method(name), jumps=True)


def _bounded(place: Any, length: Any) -> Any:
    return place + place.new_zeros(1)[((place < 0) | (place >= length)).long()]  # which raises


def _sortable(bits: Any) -> Any:
    return bits ^ ((bits >> 31) & (2**31 - 1))


def _key(value: Any, number: Any) -> Any:
    bits = value.float().view(number.int().dtype).masked_fill(value.isnan(), 2**31 - 1)
    return (_sortable(bits).long() << 32) | (~number & (2**32 - 1))


def _keyed(key: Any) -> Any:
    return _sortable((key >> 32).int()).view(key.float().dtype)


def _philox(seed: Any, counter: Any) -> Any:
    """The first word of Philox 4x32-10 (Salmon and others, 2011), as a float in [0, 1)."""
    word = 2**32 - 1
    a, b, c, d = counter & word, 0, counter * 0, 0
    low_key, high_key = seed & word, (seed >> 32) & word
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = ((second >> 32) & word) ^ b ^ low_key, ((first >> 32) & word) ^ d ^ high_key
        b, d = second & word, first & word
        low_key, high_key = (low_key + 0x9E3779B9) & word, (high_key + 0xBB67AE85) & word
    return a.minimum(word - a).float() * 4.6566127342e-10


POINTWISE = {
    "add": Function(Kind.NUMBER, "{} + {}", operator.add),
    "sub": Function(Kind.NUMBER, "{} - {}", operator.sub),
    "mul": Function(Kind.NUMBER, "{} * {}", operator.mul),
    # Triton's own negation is 0 - x, which loses the sign of zero.
    "neg": Function(Kind.NUMBER, "{} * -1.0", operator.neg, 0, on_integers="0 - {}"),
    # Turns the order of values around. Negation would not, for the least integer.
    "reverse": Function(Kind.ORDER, "{} * -1.0", lambda a: -a if a.is_floating_point() else ~a, 0, "~{}"),
    "abs": Function(Kind.NUMBER, "tl.abs({})", abs, 0),
    "sign": Function(Kind.NUMBER, "sign({})", _method("sign"), 3, jumps=True),
    "maximum": Function(Kind.ORDER, "maximum({}, {})", _method("maximum")),
    "minimum": Function(Kind.ORDER, "minimum({}, {})", _method("minimum")),
    "floor": _rounding("floor", "tl.floor({})"),
    "ceil": _rounding("ceil", "tl.ceil({})"),
    "round": _rounding("round", "rint({})"),
    "trunc": _rounding("trunc", "trunc({})"),
    "pow": Function(Kind.NUMBER, "power({}, {})", _method("pow"), 60, on_integers="integer_power({}, {})"),
    # Makes a float of an integer, and leaves any float in its own type.
    "floating": Function(Kind.REAL, "{}", lambda a: a, 0),
    "div": _real("div", "{} / {}", 4),
    "exp": _real("exp", "tl.exp({})", 4),
    "quick_exp": Function(Kind.REAL, "quick_exp({})", _method("exp"), 2),  # with no subnormal results
    "exp2": _real("exp2", "power_of_two({})", 4),
    "log2": _real("log2", "log2({})", 20),
    "expm1": _real("expm1", "expm1({})", 20),
    "log": _real("log", "tl.log({})", 20),
    "log1p": _real("log1p", "log1p({})", 25),
    "sqrt": _real("sqrt", "tl.sqrt({})", 4),
    "rsqrt": _real("rsqrt", "tl.rsqrt({})", 2),
    "sin": _real("sin", "tl.sin({})", 25),
    "cos": _real("cos", "tl.cos({})", 25),
    "tanh": _real("tanh", "tanh({})", 14),
    "erf": _real("erf", "tl.erf({})", 24),
    "sigmoid": _real("sigmoid", "sigmoid({})", 4),
    "logaddexp": _real("logaddexp", "logaddexp({}, {})", 9),
    "gaussian": Function(Kind.REAL, "gaussian({})", lambda z: (z * z * -0.5).exp(), 3),
    "normal_cdf": Function(Kind.REAL, "normal_cdf({})", lambda z: (z * -math.sqrt(0.5)).erfc() / 2, 11),
    "floordiv": Function(Kind.INTEGER, "floor_divide({}, {})", operator.floordiv, 20),
    "mod": Function(Kind.INTEGER, "modulo({}, {})", operator.mod, 20),
    # For numbers from 0. The compiler sees through this one, and keeps a rolled row's loads wide.
    "wrap": Function(Kind.INTEGER, "{} % {}", operator.mod),
    "quotient": Function(Kind.INTEGER, "{} // {}", operator.floordiv, 2),  # as `wrap`, for numbers from 0
    # See `places.py` for these two.
    "guarded": Function(Kind.CHOICE, "tl.where({}, {}, {})", lambda wanted, a, b: a.where(wanted, b), 0),
    "bounded": Function(Kind.INTEGER, "tl.where(({0} >= 0) & ({0} < {1}), {0}, 0)", _bounded, 4),
    "lshift": Function(Kind.INTEGER, "shift_left({}, {})", operator.lshift),
    "rshift": Function(Kind.INTEGER, "shift_right({}, {})", operator.rshift),
    # See `top_k.py` for these two.
    "key": Function(Kind.KEY, "sort_key({}, {})", _key, 4, jumps=True),
    "keyed": Function(Kind.KEYED, "keyed_float({})", _keyed, 2),
    "and": Function(Kind.BITS, "{} & {}", operator.and_),
    "or": Function(Kind.BITS, "{} | {}", operator.or_),
    "xor": Function(Kind.BITS, "{} ^ {}", operator.xor),
    "not": Function(Kind.BITS, "~{}", operator.invert),
    "lt": _comparison("lt", "<"),
    "le": _comparison("le", "<="),
    "eq": _comparison("eq", "=="),
    "ne": _comparison("ne", "!="),
    "isnan": Function(Kind.TEST, "{0} != {0}", _method("isnan")),
    "where": Function(Kind.CHOICE, "tl.where({}, {}, {})", lambda condition, a, b: a.where(condition, b)),
    "random": Function(Kind.RANDOM, "uniform({}, {})", _philox, 80),
}
COMMUTATIVE = frozenset({"add", "mul", "maximum", "minimum", "eq", "ne", "and", "or", "xor"})
