"""The op that runs an output layer in slabs. It carries all that it needs as text, as a region's op does."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heuristics.device import MAX_ACCESS_BYTES
from heuristics.slabs import slab_bounds
from schedulers.runtime.prepared import KEPT_CALLS
from schedulers.runtime.slabs import Product, Result, run_in_slabs
from schedulers.torch_internals import nested_graphs


class Wanted(NamedTuple):
    """One of the op's results."""

    kind: str
    """As for a `Result`."""
    width: int
    dtype: str
    factor: int | None = None
    transposed: bool = False


class Layer(NamedTuple):
    """Numbers stand for the op's tensors."""

    slab_rows: int
    products: Sequence[Sequence[int]]
    inputs: Sequence[tuple[int, bool]]
    """Those of the maths, each with whether a slab takes only its own rows of it."""
    results: Sequence[Wanted]
    digest: str
    """Of the maths, which Inductor's caches must tell apart before there is any code."""
    code: Sequence[str] = ()
    """Inductor's, for each part of the maths. A part gets the number of rows, the logits, the inputs, and
    what earlier parts gave."""
    values: Sequence[int] = ()
    """For each result, its place in that list."""

    @property
    def text(self) -> str:
        return json.dumps(self, separators=(",", ":"))


@lru_cache(KEPT_CALLS)
def read(text: str) -> Layer:
    layer = Layer(*json.loads(text))
    return layer._replace(results=[Wanted(*each) for each in layer.results])


@lru_cache(KEPT_CALLS)
def _parts(text: str) -> list[Callable[[list[Any]], Sequence[Tensor]]]:
    return list(map(nested_graphs.load, read(text).code))


def _allocate(text: str, tensors: list[Tensor]) -> list[Tensor]:
    rows = tensors[0].shape[0]

    def shape_of(result: Wanted) -> Sequence[int]:
        if result.factor is None:
            return (rows if result.kind == "rows" else 1, result.width)
        depth = tensors[result.factor].shape[1]
        if result.kind == "times":
            return rows, depth
        return (depth, result.width) if result.transposed else (result.width, depth)

    return [
        tensors[0].new_empty(shape_of(each), dtype=getattr(torch, each.dtype)) for each in read(text).results
    ]


def _run(text: str, tensors: list[Tensor]) -> list[Tensor]:
    layer, wholes, parts = read(text), _allocate(text, tensors), _parts(text)

    def maths(rows: slice, logits: list[Tensor]) -> list[Tensor]:
        inputs = [tensors[number][rows] if by_rows else tensors[number] for number, by_rows in layer.inputs]
        known = [rows.stop - rows.start, *logits, *map(_as_compiled, inputs)]
        for part in parts[:-1]:
            known += map(_as_compiled, part(list(known)))
        known += parts[-1](list(known))
        return [known[number] for number in layer.values]

    results = [
        Result(
            each.kind,
            whole.t() if each.transposed else whole,
            None if each.factor is None else tensors[each.factor],
        )
        for each, whole in zip(layer.results, wholes, strict=True)
    ]
    products = [Product(*(tensors[number] for number in product)) for product in layer.products]
    run_in_slabs(products, maths, results, slab_bounds(len(tensors[0]), layer.slab_rows))
    return wholes


def _as_compiled(tensor: Tensor) -> Tensor:
    """Inductor's code takes its inputs to be dense and aligned."""
    is_ready = tensor.is_contiguous() and tensor.data_ptr() % MAX_ACCESS_BYTES == 0
    return tensor if is_ready else tensor.clone(memory_format=torch.contiguous_format)


_library = torch.library.Library("schedulers", "FRAGMENT")
_library.define("output_layer(str layer, Tensor[] tensors) -> Tensor[]", tags=[torch.Tag.flexible_layout])
_library.impl("output_layer", _run, "CompositeExplicitAutograd")
OUTPUT_LAYER = torch.ops.schedulers.output_layer.default
torch.library.register_fake(OUTPUT_LAYER, _allocate, lib=_library)
nested_graphs.call_as_it_is(OUTPUT_LAYER)
