"""One batch-norm input size."""

from dataclasses import dataclass

# 128 GiB of fp16: no card holds an input this large beside its output.
MAX_ELEMENTS = 2**36


@dataclass(frozen=True)
class Size:
    """An (N, C, H, W) input, with an optional name."""

    n: int
    c: int
    h: int
    w: int
    label: str = ""

    def __post_init__(self) -> None:
        for name, extent in zip("NCHW", self.shape, strict=True):
            if type(extent) is not int or extent < 1:
                raise ValueError(f"{name} must be a positive whole number, not {extent!r}")
        if self.rows < 2:
            raise ValueError("batch norm in training needs more than one value per channel (N × H × W is 1)")
        if self.rows * self.c > MAX_ELEMENTS:
            raise ValueError(f"{self} has more than the limit of {MAX_ELEMENTS:,} elements")

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return (self.n, self.c, self.h, self.w)

    @property
    def rows(self) -> int:
        """Values per channel. Channels-last sizes with equal rows and C are one problem."""
        return self.n * self.h * self.w

    def __str__(self) -> str:
        return "x".join(map(str, self.shape))
