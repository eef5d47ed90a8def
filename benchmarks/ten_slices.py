"""Ten slices of the zoo, of different kinds, that are quick to compile. Two benchmarks share them."""

import argparse
import os
from dataclasses import asdict

from shmoo.backend_bench.zoo.benchmark import OFFLINE
from shmoo.backend_bench.zoo.cutting import Cut
from shmoo.backend_bench.zoo.drawing import TIMM, draw
from shmoo.backend_bench.zoo.tasks import cut_of

IMAGES = {"batch": 64, "layout": "channels-last"}
TEXT = {"batch": 4, "length": 512, "padded": False}
SLICES: dict[str, dict[str, object]] = {
    "timm/resnet": {"model": "resnet18", "block": "layer1.0", "batch": 8},
    "timm/convnext": {"model": "convnext_tiny", "block": "stages.2.blocks.0"},
    "timm/metaformer": {"model": "poolformer_s12", "block": "stages.2.blocks.0", "mode": "inference"},
    "timm/vision_transformer": {"model": "vit_small_patch16_224"},
    "timm/swin_transformer": {"model": "swin_tiny_patch4_window7_224", "mode": "inference"},
    "transformers/bert": {},
    "transformers/gpt2": {},
    "transformers/llama": {},
    "transformers/gemma2": {},
    "transformers/qwen3": {},
}


def chosen_slices(description: str) -> list[str]:
    """From the command line. Processes that start from now on get one core each."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("slices", nargs="*", metavar="SLICE", help=f"by default all of {', '.join(SLICES)}")
    names: list[str] = parser.parse_args().slices or list(SLICES)
    if unknown := [name for name in names if name not in SLICES]:
        parser.error(f"there is no slice {unknown[0]}: choose among {', '.join(SLICES)}")
    os.environ |= OFFLINE | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    return names


def cut_for(name: str) -> Cut:
    fixed = {"mode": "training", "shapes": "static", "precision": "autocast"} | SLICES[name]
    return cut_of(asdict(draw(name, 0, (IMAGES if name.startswith(TIMM) else TEXT) | fixed)))
