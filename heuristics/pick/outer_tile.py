"""Steps that shape any outer tile: its vector, its width, its fold and its warps."""

from math import gcd

from heuristics.arithmetic import ceil_pow2, is_pow2
from heuristics.device import LINE_BYTES, MAX_ACCESS_BYTES, WARP_SIZE
from heuristics.pick.draft import Draft
from heuristics.pick.facts import (
    SMALL_WARPS,
    is_plain,
    is_widest,
    tile_across,
)

# With fewer loads for each thread, a block takes longer to start and to merge than to read.
FEWEST_COLUMN_LOADS = 4
# An SM runs four small blocks. With three, their loads still cover DRAM latency.
UNSPLIT_BLOCKS_PER_SM = 3


Width = tuple[int, str]
"""A tile's width in elements, and the reason for it."""


def widest_vector(draft: Draft, may_fold: bool = True) -> tuple[int, str]:
    """Folding can allow a wider one: rows of 3 elements hold no vector of 8, but 8 such rows hold three."""
    problem = draft.problem
    unfolded = problem.max_vectorize_factor()
    folded = problem.max_vectorize_factor(draft.pins.get("row_fold", MAX_ACCESS_BYTES))
    if folded > unfolded:
        # Folded tiles merge with each other, so they should all run at once: an SM for each.
        few_tiles = row_bytes(draft) * (folded // unfolded) <= draft.device.sm_count * LINE_BYTES
        if "row_fold" in draft.pins or (may_fold and few_tiles):
            return folded, "the widest access that alignment allows once rows are folded"
        obstacle = "cost more than it gains" if few_tiles else "make more tiles than there are SMs"
        return unfolded, f"the widest access for single rows: folding them would {obstacle}"
    return unfolded, "the widest access that types, alignment, strides and the row length allow"


def width_for(draft: Draft, wanted_bytes: int, reason: str, may_fold: bool = True) -> Width:
    """The width that a regime wants, unless rows are very long or very short."""
    problem, row = draft.problem, draft.problem.keep_size
    width = wanted_bytes // problem.itemsize
    if row_bytes(draft) >= draft.device.sm_count * LINE_BYTES:
        # With very few rows the tile widens further, until it has work for a small block.
        threads = SMALL_WARPS * WARP_SIZE
        lanes = min(threads, FEWEST_COLUMN_LOADS * threads // ceil_pow2(problem.reduce_size))
        width = max(LINE_BYTES // problem.itemsize, lanes * draft.params.vectorize_factor)
        reason = "rows are long enough for whole cache lines, and a tile for every SM"
        if has_columns_to_spare(draft) and width * problem.itemsize == LINE_BYTES:
            width, reason = 2 * width, "tiles of two cache lines still fill the card, with fewer merges"
    filled_by_folding = may_fold and problem.foldable and not is_pow2(row)
    if ceil_pow2(row) < width and not filled_by_folding:
        return ceil_pow2(row), "short rows: one tile spans a whole row"
    return width, reason


def choose_width(draft: Draft, width: int, reason: str) -> None:
    """At least a vector, and no more than leaves the tile the rows that a transposed operand needs."""
    vector = draft.params.vectorize_factor
    if (across := tile_across(draft.problem, vector)) and width > across.widest:
        width, reason = across.widest, f"the widest that leaves a transposed operand {across.rows} rows"
    draft.choose("tile_width", max(vector, width), reason)


def choose_fold(draft: Draft) -> None:
    """Read several rows as one, where a row would otherwise end in the middle of a tile's cache line."""
    problem, width, vector = draft.problem, draft.params.tile_width, draft.params.vectorize_factor
    row = problem.keep_size
    exact = width // gcd(row, width)  # this many rows are a whole number of tiles
    misaligned = row_bytes(draft) % min(LINE_BYTES, width * problem.itemsize) != 0
    few_tiles = row * exact // width <= draft.device.sm_count // 2
    if not problem.foldable:
        fold, reason = 1, "only one dense matrix folds, with no value a row and no second sum"
    elif exact == 1:
        fold, reason = 1, "tiles divide a row exactly"
    elif misaligned and few_tiles and draft.pins.get("grid_splits") != 1:
        fold, reason = exact, f"{exact} rows make a whole number of tiles: no masked lanes, and whole sectors"
    elif row % vector:
        fold, reason = vector // gcd(row, vector), "the fewest rows that hold whole vectors"
    elif misaligned:
        fold, reason = 1, f"only {exact} rows make a whole number of tiles, and those would be too many"
    else:
        fold, reason = 1, "rows are whole cache lines already"
    draft.choose("row_fold", fold, reason)


def choose_warps(draft: Draft, warps: int, reason: str) -> None:
    """This completes an outer tile."""
    p, across = draft.params, tile_across(draft.problem, draft.params.vectorize_factor)
    if across and warps < (least := across.rows * p.tile_width // (p.vectorize_factor * WARP_SIZE)):
        warps, reason = least, f"a tile of {across.rows} rows has whole sectors of a transposed operand"
    draft.choose("num_warps", warps, reason)
    draft.choose("rows_per_thread", 1, "an outer tile's rows are reduced, so unrolling gives a thread more")


def has_columns_to_spare(draft: Draft) -> bool:
    """Whether a plain reduction fills the card with small blocks, two cache lines wide, and no split."""
    problem = draft.problem
    many = row_bytes(draft) >= UNSPLIT_BLOCKS_PER_SM * draft.device.sm_count * 2 * LINE_BYTES
    return many and is_plain(problem) and is_widest(problem, problem.max_vectorize_factor())


def row_bytes(draft: Draft) -> int:
    return draft.problem.keep_size * draft.problem.itemsize
