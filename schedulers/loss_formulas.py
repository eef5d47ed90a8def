"""The maths of cross-entropy, as fusions. A *row* is one target's logits."""

import math
from functools import cache
from typing import NamedTuple

from schedulers.formulas import dy, share, x
from schedulers.ir.fusion import Fusion
from schedulers.ir.reducers import EXPONENTIALS
from schedulers.ir.value import Value, constant, index, reduce, scalar, tensor, where

target, weight, smoothing = tensor("target"), tensor("weight"), scalar("smoothing")
probabilities = tensor("probabilities")
kept = target.ne(scalar("ignore_index", integer=True))
place = where(kept, target, 0)

# The backward gets a row's softmax from one saved number, its *normalizer*. The logsumexp alone would not do:
# among large logits, it rounds away the differences that matter. The logsumexp less the target's logit fails
# in the same way where that logit is masked. So a row saves the smaller of the two. It marks the second by
# scaling it, exactly, to below TINY, where no logsumexp is saved.
TINY, SCALE = 2.0**-60, 2.0**-90


def _normalizer(logsumexp: Value, from_target: Value) -> Value:
    plain = where(logsumexp.abs() < TINY, TINY, logsumexp)
    return where(from_target < logsumexp.abs().minimum(TINY / SCALE), from_target * SCALE, plain)


def _softmax(normalizer: Value, logit: Value) -> Value:
    marked = normalizer.abs() < TINY
    return (x - where(marked, logit, 0) - where(marked, normalizer * (1 / SCALE), normalizer)).exp()


class CrossEntropy(NamedTuple):
    axis: int
    """That of the classes. It is counted from the end, since `torch.vmap` puts more axes in front."""
    reduction: str
    weighted: bool
    smoothed: bool

    def by_class(self, value: Value) -> Value:
        return value * weight if self.weighted else value

    def by_target(self, value: Value) -> Value:
        return value * weight.gather(self.axis, place) if self.weighted else value


@cache
def cross_entropy(kind: CrossEntropy) -> Fusion:
    (peak, total), logit = reduce(EXPONENTIALS, x), x.gather(kind.axis, place)
    log_total = total.log() + (peak - peak)  # an infinite peak makes it NaN, as in torch
    from_target = peak - logit + log_total
    terms = [kind.by_target(from_target)]
    if kind.smoothed:
        # The mean of every class's loss. Logits are measured from the target's, so large ones do not cancel.
        origin = where(logit.abs() < math.inf, logit, 0)
        of_origin = (peak - origin + log_total) * (weight.mean() if kind.weighted else 1)
        of_all = of_origin - kind.by_class((x - origin) * share).sum()
        terms = [terms[0] * (1 - smoothing), of_all * smoothing]
        # A mean divides each term apart, as torch does: if the targets weigh nothing, the first is 0 / 0.
        if not (kind.weighted and kind.reduction == "mean"):
            terms = [terms[0] + terms[1]]
    terms = [where(kept, term, 0) for term in terms]
    saved = {"normalizer": _normalizer(peak + log_total, from_target)}
    if kind.reduction != "none":
        terms = [term.sum(axis_set=1) for term in terms]
    if kind.reduction == "mean":
        saved["count"] = where(kept, kind.by_target(constant(1.0)), 0).sum(axis_set=1)
        terms = [term / saved["count"] for term in terms]
    return Fusion("cross_entropy", loss=sum(terms[1:], terms[0]), **saved)


@cache
def cross_entropy_backward(kind: CrossEntropy) -> Fusion:
    return Fusion("cross_entropy_backward", dx=_gradient(kind, x.gather(kind.axis, place)))


@cache
def cross_entropy_over_logits(kind: CrossEntropy) -> Fusion:
    """The backward in place. It is given the target's logit, which it might have overwritten by then."""
    return Fusion("cross_entropy_over_logits", x=_gradient(kind, tensor("logit")))


def _gradient(kind: CrossEntropy, logit: Value) -> Value:
    softmax = _softmax(tensor("normalizer"), logit)
    each = dy / tensor("count") if kind.reduction == "mean" else dy
    on_target = kind.by_target(each * (1 - smoothing) if kind.smoothed else each)
    dx = where(index(kind.axis).eq(target), softmax - 1, softmax) * on_target
    if kind.smoothed:
        on_all = each * smoothing
        dx = dx + softmax * (on_all * tensor("mean_weight") if kind.weighted else on_all)
        dx = dx - kind.by_class(on_all * share)
    return where(kept, dx, 0)


# For a gradient that was worked out before that of the loss was known.
SCALED = Fusion("scaled", y=x * tensor("scale"))


class Terms(NamedTuple):
    """What some of a row's classes add to its loss. A class's *mass* is its weighted probability.

    The loss is `gap + mass × log(total)`, where `total` adds up exp(x - peak), and `gap` mass × (peak - x).
    """

    axis: int
    soft: bool
    """Whether there are probabilities. If not, the target is an index, negative for another class."""
    weighted: bool
    smoothed: bool

    def by_class(self, value: Value) -> Value:
        return value * weight if self.weighted else value

    @property
    def spread_mass(self) -> Value | None:
        """What is not on one class alone."""
        if self.soft:
            return self.by_class(
                probabilities * (1 - smoothing) + scalar("each") if self.smoothed else probabilities
            )
        return self.by_class(scalar("each")) if self.smoothed else None

    @property
    def index_mass(self) -> Value:
        mass = weight.gather(self.axis, target.maximum(0)) if self.weighted else constant(1.0)
        return mass * (1 - smoothing) if self.smoothed else mass


@cache
def terms(kind: Terms) -> Fusion:
    largest, total = reduce(EXPONENTIALS, x)
    is_masked = largest.eq(-math.inf)  # all of these classes, which need not be all of the row's
    peak, total = where(is_masked, 0, largest), where(is_masked, 0, total + (largest - largest))
    gaps, masses = [], []
    if not kind.soft:
        gaps.append(where(target >= 0, kind.index_mass * (peak - x.gather(kind.axis, target.maximum(0))), 0))
        masses.append(where(target >= 0, kind.index_mass, 0))
    if (mass := kind.spread_mass) is not None:
        masses.append(mass.sum() if kind.soft or kind.weighted else mass / share)
        gaps.append(where(is_masked, masses[-1] * math.inf, -(mass * (x - largest)).sum()))
    return Fusion(
        "cross_entropy_terms",
        total=total,
        gap=sum(gaps[1:], gaps[0]),
        mass=sum(masses[1:], masses[0]),
        peak=peak,
    )


@cache
def terms_backward(kind: Terms, of_target: bool) -> Fusion:
    """The loss does not depend on the peak, which therefore counts as a constant."""
    peak, dgap = tensor("peak"), tensor("dgap")
    dx = tensor("dtotal") * (x - peak).exp()
    if not kind.soft:
        dx = dx - where(index(kind.axis).eq(target), dgap * kind.index_mass, 0)
    if (mass := kind.spread_mass) is not None:
        dx = dx - dgap * mass
    gradients = {"dx": dx}
    if of_target:
        dtarget = kind.by_class(dgap * (peak - x) + tensor("dmass"))
        gradients["dprobabilities"] = dtarget * (1 - smoothing) if kind.smoothed else dtarget
    return Fusion("cross_entropy_terms_backward", **gradients)
