"""The zoo's results, as text."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shmoo.backend_bench.printing import Output, figure
from shmoo.backend_bench.zoo import results
from shmoo.backend_bench.zoo.drawing import TRANSFORMERS, Draw
from shmoo.backend_bench.zoo.results import SliceResult
from shmoo.results.comparison import ratio
from shmoo.terminal import table_text

CAUSE_CHARACTERS = 240
KIB = 1024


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
        parts += [f"{result.taken} taken"]
    if result.speedup:
        parts += [f"{result.speedup:.2f}× stock"]
    if result.status == results.INACCURATE:
        parts += [_worst_text(result)]
    parts += [*result.notes, _cause(result.failure or result.stock_failure), f"{result.seconds:.0f} s"]
    return "; ".join(filter(None, parts))


def output(count: int) -> Output[SliceResult]:
    """For a run of `count` slices."""
    return Output(
        "slices",
        lambda found: results.summary(found) | {"unfinished": count - len(found)},
        lambda found: "\n".join(_summary(found, count - len(found))),
    )


def _table(
    title: str, headings: Sequence[str], rows: Sequence[Sequence[str]], words: Sequence[int] = (0, 1, 2, 3)
) -> Iterator[str]:
    if rows:
        yield f"\n{title} ({len(rows)})\n{table_text(rows, headings, words=words)}"


def _summary(found: Sequence[SliceResult], unfinished: int) -> Iterator[str]:
    """What matters most comes last, where a terminal leaves it in view."""
    found = sorted(found, key=lambda result: result.name)
    for status in (results.NOT_SLICED, results.STOCK_FAILS, results.BOTH_FAIL):
        rows = [(r.name, _cause(r.stock_failure or r.failure)) for r in found if r.status == status]
        yield from _table(status.capitalize(), ("slice", "cause"), rows)
    yield from _plans(found)
    yield from _comparisons(found)
    left = [
        (r.name, f"{d['layer']}: {d['op']}", _cause(d["reason"])) for r in found for d in r.left_for_errors
    ]
    yield from _table("Left to Inductor because of an error", ("slice", "reduction", "reason"), left)
    inaccurate = [(r.name, _worst_text(r)) for r in found if r.status == results.INACCURATE]
    yield from _table("Errors over twice stock's", ("slice", "where"), inaccurate)
    failed = [(r.name, _cause(r.failure)) for r in found if r.status == results.FAILED]
    yield from _table("Failed, though stock can run it", ("slice", "cause"), failed)
    yield from ("", *_totals(found, unfinished))


def _plans(found: Sequence[SliceResult]) -> Iterator[str]:
    plans = [(result.name, plan) for result in found for plan in result.plans]
    spills = [
        (name, str(plan), *(str(plan.most(what)) for what in ("spill_bytes", "registers", "shared_bytes")))
        for name, plan in sorted(plans, key=lambda each: -each[1].most("spill_bytes"))
        if plan.most("spill_bytes")
    ]
    yield from _table(
        "Spills", ("slice", "plan", "spilled bytes", "registers", "shared bytes"), spills, (0, 1)
    )
    fall_backs = [
        (name, str(plan), "a simpler one" if plan.fits else "none", _cause(plan.refusals[0]))
        for name, plan in plans
        if plan.refusals
    ]
    yield from _table("Fall-backs", ("slice", "plan", "schedule", "why the pick does not fit"), fall_backs)


def _comparisons(found: Sequence[SliceResult]) -> Iterator[str]:
    headings: tuple[str, ...] = ("slice", "stock, µs", "fused, µs", "speed-up", "outside products")
    headings += ("memory", "compile", "error")
    rows = [
        (
            result.name,
            *(figure(side.time_us, ".0f") for side in (result.stock, result.fused)),
            *(figure(getattr(result, name), ".2f") for name in results.RATIOS),
        )
        for result in sorted(found, key=lambda result: -(result.speedup or 0))
        if result.compile_ratio
    ]
    yield from _table(
        "Against stock torch.compile; the last three are fused over stock", headings, rows, (0,)
    )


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
    if total["timed_plans"]:
        yield (
            f"Predicted times: {total['well_predicted']} of {total['timed_plans']} kernels within "
            f"{results.NEAR_PREDICTION:.0%} of the measured one; "
            f"the worst is out by {total['worst_prediction']:.2f}×."
        )
    if unfinished:
        yield f"Not finished: {unfinished}. With --output, the same command goes on from here."
