"""The zoo's results, as text."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from shmoo.backend_bench.printing import figure
from shmoo.backend_bench.zoo import results
from shmoo.backend_bench.zoo.drawing import TRANSFORMERS, Draw
from shmoo.backend_bench.zoo.results import SliceResult
from shmoo.results.comparison import ratio
from shmoo.terminal import harmless

CAUSE_CHARACTERS = 240
KIB = 1024
# A file or a pipe has no width, and a row is easier to search if it is one line.
UNWRAPPED_COLUMNS = 400


def settings_text(draw: Draw) -> str:
    own = ("padded" if draw.padded else "unpadded") if draw.library == TRANSFORMERS else draw.layout
    return f"{draw.mode}, {draw.precision}, {draw.shapes}, {own}"


def _cause(message: str | None) -> str:
    return (message or "").partition("\n")[0][:CAUSE_CHARACTERS]


def _worst_text(result: SliceResult) -> str:
    if (worst := result.worst) is None:
        return ""
    return f"{worst.group}: {worst.fused:.2e} against stock's {worst.stock:.2e}, most in {worst.tensor}"


def slice_text(result: SliceResult) -> str:
    """One line."""
    parts = [f"{result.name}: {result.status}"]
    if result.model:
        sizes = " and ".join("×".join(map(str, size)) for size in result.sizes)
        parts += [f"{result.model} from {next(iter(result.blocks))}, {sizes}, {settings_text(result.draw)}"]
    if result.decisions:
        parts += [
            f"{sum(decision['taken'] for decision in result.decisions)} of {len(result.decisions)} taken"
        ]
    if result.speedup:
        parts += [f"{result.speedup:.2f}× stock"]
    if result.status == results.INACCURATE:
        parts += [_worst_text(result)]
    parts += [*result.notes, _cause(result.failure or result.stock_failure), f"{result.seconds:.0f} s"]
    return "; ".join(filter(None, parts))


def _print_table(out: Console, title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Nothing if there are no rows."""
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(harmless, row))
    if table.row_count:
        out.print(f"\n{title} ({table.row_count})", style="bold")
        with out.capture() as captured:
            out.print(table)
        out.file.write("".join(line.rstrip() + "\n" for line in captured.get().splitlines()))


def print_summary(out: Console, found: Sequence[SliceResult], unfinished: int) -> None:
    """What matters most comes last, where a terminal leaves it in view."""
    if not out.is_terminal:
        out.width = UNWRAPPED_COLUMNS
    found = sorted(found, key=lambda result: result.name)
    for status in (results.NOT_SLICED, results.STOCK_FAILS, results.BOTH_FAIL):
        rows = [(r.name, _cause(r.stock_failure or r.failure)) for r in found if r.status == status]
        _print_table(out, status.capitalize(), ("slice", "cause"), rows)
    _print_plans(out, found)
    _print_comparisons(out, found)
    left = [
        (r.name, f"{d['layer']}: {d['op']}", _cause(d["reason"])) for r in found for d in r.left_for_errors
    ]
    _print_table(out, "Left to Inductor because of an error", ("slice", "reduction", "reason"), left)
    inaccurate = [(r.name, _worst_text(r)) for r in found if r.status == results.INACCURATE]
    _print_table(out, "Errors over twice stock's", ("slice", "where"), inaccurate)
    failed = [(r.name, _cause(r.failure)) for r in found if r.status == results.FAILED]
    _print_table(out, "Failed, though stock can run it", ("slice", "cause"), failed)
    out.print("", *map(harmless, _totals(found, unfinished)), sep="\n", soft_wrap=True)


def _print_plans(out: Console, found: Sequence[SliceResult]) -> None:
    plans = [(result.name, plan) for result in found for plan in result.plans]
    spills = [
        (name, str(plan), *(str(plan.most(what)) for what in ("spill_bytes", "registers", "shared_bytes")))
        for name, plan in sorted(plans, key=lambda each: -each[1].most("spill_bytes"))
        if plan.most("spill_bytes")
    ]
    _print_table(out, "Spills", ("slice", "plan", "spilled bytes", "registers", "shared bytes"), spills)
    fall_backs = [
        (name, str(plan), "a simpler one" if plan.fits else "none", _cause(plan.refusals[0]))
        for name, plan in plans
        if plan.refusals
    ]
    _print_table(out, "Fall-backs", ("slice", "plan", "schedule", "why the pick does not fit"), fall_backs)


def _print_comparisons(out: Console, found: Sequence[SliceResult]) -> None:
    headings = (
        "slice",
        "stock, µs",
        "fused, µs",
        "speed-up",
        "outside products",
        "memory",
        "compile",
        "error",
    )
    rows = [
        (
            result.name,
            *(figure(side.time_us, ".0f") for side in (result.stock, result.fused)),
            *(figure(getattr(result, name), ".2f") for name in results.RATIOS),
        )
        for result in sorted(found, key=lambda result: -(result.speedup or 0))
        if result.compile_ratio
    ]
    _print_table(out, "Against stock torch.compile; the last three are fused over stock", headings, rows)


def _totals(found: Sequence[SliceResult], unfinished: int) -> Iterable[str]:
    total: dict[str, Any] = results.summary(found)
    counts = [
        f"{status}: {total['statuses'][status]}" for status in results.STATUSES if status in total["statuses"]
    ]
    cards = " and ".join(sorted({result.card for result in found if result.card}))
    yield f"Slices{cards and ' for ' + cards}: {'; '.join([str(len(found)), *counts])}."
    if total["reductions"]:
        yield (
            f"Reductions: {total['reductions']}; taken: {total['taken']}; "
            f"left because of an error: {total['left_for_errors']}."
        )
    if total["plans"]:
        yield (
            f"Plans: {total['plans']}; fall back: {total['fall_backs']} "
            f"({ratio(total['fall_backs'], total['plans']) or 0:.1%}); spill: {total['spilling']}; "
            f"most shared memory: {total['most_shared_bytes'] / KIB:.0f} KiB."
        )
    if total["geomean_compile_ratio"]:
        speed, outside, memory, compiling = (
            figure(total[f"geomean_{n}"], ".3f") for n in results.RATIOS[:-1]
        )
        yield (
            f"Geometric means: {speed}× stock's speed, and {outside}× outside matrix products, convolutions "
            f"and attention; {memory}× its memory; {compiling}× its time to compile."
        )
    if unfinished:
        yield f"Not finished: {unfinished}. With --output, the same command goes on from here."
