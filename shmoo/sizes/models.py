"""Read the normalizations' input sizes of a timm model, without weights or arithmetic."""

from __future__ import annotations

import difflib
import math
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from shmoo.sizes.size import MAX_ELEMENTS, Size

if TYPE_CHECKING:
    from torch import Tensor, nn

_SUGGESTIONS = 5

_Input = tuple[tuple[int, int, int, int], str, int | None]  # a shape, an op and its groups


@dataclass(frozen=True)
class ModelSizes:
    """What one training forward pass of a model normalizes."""

    sizes: list[Size]  # Distinct inputs in order of first use, each named after its first layer.
    left_out: dict[str, int]  # Layers of other kinds of normalization, counted by class name.


def model_sizes(name: str, batch: int, image_size: int | None) -> ModelSizes:
    """The sizes of model `name` on `batch` square images; `image_size=None` is the model's default."""
    _check_count("batch", batch)
    if image_size is not None:
        _check_count("image size", image_size)
    check_model_name(name)
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about weights, and there are none.
            inputs, left_out = _trace(name, batch, image_size)
    except Exception as error:  # Models refuse an input with anything from AssertionError to IndexError.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if image_size is None:
            raise ValueError(f"cannot trace {name} ({reason}); list its sizes in a file instead") from error
        raise ValueError(
            f"{name} does not run at batch {batch} and image size {image_size} ({reason}); "
            "try another image size, or leave it out for the model's default"
        ) from error
    if not inputs:
        kinds = ", ".join(f"{count} {kind}" for kind, count in left_out.items()) or "no normalization layers"
        raise ValueError(
            f"{name} has no batch, group, layer or RMS norm (it has {kinds}); pick a model such as resnet50"
        )
    sizes = []
    for (shape, op, groups), layer in inputs.items():
        try:
            sizes.append(Size(*shape, label=layer, op=op, groups=groups))
        except ValueError as error:
            raise ValueError(f"{name}, layer {layer}: {error}; change the batch or image size") from None
    return ModelSizes(sizes, left_out)


def _check_count(what: str, value: int) -> None:
    if type(value) is not int or not 1 <= value <= MAX_ELEMENTS:
        raise ValueError(f"{what} must be a whole number from 1 to {MAX_ELEMENTS:,}, not {value!r}")


def check_model_name(name: str) -> None:
    # timm would fetch the configuration of "hf-hub:owner/model" even without its weights.
    if ":" in name or "/" in name:
        raise ValueError(f"{name!r} is a hub name or a path; give a name built into timm, such as resnet50")
    try:
        import timm
    except (ImportError, RuntimeError) as error:  # A torchvision built for another torch raises the latter.
        raise ValueError(
            f"reading a model needs timm, which cannot be imported ({error}); "
            "run pip install '.[timm]' in the reduction-schedulers checkout"
        ) from error
    known = timm.list_models()
    if "." in name:
        known += timm.list_models(include_tags=True)
    # timm.is_model also knows deprecated names, but it does not look at the tag.
    if name in known or ("." not in name and timm.is_model(name)):
        return
    close = difflib.get_close_matches(name.lower(), known, n=_SUGGESTIONS)
    hint = f"close names: {', '.join(close)}" if close else "timm.list_models() gives the names"
    raise ValueError(f"timm has no model {name!r}; {hint}")


def _trace(name: str, batch: int, image_size: int | None) -> tuple[dict[_Input, str], dict[str, int]]:
    """The first layer for each input, and counts of the other normalization layers."""
    import torch
    from torch.nn.modules.batchnorm import _BatchNorm

    inputs: dict[_Input, str] = {}
    others: dict[str, str] = {}

    def record(layer: str, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        kind, shape = type(module).__name__, tuple(args[0].shape)
        if isinstance(module, _BatchNorm):
            inputs.setdefault((_as_nchw(shape), "batch_norm", None), layer)
        elif kind.startswith("GroupNorm"):
            inputs.setdefault((_as_nchw(shape), "group_norm", getattr(module, "num_groups", 1)), layer)
        elif kind.lower().startswith(("layernorm", "rmsnorm")) and hasattr(module, "normalized_shape"):
            # The 2-D forms take in the channels, which are a row of a channels-last image.
            width = math.prod(torch.Size(getattr(module, "normalized_shape", ())))
            op = "layer_norm" if kind.startswith("Layer") else "rms_norm"
            inputs.setdefault(((math.prod(shape) // width, width, 1, 1), op, None), layer)
        else:
            others[layer] = kind

    model, image_shape = _build_on_meta(name, image_size)
    with torch.device("meta"), torch.no_grad():
        model.train()  # Some branches run only in training.
        for layer, module in model.named_modules():
            if isinstance(module, _BatchNorm):
                module.eval()  # In training it would refuse one value per channel without naming the layer.
            elif not _is_norm(module):
                continue
            module.register_forward_pre_hook(partial(record, layer))
        model(torch.empty(batch, *image_shape))
    return inputs, dict(Counter(others.values()))


def _build_on_meta(name: str, image_size: int | None) -> tuple[nn.Module, tuple[int, ...]]:
    import torch

    with suppress(RuntimeError), torch.device("meta"):
        return build_model(name, image_size)
    # Some constructors work out widths or drop rates with tensors, which then need values.
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        model, image_shape = build_model(name, image_size)
    return model.to("meta"), image_shape


def build_model(name: str, image_size: int | None) -> tuple[nn.Module, tuple[int, ...]]:
    import timm

    options: dict[str, Any] = {}
    if image_size is not None:
        # timm hands this on as `img_size` to just those models that are built for one size.
        options["pretrained_cfg_overlay"] = {"input_size": (3, image_size, image_size)}
    model = timm.create_model(name, pretrained=False, **options)
    return model, tuple(model.pretrained_cfg["input_size"])


def _is_norm(module: nn.Module) -> bool:
    """timm's normalizations share no base class, and blocks such as ConvNormAct are named like them."""
    inner = (type(part).__name__ for part in module.modules() if part is not module)
    is_block = any(word in kind for kind in inner for word in ("Conv", "Linear", "Norm"))
    return "Norm" in type(module).__name__ and not is_block


def _as_nchw(shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    """Keep the values per channel: (N, C) and (N, C, L) are padded with ones, and depth folds into H."""
    n, c, *spatial = shape + (1,) * (4 - len(shape))
    return (n, c, math.prod(spatial[:-1]), spatial[-1])
