"""Puts the sums that wait for a softmax into the softmax's own pass, as for an entropy or a KL divergence."""

import math
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import TypeVar

from schedulers.ir.fusion import Fusion
from schedulers.ir.graph import rebuilt, substituted
from schedulers.ir.reducers import EXPONENTIALS, MAX, SUM
from schedulers.ir.softmax_sums import GAP_UNIT, Moment, SoftmaxSums
from schedulers.ir.softmax_terms import Expander, NeedsAPass, Term, Terms
from schedulers.ir.types import Types
from schedulers.ir.value import Value, reduce, where

Key = TypeVar("Key", bound=Hashable)
# The terms that share a coefficient and all else but their gap.
Groups = dict[Term, dict[Value | None, float]]


def in_fewer_passes(fusion: Fusion, types: Types, is_tiled: Callable[[Value], bool]) -> Fusion | None:
    """The same maths with fewer stages of reductions, if there is such a form."""
    if not any(node.detail.reducer is SUM for stage in fusion.stages[1:] for node in stage):
        return None

    def uncast(value: Value) -> Value | None:
        is_idle = value.op == "cast" and value.detail == types.of(value.args[0]) in ("bool", "float32")
        is_idle = is_idle and types.real == "float32"  # beside fp64, it may be what rounds a number
        return value.args[0] if is_idle else None

    fusion = Fusion(fusion.name, **rebuilt(fusion.outputs, uncast))
    expander, sums = Expander(fusion.values, types, is_tiled), dict[Value, Terms]()
    for node in (node for stage in fusion.stages[1:] for node in stage if node.detail.reducer is SUM):
        with suppress(NeedsAPass, RecursionError):
            terms = expander.terms(node.args[0])
            # For a sum with no softmax in it, multiplying out would only lose digits.
            is_bounded = all(term.weight is None or term.weight[1] > 0 for term in terms)
            if is_bounded and any(term.weight or term.gap is not None for term in terms):
                sums[Value("state", (node,), 0)] = terms
    if not sums:
        return None
    shorter = Fusion(fusion.name, **substituted(fusion.outputs, _Rewriter(fusion, sums).substitutes()))
    return shorter if len(shorter.stages) < len(fusion.stages) else None


class _Rewriter:
    def __init__(self, fusion: Fusion, sums: dict[Value, Terms]) -> None:
        sums = {total: tuple(map(_in_units, each)) for total, each in sums.items()}
        terms = [term for each in sums.values() for term in each]
        weighted = (term.weight[0] for term in terms if term.weight)
        self._logits = _distinct([*weighted, *(term.gap for term in terms)])
        others = [term.factor for term in terms] + [term.only for term in terms]
        self._arguments = _distinct([*self._logits, *others])
        self._groups = {total: _grouped(each) for total, each in sums.items()}
        self._softmaxes = [
            node
            for node in fusion.stages[0]
            if node.detail.reducer is EXPONENTIALS and node.args[0] in self._logits
        ]
        wanted = [Moment((self._logits.index(node.args[0]), 1.0)) for node in self._softmaxes]
        for groups in self._groups.values():
            for term, gaps in groups.items():
                moment = self._moment(term, gaps)[0]
                wanted += [
                    moment.without_gaps,
                    moment,
                    *([] if moment.only is None else [Moment(only=moment.only)]),
                ]
        layout = SoftmaxSums(len(self._arguments), len(self._logits), tuple(_distinct(wanted)))
        state = reduce(layout.reducer(), *self._arguments)
        self._peaks = dict(zip(self._logits, state, strict=False))
        self._sums = dict(zip(layout.moments, state[layout.logits :], strict=True))

    def substitutes(self) -> dict[Value, Value]:
        new = {reduce(MAX, logit)[0]: peak for logit, peak in self._peaks.items()}
        for node in self._softmaxes:
            peak, total = (
                self._peaks[node.args[0]],
                self._sums[Moment((self._logits.index(node.args[0]), 1.0))],
            )
            new[Value("state", (node,), 0)] = peak
            new[Value("state", (node,), 1)] = where(peak.abs().eq(math.inf), 1.0, total)
        for total, groups in self._groups.items():  # in the order of their stages
            parts = [self._part(term, gaps) for term, gaps in groups.items()]
            new |= {total: substituted({"": sum(parts[1:], parts[0])}, new)[""]}
        return new

    def _moment(self, term: Term, gaps: dict[Value | None, float]) -> tuple[Moment, float]:
        """With the number by which it is multiplied."""
        place = self._arguments.index
        numbered = sorted((place(logit), number) for logit, number in gaps.items() if logit is not None)
        first = numbered[0][1] if numbered else gaps[None]
        moment = Moment(
            term.weight and (place(term.weight[0]), term.weight[1]),
            None if term.factor is None else place(term.factor),
            tuple((logit, number / first) for logit, number in numbered) if first else tuple(numbered),
            None if term.only is None else place(term.only),
        )
        return moment, first if first or not numbered else 1.0

    def _part(self, term: Term, gaps: dict[Value | None, float]) -> Value:
        moment, number = self._moment(term, gaps)
        part = term._replace(number=number).coefficient * self._sums[moment]
        part = part * (1 / GAP_UNIT) if moment.gaps else part
        part = part * (1 / GAP_UNIT) if moment.weight and moment.factor is not None else part
        if moment.only is not None:  # with no element at all, even a coefficient that is NaN leaves 0
            part = where(self._sums[Moment(only=moment.only)] > 0, part, 0.0)
        return part if term.only_rows is None else where(term.only_rows, part, 0.0)


def _in_units(term: Term) -> Term:
    """A masked logit has its full weight until a lane meets a larger one. That must not overflow a sum."""
    return term._replace(factor=term.factor * GAP_UNIT) if term.weight and term.factor is not None else term


def _grouped(terms: Terms) -> Groups:
    """Two gaps are subtracted element by element, so that a small divergence keeps its digits."""
    groups: Groups = {}
    for term in terms:
        alike = groups.setdefault(term._replace(number=float(term.gap is not None), gap=None), {})
        alike[term.gap] = alike.get(term.gap, 0.0) + term.number
    return groups


def _distinct(items: Iterable[Key | None]) -> list[Key]:
    return [item for item in dict.fromkeys(items) if item is not None]
