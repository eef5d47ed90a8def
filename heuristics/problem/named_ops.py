"""The tensors and accumulators of each op that `Problem.of` knows."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from heuristics.problem.axes import checked_dims, dense_strides, memory_order
from heuristics.problem.operand import FLOAT8_ITEMSIZE, INDEX, ITEMSIZE, Operand, Table, accumulator_dtype

WELFORD_STATE = 3  # count, mean and the sum of squared deviations

# Each one's values of running state.
PLAIN_OPS = {"sum": 1, "mean": 1, "amax": 1, "amin": 1, "argmax": 2, "argmin": 2, "logsumexp": 2}
PLAIN_OPS |= {"var": WELFORD_STATE, "var_mean": WELFORD_STATE}
# Those that take integers and bools too, as torch's do, with the type of the result. None is the input's own.
INTEGER_OPS = {"sum": "int64", "logsumexp": "float32", "amax": None, "amin": None}
INTEGER_OPS |= {"argmax": "int64", "argmin": "int64"}
CHANNEL_NORMS = ("batch_norm", "instance_norm", "group_norm")
ROW_NORMS = ("layer_norm", "rms_norm")
SOFTMAXES = ("softmax", "log_softmax")
NORMALIZATIONS = (*CHANNEL_NORMS, *ROW_NORMS, *SOFTMAXES)
BACKWARD = "_backward"
OPS = (*PLAIN_OPS, *(op + suffix for op in NORMALIZATIONS for suffix in ("", BACKWARD)))
# These take only a matrix, with a row for each target.
LOSSES = ("cross_entropy",)
NAMES = (*OPS, *(op + suffix for op in LOSSES for suffix in ("", BACKWARD)))

Dims = int | Sequence[int] | None


class Description(NamedTuple):
    shape: tuple[int, ...]
    dims: tuple[int, ...]
    operands: list[Operand]
    accumulators: tuple[int, ...]


def describe(op: str, shape: tuple[int, ...], x: Operand, dims: Dims, groups: int | None) -> Description:
    if op not in NAMES:
        raise ValueError(f"no op named {op!r}: choose one of {', '.join(NAMES)}")
    name, backward = op.removesuffix(BACKWARD), op.endswith(BACKWARD)
    if x.dtype not in ITEMSIZE and (op not in INTEGER_OPS or x.dtype in FLOAT8_ITEMSIZE):
        others = ", integers and bools" * (op in INTEGER_OPS)
        raise ValueError(f"{op} takes {', '.join(ITEMSIZE)}{others}, not {x.dtype}")
    if (groups is None) == (name == "group_norm"):
        missing = "group norm needs groups: give their number"
        raise ValueError(missing if groups is None else f"only group norm takes groups, and this is {op}")
    if name in PLAIN_OPS:
        every = dims is None or dims in ((), [])
        return _plain(name, shape, x, checked_dims(range(len(shape)) if every else dims or 0, len(shape)))
    if name in CHANNEL_NORMS:
        return _channel_norm(name, shape, x, dims, groups, backward)
    reduced = checked_dims(-1 if dims is None else dims, len(shape))
    if name in LOSSES:
        return _cross_entropy(shape, x, reduced, backward)
    if name in ROW_NORMS:
        return _norm(name, shape, x, reduced, reduced, backward)
    if backward:
        operands = [
            replace(x, name="y", late=name == "log_softmax"),
            replace(x, name="dy"),
            _like(x, shape, "dx"),
        ]
        return Description(shape, reduced, operands, (1,))
    return Description(shape, reduced, [x, _like(x, shape, "y")], (2,))


def has_wide_state(op: str, dtype: str) -> bool:
    """Whether it accumulates in int64."""
    return dtype not in ITEMSIZE and (op == "sum" or (dtype == "int64" and op != "logsumexp"))


def index_operand(shape: Sequence[int], dims: Sequence[int]) -> Operand:
    """Numbers the elements of a reduction in the order of its axes, wherever they lie in memory."""
    wide = prod(shape[axis] for axis in dims) >= 2**31
    return Operand(INDEX, "int64" if wide else "int32", dense_strides(shape, dims))


def _like(x: Operand, shape: Sequence[int], name: str) -> Operand:
    return Operand(name, x.dtype, dense_strides(shape, memory_order(x.strides)), output=True)


def _per_result(shape: Sequence[int], dims: Sequence[int]) -> tuple[int, ...]:
    return dense_strides(shape, [axis for axis in range(len(shape)) if axis not in dims])


def _plain(op: str, shape: tuple[int, ...], x: Operand, dims: tuple[int, ...]) -> Description:
    indexed = op.startswith("arg")
    names = ("var", "mean") if op == "var_mean" else (op,)
    dtype = x.dtype if x.dtype in ITEMSIZE and not indexed else INTEGER_OPS[op] or x.dtype
    outputs = [Operand(name, dtype, _per_result(shape, dims), output=True) for name in names]
    return Description(shape, dims, [x, *outputs, *[index_operand(shape, dims)] * indexed], (PLAIN_OPS[op],))


def _cross_entropy(shape: tuple[int, ...], x: Operand, dims: tuple[int, ...], backward: bool) -> Description:
    """The mean over class indices, with no weights and no smoothing."""
    if len(shape) != 2 or dims != (1,) or min(shape) < 2:
        raise ValueError(
            f"cross_entropy takes the rows of a matrix of at least 2×2, not dims {dims} of {shape}"
        )
    wide, table = accumulator_dtype(x.dtype), Table((shape[1],), (x.strides[1],))
    logit = replace(x, name="_at1_x", strides=(x.strides[0], 0), table=table, late=not backward)
    target = Operand("target", "int64", (1, 0), late=not backward)
    normalizer = Operand("normalizer", wide, (1, 0), output=not backward)
    if backward:
        dy, count = Operand("dy", x.dtype, (0, 0)), Operand("count", wide, (0, 0))
        classes = replace(index_operand(shape, dims), name=f"{INDEX}_1")
        return Description(
            shape, dims, [x, logit, dy, target, normalizer, count, _like(x, shape, "dx"), classes], ()
        )
    loss = Operand("loss", x.dtype, (0, 0), output=True, early=True, summed=True)
    return Description(
        shape, dims, [x, logit, target, loss, normalizer, replace(loss, name="count", dtype=wide)], (2,)
    )


def _channel_norm(
    op: str, shape: tuple[int, ...], x: Operand, dims: Dims, groups: int | None, backward: bool
) -> Description:
    if len(shape) < 2:
        raise ValueError(f"{op} needs a shape (N, C, ...), not {shape}")
    if groups is None:
        reduced = (0,) * (op == "batch_norm") + tuple(range(2, len(shape)))
        if dims is not None and checked_dims(dims, len(shape)) != reduced:
            raise ValueError(f"{op} reduces the axes {reduced}, not {dims}")
        return _norm(op, shape, x, reduced, (1,), backward)
    if dims is not None:
        raise ValueError("group norm takes groups, not dims")
    if type(groups) is not int or groups < 1 or shape[1] % groups:
        raise ValueError(f"groups must be a whole number that divides {shape[1]} channels, not {groups!r}")
    size = shape[1] // groups
    shape = (shape[0], groups, size, *shape[2:])
    x = replace(x, strides=(x.strides[0], x.strides[1] * size, *x.strides[1:]))
    return _norm(op, shape, x, tuple(range(2, len(shape))), (1, 2), backward)


def _norm(
    op: str, shape: tuple[int, ...], x: Operand, dims: tuple[int, ...], affine: Sequence[int], backward: bool
) -> Description:
    """The weight and the bias lie along the axes `affine`."""
    centred, batch, wide = op != "rms_norm", op == "batch_norm", accumulator_dtype(x.dtype)
    # A batch norm's parameters stay in fp32 beside 16-bit data, as cuDNN requires.
    weight = Operand("weight", wide if batch else x.dtype, dense_strides(shape, affine))
    parameters = [weight, replace(weight, name="bias")][: 1 + centred]
    names = ["running_mean", "running_var"] * (batch and not backward) + ["mean"] * centred + ["rstd"]
    names += ["var"] * (op == "instance_norm" and not backward)
    statistics = [Operand(name, wide, _per_result(shape, dims), output=not backward) for name in names]
    if backward:
        gradients = [replace(o, name=f"d{o.name}", output=True, summed=not batch) for o in parameters]
        full = [x, replace(x, name="dy"), _like(x, shape, "dx")]
        return Description(shape, dims, [*full, *statistics, weight, *gradients], (1 + centred,))
    operands = [x, _like(x, shape, "y"), *(replace(o, late=True) for o in parameters), *statistics]
    return Description(shape, dims, operands, (WELFORD_STATE if centred else 1,))
