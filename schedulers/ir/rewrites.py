"""Rules that turn maths, as people spell it, into a form that takes fewer passes or instructions.

A rule must hold for any floats, infinities and NaN among them. None is applied to integers, whose arithmetic
is exact and wraps around.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from schedulers.ir.graph import substituted, walk
from schedulers.ir.pointwise import COMMUTATIVE, POINTWISE, Kind
from schedulers.ir.reducers import EXPONENTIALS, WELFORD_WITH_INFINITIES
from schedulers.ir.softmax_terms import GREATEST_NUMBER, LEAST_NUMBER
from schedulers.ir.types import Types
from schedulers.ir.value import Value, moments, reduce, where

Bindings = dict[Value, Value]

# In a pattern, each of these stands for any float.
a, b = Value("input", detail="_a"), Value("input", detail="_b")
# This stands for any constant that is neither tiny nor huge.
c = Value("input", detail="_c")
# Two spellings of one constant, such as √0.5 and 1 / √2, can differ in their last bit.
CONSTANT_TOLERANCE = 1e-15


class Rule(NamedTuple):
    pattern: Value
    replacement: Value
    also: tuple[Value, Value] | None = None
    """Another pattern and its replacement, for a result that the first replacement gives for free."""
    unless: Value | None = None
    """A pattern whose presence makes this rule of no use."""


def _cdf(z: Value) -> Value:
    return Value("normal_cdf", (z,))


_deviation = a - a.mean()
_mean, _squares = moments(a, WELFORD_WITH_INFINITIES)
_peak, _total = reduce(EXPONENTIALS, a)
_is_infinite = a.amax().abs().eq(math.inf)
_gate = (a * 2).sigmoid()
_origin = where(a.maximum(b).abs().eq(math.inf), 0, a.maximum(b))

RULES = (
    Rule(Value("floating", (a,)), a),
    # Two passes in one.
    Rule((_deviation * _deviation).sum(), _squares, also=(a.mean(), _mean)),
    Rule((a - a.amax()).exp().sum(), _total + (_peak - _peak), also=(a.amax(), _peak)),
    Rule(
        (a - where(_is_infinite, 0, a.amax())).exp().sum(),
        where(_peak.abs().eq(math.inf), _peak.exp(), _total),
        also=(a.amax(), _peak),
    ),
    # The logsumexp of two values, as in a mixture of two distributions.
    Rule(((a - _origin).exp() + (b - _origin).exp()).log() + _origin, Value("logaddexp", (a, b))),
    # Activations. With erf or tanh, GELU and its gradient take more instructions than memory can hide.
    Rule((a * math.sqrt(0.5)).erf() + 1, _cdf(a) * 2),
    Rule((a / math.sqrt(2)).erf() + 1, _cdf(a) * 2),
    Rule((a * a * -0.5).exp(), Value("gaussian", (a,))),
    Rule(a.tanh() + 1, _gate * 2),
    Rule(1 - a.tanh() * a.tanh(), (_gate - _gate * _gate) * 4, unless=a.tanh() * b),
    Rule(a * 0.5 * (_cdf(a) * 2), a * _cdf(a)),
    Rule(_cdf(a) * 2 * 0.5, _cdf(a)),
    Rule(a * 0.5 * (b.sigmoid() * 2), a * b.sigmoid()),
    Rule(1 / ((-a).exp() + 1), a.sigmoid()),
    # Only for this numerator: a large one would show that a sigmoid's least values are flushed to 0.
    Rule(a / ((-a).exp() + 1), a * a.sigmoid()),
    # The gradient of a soft cap, c × tanh(x / c).
    Rule(a * c * b / c, a * b),
    # The GPU's cast to float8 clamps by itself.
    *(
        Rule(a.clamp(-448, 448).to("float8_e4m3fn", saturate=saturate), a.to("float8_e4m3fn"))
        for saturate in (False, True)
    ),
)
_RULES_BY_OP = {op: [rule for rule in RULES if rule.pattern.op == op] for op in {r.pattern.op for r in RULES}}


def simplified(outputs: Mapping[str, Value], types: Types) -> dict[str, Value]:
    """Applies `RULES` until none fits. Each rule removes an op that no replacement brings back."""
    current = dict(outputs)
    while substitutes := next(_substitutions(current, types), None):
        current = substituted(current, substitutes)
    return current


def _substitutions(outputs: Mapping[str, Value], types: Types) -> Iterator[Bindings]:
    for value in walk(outputs.values()):
        for rule in _RULES_BY_OP.get(value.op, ()):
            for bound in _matches(rule.pattern, value, {}):
                if not all(types.counts_as_float(bound[each]) for each in (a, b) if each in bound):
                    continue
                if rule.unless is not None and _is_also_in(outputs, rule.unless, bound):
                    continue
                pairs = [(rule.pattern, rule.replacement), *([rule.also] if rule.also else [])]
                new = substituted({str(n): replacement for n, (_, replacement) in enumerate(pairs)}, bound)
                yield {bound[pattern]: new[str(n)] for n, (pattern, _) in enumerate(pairs)}


def _is_also_in(outputs: Mapping[str, Value], pattern: Value, bound: Bindings) -> bool:
    """Whether it fits somewhere that is not `bound` already, as a soft cap's tanh does beside its slope."""
    others = (value for value in walk(outputs.values()) if value not in bound.values())
    return any(next(_matches(pattern, value, {a: bound[a]}), None) for value in others)


def _is_idle_cast(value: Value) -> bool:
    """Of a comparison to a bool. The backend casts every result that is no float."""
    function = POINTWISE.get(value.args[0].op) if (value.op, value.detail) == ("cast", "bool") else None
    return function is not None and function.kind is Kind.COMPARISON


def _matches(pattern: Value, value: Value, bound: Bindings) -> Iterator[Bindings]:
    """Each way in which `value` fits, as the value that every part of the pattern stands for."""
    if pattern in bound and (pattern in (a, b) or not _is_idle_cast(value)):
        yield from [bound] if bound[pattern] is value else []
    elif pattern in (a, b):
        yield bound | {pattern: value}
    elif pattern is c:
        is_divisor = value.op == "constant" and LEAST_NUMBER <= abs(value.detail) <= GREATEST_NUMBER
        yield from [bound | {c: value}] if is_divisor else []
    elif pattern.op != "cast" and _is_idle_cast(value):
        yield from _matches(pattern, value.args[0], bound)
    elif pattern.op == value.op == "constant":
        yield from (
            [bound]
            if pattern is value or math.isclose(pattern.detail, value.detail, rel_tol=CONSTANT_TOLERANCE)
            else []
        )
    elif (pattern.op, pattern.detail, len(pattern.args)) == (value.op, value.detail, len(value.args)):
        for args in (value.args, value.args[::-1]) if value.op in COMMUTATIVE else (value.args,):
            ways = [bound]
            for part, arg in zip(pattern.args, args, strict=True):
                ways = [longer for way in ways for longer in _matches(part, arg, way)]
            yield from (way | {pattern: value} for way in ways)
