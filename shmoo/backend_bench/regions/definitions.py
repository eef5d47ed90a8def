"""The general regions: each function is spelled as real models spell it, and followed by its inputs."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from shmoo.backend_bench.regions.case import Inputs, Maker, Region, cases_of

DROPOUT = 0.1
GROUPS = 32
FP8_MAX = 448.0
LAST = torch.channels_last


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Hugging Face's loss for a causal language model."""
    logits = logits.float()
    labels = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(logits.view(-1, logits.shape[-1]), labels.view(-1), ignore_index=-100)


def _logits(make: Maker, batch: int, tokens: int, vocabulary: int) -> Inputs:
    return make.activation(batch, tokens, vocabulary), make.indices(batch, tokens, below=vocabulary)


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    """As in Hugging Face's Llama."""
    dtype = x.dtype
    x = x.to(torch.float32)
    variance = x.pow(2).mean(-1, keepdim=True)
    x = x * torch.rsqrt(variance + 1e-6)
    return weight * x.to(dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    residual = residual + x
    return _rms_norm(residual, weight), residual


def _residual_stream(make: Maker, *shape: int) -> Inputs:
    return make.activation(*shape), make.activation(*shape), make.gain(shape[-1])


def add_rms_norm_fp8(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For inference: each token is scaled to fill fp8's range."""
    y, residual = add_rms_norm(x, residual, weight)
    scale = y.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / FP8_MAX
    return (y.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn), scale, residual


def frozen_residual_stream(make: Maker, *shape: int) -> Inputs:
    return tuple(tensor.detach() for tensor in _residual_stream(make, *shape))


def bias_dropout_add_layer_norm(
    x: Tensor, bias: Tensor, residual: Tensor, weight: Tensor, shift: Tensor
) -> Tensor:
    """What follows BERT's attention and its MLP."""
    x = F.dropout(x + bias, DROPOUT, training=True)
    return F.layer_norm(x + residual, x.shape[-1:], weight, shift, 1e-12)


def _bert_output(make: Maker, *shape: int) -> Inputs:
    width = shape[-1]
    return make.activation(*shape), make.bias(width), *_residual_stream(make, *shape)[1:], make.bias(width)


def adaln(x: Tensor, branch: Tensor, modulation: Tensor) -> tuple[Tensor, Tensor]:
    """From DiT's attention to its MLP. Each image has its own gate, shift and scale."""
    _, _, gate, shift, scale, _ = modulation.chunk(6, dim=1)
    x = x + gate.unsqueeze(1) * branch
    normed = F.layer_norm(x, x.shape[-1:], eps=1e-6)
    return normed * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1), x


def _dit_block(make: Maker, *shape: int) -> Inputs:
    return make.activation(*shape), make.activation(*shape), make.bias(shape[0], 6 * shape[-1])


def _rotate_half(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


def qk_norm_rotary(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """As in Hugging Face's Qwen3."""
    heads = (*q.shape[:-1], -1, cos.shape[-1])
    q = _rms_norm(q.view(heads), q_weight).transpose(1, 2)
    k = _rms_norm(k.view(heads), k_weight).transpose(1, 2)
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + _rotate_half(q) * sin, k * cos + _rotate_half(k) * sin


def _projections(make: Maker, batch: int, tokens: int, q_heads: int, k_heads: int, width: int) -> Inputs:
    q, k = (make.activation(batch, tokens, heads * width) for heads in (q_heads, k_heads))
    cos, sin = (make.constant(1, tokens, width, spread=0.7) for _ in range(2))
    return q, k, make.gain(width), make.gain(width), cos, sin


def gelu_grn(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """timm's global response norm on NHWC, inside ConvNeXt V2's MLP."""
    x = F.gelu(x)
    response = x.norm(p=2, dim=(1, 2), keepdim=True)
    share = response / (response.mean(dim=-1, keepdim=True) + 1e-6)
    return x + torch.addcmul(bias.view(1, 1, 1, -1), weight.view(1, 1, 1, -1), x * share)


def _nhwc(make: Maker, *shape: int) -> Inputs:
    return make.activation(*shape), make.gain(shape[-1]), make.bias(shape[-1])


def layer_norm_nchw(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Over the channels of a contiguous image, as in ConvNeXt and Segment Anything."""
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    x = (x - mean) / torch.sqrt(variance + 1e-6)
    return weight[:, None, None] * x + bias[:, None, None]


def _nchw(make: Maker, *shape: int) -> Inputs:
    return make.activation(*shape), make.gain(shape[1]), make.bias(shape[1])


def bias_group_norm_silu(x: Tensor, bias: Tensor, weight: Tensor, shift: Tensor) -> Tensor:
    """Between two convolutions of a diffusion model. The bias is the first convolution's."""
    return F.silu(F.group_norm(x + bias[:, None, None], GROUPS, weight, shift, 1e-5))


def _convolved(make: Maker, *shape: int, layout: torch.memory_format = torch.contiguous_format) -> Inputs:
    channels = shape[1]
    x = make.activation(*shape, layout=layout)
    return x, make.bias(channels), make.gain(channels), make.bias(channels)


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """Its only reduction is the bias's gradient."""
    return F.gelu(x + bias, approximate="tanh")


def _hidden(make: Maker, *shape: int) -> Inputs:
    return make.activation(*shape), make.bias(shape[-1])


def window_softmax(scores: Tensor, table: Tensor, index: Tensor) -> Tensor:
    """timm's Swin, which looks up a bias for each head and pair of positions in a window."""
    area = scores.shape[-1]
    bias = table[index.view(-1)].view(area, area, -1).permute(2, 0, 1).contiguous()
    return (scores + bias.unsqueeze(0)).softmax(dim=-1)


def _windows(make: Maker, windows: int, heads: int, side: int) -> Inputs:
    area, offsets = side**2, (2 * side - 1) ** 2
    scores = make.activation(windows, heads, area, area)
    return scores, make.bias(offsets, heads), make.indices(area, area, below=offsets)


def instance_norm_3d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """As in nnU-Net."""
    return F.leaky_relu(F.instance_norm(x, weight=weight, bias=bias), 0.01)


def _volumes(make: Maker, *shape: int) -> Inputs:
    """These models train under autocast, which leaves a norm's parameters in fp32."""
    weight, bias = (kind(shape[1], dtype=torch.float32) for kind in (make.gain, make.bias))
    return make.activation(*shape), weight, bias


def batch_norm_relu_pool(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """A ResNet's stem."""
    x = F.relu(F.batch_norm(x, mean, variance, weight, bias, training=True))
    return F.max_pool2d(x, kernel_size=3, stride=2, padding=1)


def _stem(make: Maker, *shape: int) -> Inputs:
    weight, bias = (kind(shape[1], dtype=torch.float32) for kind in (make.gain, make.bias))
    return make.activation(*shape, layout=LAST), weight, bias, torch.zeros_like(bias), torch.ones_like(bias)


def squeeze_excite(x: Tensor, reduce: Tensor, reduce_bias: Tensor, expand: Tensor, bias: Tensor) -> Tensor:
    """As in timm's EfficientNet."""
    squeezed = F.silu(F.conv2d(x.mean((2, 3), keepdim=True), reduce, reduce_bias))
    return x * F.conv2d(squeezed, expand, bias).sigmoid()


def _excited(make: Maker, batch: int, channels: int, side: int, narrow: int) -> Inputs:
    x = make.activation(batch, channels, side, side, layout=LAST)
    reduce, expand = make.bias(narrow, channels, 1, 1), make.bias(channels, narrow, 1, 1)
    return x, reduce, make.bias(narrow), expand, make.bias(channels)


_DIFFUSION = {"sd_unet": (16, 320, 64, 64), "sd_autoencoder": (4, 128, 256, 256)}
_LLAMAS = {"llama_1b": (8, 2048, 2048), "llama_8b": (2, 4096, 4096)}

# A row has the function, its inputs, a tiny size, and sizes from real models. After a residual add,
# backward reads the sum in place of both terms, and one gradient may serve both: hence the fewer passes.
# fmt: off
REGIONS = {
    "cross_entropy_odd": Region(cross_entropy, _logits, (2, 4, 37),
        {"gpt2": (8, 1024, 50257), "whisper": (16, 448, 51865)}),
    "cross_entropy_even": Region(cross_entropy, _logits, (2, 4, 48),
        {"llama2": (4, 2048, 32000), "llama3": (1, 4096, 128256)}),
    "add_rms_norm": Region(add_rms_norm, _residual_stream, (2, 5, 32), _LLAMAS, extra_passes=-1),
    "bias_dropout_add_layer_norm": Region(bias_dropout_add_layer_norm, _bert_output, (2, 5, 32),
        {"bert_base": (32, 512, 768), "bert_large": (32, 512, 1024)}, drops=True, extra_passes=-0.5),
    "adaln": Region(adaln, _dit_block, (2, 5, 24),
        {"dit_xl": (64, 256, 1152), "dit_b_512": (16, 1024, 768)}),
    "qk_norm_rotary": Region(qk_norm_rotary, _projections, (2, 3, 4, 2, 16),
        {"qwen3_0.6b": (8, 2048, 16, 8, 128), "qwen3_8b": (2, 4096, 32, 8, 128)}),
    "gelu_grn": Region(gelu_grn, _nhwc, (2, 3, 3, 16),
        {"convnextv2_nano": (128, 56, 56, 320), "convnextv2_base": (128, 14, 14, 2048)}),
    "layer_norm_nchw": Region(layer_norm_nchw, _nchw, (2, 12, 4, 4),
        {"convnext_tiny": (128, 96, 56, 56), "sam_neck": (16, 256, 64, 64)}),
    "group_norm_channels_last": Region(bias_group_norm_silu, partial(_convolved, layout=LAST), (2, 64, 3, 3),
        _DIFFUSION),
    "group_norm_contiguous": Region(bias_group_norm_silu, _convolved, (2, 64, 3, 3), _DIFFUSION),
    "bias_gelu": Region(bias_gelu, _hidden, (2, 5, 32),
        {"gpt2": (16, 1024, 3072), "vit_large": (64, 197, 4096)}),
    "window_softmax": Region(window_softmax, _windows, (4, 2, 3),
        {"swin_small": (8192, 3, 7), "swin_base_384": (128, 16, 12)}),
    "instance_norm_3d": Region(instance_norm_3d, _volumes, (2, 3, 4, 4, 4),
        {"nnunet_top": (2, 32, 128, 128, 128), "nnunet_second": (2, 64, 64, 64, 64)}),
    "batch_norm_relu_pool": Region(batch_norm_relu_pool, _stem, (2, 8, 6, 6),
        {"resnet50": (128, 64, 112, 112), "densenet161": (64, 96, 112, 112)}, updates=("mean", "variance")),
    "squeeze_excite": Region(squeeze_excite, _excited, (2, 16, 3, 4),
        {"efficientnet_b0": (128, 144, 56, 6), "regnety_032": (128, 576, 14, 144)}),
    "add_rms_norm_fp8": Region(add_rms_norm_fp8, frozen_residual_stream, (2, 5, 32), _LLAMAS),
}
# fmt: on

CASES = cases_of(REGIONS)
