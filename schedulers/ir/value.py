"""The nodes of a fusion, and the maths that makes them."""

import keyword
import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

from heuristics.problem.operand import ANY_ITEMSIZE, INDEX
from schedulers.ir.reducers import ARGMAX, EXPONENTIALS, MAX, PRODUCT, SUM, WELFORD, Reducer
from schedulers.ir.top_k import largest_keys

# The scalar that the launcher supplies: one over the number of elements in a reduction.
SHARE = "_share"
SUM_HINT = "sum() takes no axis, and adds up along the plan's dims"
# Up to this whole exponent, a power is a product, which is exact for integers and far cheaper.
MOST_FACTORS = 32
# For a cast that does not saturate: the largest fp32 that still rounds to a finite float8, and what a larger
# one becomes.
OVERFLOWS = {"float8_e4m3fn": (464.0, math.nan), "float8_e5m2": (61440 - 2**-8, math.inf)}

_interned: "WeakValueDictionary[Hashable, Value]" = WeakValueDictionary()


class Reduction(NamedTuple):
    reducer: Reducer
    axis_set: int


class Load(NamedTuple):
    """What planning turns a gather into: a read of one operand's table."""

    operand: str
    tensor: str
    checked: bool
    """Whether the index might be out of range."""


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A node of a fusion. Equal expressions are one object.

    Its type follows from those of the plan's tensors, as in torch, but no float is worked out in less than
    fp32. A reduction's result broadcasts against the tensors, as with `keepdim=True`.
    """

    op: str
    """In POINTWISE, or input, scalar, integer, constant, cast, view, gather, roll, load, reduce or state."""
    args: tuple["Value", ...] = ()
    detail: Any = None
    """What is no value: a name, a number, a type, an axis, a `Reduction`, or a position in its state."""
    stage: int = field(init=False)
    """How many reductions over `dims` must finish, one after another, before this is known."""

    def __new__(cls, op: str, args: tuple["Value", ...] = (), detail: Any = None) -> "Value":
        key = (op, args, repr(detail) if op == "constant" else detail)  # 0.0 and -0.0 differ, and NaNs do not
        return _interned.setdefault(key, super().__new__(cls))

    def __post_init__(self) -> None:
        waits = self.op == "reduce" and self.detail.axis_set == 0
        object.__setattr__(self, "stage", max((arg.stage for arg in self.args), default=0) + waits)

    def __reduce__(self) -> tuple[Any, ...]:
        return Value, (self.op, self.args, self.detail)

    def __repr__(self) -> str:
        return f"<Value {self.op if self.args else self.detail}>"

    def __bool__(self) -> NoReturn:
        raise TypeError("a value is not known until the kernel runs: choose with where(condition, a, b)")

    def __add__(self, other: "Value | float") -> "Value":
        return _pointwise("add", self, other)

    def __radd__(self, other: float) -> "Value":
        return _pointwise("add", other, self)

    def __sub__(self, other: "Value | float") -> "Value":
        return _pointwise("sub", self, other)

    def __rsub__(self, other: float) -> "Value":
        return _pointwise("sub", other, self)

    def __mul__(self, other: "Value | float") -> "Value":
        return _pointwise("mul", self, other)

    def __rmul__(self, other: float) -> "Value":
        return _pointwise("mul", other, self)

    def __truediv__(self, other: "Value | float") -> "Value":
        return _pointwise("div", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return _pointwise("div", other, self)

    def __neg__(self) -> "Value":
        return _pointwise("neg", self)

    def __floordiv__(self, other: "Value | int") -> "Value":
        return _pointwise("floordiv", self, other)

    def __rfloordiv__(self, other: int) -> "Value":
        return _pointwise("floordiv", other, self)

    def __rmod__(self, other: int) -> "Value":
        return _pointwise("mod", other, self)

    def __mod__(self, other: "Value | int") -> "Value":
        return _pointwise("mod", self, other)

    def __pow__(self, exponent: "Value | float") -> "Value":
        if isinstance(exponent, Value):
            return _pointwise("pow", self, exponent)
        if exponent in (0.5, -0.5):
            return self.sqrt() if exponent > 0 else self.rsqrt()
        if exponent not in range(-MOST_FACTORS, MOST_FACTORS + 1):
            negative = isinstance(exponent, Integral) and exponent < 0
            return _pointwise("pow", self, float(exponent) if negative else exponent)
        if exponent < 0 or not isinstance(exponent, Integral):  # the result is a float, so nothing may wrap
            power = _pointwise("floating", self) ** abs(int(exponent))
            return 1 / power if exponent < 0 else power
        if not exponent:
            return where(constant(1), 1, self)  # ones of this value's type and shape
        half, odd = divmod(int(exponent), 2)
        if not half:
            return self
        root = self**half
        return root * root * self if odd else root * root

    def __rpow__(self, base: float) -> "Value":
        return _pointwise("pow", base, self)

    def __and__(self, other: "Value | int") -> "Value":
        return _pointwise("and", self, other)

    def __or__(self, other: "Value | int") -> "Value":
        return _pointwise("or", self, other)

    def __xor__(self, other: "Value | int") -> "Value":
        return _pointwise("xor", self, other)

    def __lshift__(self, other: "Value | int") -> "Value":
        return _pointwise("lshift", self, other)

    def __rlshift__(self, other: int) -> "Value":
        return _pointwise("lshift", other, self)

    def __rshift__(self, other: "Value | int") -> "Value":
        return _pointwise("rshift", self, other)

    def __rrshift__(self, other: int) -> "Value":
        return _pointwise("rshift", other, self)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __abs__(self) -> "Value":
        return self.abs()

    def __invert__(self) -> "Value":
        return _pointwise("not", self)

    def __lt__(self, other: "Value | float") -> "Value":
        return _pointwise("lt", self, other)

    def __le__(self, other: "Value | float") -> "Value":
        return _pointwise("le", self, other)

    def __gt__(self, other: "Value | float") -> "Value":
        return _pointwise("lt", other, self)

    def __ge__(self, other: "Value | float") -> "Value":
        return _pointwise("le", other, self)

    def eq(self, other: "Value | float") -> "Value":
        return _pointwise("eq", self, other)

    def ne(self, other: "Value | float") -> "Value":
        return _pointwise("ne", self, other)

    def isnan(self) -> "Value":
        return _pointwise("isnan", self)

    def sign(self) -> "Value":
        return _pointwise("sign", self)

    def floor(self) -> "Value":
        return _pointwise("floor", self)

    def ceil(self) -> "Value":
        return _pointwise("ceil", self)

    def round(self) -> "Value":
        """Ties go to the even neighbour."""
        return _pointwise("round", self)

    def trunc(self) -> "Value":
        return _pointwise("trunc", self)

    def pow(self, exponent: "Value | float") -> "Value":
        return self**exponent

    def abs(self) -> "Value":
        return _pointwise("abs", self)

    def exp(self) -> "Value":
        return _pointwise("exp", self)

    def log(self) -> "Value":
        return _pointwise("log", self)

    def exp2(self) -> "Value":
        return _pointwise("exp2", self)

    def log2(self) -> "Value":
        return _pointwise("log2", self)

    def expm1(self) -> "Value":
        return _pointwise("expm1", self)

    def log1p(self) -> "Value":
        return _pointwise("log1p", self)

    def sin(self) -> "Value":
        return _pointwise("sin", self)

    def cos(self) -> "Value":
        return _pointwise("cos", self)

    def tanh(self) -> "Value":
        return _pointwise("tanh", self)

    def sqrt(self) -> "Value":
        return _pointwise("sqrt", self)

    def rsqrt(self) -> "Value":
        return _pointwise("rsqrt", self)

    def erf(self) -> "Value":
        return _pointwise("erf", self)

    def sigmoid(self) -> "Value":
        return _pointwise("sigmoid", self)

    def maximum(self, other: "Value | float") -> "Value":
        """NaN if either is."""
        return _pointwise("maximum", self, other)

    def minimum(self, other: "Value | float") -> "Value":
        return _pointwise("minimum", self, other)

    def clamp(self, min: "Value | float | None" = None, max: "Value | float | None" = None) -> "Value":
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    def to(self, dtype: Any, *, saturate: bool = True) -> "Value":
        """Rounds to a type, given by name or as torch's.

        A number too large for a float8 becomes its largest. With `saturate=False` it becomes infinite, or NaN
        in float8_e4m3fn, which has no infinity.
        """
        name = _type_name(dtype)
        overflow = () if saturate or name not in OVERFLOWS else (constant(OVERFLOWS[name][1]),)
        return Value("cast", (self, *overflow), name)

    def view(self, dtype: Any) -> "Value":
        """Its bits as another type of the same size. Arithmetic gives fp32, unless it is cast with `to`."""
        return Value("view", (self,), _type_name(dtype))

    def gather(self, axis: int, index: "Value | int") -> "Value":
        """This value at place `index` along `axis`. A tensor read only so may have any length there."""
        return Value("gather", (self, as_value(index, "gather")), _whole("axis", axis))

    def roll(self, shift: int, axis: int) -> "Value":
        """Moves the elements along `axis`, as `torch.roll` does."""
        return Value("roll", (self,), (_whole("shift", shift), _whole("axis", axis)))

    def sum(self, *axes: NoReturn, axis_set: int = 0) -> "Value":
        """Over the plan's `dims`; or with `axis_set=n`, over the nth of its `second_dims`."""
        if axes:
            raise ValueError(
                f"{SUM_HINT}: write sum(), and give plan the axis as dims. "
                "For a second sum, write sum(axis_set=1), and give plan its axes as second_dims"
            )
        return reduce(SUM, self, axis_set=_axis_set(axis_set))[0]

    def prod(self) -> "Value":
        return reduce(PRODUCT, self)[0]

    def any(self) -> "Value":
        return self.to("bool").amax()

    def all(self) -> "Value":
        return self.to("bool").amin()

    def mean(self) -> "Value":
        return self.sum() * Value("scalar", detail=SHARE)

    def var_mean(self) -> tuple["Value", "Value"]:
        """The biased variance, which survives a large mean or an outlier, and the mean."""
        mean, squares = moments(self)
        return squares * Value("scalar", detail=SHARE), mean

    def amax(self, *, axis_set: int = 0) -> "Value":
        """Of floats, it can be over a set of `second_dims` too, as a sum can."""
        return reduce(MAX, self, axis_set=_axis_set(axis_set))[0]

    def amin(self, *, axis_set: int = 0) -> "Value":
        return _pointwise("reverse", _pointwise("reverse", self).amax(axis_set=axis_set))

    def topk(self, k: int) -> tuple[list["Value"], list["Value"]]:
        """The k largest elements from the largest on, and their numbers as int64. The row must have k."""
        keys = reduce(largest_keys(_whole("k", k)), _pointwise("key", self, Value("input", detail=INDEX)))
        return [_pointwise("keyed", key) for key in keys], [~key & (2**32 - 1) for key in keys]

    def argmax(self) -> "Value":
        """The first largest element's number, as int64."""
        return reduce(ARGMAX, self, Value("input", detail=INDEX))[1]

    def argmin(self) -> "Value":
        return _pointwise("reverse", self).argmax()

    def logsumexp(self) -> "Value":
        peak, total = reduce(EXPONENTIALS, self)
        return peak + total.log()

    # In these two, peak - peak turns a whole row with an infinite peak into NaN, as in torch.

    def softmax(self) -> "Value":
        peak, total = reduce(EXPONENTIALS, self)
        return (self - peak).exp() * (1 / (total + (peak - peak)))

    def log_softmax(self) -> "Value":
        peak, total = reduce(EXPONENTIALS, self)
        return self - peak - (total.log() + (peak - peak))


def tensor(name: str) -> Value:
    """An input."""
    return Value("input", detail=checked_name(name))


def scalar(name: str, *, integer: bool = False) -> Value:
    """A float or an int64 that is passed at launch, so that changing it compiles nothing."""
    return Value("integer" if integer else "scalar", detail=checked_name(name))


def index(axis: int, *more: int) -> Value:
    """An element's place along an axis, as int64. Several axes count as one, flattened in this order."""
    axes = (str(_whole("axis", each)).replace("-", "m") for each in (axis, *more))
    return Value("input", detail="_".join([INDEX, *axes]))


def index_axes(name: str) -> tuple[int, ...]:
    """The arguments of the `index` that has this name."""
    return tuple(int(axis.replace("m", "-")) for axis in name.removeprefix(INDEX).split("_")[1:])


def rand(seed: Value | int, counter: Value) -> Value:
    """Uniform in [0, 1). The same seed and the same low 32 bits of a counter give the same number."""
    return _pointwise("random", seed, counter)


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    """`a` where `condition` is not zero, and `b` elsewhere."""
    return _pointwise("where", condition, a, b)


def reduce(reducer: Reducer, *args: Value, axis_set: int = 0) -> tuple[Value, ...]:
    """The reducer's final state."""
    node = Value("reduce", args, Reduction(reducer, axis_set))
    return tuple(Value("state", (node,), position) for position in range(len(reducer.state)))


def moments(x: Value, reducer: Reducer = WELFORD) -> tuple[Value, Value]:
    """The mean, and the sum of squared deviations from it."""
    _, mean, squares = reduce(reducer, x)
    # An infinity that is merged last leaves that sum infinite. mean - mean makes it NaN, as in torch.
    return mean, squares + (mean - mean)


def overflows(value: Value) -> bool:
    """Whether it is a cast to float8 that does not saturate."""
    return value.op == "cast" and len(value.args) > 1


def is_index(value: Value) -> bool:
    reducer = value.args[0].detail.reducer if value.op == "state" else None
    return reducer is not None and reducer.state[value.detail] == reducer.index


def checked_name(name: str) -> str:
    """Names go into the generated source."""
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
        raise ValueError(
            f"a name is made of ASCII letters, digits and underscores, as in Python, not {name!r}"
        )
    if name.startswith("_"):
        raise ValueError(f"names that start with an underscore, such as {name!r}, are the library's own")
    return name


def constant(number: float) -> Value:
    return Value("constant", (), number)


def as_value(given: Any, function: str) -> Value:
    if isinstance(given, Value):
        return given
    if isinstance(given, bool) or not isinstance(given, Real):
        hint = ": compare values with a.eq(b), and write True as 1" if isinstance(given, bool) else ""
        raise TypeError(f"{function} takes values and numbers, not {type(given).__name__}{hint}")
    exact = isinstance(given, Integral) and -(2**63) <= int(given) < 2**63
    return constant(int(given) if exact else float(given))  # type: ignore[call-overload]


def _type_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in ANY_ITEMSIZE:
        raise ValueError(f"cannot cast to {dtype!r}; the types are {', '.join(ANY_ITEMSIZE)}")
    return name


def _axis_set(number: Any) -> int:
    if _whole("axis_set", number) < 0:
        raise ValueError(f"{SUM_HINT}. Sets of axes are counted from 0, not {number}")
    return int(number)


def _whole(name: str, number: Any) -> int:
    if isinstance(number, bool) or not isinstance(number, Integral):
        raise TypeError(f"{name} must be a whole number, not {number!r}")
    return int(number)


def _pointwise(op: str, *args: Value | float) -> Value:
    return Value(op, tuple(as_value(arg, op) for arg in args))
