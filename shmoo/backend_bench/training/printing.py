"""A training benchmark's results, as text."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from math import isnan
from textwrap import indent

from shmoo.backend_bench.printing import Output, figure, kernel_lines
from shmoo.backend_bench.results import geomean
from shmoo.backend_bench.sides import INDUCTOR, LIBRARIES, OURS
from shmoo.backend_bench.training.results import ModelResult, summary
from shmoo.results.comparison import ratio
from shmoo.terminal import table_text

SHARE_TITLES = {OURS: "our kernels", INDUCTOR: "Inductor's kernels", LIBRARIES: "libraries' kernels"}


def output(profile: bool) -> Output[ModelResult]:
    return Output("models", summary, summary_text, partial(model_text, profile=profile))


def model_text(result: ModelResult, profile: bool) -> str:
    recipe, stock, fused = result.recipe, result.stock, result.fused
    failure = f"{recipe.model} failed in {result.failure}"
    if stock is None or fused is None:
        return f"\n{failure}"
    reference = result.reference_losses
    rows = [
        ("step with CUDA graphs, ms", stock.step_ms, fused.step_ms, ".2f"),
        ("step without, ms", stock.step_without_graphs_ms, fused.step_without_graphs_ms, ".2f"),
        ("compile, s", stock.compile_seconds, fused.compile_seconds, ".0f"),
        ("peak memory, MiB", ratio(stock.peak_bytes, 2**20), ratio(fused.peak_bytes, 2**20), ".0f"),
        *((f"error of {name}", stock.errors[name], fused.errors[name], ".2e") for name in stock.errors),
    ]
    if reference:
        rows += [
            (f"loss at step {len(reference)}", stock.losses[-1], fused.losses[-1], ".4f"),
            ("widest gap to fp32's loss", stock.loss_gap(reference), fused.loss_gap(reference), ".4f"),
        ]
    cells = [
        (title, figure(old, form), figure(new, form), figure(ratio(new, old), ".3f"))
        for title, old, new, form in rows
    ]
    cells += [
        (SHARE_TITLES[owner], figure(stock.shares.get(owner), ".1%"), f"{share:.1%}", "")
        for owner, share in fused.shares.items()
    ]
    lines = [
        f"\n{recipe.model}, batch {recipe.batch}, {recipe.dtype}, on {result.card}: "
        + (f"{result.speedup:.3f}× stock torch.compile" if result.speedup else "not timed in a CUDA graph"),
        indent(table_text(cells, ("", "stock", "fused", "fused/stock")), "  "),
    ]
    if reference:
        lines.append(f"  In fp32 the loss went from {reference[0]:.4f} to {reference[-1]:.4f}.")
    if result.gap_to_stock is not None:
        lines.append(f"  The two sides' losses were at most {result.gap_to_stock:.4f} apart.")
    kinds = Counter(
        f"{'taken' if d['taken'] else 'left'}: {' + '.join([d['op'], *d['fused']])}"
        + (f" ({d['reason']})" if d["reason"] else "")
        for d in result.decisions
    )
    lines += [f"  {count} {kind}" for kind, count in kinds.most_common()]
    if profile:
        lines += kernel_lines(stock.kernels_ms, fused.kernels_ms, "ms")
    return "\n".join(lines + [failure] * bool(result.failure))


def summary_text(results: Sequence[ModelResult]) -> str:
    rows = []
    for r in results:
        figures = (r.speedup, r.speedup_without_graphs, r.memory_ratio, r.compile_ratio, _error_ratio(r))
        rows.append([r.recipe.model, *(figure(each, ".3f") for each in figures), "failed" * r.is_our_fault])
    lines = [table_text(rows, ("", "speed-up", "no graphs", "memory", "compile", "error"))]
    for speedups, how in (
        ([r.speedup for r in results if r.speedup], "with"),
        ([r.speedup_without_graphs for r in results if r.speedup_without_graphs], "without"),
    ):
        if speedups:
            lines.append(
                f"Geometric mean of {len(speedups)} of {len(results)} models: {geomean(speedups):.3f}× stock "
                f"torch.compile {how} CUDA graphs, and {min(speedups):.3f}× at worst"
            )
    return "\n".join(["", *lines])


def _error_ratio(result: ModelResult) -> float | None:
    """The largest of the fused side's errors over stock's. A NaN counts as the largest."""
    if result.stock is None or result.fused is None:
        return None
    stock = result.stock.errors
    ratios = [error / stock[name] for name, error in result.fused.errors.items() if stock[name]]
    return max(ratios, key=lambda value: (isnan(value), value), default=None)
