"""One input to measure: by default a channels-last batch norm's."""

import json
from dataclasses import KW_ONLY, dataclass
from typing import Any

from heuristics import Problem
from heuristics.problem.axes import checked_dims
from heuristics.problem.named_ops import CHANNEL_NORMS, LOSSES, NORMALIZATIONS, PLAIN_OPS, ROW_NORMS

# 128 GiB of fp16: no card holds an input this large beside its output.
MAX_ELEMENTS = 2**36
DTYPES = ("float16", "bfloat16", "float32")


@dataclass(frozen=True)
class Size:
    """An (N, C, H, W) input, with an optional name. For an op on rows, H = W = 1 means the matrix (N, C)."""

    n: int
    c: int
    h: int = 1
    w: int = 1
    label: str = ""
    _: KW_ONLY
    op: str = "batch_norm"
    layout: str | None = None
    """By default channels_last for batch, instance and group norm, and contiguous for the rest."""
    dims: tuple[int, ...] | None = None
    """The reduced axes. By default the last, or all for a plain reduction."""
    groups: int | None = None
    dtype: str | None = None
    """The input's type, where the sweep names none. By default float16 for batch norm, and else bfloat16."""

    def __post_init__(self) -> None:
        for name, extent in zip("NCHW", self.shape, strict=True):
            if type(extent) is not int or extent < 1:
                raise ValueError(f"{name} must be a positive whole number, not {extent!r}")
        if self.op not in (*PLAIN_OPS, *NORMALIZATIONS, *LOSSES):
            raise ValueError(
                f"no op named {self.op!r}: choose one of {', '.join((*PLAIN_OPS, *NORMALIZATIONS, *LOSSES))}"
            )
        if self.dtype not in (*DTYPES, None):
            raise ValueError(f"the input's type must be one of {', '.join(DTYPES)}, not {self.dtype!r}")
        if self.rows < 2 and self.op == "batch_norm":
            raise ValueError("batch norm in training needs more than one value per channel (N × H × W is 1)")
        channels, rank = self.op in CHANNEL_NORMS, len(self.tensor_shape)
        object.__setattr__(self, "layout", self.layout or ("channels_last" if channels else "contiguous"))
        if not channels:
            usual = range(rank) if self.op in PLAIN_OPS else -1
            object.__setattr__(self, "dims", checked_dims(usual if self.dims is None else self.dims, rank))
        if self.rows * self.c > MAX_ELEMENTS:
            raise ValueError(f"{self} has more than the limit of {MAX_ELEMENTS:,} elements")
        if not self.is_usual:
            self._check()

    def _check(self) -> None:
        self.problem(self.op, "float16")
        dims, rank = self.dims or (), len(self.tensor_shape)
        if self.op in ROW_NORMS and dims != tuple(range(rank - len(dims), rank)):
            raise ValueError(f"{self.op} takes in the last axes, not {dims}")
        if self.op not in (*CHANNEL_NORMS, *ROW_NORMS, *PLAIN_OPS) and len(dims) != 1:
            raise ValueError(f"{self.op} takes one axis, not {dims}")

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return (self.n, self.c, self.h, self.w)

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        return self.shape if self.op in CHANNEL_NORMS or self.h * self.w > 1 else (self.n, self.c)

    @property
    def rows(self) -> int:
        """Values per channel."""
        return self.n * self.h * self.w

    @property
    def is_usual(self) -> bool:
        """Whether this is a channels-last batch norm."""
        return (self.op, self.layout, self.dims, self.groups) == ("batch_norm", "channels_last", None, None)

    @property
    def key(self) -> str:
        """Safe in a file name. Channels-last batch norms with equal rows and C share it."""
        return f"{self.rows}x{self.c}" if self.is_usual else str(self).replace(" ", "-").replace(",", "_")

    @property
    def spec(self) -> str:
        """All but the shape, the label and the type, as it is stored with a measurement."""
        details = {"op": self.op, "layout": self.layout, "dims": self.dims, "groups": self.groups}
        return "" if self.is_usual else json.dumps(details, separators=(",", ":"))

    @property
    def typed_spec(self) -> str:
        """With the type, if it has one, as it is stored in a database's list of sizes."""
        if self.dtype is None:
            return self.spec
        return json.dumps(json.loads(self.spec or "{}") | {"dtype": self.dtype}, separators=(",", ":"))

    @staticmethod
    def stored(n: int, c: int, h: int, w: int, label: str, spec: str) -> "Size":
        details: dict[str, Any] = json.loads(spec or "{}")
        return Size(n, c, h, w, label, **details)

    def problem(self, op: str, dtype: str) -> Problem:
        """`op` is this size's, or its backward."""
        return Problem.of(
            op, self.tensor_shape, dtype, dims=self.dims, layout=self.layout, groups=self.groups
        )

    def __str__(self) -> str:
        words = ["x".join(map(str, self.tensor_shape))]
        if not self.is_usual:
            words += [
                self.op,
                *[str(self.layout)] * (self.op in CHANNEL_NORMS or self.layout != "contiguous"),
            ]
            words += [f"dims {','.join(map(str, self.dims))}"] if self.dims else []
            words += [f"groups {self.groups}"] if self.groups else []
        return " ".join(words)
