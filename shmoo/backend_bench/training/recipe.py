"""What a training benchmark runs. The parent and its workers share this."""

from dataclasses import dataclass
from typing import Any

from shmoo.sizes.selection import DEFAULT_BATCH, listed

AUTOCAST_TYPES = ("float16", "bfloat16")
# The architectures of Hugging Face and diffusers, each with a batch that keeps a large GPU busy.
BATCHES = {"gpt2": 8, "llama": 8, "bert": 32, "unet": 32, "autoencoder": 4, "dit": 64}
FINE_TUNED = {"qwen3": 8, "gemma2": 4, "qwen3_moe": 8, "dpo": 4}
BATCHES |= FINE_TUNED
# A transformer's layers are all alike, so more would only take longer to compile.
LAYERS = 6
CAUSAL_TOKENS = 1024
STANDARD = (
    *("resnet50", "efficientnet_b0", "regnety_032", "mobilenetv3_large_100", "convnext_tiny"),
    *("convnextv2_nano", "swin_small", "gpt2", "llama", "unet", "autoencoder", "dit"),
)
# Names that stand for several models.
GROUPS = {"standard": STANDARD, "language": tuple(FINE_TUNED)}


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
    tokens: int | None = None
    check: bool = True
    """Whether to compare errors and losses with fp32's."""

    def __post_init__(self) -> None:
        if not self.model:
            raise ValueError("a model's name is empty: give names such as resnet50,convnext_tiny")
        for name, count in (("batch", self.batch), ("image size", self.image_size), ("tokens", self.tokens)):
            if count is not None and count < 1:
                raise ValueError(f"{name} must be at least 1, not {count}")
        if self.dtype not in AUTOCAST_TYPES:
            raise ValueError(
                f"a training step is autocast to {' or '.join(AUTOCAST_TYPES)}, not {self.dtype}"
            )


def is_file(model: str) -> bool:
    return model.lower().endswith(".py")


def recipes(models: str, batch: int | None, dtype: str | None, **rest: Any) -> list[Recipe]:
    """One for each name between commas. With no batch or type, each model has its usual one."""
    names = [name for given in listed(models) for name in GROUPS.get(given, [given])]
    return [
        Recipe(
            name,
            BATCHES.get(name, DEFAULT_BATCH) if batch is None else batch,
            dtype=dtype or ("bfloat16" if name in BATCHES or is_file(name) else "float16"),
            **rest,
        )
        for name in dict.fromkeys(names)
    ]
