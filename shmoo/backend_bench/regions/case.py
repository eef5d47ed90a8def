"""A region is a torch function around a reduction. A case is a region at one size."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Inputs = tuple[Any, ...]


class Maker:
    """Makes random inputs. The same seed gives the same values in every process."""

    def __init__(self, device: str | torch.device, seed: int) -> None:
        self.device = torch.device(device)
        # Meta tensors, and fake ones of a GPU that is not there, have no values and so no generator.
        has_values = self.device.type == "cpu" or (self.device.type == "cuda" and torch.cuda.is_available())
        self._random = torch.Generator(self.device).manual_seed(seed) if has_values else None

    def constant(
        self,
        *shape: int,
        mean: float = 0.0,
        spread: float = 1.0,
        dtype: torch.dtype = torch.bfloat16,
        layout: torch.memory_format = torch.contiguous_format,
    ) -> Tensor:
        """It gets no gradient."""
        empty = torch.empty(shape, dtype=dtype, device=self.device, memory_format=layout)
        return empty.normal_(mean, spread, generator=self._random)

    def activation(self, *shape: int, **options: Any) -> Tensor:
        return self.constant(*shape, **options).requires_grad_()

    def gain(self, *shape: int, **options: Any) -> Tensor:
        return self.activation(*shape, mean=1.0, spread=0.1, **options)

    def bias(self, *shape: int, **options: Any) -> Tensor:
        return self.activation(*shape, spread=0.1, **options)

    def indices(self, *shape: int, below: int) -> Tensor:
        empty = torch.empty(shape, dtype=torch.int64, device=self.device)
        return empty.random_(below, generator=self._random)


class Region(NamedTuple):
    function: Callable[..., Any]
    inputs: Callable[..., Sequence[Any]]
    """Takes a `Maker` and a size. Backward gives the gradients of the inputs that require them."""
    tiny: tuple[int, ...]
    """A size for Triton's interpreter."""
    sizes: Mapping[str, tuple[int, ...]]
    """By the model that each comes from."""
    updates: tuple[str, ...] = ()
    """The names of the inputs that it changes in place."""
    drops: bool = False
    """Whether its first input goes through dropout."""
    extra_passes: float = 0.0
    """Passes over the inputs that its limit has, beyond one read in the forward and one in backward."""
    products: Callable[..., Any] | None = None
    """If matrix products bound it: those of forward and backward, which are then its limit."""
    reference: Callable[..., Any] | None = None
    """The same maths in less memory, for float64."""


@dataclass(frozen=True)
class Case:
    name: str
    """The region's name and the model's, such as adaln/dit_xl."""
    region: Region
    size: tuple[int, ...]

    @property
    def function(self) -> Callable[..., Any]:
        return self.region.function

    def inputs(self, device: str | torch.device, *, tiny: bool = False, seed: int = 0) -> list[Any]:
        return list(self.region.inputs(Maker(device, seed), *(self.region.tiny if tiny else self.size)))


def cases_of(regions: Mapping[str, Region]) -> dict[str, Case]:
    return {
        f"{name}/{model}": Case(f"{name}/{model}", region, size)
        for name, region in regions.items()
        for model, size in region.sizes.items()
    }
