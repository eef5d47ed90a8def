"""The regimes of an outer reduction, in which each column gives one result.

A tile is `tile_width` columns wide, and as tall as the block's threads make it. A wider tile reads longer
runs of memory. But it leaves fewer tiles, so more blocks must share each one, and exchange their partials.
"""

from math import gcd
from typing import NamedTuple

from heuristics.arithmetic import cdiv, ceil_pow2, clamp, is_pow2, powers_of_two
from heuristics.device import LINE_BYTES, MAX_ACCESS_BYTES, MAX_REGISTERS_PER_THREAD, SECTOR_BYTES, WARP_SIZE
from heuristics.model.resources import MOST_SLOTS_IN_FLIGHT, REGISTER_BYTES
from heuristics.params import varied
from heuristics.pick.draft import Draft
from heuristics.pick.exchange import choose_exchange, most_polled_per_thread
from heuristics.pick.facts import (
    LARGE_WARPS,
    MEDIUM_WARPS,
    SMALL_WARPS,
    USUAL_REGISTER_LIMIT,
    fits_on_chip,
    is_plain,
    is_variance,
    writes_elements,
)
from heuristics.pick.residency import choose_residency, choose_usual_registers, most_held_tiles
from heuristics.pick.splits import choose_splits_by_model

# One block reads a narrow strip of this many rows in the 0.5 µs that polling for partials costs.
SHORT_COLUMN = 512
# A plain reduction counts arrivals at a flag instead, which costs twice that.
SHORT_PLAIN_COLUMN = 1024
# With fewer loads for each thread, a block takes longer to start and to merge than to read.
FEWEST_COLUMN_LOADS = 4
# A thread's loads all fly at once, and it adds them up by itself. Threads merge through shuffles, shared
# memory and L2, which is slower. So an input on chip gets no more threads than leaves each this many loads.
ON_CHIP_LOADS = 14
# A tile of half a sector wastes half of each request, so its threads get only this many on average.
TINY_LOADS = 3.5
# From this vector on, a block transposes its tile in shared memory, so that one warp merges each column.
# Narrower vectors merge across warps, which is slower.
TRANSPOSED_VECTOR = 4
# For a thread to poll for more partials than this costs more than merging twice the warps.
FEW_PARTIALS = 2.5
# So few tiles get a third of the SMs each, and a block would be slow to merge all their partials.
FEW_TILES = 3
# All tiles have the same number of splits, which leaves some SMs idle. This share of them must have work.
LEAST_FILL = 0.8
# Beyond this many times the L2 nearly every read goes to DRAM, which favours long bursts.
DRAM_BOUND_L2S = 4
# Tiles that share sectors and cache lines with their neighbours take about this much longer to read.
UNFOLDED_SLOWDOWN = 0.1

Width = tuple[int, str]
"""A tile's width in elements, and the reason for it."""


def short_columns(draft: Draft) -> None:
    """Few rows. One block reduces whole columns, and tiles are narrow, so that many SMs get one."""
    vector = choose_short_vector(draft)
    width, reason = short_width(draft)
    draft.choose("tile_width", max(vector, width), reason)
    draft.choose("row_fold", 1, "folding would need an exchange between blocks")
    choose_short_warps(draft)
    choose_short_registers(draft)
    choose_no_split(draft)
    choose_exchange(draft)
    choose_residency(draft)


def plain_columns(draft: Draft) -> None:
    """A sum, a variance or an argmax down long columns. The last block to finish merges the partials."""
    problem = draft.problem
    vector = draft.choose("vectorize_factor", *widest_vector(draft))
    if fits_on_chip(problem, draft.device):
        width, reason = _width(draft, 2 * SECTOR_BYTES, "a small input: two sectors leave few partials")
    elif writes_elements(problem):
        width, reason = _width(draft, 2 * LINE_BYTES, "DRAM turns between reads and writes: long bursts")
    else:
        width, reason = _stream_width(draft)
    draft.choose("tile_width", max(vector, width), reason)
    uneven = problem.foldable and problem.keep_size % draft.params.tile_width
    if uneven and problem.keep_size % vector == 0 and _folding_overloads_last_block(draft):
        draft.choose("row_fold", 1, "folding would leave one block to merge every result")
    else:
        _choose_fold(draft)
    choose_warps(draft, MEDIUM_WARPS, "a block of this size keeps enough loads in flight")
    choose_usual_registers(draft)
    choose_splits_by_model(draft)
    choose_exchange(draft)
    choose_residency(draft)


def columns_on_chip(draft: Draft) -> None:
    """A normalization that fits in the card's registers. Merging bounds its time, so it gets few threads."""
    grid = smallest_grid(draft)
    vector = choose_vector_up_to(draft, grid.vector)
    width, reason = on_chip_width(draft, grid)
    draft.choose("tile_width", max(vector, width), reason)
    _choose_fold(draft)
    choose_on_chip_warps(draft, grid)
    choose_registers_to_hold(draft)
    choose_on_chip_splits(draft, grid)
    choose_exchange(draft)
    choose_residency(draft)


def streamed_columns(draft: Draft) -> None:
    """A normalization too large for the registers. They hold a part, and the rest is read twice."""
    vector = draft.choose("vectorize_factor", *widest_vector(draft))
    one_input = len(draft.problem.loaded_itemsizes) == 1
    if one_input:
        width, reason = _width(draft, 2 * LINE_BYTES, "two cache lines wide, for long DRAM bursts")
    else:
        width, reason = _stream_width(draft)
    draft.choose("tile_width", max(vector, width), reason)
    _choose_fold(draft)

    # One block an SM leaves the fewest partials. It takes all of the SM's registers: as more threads if
    # there is one input, and otherwise as more registers for each thread.
    if one_input and fills(draft.geometry.tiles, draft.device.sm_count):
        choose_warps(draft, LARGE_WARPS, "one large block an SM, which leaves the fewest partials")
    else:
        choose_warps(draft, MEDIUM_WARPS, "a block of this size keeps enough loads in flight")
    choose_registers_to_stream(draft)
    choose_splits_by_model(draft)
    choose_exchange(draft)
    choose_residency(draft)


def columns_with_a_second_sum(draft: Draft) -> None:
    """The backward of a layer norm over the channels of a contiguous image.

    A small block loops over tiles of whole columns, with running sums in its registers. Several blocks share
    an SM, so that one loads while another merges its columns.
    """
    vector, width = _summing_tile(draft)
    reason = "each element of a vector has statistics of its own, which take registers from the tiles"
    if vector == draft.problem.max_vectorize_factor():
        reason = widest_vector(draft, may_fold=False)[1]
    vector = draft.choose("vectorize_factor", vector, reason)
    draft.choose("tile_width", max(vector, width), "narrow enough for whole columns to fit on chip")
    draft.choose("row_fold", 1, "a second sum needs each row by itself")
    choose_warps(draft, fewest_warps_to_hold(draft) or MEDIUM_WARPS, "the fewest that hold whole columns")
    draft.choose("register_limit", MAX_REGISTERS_PER_THREAD, "for the columns, and their running sums")
    choose_no_split(draft)
    choose_exchange(draft)
    choose_residency(draft)


# Steps for columns with a second sum


def _summing_tile(draft: Draft) -> tuple[int, int]:
    """A vector and a width: two sectors. A block that has its SM to itself takes twice that, if it fits."""
    problem, widest = draft.problem, draft.problem.max_vectorize_factor()
    vector = min(TRANSPOSED_VECTOR, widest)
    width = max(vector, min(2 * SECTOR_BYTES // problem.itemsize, ceil_pow2(problem.keep_size)))
    has_room = widest > vector and problem.keep_size >= 2 * width * draft.device.sm_count
    if has_room and _warps_to_hold(draft, vector, width) == MEDIUM_WARPS:
        fits = _warps_to_hold(draft, 2 * vector, 2 * width) == MEDIUM_WARPS
        return (2 * vector, 2 * width) if fits else (vector, width)
    return vector, width


def _warps_to_hold(draft: Draft, vector: int, width: int) -> int:
    params = varied(draft.params, {"vectorize_factor": vector, "register_limit": MAX_REGISTERS_PER_THREAD})
    rows_per_warp = most_held_tiles(draft.problem, params) * WARP_SIZE * vector // width
    return max(2, ceil_pow2(cdiv(draft.problem.reduce_size, rows_per_warp)))


def fewest_warps_to_hold(draft: Draft) -> int | None:
    """None if not even a medium block holds whole columns."""
    warps = _warps_to_hold(draft, *_summing_tile(draft))
    return warps if warps <= MEDIUM_WARPS else None


# Steps for short columns


def are_columns_short(draft: Draft) -> bool:
    problem, pins = draft.problem, draft.pins
    if pins.get("cooperative") or pins.get("grid_splits", 1) > 1 or not problem.accumulators:
        return False
    return problem.reduce_size <= (SHORT_PLAIN_COLUMN if is_plain(problem) else SHORT_COLUMN)


def choose_short_vector(draft: Draft) -> int:
    """For a normalization on chip, the narrowest with which a medium block has few enough loads."""
    problem = draft.problem
    if is_plain(problem) or not fits_on_chip(problem, draft.device):
        return draft.choose("vectorize_factor", *widest_vector(draft, may_fold=False))
    tile_elements = problem.reduce_size * cdiv(_spread_bytes(draft), problem.itemsize)
    vector = ceil_pow2(cdiv(tile_elements, MEDIUM_WARPS * WARP_SIZE * ON_CHIP_LOADS))
    grid = smallest_grid(draft, may_fold=False)
    if grid.sms == draft.device.sm_count and not grid.tiny:  # enough data that wide loads begin to pay
        vector = max(vector, grid.vector // 2)
    return choose_vector_up_to(draft, vector, may_fold=False)


def short_width(draft: Draft) -> Width:
    reason = "few rows: narrow tiles spread out with no exchange"
    return _width(draft, max(_spread_bytes(draft), draft.problem.itemsize), reason, may_fold=False)


def _spread_bytes(draft: Draft) -> int:
    """The width that gives half of the SMs a tile. A plain reduction takes all, if that splits no sector."""
    size = ceil_pow2(cdiv(2 * _row_bytes(draft), draft.device.sm_count))
    if is_plain(draft.problem) and size > SECTOR_BYTES:
        size //= 2
    return clamp(size, REGISTER_BYTES, LINE_BYTES)


def choose_short_warps(draft: Draft) -> None:
    problem, p = draft.problem, draft.params
    vectors = problem.reduce_size * p.tile_width // p.vectorize_factor
    loads = FEWEST_COLUMN_LOADS
    if not (is_plain(problem) or p.grouped or fits_on_chip(problem, draft.device)):
        # Many blocks follow each other on an SM. The more that each thread holds, the more is in flight.
        usual = varied(p, {"register_limit": USUAL_REGISTER_LIMIT})
        loads = clamp(most_held_tiles(problem, usual), loads, ON_CHIP_LOADS)
    wanted = ceil_pow2(cdiv(vectors, loads * WARP_SIZE))
    # A block that has its SM to itself needs more warps to keep as many loads in flight.
    alone = is_plain(problem) and draft.geometry.tiles <= draft.device.sm_count
    warps = min(wanted, LARGE_WARPS if alone else MEDIUM_WARPS)
    warps = max(warps, cdiv(p.tile_width, p.vectorize_factor * WARP_SIZE))
    reason = f"few rows: the fewest warps that leave a thread at most {loads} loads"
    if warps != wanted:
        reason = "more warps would be slow to merge" if warps < wanted else "as many as span the tile"
    choose_warps(draft, warps, reason)


def choose_short_registers(draft: Draft) -> None:
    if is_plain(draft.problem) or not fits_on_chip(draft.problem, draft.device):
        choose_usual_registers(draft)
    else:
        choose_registers_to_hold(draft)


def choose_no_split(draft: Draft) -> None:
    if draft.params.row_fold > 1 or draft.params.reentrant:  # by a pin
        choose_splits_by_model(draft)
    else:
        draft.choose("grid_splits", 1, "one block reads so few rows sooner than several could exchange")


# Steps for an input on chip


class Grid(NamedTuple):
    """A size of grid. It is taken for an input that gives each of its threads at most `loads` loads."""

    vector: int
    warps: int
    sms: int
    loads: float
    tiny: bool = False
    """Its tiles are half a sector wide."""

    @property
    def elements(self) -> float:
        return self.vector * self.warps * WARP_SIZE * self.sms * self.loads


def smallest_grid(draft: Draft, may_fold: bool = True) -> Grid:
    """The first size that is large enough. SMs and warps grow first, and the vector last."""
    problem, all_sms, widest = draft.problem, draft.device.sm_count, widest_vector(draft, may_fold)[0]
    half, quarter, vector = cdiv(all_sms, 2), cdiv(all_sms, 4), min(TRANSPOSED_VECTOR, widest)
    if is_variance(problem):  # slow to merge, so its tiles stay narrow, and its blocks small, for longer
        grids = [
            Grid(vector, SMALL_WARPS, quarter, TINY_LOADS, tiny=True),
            Grid(vector, SMALL_WARPS, half, TINY_LOADS, tiny=True),
            Grid(vector, SMALL_WARPS, all_sms, TINY_LOADS, tiny=True),
            Grid(vector, SMALL_WARPS, half, ON_CHIP_LOADS),
        ]
    else:
        grids = [
            Grid(1, SMALL_WARPS, half, ON_CHIP_LOADS, tiny=True),
            Grid(vector, SMALL_WARPS, half, ON_CHIP_LOADS // 2),
            Grid(vector, MEDIUM_WARPS, half, ON_CHIP_LOADS // 2),
        ]
    grids += [Grid(wider, MEDIUM_WARPS, all_sms, ON_CHIP_LOADS) for wider in powers_of_two(vector, widest)]
    elements = problem.reduce_size * problem.keep_size
    return next((grid for grid in grids if elements <= grid.elements), grids[-1])


def choose_vector_up_to(draft: Draft, wanted: int, may_fold: bool = True) -> int:
    widest, reason = widest_vector(draft, may_fold)
    if wanted < widest:
        reason = f"a small input: {widest} would be legal, but each element of a vector adds state to merge"
    return draft.choose("vectorize_factor", min(wanted, widest), reason)


def on_chip_width(draft: Draft, grid: Grid) -> Width:
    """Each block reads all the partials of its tile, so the smaller the input, the narrower the tile."""
    problem = draft.problem
    if grid.tiny:
        return _width(draft, SECTOR_BYTES // 2, "a tiny input: half a sector leaves the fewest partials")
    if grid.vector * problem.itemsize == MAX_ACCESS_BYTES:
        if problem.reduce_size * problem.keep_size <= grid.elements and _has_few_wide_tiles(draft):
            return _width(draft, SECTOR_BYTES, "short rows: wider tiles would have too many partials to poll")
        return _width(draft, 2 * SECTOR_BYTES, "two sectors wide: a balance of DRAM bursts and partials")
    if problem.foldable and grid.warps == MEDIUM_WARPS and not is_variance(problem):
        width = 2 * SECTOR_BYTES // problem.itemsize
        splits = grid.sms * width / problem.keep_size
        if splits * width <= MOST_SLOTS_IN_FLIGHT * grid.warps * WARP_SIZE:  # one round of polling
            return _width(draft, 2 * SECTOR_BYTES, "long rows leave few partials, even two sectors wide")
    return _width(draft, SECTOR_BYTES, "a small input: one sector wide, which leaves few partials")


def _has_few_wide_tiles(draft: Draft) -> bool:
    """Of two sectors. Only rows of less than a cache line count: longer ones lose more to short bursts."""
    problem = draft.problem
    row_bytes = _row_bytes(draft)
    tiles = row_bytes // gcd(row_bytes, 2 * SECTOR_BYTES)  # once rows are folded
    return row_bytes < LINE_BYTES and tiles <= FEW_TILES and problem.foldable and not draft.params.grouped


def choose_on_chip_warps(draft: Draft, grid: Grid) -> None:
    p, tiles, all_sms = draft.params, draft.geometry.tiles, draft.device.sm_count
    splits = grid.sms // tiles
    polled_per_thread = splits * p.row_fold * p.tile_width / (grid.warps * WARP_SIZE)
    if grid.warps == SMALL_WARPS:
        if polled_per_thread > FEW_PARTIALS and not grid.tiny:
            choose_warps(draft, MEDIUM_WARPS, "a small input with many partials: more threads poll for them")
        elif splits == 2 and _pair_fits_one_block(draft, grid):
            choose_warps(draft, MEDIUM_WARPS, "one block in place of two small ones, which would exchange")
        else:
            choose_warps(draft, SMALL_WARPS, "a small input: few warps merge their results sooner")
    elif grid.sms == all_sms and not fills(tiles, all_sms):
        choose_warps(draft, SMALL_WARPS, "two small blocks an SM: one each would leave many SMs idle")
    elif grid.sms == all_sms and polled_per_thread > most_polled_per_thread(draft.device):
        choose_warps(draft, SMALL_WARPS, "two small blocks an SM share out the merging of many partials")
    else:
        choose_warps(draft, MEDIUM_WARPS, "one block an SM, which leaves the fewest partials")


def _pair_fits_one_block(draft: Draft, grid: Grid) -> bool:
    """Whether one medium block can do the work of a tile's two small ones, and then needs no exchange."""
    p = draft.params
    return grid.warps == SMALL_WARPS and p.row_fold == 1 and not (grid.tiny or p.grouped)


def choose_registers_to_hold(draft: Draft) -> None:
    geometry, warps = draft.geometry, draft.params.num_warps
    # Tiles that share a group must be resident together, which many registers could prevent.
    too_many_tiles = geometry.reach > 1 and geometry.tiles * warps > draft.device.sm_count * MEDIUM_WARPS
    if warps <= MEDIUM_WARPS and not too_many_tiles:
        reason = "few threads with many registers keep the most data on chip"
        draft.choose("register_limit", MAX_REGISTERS_PER_THREAD, reason)
    else:
        choose_usual_registers(draft)


def choose_on_chip_splits(draft: Draft, grid: Grid) -> None:
    if "reentrant" in draft.pins or "entrances" in draft.pins:
        choose_splits_by_model(draft)
        return
    blocks, tiles = grid.sms * cdiv(grid.warps, draft.params.num_warps), draft.geometry.tiles
    splits = clamp(blocks // tiles, 1, draft.geometry.max_splits)
    if splits == 2 and _pair_fits_one_block(draft, grid):
        splits = 1
    reason = f"{splits * tiles} blocks have threads enough; more would only add partials"
    draft.choose("grid_splits", splits, reason)


# Steps for a stream


def _stream_width(draft: Draft) -> Width:
    if draft.problem.input_bytes <= DRAM_BOUND_L2S * draft.device.l2_bytes:
        return _width(draft, LINE_BYTES, "a large input: whole cache lines")
    return _width(draft, 2 * LINE_BYTES, "a long stream: two cache lines wide, for long DRAM bursts")


def choose_registers_to_stream(draft: Draft) -> None:
    several_inputs = len(draft.problem.loaded_itemsizes) > 1
    medium_block = draft.params.num_warps == MEDIUM_WARPS
    if several_inputs and medium_block and fills(draft.geometry.tiles, draft.device.sm_count):
        reason = "with several inputs, running state would take half of fewer registers"
        draft.choose("register_limit", MAX_REGISTERS_PER_THREAD, reason)
    else:
        choose_usual_registers(draft)


def _folding_overloads_last_block(draft: Draft) -> bool:
    """With folded rows, a plain reduction's last block merges every result, a tile's width at a time."""
    problem, device = draft.problem, draft.device
    extra_merges = (cdiv(problem.keep_size, draft.params.tile_width) - 1) * problem.state_size
    merging_us = extra_merges * device.costs.arrival_us / 2  # of an arrival's two trips to L2, each takes one
    reading_us = 1e6 * problem.input_bytes / device.dram_bandwidth
    return merging_us > UNFOLDED_SLOWDOWN * reading_us


# Steps for any outer tile


def widest_vector(draft: Draft, may_fold: bool = True) -> tuple[int, str]:
    """Folding can allow a wider one: rows of 3 elements hold no vector of 8, but 8 such rows hold three."""
    problem = draft.problem
    unfolded = problem.max_vectorize_factor()
    folded = problem.max_vectorize_factor(draft.pins.get("row_fold", MAX_ACCESS_BYTES))
    if folded > unfolded:
        few_tiles = _row_bytes(draft) * (folded // unfolded) <= draft.device.sm_count * LINE_BYTES
        if "row_fold" in draft.pins or (may_fold and few_tiles):
            return folded, "the widest access that alignment allows once rows are folded"
    return unfolded, "the widest access that types, alignment, strides and the row length allow"


def _width(draft: Draft, wanted_bytes: int, reason: str, may_fold: bool = True) -> Width:
    """The width that a regime wants, unless rows are very long or very short."""
    problem, row = draft.problem, draft.problem.keep_size
    width = wanted_bytes // problem.itemsize
    if _row_bytes(draft) >= draft.device.sm_count * LINE_BYTES:
        # With very few rows the tile widens further, until it has work for a small block.
        threads = SMALL_WARPS * WARP_SIZE
        lanes = min(threads, FEWEST_COLUMN_LOADS * threads // ceil_pow2(problem.reduce_size))
        width = max(LINE_BYTES // problem.itemsize, lanes * draft.params.vectorize_factor)
        reason = "rows are long enough for whole cache lines, and a tile for every SM"
    filled_by_folding = may_fold and problem.foldable and not is_pow2(row)
    if ceil_pow2(row) < width and not filled_by_folding:
        return ceil_pow2(row), "short rows: one tile spans a whole row"
    if is_plain(problem) and _row_bytes(draft) < SECTOR_BYTES and fits_on_chip(problem, draft.device):
        return SECTOR_BYTES // problem.itemsize, "tiny rows: one sector, which leaves the least to merge"
    return width, reason


def _choose_fold(draft: Draft) -> None:
    """Read several rows as one, where a row would otherwise end in the middle of a tile's cache line."""
    problem, width, vector = draft.problem, draft.params.tile_width, draft.params.vectorize_factor
    row = problem.keep_size
    exact = width // gcd(row, width)  # this many rows are a whole number of tiles
    misaligned = _row_bytes(draft) % min(LINE_BYTES, width * problem.itemsize) != 0
    few_tiles = row * exact // width <= draft.device.sm_count // 2
    if not problem.foldable:
        fold, reason = 1, "only one dense matrix folds, with no value a row and no second sum"
    elif exact == 1:
        fold, reason = 1, "tiles divide a row exactly"
    elif draft.pins.get("grid_splits") == 1:
        fold, reason = 1, "folding would need an exchange between blocks"
    elif misaligned and few_tiles:
        fold, reason = exact, f"{exact} rows make a whole number of tiles: no masked lanes, and whole sectors"
    elif row % vector:
        fold, reason = vector // gcd(row, vector), "the fewest rows that hold whole vectors"
    elif misaligned:
        fold, reason = 1, f"folding {exact} rows would make too many tiles"
    else:
        fold, reason = 1, "rows are whole cache lines already"
    draft.choose("row_fold", fold, reason)


def choose_warps(draft: Draft, warps: int, reason: str) -> None:
    """This completes an outer tile."""
    draft.choose("num_warps", warps, reason)
    draft.choose("rows_per_thread", 1, "an outer tile's rows are reduced, so unrolling gives a thread more")


def fills(tiles: int, blocks: int, share: float = LEAST_FILL) -> bool:
    """Whether equal splits of `tiles` use this share of `blocks`. 70 tiles use only 70 of 132."""
    return blocks // tiles * tiles >= share * blocks


def _row_bytes(draft: Draft) -> int:
    return draft.problem.keep_size * draft.problem.itemsize
