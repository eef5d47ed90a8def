"""How much memory a measurement uses."""

from heuristics.arithmetic import cdiv, clamp
from shmoo.workload import Workload

# Inputs rotate over this many times the L2, so that a call does not find what the last one left there.
L2_MULTIPLE = 4
MOST_SETS = 48  # inputs of a few MB then stay in L2, as they do after the layer that wrote them
# The reference is computed in float64 pieces of this size.
PIECE_ELEMENTS = 1 << 24
_PIECES_ALIVE = 6


def input_sets(workload: Workload, l2_bytes: int, l2: str) -> int:
    if l2 != "rotate":
        return 1
    return clamp(cdiv(L2_MULTIPLE * l2_bytes, workload.problem().input_bytes), 2, MOST_SETS)


def needed_bytes(workload: Workload, l2_bytes: int, l2: str) -> int:
    """Inputs, our outputs and the peers' for each set; the reference and a difference from it."""
    inputs = 2 if workload.direction == "backward" else 1
    tensors = input_sets(workload, l2_bytes, l2) * (inputs + 2) + 2
    return tensors * workload.tensor_bytes + _PIECES_ALIVE * 8 * min(
        PIECE_ELEMENTS, workload.rows * workload.c
    )
