"""The built-in models, with random weights. Nothing is downloaded."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from shmoo.backend_bench.training import fine_tuning
from shmoo.backend_bench.training.model_file import read_model
from shmoo.backend_bench.training.recipe import BATCHES, CAUSAL_TOKENS, LAYERS, Recipe, is_file
from shmoo.backend_bench.training.trainable import Trainable, library
from shmoo.sizes.models import build_model, check_model_name

TIMM_NAMES = {"swin_small": "swin_small_patch4_window7_224"}
BERT_TOKENS = 512
MASKED_SHARE = 0.15
# A diffusion model works on an autoencoder's latents, which have an eighth of the image's side.
DIFFUSION_IMAGE_SIZE, LATENT_SCALE, LATENT_CHANNELS = 256, 8, 4
TIMESTEPS, CLASSES = 1000, 1000
# A squared error curves more steeply than a cross-entropy, and SGD would overshoot at the usual rate.
DIFFUSION_LEARNING_RATE = 0.001


def trainable_of(recipe: Recipe) -> Trainable:
    if is_file(recipe.model):
        return read_model(Path(recipe.model), recipe.batch)
    return ARCHITECTURES.get(recipe.model, _timm)(recipe)


def _timm(recipe: Recipe) -> Trainable:
    name = TIMM_NAMES.get(recipe.model, recipe.model)
    try:
        check_model_name(name)
    except ValueError as error:
        raise ValueError(f"{error}. Other models are {', '.join(BATCHES)} and FILE.py") from None
    model, image_shape = build_model(name, recipe.image_size)
    classes: Any = model.num_classes

    def run(forward: Any, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = forward(images)
        return logits, F.cross_entropy(logits.float(), labels)

    batch = recipe.batch
    return Trainable(model, lambda: (torch.randn(batch, *image_shape), torch.randint(classes, (batch,))), run)


def _language(model: Any, shape: tuple[int, int], predicted_share: float = 1.0) -> Trainable:
    """The model works out its own loss, as it does under Hugging Face's trainer."""

    def data() -> tuple[Tensor, Tensor]:
        tokens = torch.randint(model.config.vocab_size, shape)
        ignored = torch.rand(shape) >= predicted_share
        ignored[:, -1] = False  # with nothing to predict, the loss would be NaN
        return tokens, tokens.masked_fill(ignored, -100)

    def run(forward: Any, tokens: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        output = forward(input_ids=tokens, labels=labels)
        return output.logits, output.loss

    return Trainable(model, data, run)


def _gpt2(recipe: Recipe) -> Trainable:
    """The smallest GPT-2."""
    transformers, tokens = library("transformers"), recipe.tokens or CAUSAL_TOKENS
    config = transformers.GPT2Config(n_layer=LAYERS, n_positions=max(tokens, CAUSAL_TOKENS), use_cache=False)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # it would log that it assumes so, and that breaks the graph
    return _language(model, (recipe.batch, tokens))


def _llama(recipe: Recipe) -> Trainable:
    """Llama 2's proportions and vocabulary at a quarter of its width, with grouped queries."""
    transformers, tokens = library("transformers"), recipe.tokens or CAUSAL_TOKENS
    widths = {"hidden_size": 1024, "intermediate_size": 2816}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=LAYERS, use_cache=False, **widths, **heads)
    return _language(transformers.LlamaForCausalLM(config), (recipe.batch, tokens))


def _bert(recipe: Recipe) -> Trainable:
    """BERT base, predicting masked tokens."""
    transformers, tokens = library("transformers"), recipe.tokens or BERT_TOKENS
    config = transformers.BertConfig(
        num_hidden_layers=LAYERS, max_position_embeddings=max(tokens, BERT_TOKENS)
    )
    return _language(transformers.BertForMaskedLM(config), (recipe.batch, tokens), MASKED_SHARE)


def _latent_side(recipe: Recipe) -> int:
    side, rest = divmod(recipe.image_size or DIFFUSION_IMAGE_SIZE, LATENT_SCALE)
    if rest:
        raise ValueError(f"its image size must be a multiple of {LATENT_SCALE}, not {recipe.image_size}")
    return side


def _denoiser(model: Any, recipe: Recipe, condition: Callable[[], Tensor]) -> Trainable:
    shape = (recipe.batch, LATENT_CHANNELS, _latent_side(recipe), _latent_side(recipe))

    def data() -> tuple[Tensor, ...]:
        noise = torch.randn(shape)
        return noise, 0.7 * (torch.randn(shape) + noise), torch.randint(TIMESTEPS, shape[:1]), condition()

    def run(forward: Any, noise: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        predicted = forward(*inputs).sample
        return predicted, F.mse_loss(predicted.float(), noise)

    return Trainable(model, data, run, DIFFUSION_LEARNING_RATE)


def _unet(recipe: Recipe) -> Trainable:
    """The first three levels of Stable Diffusion 1's U-Net, with one layer in each, given 77 text tokens."""
    model = library("diffusers").UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=768,
    )
    return _denoiser(model, recipe, lambda: torch.randn(recipe.batch, 77, 768))


def _dit(recipe: Recipe) -> Trainable:
    """DiT-XL/2."""
    model = library("diffusers").DiTTransformer2DModel(num_layers=LAYERS, sample_size=_latent_side(recipe))
    return _denoiser(model, recipe, lambda: torch.randint(CLASSES, (recipe.batch,)))


def _autoencoder(recipe: Recipe) -> Trainable:
    """Stable Diffusion's, whole."""
    side = LATENT_SCALE * _latent_side(recipe)
    model = library("diffusers").AutoencoderKL(
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
    )

    def run(forward: Any, images: Tensor) -> tuple[Tensor, Tensor]:
        decoded = forward(images).sample
        return decoded, F.mse_loss(decoded.float(), images)

    return Trainable(model, lambda: (torch.randn(recipe.batch, 3, side, side),), run, DIFFUSION_LEARNING_RATE)


ARCHITECTURES: dict[str, Callable[[Recipe], Trainable]] = {
    "gpt2": _gpt2,
    "llama": _llama,
    "bert": _bert,
    "qwen3": fine_tuning.qwen3,
    "gemma2": fine_tuning.gemma2,
    "qwen3_moe": fine_tuning.qwen3_moe,
    "dpo": fine_tuning.dpo,
    "unet": _unet,
    "autoencoder": _autoencoder,
    "dit": _dit,
}
