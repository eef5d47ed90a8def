"""A plan's run as an op, for torch.compile and other tracers. The op's argument holds the whole plan."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from heuristics import ReductionParams
from schedulers.planning.signature import Signature
from schedulers.planning.subject import Subject
from schedulers.runtime.running import Runner

KEPT_PLANS = 4096  # far more than a model has

_library = torch.library.Library("schedulers", "FRAGMENT")
# Outputs are arguments, since torch cannot compile an op that both writes to tensors and returns a list.
_library.define(
    "run(str plan, Tensor[] inputs, Tensor(a!)[] outputs, Scalar[] scalars) -> ()",
    tags=[torch.Tag.needs_exact_strides],
)


def traced_run(saved: str, signature: Signature, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    inputs = [arguments[name].detach() for name in signature.inputs if name not in signature.outputs]
    first = arguments[signature.inputs[0]]
    outputs = {
        name: arguments[name]
        if name in arguments
        else first.new_empty_strided(shape, strides, dtype=getattr(torch, dtype))
        for name, (dtype, shape, strides) in signature.outputs.items()
    }
    # torch.export cannot save an empty list of scalars. One that has no name is not read.
    scalars = [arguments[name] for name in signature.scalars] or [0]
    torch.ops.schedulers.run(saved, inputs, [output.detach() for output in outputs.values()], scalars)
    return outputs


@lru_cache(KEPT_PLANS)
def _loaded(saved: str) -> tuple[Runner, list[str]]:
    data = json.loads(saved)
    subject = Subject.from_data(data)
    inputs, outputs, scalars = Signature.of(subject)
    names = [*(name for name in inputs if name not in outputs), *outputs, *scalars]
    return Runner(subject, ReductionParams.from_dict(data["params"]), data["pins"]), names


def _run(saved: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scalars: Sequence[float]) -> None:
    runner, names = _loaded(saved)
    runner(dict(zip(names, [*inputs, *outputs, *scalars], strict=False)))


def _fake(saved: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scalars: Sequence[float]) -> None:
    """A compiler may copy the tensors apart before the run, which would then not see that they overlap."""
    runner, names = _loaded(saved)
    runner.check_overlap(dict(zip(names, [*inputs, *outputs], strict=False)))


_library.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("schedulers::run", _fake, lib=_library)
