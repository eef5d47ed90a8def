"""`verify`: one step of the user's model, with a check in each region."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map_only

from schedulers.codegen.device_library import INTERPRETED
from schedulers.fuser import hooks
from schedulers.fuser.holdings import held_by
from schedulers.fuser.layers import Layers
from schedulers.fuser.reporting.origins import Place
from schedulers.fuser.reporting.pages import any_number
from schedulers.fuser.settings import Settings
from schedulers.fuser.verifying.checks import Check, make_checked
from schedulers.fuser.verifying.results import Verification
from schedulers.fuser.verifying.state import Keeper, leaves_behind
from schedulers.torch_internals import value_guessing
from schedulers.torch_internals.trial import trial_call

# A cached graph would have no checks, and a CUDA graph would not run them.
_UNCACHED = {"fx_graph_cache": False, "fx_graph_remote_cache": False, "triton.cudagraphs": False}


def verify(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Verification:
    """Runs one step, forward and backward, and compares each region with the ops that it replaced.

    `model` is a module or a function. The options are those that it was compiled with, or else `enable`'s.
    Weights, gradients, running statistics, the inputs and the random state are left as they were.
    """
    if not callable(model):
        raise TypeError(f"verify needs a module or a function, not {type(model).__name__}")
    (settings, options), checks, keeper = hooks.settings_of(model), list[Check](), Keeper()
    places: list[Place] = []

    def backend(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        keeper.keep(x for x in examples if not value_guessing.is_fake(x))
        places.append(place := Layers(module).place)
        # After a graph break, equal blocks share this graph.
        make = partial(make_checked, checks, place._replace(prefix=any_number(place.prefix)))
        return hooks.Backend(replace(settings, make_region=make))(
            module, examples, options=options | _UNCACHED
        )

    # Backward must not go on into the caller's own graph.
    args, kwargs = tree_map_only(Tensor, _as_leaf, (args, kwargs))
    with keeper:
        keeper.keep([*held_by(model), *tree_leaves((args, kwargs))])
        keeper.keep_random_state()
        if not any(tensor.is_cuda for tensor in keeper.tensors.values()):
            settings = _for_the_cpu(settings)
        with trial_call(model, backend) as call:
            roots = _roots(call(*args, **kwargs))
            keeper.keep(leaves_behind(roots))
            torch.autograd.backward(roots, [torch.randn_like(y) if y.dim() else None for y in roots])
    in_parts = len(places) > 1 or any(each.prefix for each in places)
    return Verification(list(filter(None, map(Check.result, checks))), tuple(settings.exclude), in_parts)


def _for_the_cpu(settings: Settings) -> Settings:
    """Nothing there would be faster, so all that the kernels can run is taken."""
    if not INTERPRETED:
        raise RuntimeError(
            "verify found no tensor on a GPU. Move the model and its inputs to one, or start Python with "
            "TRITON_INTERPRET=1 in its environment. That runs the kernels on the CPU, slowly"
        )
    return replace(settings, force=True)


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_leaf else tensor.detach().requires_grad_()


def _roots(output: Any) -> list[Tensor]:
    """Where backward starts: at the loss if the output names one, or else at each result."""
    fields = vars(output) if is_dataclass(output) else output
    loss = fields.get("loss") if isinstance(fields, Mapping) else None
    results = tree_leaves(fields if loss is None else loss)
    return [y for y in results if isinstance(y, Tensor) and y.requires_grad]
