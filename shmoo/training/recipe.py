"""What a training benchmark runs. The parent and its workers share this."""

from dataclasses import dataclass

STOCK, FUSED = SIDES = ("stock", "fused")
REFERENCE = "reference"
AUTOCAST_TYPES = ("float16", "bfloat16")


@dataclass(frozen=True)
class Recipe:
    model: str
    batch: int
    image_size: int | None = None
    dtype: str = "float16"
    force: bool = False
    """The fuser's setting of that name."""
    steps: int = 50
    device: str = "cuda"

    def __post_init__(self) -> None:
        if not self.model:
            raise ValueError("a model's name is empty: give names such as resnet50,convnext_tiny")
        if self.batch < 1:
            raise ValueError(f"batch must be at least 1, not {self.batch}")
        if self.image_size is not None and self.image_size < 1:
            raise ValueError(f"image size must be at least 1, not {self.image_size}")
        if self.dtype not in AUTOCAST_TYPES:
            raise ValueError(
                f"a training step is autocast to {' or '.join(AUTOCAST_TYPES)}, not {self.dtype}"
            )
