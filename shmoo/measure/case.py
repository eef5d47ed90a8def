"""A workload's inputs and expected results, and our kernel's calls on them."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from heuristics import ReductionParams
from heuristics.device import MAX_ACCESS_BYTES
from heuristics.problem.named_ops import BACKWARD
from schedulers import formulas
from schedulers.codegen.program import Program
from schedulers.measuring import checking
from schedulers.planning.tensors import Layout
from schedulers.runtime.dispatch import card_of
from schedulers.runtime.evaluating import Evaluator
from schedulers.runtime.launch import Launcher
from shmoo.measure import reference
from shmoo.workload import Workload

Call = Callable[[], object]

MOMENTUM = 0.1
EPS = 1e-5
IGNORED = -100
# For a plan's scalars. No value changes a kernel's time.
ANY_SCALAR, ANY_INTEGER = 0.5, 1
# Integer inputs lie below this, and below the length of every axis that is looked up, so they can be indices.
INTEGER_BOUND = 100
# Over so few elements a gradient cancels to nearly nothing, while its terms are near 1.
FEW_ELEMENTS = 16
LEAST_SCALE = 2**-10
LARGEST_SUM = 2**12
# Terms of under 2 each, whose sum is still finite in fp16.
MOST_HALF_TERMS = 2**15
WIDE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def allocate(layout: Layout, device: torch.device) -> Tensor:
    """No better aligned than the layout says."""
    skipped = layout.alignment % MAX_ACCESS_BYTES // layout.itemsize
    storage = torch.empty(skipped + layout.span, dtype=getattr(torch, layout.dtype), device=device)
    # The strides of size-1 axes mean nothing to a kernel, but torch reads a memory format from them.
    strides = [stride or layout.span * (extent == 1) for extent, stride in zip(*layout[2:4], strict=True)]
    return storage.as_strided(layout.shape, strides, skipped)


def scalars_of(workload: Workload) -> dict[str, float]:
    subject, problem = workload.subject(), workload.problem()
    if workload.size is None:
        integers = dict.fromkeys(subject.fusion.integers, ANY_INTEGER) | dict(subject.integers)
        return dict.fromkeys(subject.fusion.scalars, ANY_SCALAR) | integers
    degrees = formulas.per_degree(max(2, problem.reduce_size))
    scalars = {"eps": EPS, "momentum": MOMENTUM, "retained": 1 - MOMENTUM, "per_degree": degrees}
    return scalars | {"ignore_index": IGNORED}


def _distinct(tensor: Tensor) -> Tensor:
    """Each element of an expanded tensor once, so that it can be written."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


class Case:
    """`sets` hold the kernel's operands, outputs included. Results are checked on the first."""

    def __init__(self, workload: Workload, device: torch.device, sets: int) -> None:
        self.workload, self.device = workload, device
        subject, problem = workload.subject(), workload.problem()
        self.fusion, self.dims, layouts = subject.fusion, subject.dims, subject.layouts
        self._jumps = workload.size is None and checking.jumps(self.fusion)
        self.scalars = scalars_of(workload)
        self._generator = torch.Generator(device).manual_seed(0)
        self.sets = [{layout.name: allocate(layout, device) for layout in layouts} for _ in range(sets)]
        first, outputs = self.sets[0], self.fusion.outputs
        inputs = {name: tensor for name, tensor in first.items() if name in self.fusion.inputs}
        elements = problem.elements
        self._expected = {
            name: torch.empty_like(
                t, dtype=t.dtype if t.numel() == elements or t.dtype not in WIDE else torch.float64
            )
            for name, t in first.items()
            if name in outputs
        }
        for positive in (False, True):  # a plan may take logarithms and roots
            self._draw(inputs, elements, positive)
            reference.fill(
                self._expected, self.fusion, subject.axis_sets, inputs, self.scalars, subject.shape
            )
            scales = {name: checking.largest(tensor) for name, tensor in self._expected.items()}
            if all(map(math.isfinite, scales.values())):
                break
        else:
            raise ValueError(f"{workload} has no finite result on random inputs, so it cannot be checked")
        least = 1.0 if problem.reduce_size <= FEW_ELEMENTS else LEAST_SCALE
        self._scales = {name: max(scale, least) for name, scale in scales.items()}
        self._before = {name: tensor.clone() for name, tensor in inputs.items() if name in outputs}
        for other in self.sets[1:]:
            for name, tensor in inputs.items():
                _distinct(other[name]).copy_(_distinct(tensor))

    def _index_bound(self, inputs: Mapping[str, Tensor]) -> int:
        tables = [min(o.table.extents) for o in self.workload.problem().operands if o.table]
        # An index may be checked against an axis that the table has merged with others.
        checked = [value.args[1] for value in self.fusion.values if value.op == "bounded"]
        subject = self.workload.subject()
        evaluator = Evaluator(
            self.fusion, subject.axis_sets, inputs, self.scalars, torch.float64, subject.shape
        )
        return min([INTEGER_BOUND, *tables, *map(int, evaluator.run(checked, {}, {}))])

    def _draw(self, inputs: Mapping[str, Tensor], elements: int, positive: bool) -> None:
        for tensor in inputs.values():
            if tensor.dtype not in WIDE:
                bound = 2 if tensor.dtype == torch.bool else self._index_bound(inputs)
                drawn = torch.randint(
                    bound, _distinct(tensor).shape, generator=self._generator, device=self.device
                )
                _distinct(tensor).copy_(drawn)
            elif positive or tensor.numel() < elements:
                _distinct(tensor).uniform_(0.5, 1.5, generator=self._generator)
            else:
                _distinct(tensor).normal_(generator=self._generator)
        main = _distinct(next(iter(inputs.values())))
        if not positive and main.dtype in WIDE:
            # Each result has a distribution of its own, so that a kernel which mixes them up is wrong.
            each = main.new_empty([1 if axis in self.dims else n for axis, n in enumerate(main.shape)])
            main.mul_(each.uniform_(0.5, 2, generator=self._generator))
            main.add_(each.uniform_(-3, 3, generator=self._generator))
        if self.workload.op == "sum":  # so that a long sum stays finite in fp16
            main.mul_(min(1, LARGEST_SUM / self.workload.problem().reduce_size))
        if self.workload.direction == "backward":
            # dy follows x, or the terms that the reductions add to dx would vanish.
            if inputs["dy"].shape == main.shape:
                inputs["dy"].add_(main, alpha=0.25)
                halves = [t.numel() for t in self._outputs() if t.dtype == torch.float16]
                terms = elements // min(halves, default=elements)  # of an fp16 weight's gradient
                inputs["dy"].mul_(min(1, MOST_HALF_TERMS / terms))
            subject = self.workload._replace(op=self.workload.op.removesuffix(BACKWARD)).subject()
            forward = subject.fusion
            given = {name: inputs.get(name, main.new_ones([1] * main.dim())) for name in forward.inputs}
            saved = {name: tensor for name, tensor in inputs.items() if name in forward.outputs}
            reference.fill(saved, forward, subject.axis_sets, given | {"x": main}, self.scalars)

    def _outputs(self) -> list[Tensor]:
        return [self.sets[0][name] for name in self.fusion.outputs]

    def program(self, params: ReductionParams) -> Program:
        """The one that the compile processes built."""
        return self.workload.program(card_of(self.device), params)

    def calls(self, params: ReductionParams) -> list[Call]:
        """One for each set."""
        launch = Launcher(self.program(params), self.device)
        return [partial(launch, tensors, self.scalars) for tensors in self.sets]

    def check_call(self, call: Call) -> str | None:
        """Run the first of `calls` on poisoned outputs, and say what is wrong with them."""
        results = {name: self.sets[0][name] for name in self._expected}
        for name, tensor in results.items():
            if name not in self._before:
                checking.poison(tensor)
        self.restore()
        call()
        return self.check(results)

    def rewrite_inputs(self) -> None:
        """Stores them again unchanged, which leaves them in L2 as the layer before would."""
        for tensors in self.sets:
            for name in tensors.keys() & self.fusion.inputs:
                stored = _distinct(tensors[name].data)  # a peer's autograd must see no new version
                (stored.view(torch.uint8) if stored.element_size() == 1 else stored).mul_(True)

    def restore(self) -> None:
        """Undoes the updates in place of the first set."""
        for name, tensor in self._before.items():
            self.sets[0][name].copy_(tensor)

    def check(self, results: Mapping[str, Tensor]) -> str | None:
        faults = (
            checking.mismatch(n, t, self._expected[n], self._scales[n], self._jumps)
            for n, t in results.items()
        )
        return next(filter(None, faults), None)
