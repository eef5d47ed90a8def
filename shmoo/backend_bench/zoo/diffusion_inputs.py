"""Inputs for diffusers' models, guessed from the names in their signatures and configs."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

# The side of an autoencoder's image, and of the latents that a denoiser gets if its config names none.
IMAGE_SIDE, LATENT_SIDE = 256, 64
# A video's autoencoder takes one frame and then groups of four.
FRAMES, TEXT_TOKENS, TIMESTEP = 5, 77, 500
TEXT_WIDTHS = re.compile(r"(cross|joint)_attention_dim|caption_channels|(text|cap|context|encoder_hid).*dim")


def guesses(model: Any) -> list[Callable[[int, int], dict[str, Any]]]:
    config = model.config
    channels = config.get("in_channels") or 3
    side = config.get("sample_size") if isinstance(config.get("sample_size"), int) else LATENT_SIDE
    side = IMAGE_SIDE if hasattr(model, "encode") else side
    shapes = [
        (channels, side, side),
        (side * side, channels),
        (channels, FRAMES, side // 2, side // 2),
        (FRAMES, channels, side // 2, side // 2),
    ]
    widths = [value for name, value in config.items() if TEXT_WIDTHS.fullmatch(name) and type(value) is int]
    widths = list(dict.fromkeys(widths)) or [channels]
    return [partial(_inputs, model, shape, width, side) for shape in shapes for width in widths]


def _unknown(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta")


def _inputs(model: Any, shape: tuple[int, ...], width: int, side: int, batch: int, _: int) -> dict[str, Any]:
    config, (first, *others) = model.config, inspect.signature(model.forward).parameters.values()
    axes = len(config.get("axes_dims_rope") or range(3))
    places = torch.zeros(side * side, axes)
    places[:, 1:3] = torch.cartesian_prod(torch.arange(side), torch.arange(side))
    text, sizes = _unknown(batch, TEXT_TOKENS, width), torch.full((batch, 2), float(IMAGE_SIDE))
    time, mask = torch.full((batch,), TIMESTEP), torch.ones(batch, TEXT_TOKENS, dtype=torch.bool)
    # Models need these though they have defaults.
    usual = {
        "timestep": time,
        "encoder_hidden_states": text,
        "encoder_attention_mask": mask,
        "num_frames": 1,
        "height": side,
        "width": side,
        "pooled_projections": _unknown(batch, config.get("pooled_projection_dim") or width),
        "img_ids": places,
        "txt_ids": torch.zeros(TEXT_TOKENS, axes),
        "img_shapes": [(1, side, side)] * batch,
        "guidance": time.float() if config.get("guidance_embeds") or config.get("guidance_embed") else None,
        "added_cond_kwargs": {"resolution": sizes, "aspect_ratio": sizes[:, :1]},
    }
    inputs: dict[str, Any] = {first.name: _unknown(batch, *shape)}
    for parameter in others:
        name = parameter.name
        if name in usual:
            inputs[name] = usual[name]
        elif parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            kinds = {"mask": mask, "time": time, "size": sizes, "coords": sizes}
            inputs[name] = next((value for word, value in kinds.items() if word in name), text)
    return inputs
