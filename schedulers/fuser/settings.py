"""All that changes what the backend does in one compile."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from heuristics import Device
from schedulers.codegen.device_library import INTERPRETED
from schedulers.planning.plans import Plan
from schedulers.runtime.dispatch import INTERPRETED_DEVICE, card_of

# The fields that users give.
OPTIONS = ("cooperative", "force", "batch_invariant", "exclude")
# What starts their names among torch.compile's `options`.
PREFIX = "schedulers."


@dataclass(frozen=True)
class Settings:
    cooperative: bool = True
    """Whether a kernel's blocks may wait for each other."""
    force: bool = False
    """Take all that the kernels can run, whether or not that should be faster."""
    batch_invariant: bool = False
    """Whether a row's bits must not depend on the other rows, or on their number."""
    exclude: Iterable[str] = ()
    """What to leave out: stages by name, and layers by name or glob."""
    excluded_layers: frozenset[str] = frozenset()
    """The layers that `exclude` comes to in one graph, by that graph's own names."""
    card: Device | None = None
    """The card to plan for, in place of the tensors' own."""
    on_plan: Callable[[Plan], None] | None = None
    """Gets the plan of each region. Then only plans are wanted, and any tensor stands for a GPU's."""
    make_region: Callable[[Any, Any], Node] | None = None
    """Gets the `Editor` and each `Replacement`, and takes the place of `Editor.make`."""
    after_stage: Callable[[str, Graph], None] | None = None
    """Gets each stage's name and the graph as that stage left it."""

    def __post_init__(self) -> None:
        for name in ("cooperative", "force", "batch_invariant"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        is_list = isinstance(self.exclude, list | tuple | set | frozenset)
        if not is_list or not all(isinstance(name, str) for name in self.exclude):
            raise TypeError(f"exclude must be a list of names, not {self.exclude!r}")
        object.__setattr__(self, "exclude", tuple(sorted(self.exclude)))

    def with_keywords(self, given: Mapping[str, Any], prefix: str = "") -> "Settings":
        if unknown := [name for name in given if name not in OPTIONS]:
            choices = ", ".join(prefix + name for name in OPTIONS)
            raise TypeError(f"there is no option {prefix}{unknown[0]}: the backend's own are {choices}")
        return replace(self, **given)

    def with_options(self, options: Mapping[str, Any]) -> tuple["Settings", dict[str, Any]]:
        """For torch.compile's `options`. It also returns the others, which are Inductor's."""
        if bare := [name for name in options if name in OPTIONS]:
            raise TypeError(f"there is no option {bare[0]!r}. Did you mean {PREFIX + bare[0]!r}?")
        own = {name.removeprefix(PREFIX): value for name, value in options.items() if name.startswith(PREFIX)}
        others = {name: value for name, value in options.items() if not name.startswith(PREFIX)}
        return self.with_keywords(own, PREFIX), others

    @property
    def key(self) -> str:
        """For the caches of compiled graphs."""
        return repr(
            [
                *(getattr(self, name) for name in OPTIONS),
                sorted(self.excluded_layers),
                self.card,
                bool(self.on_plan),
            ]
        )

    def card_for(self, device: torch.device) -> Device:
        """Where there is no GPU to ask, plans are for an H100."""
        return self.card or (card_of(device) if torch.cuda.is_available() else INTERPRETED_DEVICE)

    def wrong_device(self, device: torch.device) -> str | None:
        """Why tensors there are left to Inductor, if they are."""
        if device.type == "cpu" and not self.on_plan and not self.force:
            return "it is on the CPU"
        if device.type == "cpu" and not self.on_plan and not INTERPRETED:
            return "it is on the CPU, and TRITON_INTERPRET is not set"
        if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.cuda is None):
            return "it is not on an NVIDIA GPU"
        return None
