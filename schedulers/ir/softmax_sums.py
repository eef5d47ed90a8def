"""A reducer for sums that involve softmaxes, such as an entropy, which needs only one pass over the data.

A *logit* is a value of which a softmax is taken. Its *gap* is its distance from the row's largest, and its
*weight* is the exponential of that gap. Each lane measures gaps from the largest that it has seen so far, and
corrects its sums whenever that rises.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from schedulers.ir.reducers import LIVE, Reducer, Template
from schedulers.ir.value import Value, constant, where

# Gaps are kept times this power of two. Then no sum of them overflows, even among logits that are masked
# with the least float.
GAP_UNIT = 2.0**-32
_LARGEST_FLOAT = (2 - 2**-23) * 2.0**127


class Moment(NamedTuple):
    """A sum over a row of the product of its fields. Each names the reducer's arguments by position."""

    weight: tuple[int, float] | None = None
    """A logit, and a positive number by which its gap is multiplied in the exponent."""
    factor: int | None = None
    gaps: tuple[tuple[int, float], ...] = ()
    """A sum of gaps, each times a number. The state has it in units of `GAP_UNIT`."""
    only: int | None = None
    """A bool. Elements where it is false add nothing, even if they are NaN."""

    @property
    def without_gaps(self) -> "Moment":
        return self._replace(gaps=())


class SoftmaxSums(NamedTuple):
    """The first `logits` of the arguments are logits. The state has their peaks, and then the moments."""

    arguments: int
    logits: int
    moments: tuple[Moment, ...]
    """With each that has gaps, also the same without them."""

    def reducer(self) -> Reducer:
        peaks = [f"peak{n}_" for n in range(self.logits)]
        state, update = (*peaks, *map(self._name, self.moments)), tuple(self._update())
        return Reducer(
            name="softmax_sums",
            state=state,
            identity=(-math.inf,) * self.logits + (0.0,) * len(self.moments),
            update=update,
            merge=tuple(self._merge()),
            by_vector=update,
            rescales=True,
            instructions=3 * self.logits + 2 * len(self._weights) + len(self.moments),
            inputs=self.arguments,
            layout=self,
        )

    def in_two_passes(self, arguments: Sequence[Value]) -> list[Value]:
        """The same state, from plain maxima and sums."""
        peaks = [logit.amax() for logit in arguments[: self.logits]]
        bases = [peak.clamp(-_LARGEST_FLOAT, _LARGEST_FLOAT) * GAP_UNIT for peak in peaks]
        gaps = [logit * GAP_UNIT - base for logit, base in zip(arguments, bases, strict=False)]
        sums = []
        for weight, factor, combined, only in self.moments:
            factors = [(gaps[weight[0]] * (weight[1] / GAP_UNIT)).exp()] if weight else []
            factors += [] if factor is None else [arguments[factor]]
            terms = [gaps[logit] * number for logit, number in combined]
            factors += [sum(terms[1:], terms[0])] if terms else []
            product = math.prod(factors[1:], start=factors[0]) if factors else constant(1.0)
            sums.append((product if only is None else where(arguments[only], product, 0.0)).sum())
        return peaks + sums

    @property
    def _weights(self) -> list[tuple[int, float]]:
        return list(dict.fromkeys(moment.weight for moment in self.moments if moment.weight))

    def _name(self, moment: Moment) -> str:
        return f"sum{self.moments.index(moment)}_"

    def _update(self) -> Iterator[tuple[str, str]]:
        yield LIVE
        for n in range(self.arguments):
            yield f"given{n}", f"vectors(tl.broadcast({{value{n}}}, {{mask}})[0], {{vector}})"
        for n in range(self.logits):
            yield f"high{n}", f"maximum({{peak{n}_}}, largest({{given{n}}}, 2))"
            yield f"base{n}", _base(f"{{high{n}}}")
            yield f"gap{n}", f"{{given{n}}} * {GAP_UNIT!r} - {{base{n}}}[:, :, None]"
        for n, (logit, scale) in enumerate(self._weights):
            yield f"weight{n}", _weight(f"{{gap{logit}}}", scale)
        yield from self._rebased("")
        for moment in self.moments:
            name = self._name(moment)
            new = f"{{moved_{name}}} + tl.sum({self._element(moment)}, 2)"
            yield name, f"tl.where({{live}}, {new}, {{{name}}})"
        for n in range(self.logits):
            yield f"peak{n}_", f"tl.where({{live}}, {{high{n}}}, {{peak{n}_}})"

    def _element(self, moment: Moment) -> str:
        factors = [f"{{weight{self._weights.index(moment.weight)}}}"] if moment.weight else []
        factors += [] if moment.factor is None else [f"{{given{moment.factor}}}"]
        factors += [_combined("gap", moment.gaps)] if moment.gaps else []
        product = " * ".join(factors) or "tl.full({given0}.shape, 1.0, tl.float32)"
        return product if moment.only is None else f"tl.where({{given{moment.only}}}, {product}, 0.0)"

    def _merge(self) -> Iterator[tuple[str, str]]:
        for n in range(self.logits):
            yield f"peak{n}_", f"maximum({{peak{n}__a}}, {{peak{n}__b}})"
            yield f"base{n}", _base(f"{{peak{n}_}}")
        yield from (*self._rebased("_a"), *self._rebased("_b"))
        for name in map(self._name, self.moments):
            yield name, f"{{moved_{name}_a}} + {{moved_{name}_b}}"

    def _rebased(self, side: str) -> Template:
        """The sums of one state, with their gaps measured from the new bases."""
        steps = [
            (f"shift{side}{n}", f"{_base(f'{{peak{n}_{side}}}')} - {{base{n}}}") for n in range(self.logits)
        ]
        for n, (logit, scale) in enumerate(self._weights):
            steps.append((f"decay{side}{n}", _weight(f"{{shift{side}{logit}}}", scale)))
        for moment in sorted(self.moments, key=lambda moment: bool(moment.gaps)):
            source = f"{{{self._name(moment)}{side}}}"
            if moment.weight:
                source += f" * {{decay{side}{self._weights.index(moment.weight)}}}"
            if moment.gaps:
                shift = _combined(f"shift{side}", moment.gaps)
                source += f" + {{moved_{self._name(moment.without_gaps)}{side}}} * {shift}"
            steps.append((f"moved_{self._name(moment)}{side}", source))
        return tuple(steps)


def _base(peak: str) -> str:
    """What gaps are measured from. It is finite, so that an infinite logit has an infinite gap."""
    return f"minimum(maximum({peak}, {-_LARGEST_FLOAT!r}), {_LARGEST_FLOAT!r}) * {GAP_UNIT!r}"


def _weight(gap: str, scale: float) -> str:
    return f"tl.exp2({gap} * {scale / GAP_UNIT / math.log(2)!r})"


def _combined(name: str, gaps: Sequence[tuple[int, float]]) -> str:
    terms = (f"{{{name}{logit}}}" + ("" if number == 1 else f" * {number!r}") for logit, number in gaps)
    return f"({' + '.join(terms)})"
