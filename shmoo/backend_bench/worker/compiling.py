"""Compiling a model for one side."""

from collections.abc import Callable
from typing import Any

import torch

from schedulers import Plan, fuser
from schedulers.fuser.hooks import Backend
from schedulers.fuser.settings import Settings
from shmoo.backend_bench.sides import FUSED

# Layers keep a probability of dropping something, or the size of some noise, under many names.
RANDOM_RATES = ("drop", "jitter")


def compiled(
    model: Callable[..., Any],
    side: str,
    force: bool,
    on_plan: Callable[[Plan], None] | None = None,
    **how: Any,
) -> Callable[..., Any]:
    """As a user of that side would compile it."""
    if side == FUSED:
        how |= {"backend": Backend(Settings(on_plan=on_plan)), "options": {"schedulers.force": force}}
    return torch.compile(model, **how)


def stop_dropout(model: torch.nn.Module) -> None:
    """Eager and compiled steps would drop other elements."""
    for module in model.modules():
        if "Dropout" in type(module).__name__ and hasattr(module, "p"):
            vars(module)["p"] = 0.0
        for owner in (module, getattr(module, "config", None)):
            settings = getattr(owner, "__dict__", {})
            for name, value in settings.items():
                if type(value) is float and any(word in name for word in RANDOM_RATES):
                    settings[name] = 0.0


def described(report: fuser.Report) -> list[dict[str, Any]]:
    """The decisions as JSON, each with the `text` that it prints as."""
    return [
        {name: getattr(decision, name) for name in ("layer", "op", "shape", "taken", "fused", "reason")}
        | {
            "params": decision.params and decision.params.to_dict(),
            "backward_params": decision.backward_params and decision.backward_params.to_dict(),
            "text": str(decision),
        }
        for decision in report.decisions
    ]
