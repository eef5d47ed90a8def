"""What a seed decides: which families run, and how. The parent and its workers share this."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, TypeVar

Item = TypeVar("Item")

TIMM, TRANSFORMERS, DIFFUSERS = LIBRARIES = ("timm", "transformers", "diffusers")
# A value that is listed twice is drawn twice as often. Some sizes are odd, as real ones are.
CHOICES: dict[str, tuple[Any, ...]] = {
    "layout": ("channels-last", "contiguous"),
    "precision": ("autocast", "autocast", "bf16"),
    "mode": ("training", "training", "training", "inference"),
    "shapes": ("static", "static", "static", "dynamic"),
    "padded": (False, False, False, True),
}
BATCHES = {TIMM: (32, 50, 64, 128), TRANSFORMERS: (4, 6, 8, 16), DIFFUSERS: (2, 4, 6, 16)}
LENGTHS = (384, 512, 777, 1000, 1024, 2048)


@dataclass(frozen=True)
class Draw:
    """What is asked of one family. A model may cut the batch and the length short."""

    name: str
    """The library and the family, as in "timm/resnet"."""
    seed: int
    batch: int
    length: int
    layout: str
    precision: str
    mode: str
    shapes: str
    padded: bool
    """Whether a language model gets a mask that hides the end of one sequence."""
    model: str | None = None
    block: str | None = None
    """The path of the slice's first block. Like `model`, it is drawn once the choices are known."""

    @property
    def library(self) -> str:
        return self.name.partition("/")[0]

    @property
    def family(self) -> str:
        return self.name.partition("/")[2]

    @property
    def trains(self) -> bool:
        return self.mode == "training"

    def shuffled(self, what: str, items: Sequence[Item]) -> list[Item]:
        return _dice(self.seed, self.name, what).sample(items, len(items))


def _dice(seed: int, name: str, what: str) -> Random:
    """Each choice has its own, so that no other family, and no other setting, can change it."""
    return Random(f"{seed} {name} {what}")


def draw(name: str, seed: int, fixed: Mapping[str, Any]) -> Draw:
    """`fixed` has the settings that are not left to the seed."""
    choices = CHOICES | {"batch": BATCHES[name.partition("/")[0]], "length": LENGTHS}
    drawn: dict[str, Any] = {what: _dice(seed, name, what).choice(values) for what, values in choices.items()}
    return Draw(name, seed, **drawn | dict(fixed))


def check_fixed(fixed: Mapping[str, Any]) -> None:
    for what, value in fixed.items():
        if what in CHOICES and value not in CHOICES[what]:
            raise ValueError(f"{what} must be {' or '.join(dict.fromkeys(CHOICES[what]))}, not {value!r}")
        if what in ("batch", "length") and value < 1:
            raise ValueError(f"{what} must be at least 1, not {value}")


def in_drawn_order(names: Sequence[str], seed: int) -> list[str]:
    """Any first few of these are a fair sample."""
    return sorted(names, key=lambda name: _dice(seed, name, "place").random())


def read_part(text: str) -> slice:
    """The share of a list that "2/3" stands for."""
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise ValueError(f"a part is written as 1/3, 2/3 or 3/3, not {text!r}")
    return slice(int(found[1]) - 1, None, int(found[2]))
