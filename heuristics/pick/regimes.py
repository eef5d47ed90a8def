"""Names a problem's regime. Each regime has one function, which proposes the whole schedule.

To add a regime, write its function in one of the modules that are imported here, and give it a test below.
"""

from collections.abc import Callable
from typing import NamedTuple

from heuristics.device import (
    MAX_CLUSTER_BLOCKS,
)
from heuristics.pick import groups, inner, on_chip, outer, small, staged
from heuristics.pick.draft import Draft
from heuristics.pick.facts import (
    fits_on_chip,
    is_plain,
    on_chip_bytes,
)


class Regime(NamedTuple):
    name: str
    propose: Callable[[Draft], None]
    why: str
    """Why the problem is in it."""


def classify(draft: Draft) -> Regime:
    """The first that matches wins. Pins count: a split rules out short columns, for example."""
    return _inner_regime(draft) if draft.problem.fastest_dim else _outer_regime(draft)


def _inner_regime(draft: Draft) -> Regime:
    problem = draft.problem
    row = f"a row of {problem.reduce_size:,}"
    if draft.params.staged:
        return Regime("staged rows", staged.staged_rows, f"{row} moves through shared memory")
    if problem.sums_across:
        return Regime("rows with a second sum", inner.rows_with_a_second_sum, "an output adds up all rows")
    if problem.is_elementwise:
        return Regime("elementwise rows", inner.elementwise_rows, f"nothing is reduced along {row}")
    if is_plain(problem):
        return Regime("plain rows", inner.plain_rows, f"each element of {row} is used once")
    return Regime("normalized rows", inner.normalized_rows, f"{row} is needed again after its reduction")


def _outer_regime(draft: Draft) -> Regime:
    problem = draft.problem
    rows, has_groups = f"{problem.reduce_size:,} rows", problem.group_size > 1 and bool(problem.accumulators)
    if problem.sums_across and not has_groups and outer.summing_tile(draft):
        why = "an output adds up all columns, and a block's registers hold a few of them"
        return Regime("columns with a second sum", outer.columns_with_a_second_sum, why)
    if problem.is_elementwise and any(operand.loads > 1 for operand in problem.tiled):
        return Regime("windows", outer.windows, "nothing is reduced, and each element takes several loads")
    cluster_tile = not has_groups and small.cluster_tile(draft)
    if small.are_columns_short(draft, beside_clusters=bool(cluster_tile)):
        why = f"one block reads {rows} sooner than several could exchange results"
        return Regime("short columns", small.short_columns, why)
    if is_plain(problem) and not has_groups:
        return Regime("plain columns", outer.plain_columns, f"each element of {rows} is used once")
    if cluster_tile:
        why = f"{MAX_CLUSTER_BLOCKS} small blocks read {rows} in one batch of loads"
        return Regime("clustered columns", small.clustered_columns, why)
    fits = fits_on_chip(problem, draft.device)
    if fits and not (has_groups and groups.are_many(draft)):
        return Regime("columns on chip", on_chip.columns_on_chip, _why_size(draft, "fits in"))
    if not has_groups:
        return Regime("streamed columns", outer.streamed_columns, _why_size(draft, "exceeds"))
    if groups.warps_in_waves(draft):
        why = f"{_why_size(draft, 'exceeds')}, but a few groups at a time fit"
        return Regime("groups in waves", groups.groups_in_waves, why)
    why = f"{problem.keep_size:,} columns need many blocks at once" if fits else _why_size(draft, "exceeds")
    return Regime("resident groups", groups.resident_groups, why)


def _why_size(draft: Draft, verb: str) -> str:
    size, room = draft.problem.input_bytes / 1e6, on_chip_bytes(draft.device) / 1e6
    return f"an input of {size:,.1f} MB {verb} the {room:.1f} MB that registers can hold"
