"""The kernels of a batch norm across ranks, which run before and after each exchange between them."""

from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from schedulers import formulas
from schedulers.ir.fusion import Fusion
from schedulers.ir.value import Value, scalar, tensor, where
from schedulers.ops.base import Binding, Call, Named, Operator
from schedulers.ops.norm_checks import check_vectors
from schedulers.ops.norm_operators import Axes
from schedulers.ops.tensor_checks import empty_in_order_of

_SAVED = "Tensor x, Tensor dy, Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias, Tensor? residual"
_FULL_SIZE = ("x", "dy", "dx", "residual", "dresidual")


@cache
def _merge(running: bool) -> Fusion:
    counts, means = tensor("counts"), tensor("means")
    count = counts.sum()
    # The second step takes out the first one's rounding, so that constant data has exactly its own mean.
    rough = (counts * means).sum() / count
    mean = rough + (counts * (means - rough)).sum() / count
    squares = (counts * (tensor("variances") + (means - mean) * (means - mean))).sum()
    var = squares / count
    outputs = {"mean": mean, "var": var, "rstd": (var + scalar("eps")).rsqrt(), "count": count}
    for name, value in (
        {"running_mean": mean, "running_var": squares / (count - 1)}.items() if running else ()
    ):
        moved = tensor(name) * scalar("retained") + value * scalar("momentum")
        outputs[name] = where(count > 1, moved, tensor(name))  # fewer values have no unbiased variance
    return Fusion("sync_batch_norm_merge", **outputs)


class Merge(Operator):
    """From each rank's count, mean and biased variance, in rows, to the statistics of the whole batch."""

    differentiable_inputs = 0

    def __init__(self) -> None:
        tensors = (
            "Tensor counts, Tensor means, Tensor variances, Tensor(a!)? running_mean, Tensor(b!)? running_var"
        )
        super().__init__("sync_batch_norm_merge", tensors, "", "float momentum, float eps", results=4)

    def scalars(self, numbers: tuple[float, ...]) -> dict[str, float]:
        return super().scalars(numbers) | {"retained": 1 - numbers[0]}

    def allocate(self, given: Named, *options: Any) -> dict[str, Tensor]:
        means = given["means"]
        check_vectors(given, means.shape[1], updated=True)
        return {name: means.new_empty(means.shape[1]) for name in ("mean", "var", "rstd", "count")}

    def bind(self, tensors: Named, *options: Any) -> Binding:
        views = {name: given.view(-1, tensors["means"].shape[1]) for name, given in tensors.items()}
        return Binding(_merge("running_mean" in tensors), (0,), views)


def _terms(kind: formulas.Norm) -> tuple[Value, Value, Value]:
    """The gradient of the activation's input, x less its mean, and what the norm multiplies that by."""
    centred, gain = tensor("x") - tensor("mean"), kind.gain(tensor("rstd"))
    return formulas.activation(kind.activation)[1](kind.before_activation(centred, gain)), centred, gain


@cache
def _sums(kind: formulas.Norm) -> Fusion:
    dz, centred, _ = _terms(kind)
    return Fusion("sync_batch_norm_sums", dweight=(dz * centred).sum() * tensor("rstd"), dbias=dz.sum())


@cache
def _input_gradient(kind: formulas.Norm) -> Fusion:
    dz, centred, gain = _terms(kind)
    pull = gain / tensor("count")
    dx = dz * gain - (centred * (tensor("dweight") * tensor("rstd") * pull) + tensor("dbias") * pull)
    return Fusion("sync_batch_norm_backward", dx=dx, **({"dresidual": dz} if kind.residual else {}))


class _Backward(Operator):
    """It is given a residual only if there is an activation, whose input it works out again."""

    def expression(self, given: Named, call: Call) -> NoReturn:
        raise NotImplementedError("SyncBatchNorm has no second derivative across ranks, here or in torch")

    def bound(self, fusion_of: Any, tensors: Named, activation: str | None) -> Binding:
        x = tensors["x"]
        along = [1, x.shape[1]] + [1] * (x.dim() - 2)
        views = {name: given if name in _FULL_SIZE else given.view(along) for name, given in tensors.items()}
        kind = formulas.Norm(
            "batch_norm", "weight" in views, "bias" in views, "residual" in views, activation
        )
        return Binding(fusion_of(kind), Axes("batch_norm", x, 0).dims, views)


class Sums(_Backward):
    """This rank's share of the gradients of the weight and the bias."""

    def __init__(self) -> None:
        super().__init__("sync_batch_norm_sums", _SAVED, "str? activation", results=2)

    def allocate(self, given: Named, *options: Any) -> dict[str, Tensor]:
        return {name: torch.empty_like(given["mean"]) for name in ("dweight", "dbias")}

    def bind(self, tensors: Named, *options: Any) -> Binding:
        return self.bound(_sums, tensors, options[0])


class InputGradient(_Backward):
    """From all ranks' sums. Its results are dx, and then dresidual if it is given a residual."""

    def __init__(self) -> None:
        tensors = f"{_SAVED}, Tensor dweight, Tensor dbias, Tensor count"
        super().__init__("sync_batch_norm_backward", tensors, "str? activation", results=None)

    def allocate(self, given: Named, *options: Any) -> dict[str, Tensor]:
        names = [name for name in ("x", "residual") if name in given]
        return {f"d{name}": empty_in_order_of(given["x"], given[name].dtype) for name in names}

    def bind(self, tensors: Named, *options: Any) -> Binding:
        return self.bound(_input_gradient, tensors, options[0])


MERGE, SUMS, INPUT_GRADIENT = Merge(), Sums(), InputGradient()
