"""The fusion and the tensors of each op that `Problem.of` knows."""

from heuristics import Operand
from heuristics.problem.named_ops import BACKWARD, LOSSES, Description, describe
from schedulers import formulas, loss_formulas
from schedulers.ir.fusion import Fusion
from schedulers.planning.subject import Subject
from schedulers.planning.tensors import Layout

_PLAIN_LOSS = loss_formulas.CrossEntropy(-1, "mean", weighted=False, smoothed=False)


def named_subject(op: str, described: Description) -> Subject:
    shape, dims, operands, _ = described
    layouts = tuple(
        Layout(
            o.name,
            o.dtype,
            tuple(n if s else 1 for n, s in zip(shape, o.strides, strict=True)),
            o.strides,
            o.alignment,
        )
        for o in operands
        if not o.virtual and not o.table
    )
    if op.removesuffix(BACKWARD) not in LOSSES:
        return Subject(formulas.named(op), dims, layouts)
    if op.endswith(BACKWARD):
        return Subject(loss_formulas.cross_entropy_backward(_PLAIN_LOSS), dims, layouts)
    return Subject(loss_formulas.cross_entropy(_PLAIN_LOSS), dims, layouts, ((0,),))


def resolved_formula(op: str) -> Fusion:
    """As the generator takes it. A loss's gathers become the same loads in a matrix of any size."""
    if op.removesuffix(BACKWARD) not in LOSSES:
        return formulas.named(op)
    return named_subject(op, describe(op, (2, 2), Operand("x", "float32", (2, 1)), None, None)).resolved
