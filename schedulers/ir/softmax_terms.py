"""Multiplies out a value that depends on softmaxes, into terms whose sums one pass can add up.

`softmax_sums.py` defines logit, gap and weight. A *row value* is one that is constant along the reduction.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from schedulers.ir.graph import substituted, walk
from schedulers.ir.reducers import EXPONENTIALS, MAX
from schedulers.ir.types import Types
from schedulers.ir.value import Value, constant, where

# A bound on the work, since each product multiplies the number of terms.
MOST_TERMS = 32
# A logit that is this far below the others is a mask, and its weight is exactly 0.
MASKED = -1e30
# Other numbers stay row values, so that no product of them leaves fp32's range in a kernel's source.
LEAST_NUMBER, GREATEST_NUMBER = 2.0**-20, 2.0**20


class NeedsAPass(Exception):
    """The value has no such terms."""


class Term(NamedTuple):
    """The product of these, wherever both conditions hold, and 0 elsewhere."""

    number: float = 1.0
    row: Value | None = None
    factor: Value | None = None
    """It varies along the row, and waits for no reduction. The same goes for `only`."""
    weight: tuple[Value, float] | None = None
    """A logit, and a number by which its gap is multiplied in the exponent."""
    gap: Value | None = None
    """That of this logit."""
    only: Value | None = None
    only_rows: Value | None = None

    @property
    def is_row(self) -> bool:
        return self == Term(self.number, self.row)

    @property
    def coefficient(self) -> Value:
        if self.row is None:
            return constant(self.number)
        return self.row if self.number == 1 else self.row * self.number


Terms = tuple[Term, ...]


def logit_of(peak: Value) -> Value | None:
    """If `peak` is the largest of a row."""
    is_peak = peak.op == "state" and peak.detail == 0 and peak.args[0].detail in ((MAX, 0), (EXPONENTIALS, 0))
    return peak.args[0].args[0] if is_peak else None


class Expander:
    """`is_tiled` says whether a value varies along the reduction."""

    def __init__(self, values: Iterable[Value], types: Types, is_tiled: Callable[[Value], bool]) -> None:
        self._types, self._is_tiled = types, is_tiled
        self._logits = set(map(logit_of, values))
        self.terms = cache(self._terms)

    def _terms(self, value: Value) -> Terms:
        if value.op == "constant" and LEAST_NUMBER <= abs(value.detail) <= GREATEST_NUMBER:
            return (Term(float(value.detail)),)
        if value.op == "constant" and value.detail == 0:
            return (Term(row=constant(0.0)),)
        if not self._is_tiled(value):
            return (Term(row=self._as_float(value)),)
        if not value.stage:
            return (Term(factor=self._as_float(value)),)
        if self._types.held(value) != "float32":
            raise NeedsAPass
        terms = self._of_operation(value)
        if len(terms) > MOST_TERMS or not all(
            LEAST_NUMBER <= abs(t.number) <= GREATEST_NUMBER for t in terms
        ):
            raise NeedsAPass
        return terms

    def _as_float(self, value: Value) -> Value:
        return value if self._types.held(value) == "float32" else value.to("float32")

    def _of_operation(self, value: Value) -> Terms:
        first, last = value.args[0], value.args[-1]
        match value.op:
            case "sub" if self._is_centred(value):
                return _gap(first, last)
            case "add":
                return _added(self.terms(first) + self.terms(last))
            case "sub":
                return _added(self.terms(first) + _negated(self.terms(last)))
            case "neg":
                return _negated(self.terms(first))
            case "mul" | "div" if (logit := self._scaled_logit(value)) is not None:
                return _gap(logit, logit.amax())
            case "mul":
                return self._product(first, last)
            case "div" if not self._is_tiled(last):
                return _multiplied(self.terms(first), (_inverse(*self.terms(last)),))
            case "div":
                return _multiplied(self.terms(first), (_inverse(_probability(self.terms(last))),))
            case "exp" | "quick_exp":
                return (_exponential(self.terms(first)),)
            case "log":
                weighted = _probability(self.terms(first))
                assert weighted.weight
                return Term(weighted.weight[1], gap=weighted.weight[0]), Term(row=weighted.coefficient.log())
            case "cast" if value.detail == "float32":
                return self.terms(first)
            case "where":
                return self._chosen(*value.args)
        raise NeedsAPass

    def _is_centred(self, value: Value) -> bool:
        """Whether it is a logit, less a row value that follows from that logit's peak."""
        if value.op != "sub" or value.args[0].stage or self._is_tiled(value.args[1]):
            return False
        logit, behind = value.args[0], walk(value.args[1:], through_reductions=False)
        return self._types.held(logit) == "float32" and logit in map(logit_of, behind)

    def _scaled_logit(self, value: Value) -> Value | None:
        """Inductor applies a temperature to the gaps. This applies it to the logits again, as the model does.

        That is for a temperature that is no constant, or where other maths needs those logits anyway.
        """
        gap, scale = value.args
        if not self._is_centred(gap) or logit_of(gap.args[1]) is not gap.args[0] or self._is_tiled(scale):
            return None
        logit = Value(value.op, (gap.args[0], scale))
        if scale.op == "constant":
            return logit if 0 < scale.detail < math.inf and logit in self._logits else None
        return logit if not scale.stage and _is_magnitude(scale) else None

    def _product(self, first: Value, last: Value) -> Terms:
        for one, other in ((first, last), (last, first)):
            if one.op == "maximum" and one.stage and _is_mask(one.args[1]):  # it spares 0 × -inf
                terms = _multiplied(self.terms(one.args[0]), self.terms(other))
                return _without_masked(terms, self._only_logit(one.args[0]))
        return _multiplied(self.terms(first), self.terms(last))

    def _chosen(self, condition: Value, a: Value, b: Value) -> Terms:
        if self._types.held(condition) != "bool":
            raise NeedsAPass
        if condition.op == "not":
            return self._chosen(condition.args[0], b, a)
        if condition.stage and self._is_tiled(condition):
            return self._chosen_by_probability(condition, a, b)
        field = "only" if self._is_tiled(condition) else "only_rows"
        sides = ((condition, a), (~condition, b))
        return tuple(
            _confined(term, field, holds)
            for holds, side in sides
            if not _is_constant(side, 0)
            for term in self.terms(side)
        )

    def _chosen_by_probability(self, condition: Value, a: Value, b: Value) -> Terms:
        """The tests that keep 0 × log 0 out of an entropy."""
        tested = next(arg for arg in condition.args if self._is_tiled(arg))
        if condition.op == "isnan" and (a is tested or (a.op == "constant" and math.isnan(a.detail))):
            # A probability is NaN somewhere just if it is so at the peak, and the sum is then NaN.
            at_peak = _probability(self.terms(tested)).coefficient
            return (*self.terms(b), Term(row=where(at_peak.isnan(), math.nan, 0.0)))
        is_zero = condition.op in ("eq", "ne", "lt") and any(_is_constant(arg, 0) for arg in condition.args)
        if is_zero and (condition.op != "lt" or tested is condition.args[1]):
            _probability(self.terms(tested))
            kept, rest = (b, a) if condition.op == "eq" else (a, b)
        elif condition.op in ("lt", "le") and _is_mask(condition.args[0]):
            if not _is_gap([term for term in self.terms(tested) if not term.is_row]):
                raise NeedsAPass
            kept, rest = a, b
        else:
            raise NeedsAPass
        logit = self._only_logit(tested)
        is_zero_there = (
            rest.op == "where"
            and rest.args[0] in (tested.eq(0), tested.eq(0.0))
            and _is_constant(rest.args[1], 0)
        )
        if not (_is_constant(rest, 0) or (is_zero_there and rest.args[2].op == "constant")):
            raise NeedsAPass
        # A test that fails even at the peak fails everywhere, as in a row with a NaN.
        holds, otherwise = substituted({"": condition, "rest": rest}, {logit: logit.amax()}, False).values()
        holds = ~holds if condition.op == "eq" else holds
        terms = (_confined(term, "only_rows", holds) for term in _without_masked(self.terms(kept), logit))
        return (*terms, *([Term(row=otherwise, only_rows=~holds)] if is_zero_there else []))

    def _only_logit(self, value: Value) -> Value:
        """For a probability or its logarithm, as it is written."""
        varying = [term for term in self.terms(value) if not term.is_row]
        weight = (_exponential if _is_gap(varying) else _probability)(self.terms(value)).weight
        assert weight
        logit = weight[0]
        at_peak = substituted({"": value}, {logit: logit.amax()}, through_reductions=False)[""]
        if self._is_tiled(at_peak):
            raise NeedsAPass
        return logit


def _is_constant(value: Value, number: float) -> bool:
    return value.op == "constant" and value.detail == number


def _is_mask(value: Value) -> bool:
    return value.op == "constant" and -math.inf < value.detail <= MASKED


def _is_magnitude(value: Value) -> bool:
    """Whether it is a number times its own sign, which is how Inductor spells a temperature's size."""
    if value.op != "mul" or value.args[0].op != "where":
        return False
    (condition, plus, minus), number = value.args[0].args, value.args[1]
    return (
        condition is (number >= 0)
        and _is_constant(plus, 1)
        and minus in (constant(-1), constant(-1.0), -plus)
    )


def _gap(logit: Value, origin: Value) -> Terms:
    """`logit - origin`. The row value also makes it NaN wherever an infinite peak would."""
    return Term(gap=logit), Term(row=logit.amax() - origin)


def _inverse(term: Term) -> Term:
    """Of a row value or a probability. The gradient of log p divides by p, and a softmax's undoes that."""
    weight = term.weight and (term.weight[0], -term.weight[1])
    return Term(1 / term.number, None if term.row is None else 1 / term.row, weight=weight)


def _negated(terms: Terms) -> Terms:
    return tuple(term._replace(number=-term.number) for term in terms)


def _added(terms: Terms) -> Terms:
    """With the row values as one term."""
    rows = [term.coefficient for term in terms if term.is_row]
    if len(rows) < 2:
        return terms
    return (*(term for term in terms if not term.is_row), Term(row=sum(rows[1:], rows[0])))


def _multiplied(first: Terms, second: Terms) -> Terms:
    # Multiplying out two differences, as in a variance, would cancel.
    if all(
        len(terms) > 1 and any(t.is_row and t.coefficient.stage for t in terms) for terms in (first, second)
    ):
        raise NeedsAPass
    return tuple(_times(a, b) for a in first for b in second)


def _times(a: Term, b: Term) -> Term:
    if (a.weight and b.weight and a.weight[0] is not b.weight[0]) or (
        a.gap is not None and b.gap is not None
    ):
        raise NeedsAPass
    a, b = _beside(a, b), _beside(b, a)
    weight = (a.weight[0], a.weight[1] + b.weight[1]) if a.weight and b.weight else a.weight or b.weight
    return Term(
        a.number * b.number,
        _joined("mul", a.row, b.row),
        _joined("mul", a.factor, b.factor),
        weight if weight and weight[1] else None,
        b.gap if a.gap is None else a.gap,
        _joined("and", a.only, b.only),
        _joined("and", a.only_rows, b.only_rows),
    )


def _beside(term: Term, other: Term) -> Term:
    """Where a condition fails the term is 0, and that times an infinity in the other is still NaN."""
    if (term.only, term.only_rows) == (None, None) or (other.gap, other.factor) == (None, None):
        return term
    if term.gap is not None:
        raise NeedsAPass
    factor, row = term.factor, term.row
    if term.only is not None:
        factor = where(term.only, 1.0 if factor is None else factor, 0.0)
    if term.only_rows is not None:
        row = where(term.only_rows, 1.0 if row is None else row, 0.0)
    return Term(term.number, row, factor, term.weight)


def _joined(op: str, a: Value | None, b: Value | None) -> Value | None:
    return b if a is None else a if b is None else Value(op, (a, b))


def _confined(term: Term, field: str, condition: Value) -> Term:
    if field == "only":
        return term._replace(only=_joined("and", term.only, condition))
    return term._replace(only_rows=_joined("and", term.only_rows, condition))


def _is_gap(terms: Sequence[Term]) -> bool:
    """Whether they are just one gap, times a positive number."""
    return len(terms) == 1 and terms[0] == Term(abs(terms[0].number), gap=terms[0].gap)


def _exponential(terms: Terms) -> Term:
    varying = [term for term in terms if not term.is_row]
    if not _is_gap(varying) or varying[0].gap is None:
        raise NeedsAPass
    rows = [term.coefficient for term in terms if term.is_row]
    return Term(
        row=sum(rows[1:], rows[0]).exp() if rows else None, weight=(varying[0].gap, varying[0].number)
    )


def _probability(terms: Terms) -> Term:
    """The one term of a weight times a row value."""
    if (
        len(terms) != 1
        or terms[0].weight is None
        or terms[0].weight[1] < 0
        or not terms[0]._replace(weight=None).is_row
    ):
        raise NeedsAPass
    return terms[0]


def _without_masked(terms: Terms, logit: Value) -> Terms:
    """Leaves out the elements whose logit is -inf. Any other that has no weight must add 0 by itself."""
    for term in terms:
        has_own_weight = term.weight is not None and term.weight[0] is logit and term.weight[1] > 0
        if not has_own_weight or term.factor is not None or term.gap not in (None, logit):
            raise NeedsAPass
    return tuple(term if term.gap is None else _confined(term, "only", logit.ne(-math.inf)) for term in terms)
