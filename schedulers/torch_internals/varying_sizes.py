"""Which sizes torch.compile takes to vary. Importing this takes seconds."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._dynamo import config as dynamo_config
from torch._dynamo import pgo

# Dynamo's limit of 8 is for all backends together, and past it the later one would run eagerly.
RECOMPILE_LIMIT = 64


def let_vary(tensor: Tensor, dims: Sequence[int]) -> None:
    """torch.compile treats these dimensions as it would after seeing them change."""
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


def forget_varying_sizes() -> None:
    """Code that one backend has compiled is new to the next: no size has varied, nor a limit been met."""
    pgo.reset_code_state()
    cast(Any, dynamo_config).recompile_limit = RECOMPILE_LIMIT
