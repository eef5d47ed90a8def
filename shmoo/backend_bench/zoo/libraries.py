"""The families that each library has, and their models. Nothing is downloaded."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, get_args

import torch
from torch import nn

from shmoo.backend_bench.zoo import diffusion_inputs
from shmoo.backend_bench.zoo.drawing import DIFFUSERS, TIMM, TRANSFORMERS, Draw

LANGUAGE_TASKS = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM")
PICTURE_TASKS = re.compile(r"AUTO_\w*(IMAGE|INPAINT|VIDEO)_PIPELINES_MAPPING")
DIFFUSION_PARTS = ("unet", "vae", "transformer")
# Enough to reach every kind of layer in a hybrid model, which may have attention only in every eighth.
MOST_LAYERS = 8
LAYER_COUNTS = re.compile(r"(num_hidden_|num_|n_|num_decoder_|encoder_|decoder_)layers?")
EXPERT_COUNTS = re.compile(r"(moe_)?(num|n)_(local_|routed_)?experts")
# A router keeps twice as many experts as it chooses, and two in each of its groups.
EXPERT_CHOICES = re.compile(r".*(experts_per_tok|top_?k).*|n_group")

Inputs = Callable[[int, int], dict[str, Any]]
"""From a batch and a length to the arguments of the model's `forward`, by name."""


class Built(NamedTuple):
    model: nn.Module
    inputs: list[Inputs]
    """Guesses, of which the first that works counts."""
    longest: int | None = None
    """The most tokens that it has positions for."""


def families(library: str) -> list[str]:
    names = {TIMM: _timm_families, TRANSFORMERS: _language_families, DIFFUSERS: _diffusion_families}[
        library
    ]()
    return [f"{library}/{name}" for name in sorted(set(names))]


def models(draw: Draw) -> list[str]:
    """The members of the family."""
    if draw.library == TIMM:
        names = import_module("timm").list_models(module=draw.family)
        return [name for name in names if not name.startswith("test_")] or list(names)
    if draw.library == TRANSFORMERS:
        return sorted({task[draw.family] for task in _language_tasks() if draw.family in task})
    return [draw.family]


def build(draw: Draw, name: str, shallow: bool, expert_share: float) -> Built:
    """A `shallow` language model has only its first layers. It keeps `expert_share` of its experts."""
    if draw.library == TIMM:
        model = import_module("timm").create_model(name)
        first = next(iter(inspect.signature(model.forward).parameters))
        shape = model.pretrained_cfg["input_size"]
        return Built(model, [lambda batch, _: {first: torch.empty(batch, *shape, device="meta")}])
    if draw.library == DIFFUSERS:
        model = getattr(import_module("diffusers"), name)()
        return Built(model, diffusion_inputs.guesses(model))
    library = import_module("transformers")
    config = library.AutoConfig.for_model(draw.family)
    _trim(config, shallow, expert_share)
    kind = getattr(library, name)
    if not isinstance(config, kind.config_class or object):  # the text model of one that also takes images
        config = next((part for part in vars(config).values() if isinstance(part, kind.config_class)), config)
    model = kind(config)
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    longest = positions if isinstance(positions, int) and positions > 0 else None
    return Built(model, [partial(_text, model, draw.padded)], longest)


def _timm_families() -> list[str]:
    return list(import_module("timm").list_modules())


def _language_tasks() -> list[dict[str, str]]:
    tables = import_module("transformers.models.auto.modeling_auto")
    return [getattr(tables, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in LANGUAGE_TASKS]


def _language_families() -> list[str]:
    return [name for task in _language_tasks() for name in task]


def _diffusion_families() -> Iterator[str]:
    """The main models are in the pipelines that `AutoPipelineForText2Image` and its like choose from."""
    library = import_module("diffusers")
    tables = vars(import_module("diffusers.pipelines.auto_pipeline"))
    for task in [table for name, table in tables.items() if PICTURE_TASKS.fullmatch(name)]:
        for pipeline in task.values():
            for name, part in inspect.signature(pipeline.__init__).parameters.items():
                for kind in get_args(part.annotation) or [part.annotation]:
                    is_model = isinstance(kind, type) and issubclass(kind, library.ModelMixin)
                    if name in DIFFUSION_PARTS and is_model and hasattr(library, kind.__name__):
                        yield kind.__name__


def _trim(config: Any, shallow: bool, expert_share: float) -> None:
    for name, value in list(vars(config).items()):
        if hasattr(value, "sub_configs"):
            _trim(value, shallow, expert_share)
        elif type(value) is not int:
            continue
        elif EXPERT_COUNTS.fullmatch(name) and expert_share < 1:
            counts = [n for other, n in vars(config).items() if EXPERT_CHOICES.fullmatch(other)]
            fewest = 2 * max([n for n in counts if type(n) is int and n < value] or [value])
            setattr(config, name, min(value, max(fewest, int(value * expert_share))))
        elif LAYER_COUNTS.fullmatch(name) and shallow and value > MOST_LAYERS:
            setattr(config, name, MOST_LAYERS)
            for other, for_each_layer in list(vars(config).items()):
                if isinstance(for_each_layer, list | tuple) and len(for_each_layer) == value:
                    setattr(config, other, for_each_layer[:MOST_LAYERS])
    with suppress(AttributeError):
        config.use_cache = False


def _text(model: Any, padded: bool, batch: int, length: int) -> dict[str, Any]:
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", None) or 2
    inputs = {"input_ids": torch.randint(vocabulary, (batch, length))}
    if padded:
        inputs["attention_mask"] = torch.ones(batch, length, dtype=torch.long)
        inputs["attention_mask"][0, length - length // 4 :] = 0
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return inputs
