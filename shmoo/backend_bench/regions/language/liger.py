"""The regions that Liger has kernels for, as its users would write them. Some overwrite their logits."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from shmoo.backend_bench.regions import definitions
from shmoo.backend_bench.regions.language import losses
from shmoo.backend_bench.regions.language.losses import IGNORED, softened


def is_installed() -> bool:
    return find_spec("liger_kernel") is not None


def _apply(module: str, function: str, *arguments: Any) -> Any:
    return getattr(import_module(f"liger_kernel.ops.{module}"), function).apply(*arguments)


def _cross_entropy(
    logits: Tensor,
    labels: Tensor,
    z_loss: float = 0.0,
    smoothing: float = 0.0,
    reduction: str = "mean",
    cap: float | None = None,
) -> Any:
    options = (None, IGNORED, z_loss, smoothing, reduction, cap, False, False, False)
    rows = logits.flatten(0, 1), labels.flatten()
    return _apply("cross_entropy", "LigerCrossEntropyFunction", *rows, *options)[0].float()


def _shifted(labels: Tensor) -> Tensor:
    """Shifting the labels saves Liger a copy of the logits."""
    return F.pad(labels, (0, 1), value=IGNORED)[..., 1:]


def _causal(logits: Tensor, labels: Tensor) -> Any:
    return _cross_entropy(logits, _shifted(labels))


def _log_probs(logits: Tensor, tokens: Tensor, mask: Tensor) -> Any:
    each = _cross_entropy(logits, _shifted(tokens.where(mask, IGNORED)), reduction="none")
    return -each.view(tokens.shape).sum(-1)


def _capped_z_loss(logits: Tensor, labels: Tensor) -> Any:
    return _cross_entropy(logits, _shifted(labels), z_loss=losses.Z_LOSS, cap=losses.SOFT_CAP)


def _label_smoothing(logits: Tensor, labels: Tensor) -> Any:
    return _cross_entropy(logits, labels, smoothing=losses.SMOOTHING)


def _kl_divergence(student: Tensor, teacher: Tensor) -> Any:
    loss = _apply("kl_div", "LigerKLDivLossFunction", softened(student), softened(teacher), "batchmean", True)
    return loss * losses.DISTILLING_TEMPERATURE**2


def _jensen_shannon(student: Tensor, teacher: Tensor, labels: Tensor) -> Any:
    rows = softened(student), softened(teacher), labels.flatten()
    return _apply("jsd", "LigerJSDFunction", *rows, losses.TEACHER_SHARE, IGNORED)


def _output_layer(hidden: Tensor, weight: Tensor, labels: Tensor) -> Any:
    function = "LigerFusedLinearCrossEntropyFunction"
    return _apply("fused_linear_cross_entropy", function, hidden, weight, labels)[0].float()


# By the function that each stands for.
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    definitions.cross_entropy: _causal,
    losses.log_probs: _log_probs,
    losses.capped_z_loss: _capped_z_loss,
    losses.label_smoothing: _label_smoothing,
    losses.kl_divergence: _kl_divergence,
    losses.jensen_shannon: _jensen_shannon,
    losses.output_layer: _output_layer,
}
