"""Losses over a vocabulary, and the output layer that feeds them."""

from collections.abc import Callable
from math import log

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from shmoo.backend_bench.regions.case import Inputs, Maker, Region

IGNORED = -100
TEMPERATURE, DISTILLING_TEMPERATURE = 0.7, 2.0
SOFT_CAP, Z_LOSS, SMOOTHING, TEACHER_SHARE = 30.0, 1e-4, 0.1, 0.5
# A trained model's logits spread about this widely.
SPREAD = 3.0
# In float64 this many rows of logits take a gigabyte or so.
EXACT_ROWS = 1024


def log_probs(logits: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    """For DPO: the log-probability of each sequence's answer."""
    every = logits[:, :-1].float().log_softmax(-1)
    chosen = torch.gather(every, dim=-1, index=tokens[:, 1:].unsqueeze(-1)).squeeze(-1)
    return (chosen * mask[:, 1:]).sum(-1)


def log_probs_entropy(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """For GRPO: each token's log-probability at the sampler's temperature, and the entropy there."""
    logits = logits.float() / TEMPERATURE
    chosen = torch.gather(logits, dim=-1, index=tokens.unsqueeze(-1)).squeeze(-1) - logits.logsumexp(-1)
    every = F.log_softmax(logits, dim=-1)
    return chosen, -(torch.exp(every) * every).sum(-1)


def softened(logits: Tensor) -> Tensor:
    return F.log_softmax(logits.float() / DISTILLING_TEMPERATURE, dim=-1).flatten(0, 1)


def kl_divergence(student: Tensor, teacher: Tensor) -> Tensor:
    loss = F.kl_div(softened(student), softened(teacher), reduction="batchmean", log_target=True)
    return loss * DISTILLING_TEMPERATURE**2


def jensen_shannon(student: Tensor, teacher: Tensor, labels: Tensor) -> Tensor:
    """Generalized knowledge distillation, over the tokens that have a label."""
    student, teacher = softened(student), softened(teacher)
    parts = [student + log(1 - TEACHER_SHARE), teacher + log(TEACHER_SHARE)]
    mixture = torch.logsumexp(torch.stack(parts), dim=0)
    from_teacher = F.kl_div(mixture, teacher, reduction="none", log_target=True)
    from_student = F.kl_div(mixture, student, reduction="none", log_target=True)
    divergence = TEACHER_SHARE * from_teacher + (1 - TEACHER_SHARE) * from_student
    mask = labels.view(-1) != IGNORED
    return (divergence.sum(-1) * mask).sum() / mask.sum()


def soft_labels(logits: Tensor, probabilities: Tensor) -> Tensor:
    return F.cross_entropy(logits.float().flatten(0, 1), probabilities.float().flatten(0, 1))


def capped_z_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Gemma 2's soft cap, a shift by slicing, and PaLM's z-loss."""
    logits = torch.tanh(logits / SOFT_CAP) * SOFT_CAP
    logits = logits.float()[..., :-1, :].contiguous().view(-1, logits.shape[-1])
    loss = F.cross_entropy(logits, labels[..., 1:].contiguous().view(-1))
    return loss + Z_LOSS * logits.logsumexp(-1).pow(2).mean()


def label_smoothing(logits: Tensor, labels: Tensor) -> Tensor:
    """As Hugging Face's trainer works it out, without the padding."""
    surprise = -F.log_softmax(logits.float(), dim=-1)
    labels = labels.unsqueeze(-1)
    padding = labels.eq(IGNORED)
    chosen = surprise.gather(dim=-1, index=labels.clamp(min=0)).masked_fill(padding, 0.0)
    every = surprise.sum(dim=-1, keepdim=True).masked_fill(padding, 0.0)
    count = padding.numel() - padding.long().sum()
    return (1 - SMOOTHING) * chosen.sum() / count + SMOOTHING * every.sum() / (count * logits.shape[-1])


def output_layer(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), labels, ignore_index=IGNORED)


def _output_layer_in_pieces(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Whole, its logits would take 40 GB in float64."""

    def total(rows: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(rows, weight), targets, ignore_index=IGNORED, reduction="sum")

    pieces = zip(hidden.split(EXACT_ROWS), labels.split(EXACT_ROWS), strict=True)
    totals = [checkpoint(total, *piece, use_reentrant=False) for piece in pieces]
    return torch.stack(totals).sum() / (labels != IGNORED).sum()


def _three_products(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logits = F.linear(hidden, weight)
    return logits @ weight, logits.t() @ hidden


def _tokens(make: Maker, *shape: int) -> Inputs:
    return make.activation(*shape, spread=SPREAD), make.indices(*shape[:-1], below=shape[-1])


def _mask(make: Maker, *shape: int) -> Tensor:
    """One token in eight does not count."""
    return make.indices(*shape, below=8) > 0


def _answers(make: Maker, *shape: int) -> Inputs:
    return *_tokens(make, *shape), _mask(make, *shape[:-1])


def _padded(make: Maker, *shape: int) -> Inputs:
    logits, tokens, mask = _answers(make, *shape)
    return logits, tokens.where(mask, IGNORED)


def _teacher(make: Maker, *shape: int) -> Inputs:
    return make.activation(*shape, spread=SPREAD), make.constant(*shape, spread=SPREAD)


def _padded_teacher(make: Maker, *shape: int) -> Inputs:
    student, labels = _padded(make, *shape)
    return student, make.constant(*shape, spread=SPREAD), labels


def _probabilities(make: Maker, *shape: int) -> Inputs:
    student, teacher = _teacher(make, *shape)
    return student, teacher.softmax(-1)


def _hidden(make: Maker, tokens: int, width: int, vocabulary: int) -> Inputs:
    weight = make.activation(vocabulary, width, spread=width**-0.5)
    return make.activation(tokens, width), weight, make.indices(tokens, below=vocabulary)


def _loss(function: Callable[..., object], inputs: Callable[..., Inputs], **sizes: tuple[int, ...]) -> Region:
    return Region(function, inputs, (2, 4, 37), sizes)


# GPT-2's vocabulary is odd, so its rows are not aligned. Beside a teacher's logits, the batch is smaller.
_ALONE = {"gpt2": (8, 1024, 50257), "qwen3": (2, 1536, 151936)}
_PAIRED = {"gpt2": (4, 1024, 50257), "qwen3": (2, 1024, 151936)}

LOSSES = {
    "log_probs": _loss(log_probs, _answers, **_ALONE),
    "log_probs_entropy": _loss(log_probs_entropy, _tokens, **_ALONE),
    "kl_divergence": _loss(kl_divergence, _teacher, **_PAIRED),
    "soft_labels": _loss(soft_labels, _probabilities, **_PAIRED),
    "capped_z_loss": _loss(capped_z_loss, _tokens, gpt2=_ALONE["gpt2"], gemma2=(2, 1024, 256000)),
    "label_smoothing": _loss(label_smoothing, _padded, **_ALONE),
    "jensen_shannon": _loss(jensen_shannon, _padded_teacher, **_PAIRED),
}
OUTPUT_LAYER = Region(
    output_layer,
    _hidden,
    (12, 16, 37),
    {
        "qwen3_8k": (8192, 2048, 151936),
        "qwen3_32k": (32768, 2048, 151936),
        "llama3_16k": (16384, 4096, 128256),
    },
    reference=_output_layer_in_pieces,
    products=_three_products,
)
