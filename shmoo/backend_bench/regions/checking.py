"""A case's errors against float64."""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor

from shmoo.backend_bench.regions.case import Case
from shmoo.backend_bench.regions.reference import exactly, in_float64
from shmoo.backend_bench.regions.stepping import SEED, Compiled, Function, Step, tangents_of
from shmoo.backend_bench.sides import STOCK
from shmoo.backend_bench.worker.errors import relative_error


def load_exact_kernels(compiled: Compiled) -> None:
    """CUDA loads torch's kernels at their first use. That is better done now than in the GPU's turn."""
    inputs = in_float64(compiled.case.inputs(compiled.device, tiny=True))
    function = _exact(compiled.case, torch.ones((), device=compiled.device))
    for output in Step(function, inputs, tangents_of(function, inputs))()[0]:
        relative_error(output, output)


def dropout_mask(compiled: Compiled, side: str, tangents: Sequence[Tensor]) -> Tensor:
    """The elements that dropout keeps, which are those that get a gradient."""
    kept = []
    for seed in (1, 2):  # one gradient in millions is zero by chance, but not for two different inputs
        step = compiled.step(side, tangents, seed)
        torch.manual_seed(SEED)
        kept.append(step()[1][0] != 0)
    return kept[0] | kept[1]


def expected_results(
    compiled: Compiled, tangents: Sequence[Tensor], mask: Tensor | None = None
) -> dict[str, Tensor]:
    case = compiled.case
    return _results(case, _exact(case, mask), in_float64(compiled.inputs()), in_float64(tangents))


def stock_results(compiled: Compiled, tangents: Sequence[Tensor]) -> dict[str, Tensor]:
    return _results(compiled.case, compiled.functions[STOCK], compiled.inputs(), tangents)


def errors(
    compiled: Compiled, side: str, tangents: Sequence[Tensor], expected: dict[str, Tensor]
) -> dict[str, float]:
    found = _results(compiled.case, compiled.functions[side], compiled.inputs(), tangents)
    return {name: relative_error(found[name], value) for name, value in expected.items()}


def updated(case: Case, inputs: Sequence[Tensor]) -> dict[str, Sequence[Tensor]]:
    """The inputs that the region changes in place. One name may stand for many."""
    named = inspect.signature(case.function).bind(*inputs).arguments
    return {
        name: [named[name]] if torch.is_tensor(named[name]) else named[name] for name in case.region.updates
    }


def _exact(case: Case, mask: Tensor | None) -> Function:
    return exactly(case.region.reference or case.function, mask)


def _results(
    case: Case, function: Function, inputs: Sequence[Tensor], tangents: Sequence[Tensor]
) -> dict[str, Tensor]:
    """Each output, each input that the region updates, and each gradient."""
    torch.manual_seed(SEED)
    outputs, gradients = Step(function, inputs, tangents)()
    names = inspect.signature(case.function).parameters
    leaves = [name for name, tensor in zip(names, inputs, strict=False) if tensor.requires_grad]
    changed = {name: torch.cat([t.flatten() for t in own]) for name, own in updated(case, inputs).items()}
    return (
        {f"output {number}": output for number, output in enumerate(outputs)}
        | {f"output in {name}": tensor for name, tensor in changed.items()}
        | {f"gradient of {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    )
