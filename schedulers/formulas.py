"""The maths of each op, as fusions. The names match the operands of `Problem.of`."""

from functools import cache

from schedulers.fusion import Fusion, scalar, tensor

SUM = Fusion("sum", sum=tensor("x").sum())


def _var_mean() -> Fusion:
    mean, squares = tensor("x").moments()
    return Fusion("var_mean", var=squares * scalar("per_degree"), mean=mean)


def _var_mean_backward() -> Fusion:
    # The mean is taken again: the forward's is rounded to the input's type.
    x = tensor("x")
    mean, _ = x.moments()
    slope = tensor("dvar") * scalar("per_degree") * 2
    return Fusion("var_mean_backward", dx=(x - mean) * slope + tensor("dmean") * scalar("per_element"))


VAR_MEAN = _var_mean()
VAR_MEAN_BACKWARD = _var_mean_backward()


@cache
def batch_norm(weight: bool = True, bias: bool = True, running: bool = True) -> Fusion:
    x = tensor("x")
    mean, squares = x.moments()
    rstd = (squares * scalar("per_element") + scalar("eps")).rsqrt()
    # The mean goes first: folded into the bias, a large one would cancel.
    y = (x - mean) * (rstd * tensor("weight") if weight else rstd)
    outputs = {"y": y + tensor("bias") if bias else y, "mean": mean, "rstd": rstd}
    if running:
        momentum, retained = scalar("momentum"), scalar("retained")
        outputs["running_mean"] = tensor("running_mean") * retained + mean * momentum
        outputs["running_var"] = tensor("running_var") * retained + squares * scalar("per_degree") * momentum
    return Fusion("batch_norm", **outputs)


def batch_norm_scalars(count: int, momentum: float, eps: float) -> dict[str, float]:
    """`count` is the number of values in a channel."""
    shares = {"per_element": 1 / count, "per_degree": 1 / (count - 1)}
    return shares | {"momentum": momentum, "retained": 1 - momentum, "eps": eps}


@cache
def batch_norm_backward(weight: bool = True, bias: bool = True) -> Fusion:
    dy, rstd, centred = tensor("dy"), tensor("rstd"), tensor("x") - tensor("mean")
    dbias, dweight = dy.sum(), (dy * centred).sum() * rstd
    gain = rstd * tensor("weight") if weight else rstd
    share = gain * scalar("per_element")
    outputs = {"dx": dy * gain - (centred * (dweight * rstd * share) + dbias * share)}
    if weight:
        outputs["dweight"] = dweight
    if bias:
        outputs["dbias"] = dbias
    return Fusion("batch_norm_backward", **outputs)


NAMED = {fusion.name: fusion for fusion in (SUM, VAR_MEAN, batch_norm(), batch_norm_backward())}
