"""How many rows of a model's output layer to run at a time.

The *output layer* multiplies each token's hidden state by a matrix, which gives one *logit* for each word of
the vocabulary. A *slab* is some of the tokens. Its logits are dropped once its gradients are known.
"""

from typing import NamedTuple

from heuristics.arithmetic import cdiv
from heuristics.device import Device

# cuBLAS works on tiles of this many rows, so a slab starts at a multiple of it.
TILE_ROWS = 128
# Every slab moves the whole matrix and its gradient through DRAM again. That may take this share of the time
# of its products. About half of that shows, which is what our kernels gain on the loss.
REPEATED_TRAFFIC = 0.11
# In less time than this, a slab's ten or so launches, and the last wave of each, are no longer small change.
SHORTEST_SLAB_US = 1500
# Where memory allows, a slab is up to this many times as long as that asks for.
ROOMY = 2
# A slab's gradient takes the place of its logits, as in Inductor. The bound on rows allows for both.
COPIES = 2
SUM_ITEMSIZE = 4

# An SM's operations in a clock, for dense 16-bit products, by compute capability. Other cards have 1,024.
_TENSOR_OPERATIONS = {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192, (10, 3): 8192}
CLOCKS_PER_US = 1800


class OutputLayer(NamedTuple):
    rows: int
    depth: int
    """The length of a hidden state."""
    width: int
    """The length of a row of logits."""
    itemsize: int
    products: int = 3
    """The logits, the hidden states' gradient, and the matrix's. The last two may not be wanted."""
    gradient_itemsize: int = 0
    """That of the matrix's gradient as the user gets it. 0 if it has none."""


def wanted_rows(layer: OutputLayer, card: Device) -> int:
    """The smallest slab that should be about as fast as the whole. It does not depend on `layer.rows`."""
    operations = _TENSOR_OPERATIONS.get(card.compute_capability, 1024) * 2 / layer.itemsize
    row_us = (
        2 * layer.products / (operations * card.sm_count * CLOCKS_PER_US)
    )  # for each element of the matrix
    # Products read the matrix once for each tile of rows anyway. Only the sum's read and write are new.
    repeated = 2 * SUM_ITEMSIZE if layer.gradient_itemsize else layer.itemsize
    repeated_us = repeated * 1e6 / card.dram_bandwidth
    logit_us = layer.depth * row_us + 2 * layer.products * layer.itemsize * 1e6 / card.dram_bandwidth
    rows = max(repeated_us / REPEATED_TRAFFIC / row_us, SHORTEST_SLAB_US / (layer.width * logit_us))
    return cdiv(max(1, int(rows)), TILE_ROWS) * TILE_ROWS


def fewest_rows(layer: OutputLayer, card: Device) -> int:
    """From this many rows on, slabs need less memory than whole logits, whatever `layer.rows` is."""
    # Memory is in rows of logits here.
    final_gradient = layer.depth * layer.gradient_itemsize / layer.itemsize
    # Slabs are equal, so just above twice the wanted rows there are three, each of two thirds of it.
    wanted = wanted_rows(layer, card)
    rows = COPIES * wanted + 1
    while rows < _wider_sum(layer) + max(COPIES * (rows / cdiv(rows, wanted) + TILE_ROWS), final_gradient):
        rows += TILE_ROWS
    return rows


def slab_rows(layer: OutputLayer, card: Device) -> int:
    """The most for one slab, if `layer.rows` is fixed. It grows beyond the wanted only to the sum's size."""
    wanted, in_the_sum = wanted_rows(layer, card), layer.depth * SUM_ITEMSIZE / layer.itemsize
    roomy = min(wanted * ROOMY, in_the_sum, layer.rows - _wider_sum(layer))
    return max(wanted, int(roomy) // TILE_ROWS * TILE_ROWS if layer.gradient_itemsize else 0)


def _wider_sum(layer: OutputLayer) -> float:
    """By how many rows of logits the sum of the matrix's gradient is larger than torch's own result."""
    return layer.depth * (SUM_ITEMSIZE - layer.itemsize) / layer.itemsize if layer.gradient_itemsize else 0


def slab_bounds(rows: int, wanted: int) -> list[int]:
    """Where each slab starts, and where the last ends. They differ by about a tile at most."""
    step = TILE_ROWS if wanted % TILE_ROWS == 0 else 1
    steps = cdiv(rows, step)
    count = max(1, cdiv(rows, wanted))
    return [min(rows, steps * number // count * step) for number in range(count + 1)]
