"""Refuses the spellings that a fusion reads in one way, and a torch user in another.

Only `plan` asks. A region of the backend, an op and a stored fusion mean just what they say.
"""

from collections.abc import Mapping
from math import prod

from heuristics.problem.operand import INDEX
from schedulers.ir.graph import operand_of, walk
from schedulers.ir.reducers import EXPONENTIALS, MAX, SUM, WELFORD
from schedulers.ir.types import Types
from schedulers.ir.value import SHARE, Value
from schedulers.planning.subject import Subject


def refuse_ambiguities(subject: Subject, ranks: Mapping[str, int]) -> None:
    """`ranks` has each tensor's number of axes, as it was given."""
    _check_moves(subject, ranks)
    _check_reductions(subject)
    _check_softmaxes(subject)


def _check_moves(subject: Subject, given: Mapping[str, int]) -> None:
    full, ranks = len(subject.shape), dict[Value, int]()
    for value in subject.fusion.values:
        if value.op == "input":
            ranks[value] = 0 if value.detail == INDEX else given.get(value.detail, full)
        else:
            ranks[value] = max((ranks[arg] for arg in value.args), default=0)
        if value.op not in ("gather", "roll"):
            continue
        axis, own = value.detail if value.op == "gather" else value.detail[1], ranks[value.args[0]]
        if 0 < own < full and (0 <= axis < own or axis % full < full - own):
            raise ValueError(
                f"a {value.op} names axis {axis} of a value with {own} of the plan's {full} axes, which are "
                f"lined up at the last one. Count from the end: its axes are {-own} to -1"
            )
        if value.op == "gather" and 0 < ranks[value.args[1]] < own:
            raise ValueError(
                f"a gather's index has fewer axes than the {own} of what it gathers from. "
                "Give it as many: one place for each of N rows has the shape (N, 1), as from t[:, None]"
            )


def _check_reductions(subject: Subject) -> None:
    """A kernel repeats a value along the axes that it lacks, where torch would take it once."""
    outputs = subject.resolver.placed(subject.fusion).values()
    values, axes = list(walk(outputs)), dict[Value, set[int]]()
    unscaled = {arg for v in values if v.op != "mul" or v.args[1].detail != SHARE for arg in v.args}
    sums = {value.args[0] for value in (*unscaled, *outputs) if value.op == "state"}
    for value in values:
        name = operand_of(value)
        own = subject.resolver.axes_of(name) if name else set()
        axes[value] = own.union(*(axes[arg] for arg in value.args))
        if value.op != "reduce":
            continue
        (reducer, number), term = value.detail, value.args[0]
        along = {axis for axis in subject.axis_sets[number] if subject.shape[axis] > 1}
        lacked = along - axes[term]
        axes[value] -= along
        # Copies of each element change no maximum, mean or biased variance.
        unharmed = reducer in (MAX, WELFORD) or (reducer is SUM and value not in sums)
        length = prod(subject.shape[axis] for axis in along)
        if term.op == "key" and length < len(reducer.state):
            raise ValueError(f"topk wants {len(reducer.state)} elements, and a row has only {length}")
        of_results = not number and term.stage and not any(map(operand_of, walk([term], False)))
        if of_results or (lacked and not (unharmed and lacked != along)):
            raise ValueError(
                f"{subject.fusion.name} reduces along the axes {subject.axis_sets[number]} a value that does "
                f"not vary along {tuple(sorted(lacked)) or 'them'}, such as a reduction's result or a tensor "
                "of length 1 there. To add up one value for each row, write sum(axis_set=1), with only the "
                "rows' axes in second_dims. To count each copy, expand the tensor, or multiply by the length"
            )


def _check_softmaxes(subject: Subject) -> None:
    types = Types(subject.fusion, subject.dtypes)
    for value in subject.fusion.values:
        if value.op == "sub" and value.args[1].op == "state":
            term, node = value.args[0], value.args[1].args[0]
            dtype = types.stored[term]
            if node.detail.reducer is EXPONENTIALS and node.args[0] is term and dtype in ("int32", "int64"):
                raise ValueError(
                    f"a softmax takes floats, which cannot tell large {dtype} values apart: "
                    'write (x - x.amax()).to("float32").softmax(), or cast x itself if it is small'
                )
