"""The results of the suite of regions, as text."""

from collections.abc import Sequence
from functools import partial

from shmoo.backend_bench.printing import Output, figure, kernel_lines
from shmoo.backend_bench.regions.results import CaseResult, summary
from shmoo.backend_bench.results import typical
from shmoo.backend_bench.sides import SIDES
from shmoo.results.comparison import ratio
from shmoo.terminal import table_text

HEADINGS = (
    "",
    *(f"{side}\ntime, µs" for side in SIDES),
    "speed-up",
    "limit,\nµs",
    "fused\n/limit",
    *(f"{side}\n{kind}\nerror" for kind in ("output", "gradient") for side in SIDES),
    *(f"{side}\nextra\nMiB" for side in SIDES),
    "taken",
)
WIDTHS = (8, 8, 8, 7, 6, 7, 7, 8, 8, 5, 5, 6)


def output(names: Sequence[str], profile: bool) -> Output[CaseResult]:
    widths = (max(map(len, names)), *WIDTHS)
    text = partial(_case_text, widths=widths, profile=profile)
    return Output("cases", summary, summary_text, text, table_text([], HEADINGS, widths=widths))


def _case_text(result: CaseResult, widths: Sequence[int], profile: bool) -> str:
    stock, fused = result.stock, result.fused
    if stock is None or fused is None:
        return f"{result.name} failed in {result.failure}"
    sides = (stock, fused)
    cells = [figure(side.time_us, ".1f") for side in sides] + [figure(result.speedup, ".3f")]
    cells += [figure(result.limit_us, ".1f"), figure(result.over_limit, ".2f")]
    cells += [figure(side.worst_error(kind), ".1e") for kind in ("output", "gradient") for side in sides]
    cells += [figure(ratio(side.extra_bytes, 2**20), ".0f") for side in sides]
    lines = [table_text([[result.name, *cells, result.taken]], widths=widths)]
    if liger := result.liger:
        lines.append(
            f"  Without CUDA graphs: Liger {typical(liger.rounds_us):.1f} µs and fused "
            f"{typical(liger.fused_rounds_us):.1f}, so {result.speedup_over_liger:.3f}×. "
            f"Liger needs {liger.extra_bytes / 2**20:.0f} MiB extra."
        )
    lines += [f"  Warning: {warning}" for warning in result.warnings]
    lines += ["  Both sides drop the same elements."] * bool(result.same_mask)
    if profile:
        lines += kernel_lines(stock.kernels_us, fused.kernels_us, "µs")
        lines += [f"  {decision['text']}" for decision in result.decisions]
    return "\n".join(lines)


def summary_text(results: Sequence[CaseResult]) -> str:
    lines = [f"{result.name}: failed" for result in results if result.failure]
    lines += [f"{result.name}: {warning}" for result in results for warning in result.warnings]
    if timed := [result for result in results if result.speedup]:
        slowest = min(timed, key=lambda result: result.speedup or 0)
        largest = max(timed, key=lambda result: result.memory_ratio or 0)
        lines += [
            f"Geometric mean of {len(timed)} of {len(results)} cases: "
            f"{summary(results)['geomean_speedup']:.3f}× stock torch.compile, on {slowest.card}",
            f"Worst time: {slowest.speedup:.3f}× in {slowest.name}",
            f"Worst memory: {figure(largest.memory_ratio, '.3f')} of stock's in {largest.name}",
        ]
    return "\n".join(["", *lines])
