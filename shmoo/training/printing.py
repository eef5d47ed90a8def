"""A training benchmark's results, as text or JSON."""

import json
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from shmoo.results.comparison import ratio
from shmoo.training.results import ModelResult, geomean_speedup

SHOWN_KERNELS = 15
KERNEL_NAME_CHARACTERS = 90


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _row(title: str, stock: str, fused: str, quotient: str) -> str:
    return f"  {title:26}{stock:>10}{fused:>10}{quotient:>13}"


def model_text(result: ModelResult) -> str:
    recipe, stock, fused = result.recipe, result.stock, result.fused
    if stock is None or fused is None:
        return f"\n{recipe.model} failed in {result.failure}"
    reference = result.reference_losses
    rows = [
        ("step, ms", stock.step_ms, fused.step_ms, ".2f"),
        ("peak memory, MiB", ratio(stock.peak_bytes, 2**20), ratio(fused.peak_bytes, 2**20), ".0f"),
        *((f"error of {name}", stock.errors[name], fused.errors[name], ".2e") for name in stock.errors),
        (f"loss at step {len(reference)}", stock.losses[-1], fused.losses[-1], ".4f"),
        ("widest gap to fp32's loss", stock.loss_gap(reference), fused.loss_gap(reference), ".4f"),
    ]
    lines = [
        f"\n{recipe.model}, batch {recipe.batch}, {recipe.dtype}, on {result.card}: "
        + (f"{result.speedup:.3f}× stock torch.compile" if result.speedup else "not timed"),
        _row("", "stock", "fused", "fused/stock"),
        *(
            _row(title, _figure(old, form), _figure(new, form), _figure(ratio(new, old), ".3f"))
            for title, old, new, form in rows
        ),
        f"  In fp32 the loss went from {reference[0]:.4f} to {reference[-1]:.4f}.",
    ]
    kinds = Counter(
        f"{'taken' if d['taken'] else 'left'}: {' + '.join([d['op'], *d['fused']])}"
        + (f" ({d['reason']})" if d["reason"] else "")
        for d in result.decisions
    )
    lines += [f"  {count:3} {kind}" for kind, count in kinds.most_common()]
    for name, side in (("stock", stock), ("fused", fused)):
        for kernel, ms in islice(side.kernels_ms.items(), SHOWN_KERNELS):
            lines.append(f"  {name} {ms:7.3f} ms  {kernel[:KERNEL_NAME_CHARACTERS]}")
    return "\n".join(lines)


def summary_text(results: Sequence[ModelResult]) -> str:
    timed = [result for result in results if result.speedup]
    lines = [f"{r.recipe.model}: {r.speedup:.3f}×, with {r.memory_ratio:.3f} of the memory" for r in timed]
    lines += [f"{result.recipe.model}: failed" for result in results if result.failure]
    if mean := geomean_speedup(results):
        lines.append(
            f"Geometric mean of {len(timed)} of {len(results)} models: {mean:.3f}× stock torch.compile"
        )
    return "\n".join(["", *lines])


def json_text(results: Sequence[ModelResult]) -> str:
    """A loss or an error that is not finite becomes null, since JSON has no such numbers."""
    document = {"geomean_speedup": geomean_speedup(results), "models": [r.to_dict() for r in results]}
    return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=1)
