"""A report as a person reads it: what should be gained, then the largest reductions that were left."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING

from heuristics.display import counted
from schedulers.fuser.reporting.pages import Page, Row, Table, common_name, grouped, shape_text

if TYPE_CHECKING:
    from schedulers.fuser.reporting.decisions import Decision, Report

    Group = Sequence[Decision]

HEADERS = ("layer", "times", "op", "input")


def summary(report: "Report", schedules: bool, rows: int | None) -> Page:
    taken = [decision for decision in report.decisions if decision.taken]
    left = [decision for decision in report.decisions if not decision.taken]
    if not report.decisions and not report.changes:
        return Page([["The backend compiled no reduction here. A model compiles once, in its first call."]])

    def taken_row(group: "Group") -> Row:
        first = group[0]
        remarks = {"with ": ", ".join(first.fused), "": first.reason}
        if schedules:
            remarks |= {"forward: ": str(first.params or ""), "backward: ": str(first.backward_params or "")}
        gain = _time(_gain_us(group)) if first.predicted_us else "in another row"
        return Row([*_cells(group), gain], [title + text for title, text in remarks.items() if text])

    def left_row(group: "Group") -> Row:
        return Row(_cells(group), [group[0].reason])

    tables = [
        *_table("Left to Inductor, the largest first", HEADERS, left, _elements, left_row, rows),
        *_table("Taken, the best first", (*HEADERS, "predicted gain"), taken, _gain_us, taken_row, rows),
    ]
    counts = Counter[str]()
    for change in report.changes:
        counts[change.stage] += change.count
    stages = [f"stage {name}: {counted(count, 'place')}" for name, count in counts.items()]
    hint = (
        [] if schedules else ["`report.table(schedules=True, rows=None)` has the schedules, and every row."]
    )
    return Page([_headline(taken, left), *tables, stages, hint])


def _headline(taken: "Group", left: "Group") -> list[str]:
    count = f"{counted(len(taken), 'reduction')} taken, {len(left)} left."
    ours = sum(decision.predicted_us for decision in taken)
    if not ours:
        return [count]
    return [
        f"Predicted gain: {_time(_gain_us(taken))} for one run of each compiled graph. {count}",
        f"Those taken should need {_time(ours)}, and {_time(ours + _gain_us(taken))} in Inductor's kernels.",
        "These times come from a cost model. None is measured.",
    ]


def _table(
    title: str,
    headers: Sequence[str],
    decisions: "Group",
    weight: "Callable[[Group], float]",
    row: "Callable[[Group], Row]",
    rows: int | None,
) -> list[Table]:
    groups = grouped(
        decisions,
        lambda d: d.layer,
        lambda d: (d.op, d.shape, d.fused, d.reason, d.params, d.backward_params, bool(d.predicted_us)),
    )
    shown = sorted(groups, key=weight, reverse=True)[:rows]
    cut = f" ({len(shown)} of {len(groups)} rows)" if len(shown) < len(groups) else ""
    return [Table(title + cut, headers, list(map(row, shown)))] if shown else []


def _cells(group: "Group") -> list[str]:
    return [common_name(d.layer for d in group), str(len(group)), group[0].op, shape_text(group[0].shape)]


def _elements(group: "Group") -> float:
    return sum(prod(decision.shape) for decision in group)


def _gain_us(group: "Group") -> float:
    return sum(decision.predicted_inductor_us - decision.predicted_us for decision in group)


def _time(us: float) -> str:
    return f"{us / 1000:,.2f} ms" if abs(us) >= 1000 else f"{us:.1f} µs"
